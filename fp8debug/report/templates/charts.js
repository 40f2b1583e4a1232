// Drawing. Text reaches the page only as text nodes, so a layer's name is never read as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child || child === 0) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
const line = (kind, x1, y1, x2, y2) => svg("line", { class: kind, x1, y1, x2, y2 });
const clamp = (x, low, high) => Math.min(Math.max(x, low), high);

// To so many significant digits, but with every digit before the point.
function format(x, digits = 3) {
  if (x === null) return "";
  if (!Number.isFinite(x)) return Number.isNaN(x) ? "NaN" : x > 0 ? "Inf" : "-Inf";
  const size = Math.abs(x);
  if (size >= 1e7 || (size < 1e-3 && size > 0)) return Number(x.toPrecision(digits)).toExponential().replace("+", "");
  const rounding = size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits };
  return (x + 0).toLocaleString("en", rounding);
}
const exact = (x) => format(x, 7); // all that float32 holds

// An SQNR of +Inf means no error at all.
const isBroken = (x, name) => !Number.isFinite(x) && !(x === Infinity && name.includes("sqnr_db"));

// Maps values to 0..1. A `calm` scale spans enough that noise looks like noise.
function scaleOf(values, name, { calm = false } = {}) {
  let low = Infinity, high = -Infinity, smallest = Infinity;
  for (const x of values) {
    if (!Number.isFinite(x)) continue;
    [low, high] = [Math.min(low, x), Math.max(high, x)];
    if (x > 0) smallest = Math.min(smallest, x);
  }
  if (low > high) [low, high] = [0, 0];
  const isShare = name.includes("%"), isDecibels = name.includes("sqnr_db");
  const isMagnitude = !isShare && !isDecibels && !/^top_channel$|_count$/.test(name) && low >= 0 && high > 0;
  if (isMagnitude && (calm || high > 30 * smallest)) {
    high = Math.max(high, 30 * smallest);
    const at = (x) => Math.max(Math.log(x / smallest) / Math.log(high / smallest), 0);
    return { low: smallest, high, middle: Math.sqrt(smallest * high), at, isLog: true };
  }
  if (isShare) [low, high] = [Math.min(low, 0), Math.max(high, calm ? 20 : 1)];
  if (isDecibels && calm) low = Math.min(low, high - 20);
  if (name === "cur_amax" || low === high) [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  if (low === high) high = low + 1;
  // A tenth of the values' size at least, or rounding noise would fill the chart.
  const missing = Math.max(-low, high) / 10 - (high - low);
  if (missing > 0) [low, high] = [low - missing / 2, high + missing / 2];
  return { low, high, middle: (low + high) / 2, at: (x) => (x - low) / (high - low), isLog: false };
}

// Where an arrow key, Home, End, Page Up or Page Down leads among `count` items; else null.
function moved(key, [back, forth], index, count) {
  const page = Math.ceil(count / 10);
  const by = { [back]: -1, [forth]: 1, Home: -count, End: count, PageUp: -page, PageDown: page }[key];
  return by === undefined || !count ? null : clamp(index + by, 0, count - 1);
}

// One statistic of one tensor over time. `show(column)` marks a value and reads it out.
// `onPoint` hears of the column under the pointer, or of null, and `onPick` of one that is chosen.
function lineChart(stat, id, columns, { limit = null, moment = null, width = 320, height = 130, onPoint, onPick } = {}) {
  const points = columns.map((column) => stat.point(id, column)).filter((point) => point.value !== null);
  const scale = scaleOf([limit || null, ...points.map((point) => point.value)], stat.name);
  const finite = points.filter(({ value }) => Number.isFinite(value));
  const broken = points.filter(({ value }) => isBroken(value, stat.name));
  const ticks = finite.length ? [scale.low, scale.middle, scale.high] : [];
  const left = Math.max(36, ...ticks.map((tick) => 8 + 6.8 * format(tick).length)), bottom = height - 16;
  const first = firstMoment(columns[0]), last = lastMoment(columns.at(-1)), span = times[last] - times[first];
  const x = (at) => left + (width - left - 4) * (span ? (times[at] - times[first]) / span : 0.5);
  const y = (value) => bottom - (bottom - 8) * scale.at(value);
  const path = points.map((point, i) => Number.isFinite(point.value)
    ? `${Number.isFinite(points[i - 1]?.value) ? "L" : "M"}${x(point.moment).toFixed(1)} ${y(point.value).toFixed(1)}h0` : "");
  const band = clamp((width - left) / columns.length, 2, 8);
  const isTight = 6.5 * (when(first) + when(last)).length > width - left - 10;
  const lastLabel = isTight ? when(last).replace("step ", "") : when(last);
  const cursor = line("cursor", 0, 4, 0, bottom), readout = html("output", {});
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, tabindex: 0, role: "application",
    "aria-label": `${stat.name} over time. Arrow keys read each step.` },
    ticks.map((tick) => [line("grid", left, y(tick), width, y(tick)), label(left - 5, y(tick) + 3, "end", format(tick))]),
    broken.map((point) => svg("rect", { class: "broken", x: x(point.moment) - band / 2, y: 8, width: band + 0.5, height: bottom - 8 })),
    limit > 0 && [line("limit", left, y(limit), width, y(limit)), label(left + 3, y(limit) - 3, "start", "limit")],
    moment !== null && line("onset", x(moment), 4, x(moment), bottom),
    svg("path", { class: "course", d: path.join(""), "stroke-width": finite.length > 1 ? 1.8 : 6 }),
    cursor, label(isTight ? 0 : left, height - 2, "start", when(first)), span > 0 && label(width, height - 2, "end", lastLabel));

  let shown = columns.at(-1);
  function show(column) {
    const point = stat.point(id, (shown = column));
    cursor.setAttribute("transform", `translate(${x(point.moment)})`);
    readout.textContent = reading(stat, point);
  }
  const pick = onPick ?? show, point = onPoint ?? ((column) => column === null || show(column));
  function nearest(event) {
    const box = chart.getBoundingClientRect(), at = ((event.clientX - box.left) / box.width) * width;
    const distance = (point) => Math.abs(x(point.moment) - at);
    return points.reduce((a, b) => (distance(b) < distance(a) ? b : a)).column;
  }
  chart.onpointermove = (event) => points.length && point(nearest(event));
  chart.onpointerleave = () => point(null);
  chart.onclick = (event) => points.length && pick(nearest(event));
  chart.onkeydown = (event) => {
    const here = points.findLastIndex((point) => point.column <= shown);
    const next = moved(event.key, ["ArrowLeft", "ArrowRight"], here, points.length);
    if (next === null) return;
    event.preventDefault();
    pick(points[next].column, chart);
  };
  const remarks = [
    scale.isLog && "log scale",
    broken.length > 0 && "shaded: not finite",
    finite.length + broken.length < points.length && "a gap is no error",
  ].filter(Boolean);
  const caption = html("figcaption", {}, html("b", {}, stat.name), remarks.map((remark) => ` · ${remark}`));
  show(moment === null ? points.at(-1)?.column ?? shown : columnOf(moment));
  return { parts: [caption, chart, readout], show };
}

const extreme = (stat) => (stat.ranker() !== stat ? "worst" : stat.low ? "lowest" : "highest");

function reading(stat, { column, moment, value }) {
  const first = firstMoment(column), last = lastMoment(column), span = `${when(first)} to ${when(last)}`;
  if (value === null) return `${first === last ? when(first) : span}: not logged`;
  return `${when(moment)}: ${exact(value)}${first === last ? "" : `, the ${extreme(stat)} of ${span}`}`;
}

function histogramChart({ last, first, format: own, amax, stored }, formats) {
  const width = 340, left = 34, floor = 84, end = (h) => h.from + h.shares.length;
  const ranges = [...new Set([own, "e4m3", "e5m2", "e2m1", "fp16"])].filter((name) => name && name !== "bf16").map((name) => {
    const top = name === own && stored !== null ? stored : amax ?? end(last);
    const shift = name === "fp16" ? 0 : top - formats[name][2];
    return [name, ...formats[name].map((exponent) => exponent + shift)];
  });
  const drawn = [last, first].filter((h) => h && h.shares.length);
  const low = Math.min(...drawn.map((h) => h.from), end(last) - 20) - 2;
  const high = Math.max(...drawn.map(end), end(last), stored ?? -Infinity) + 2;
  const x = (exponent) => left + (width - left) * Math.min(Math.max((exponent - low) / (high - low), 0), 1);
  const tallest = Math.max(...drawn.flatMap((h) => h.shares));
  const y = (share) => floor - (share ? Math.max((floor - 6) * Math.sqrt(share / tallest), 1) : 0);
  const stride = [4, 8, 16, 32, 64].find((step) => (high - low) / step < 8), ticks = [];
  for (let e = Math.ceil(low / stride) * stride; e <= high - 1; e += stride) ticks.push(e);
  const height = floor + 22 + 12 * ranges.length;
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Histogram of exponents" },
    ticks.flatMap((e) => [line("grid", x(e), 4, x(e), floor + 3), label(x(e), floor + 14, "middle", ["2", svg("tspan", { dy: -4, "font-size": 8.5 }, String(e))])]),
    last.shares.map((share, i) => svg("rect",
      { x: x(last.from + i), y: y(share), width: 0.88 * (x(low + 1) - left), height: floor - y(share), class: "own" },
      svg("title", {}, `${share}% in [2^${last.from + i}, 2^${last.from + i + 1})`))),
    first && svg("path", { class: "first",
      d: `M${x(first.from)} ${floor}${first.shares.map((share, i) => `V${y(share)}H${x(first.from + i + 1)}`).join("")}V${floor}` }),
    line("axis", left, floor, width, floor),
    ranges.flatMap(([name, tiny, normal, max], i) => {
      const top = floor + 22 + 12 * i, paint = name === own ? "own" : "other";
      const bar = (from, to, opacity) => svg("rect", { x: x(from), y: top, width: x(to) - x(from), height: 7, class: paint, opacity });
      return [label(left - 5, top + 7, "end", name), bar(tiny - 1, normal, 0.35), bar(normal, max, 1)];
    }));
}
