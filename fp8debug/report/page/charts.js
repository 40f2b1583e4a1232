// Drawing. Text reaches the page only as text nodes, so a layer's name is never read as markup.
const BLUE = "#2f5fd0", RED = "#c62f3b", GRID = "#e6e9ef", NOT_FINITE = [0, 200, 220];
const RAMP = [[255, 250, 235], [253, 216, 140], [246, 144, 68], [208, 54, 66], [112, 20, 84], [36, 12, 56]];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
const line = (x1, y1, x2, y2, stroke, dashes = "") => svg("line", { x1, y1, x2, y2, stroke, "stroke-dasharray": dashes });

function format(x) {
  if (x === null) return "";
  if (!Number.isFinite(x)) return Number.isNaN(x) ? "NaN" : x > 0 ? "Inf" : "-Inf";
  const size = Math.abs(x);
  if (size >= 1e6 || (size < 1e-3 && size > 0)) return x.toExponential(1).replace("+", "");
  return String(size >= 1000 ? Math.round(x) : +x.toPrecision(3));
}

// Maps values to 0..1. `least` is a value that the scale must reach, so that noise looks like noise.
function scaleOf(values, name, least = null) {
  let low = Infinity, high = -Infinity, smallest = Infinity;
  for (const x of least === null ? values : [least, ...values]) {
    if (!Number.isFinite(x)) continue;
    [low, high] = [Math.min(low, x), Math.max(high, x)];
    if (x > 0) smallest = Math.min(smallest, x);
  }
  if (low > high) [low, high] = [0, 0];
  const isShare = name.includes("%");
  if (!isShare && !/sqnr_db|^top_channel$|_count$/.test(name) && low >= 0 && high > 30 * smallest) {
    const at = (x) => Math.max(Math.log(x / smallest) / Math.log(high / smallest), 0);
    return { low: smallest, high, middle: Math.sqrt(smallest * high), at, isLog: true };
  }
  if (isShare || name === "cur_amax" || low === high) [low, high] = [Math.min(low, 0), Math.max(high, isShare ? 1 : 0)];
  if (low === high) high = low + 1;
  return { low, high, middle: (low + high) / 2, at: (x) => (x - low) / (high - low), isLog: false };
}

function colour(t) {
  const position = Math.min(Math.max(t, 0), 1) * (RAMP.length - 1), i = Math.min(Math.floor(position), RAMP.length - 2);
  return RAMP[i].map((channel, k) => channel + (RAMP[i + 1][k] - channel) * (position - i));
}

// An SQNR of +Inf means no error at all.
const isBroken = (x, name) => !Number.isFinite(x) && !(x === Infinity && name.includes("sqnr_db"));

function lineChart(name, values, columns, { limit = null, column = null, width = 320, height = 130 } = {}) {
  const left = 44, bottom = height - 16, scale = scaleOf(values, name, limit || null);
  const x = (i) => left + (width - left - 4) * (values.length > 1 ? i / (values.length - 1) : 0.5);
  const y = (value) => bottom - (bottom - 8) * scale.at(value);
  const points = values.map((value, i) => [i, value]).filter(([, value]) => value !== null);
  const finite = points.filter(([, value]) => Number.isFinite(value));
  const path = points.map(([i, value], k) =>
    Number.isFinite(value) ? `${k && Number.isFinite(points[k - 1][1]) ? "L" : "M"}${x(i)} ${y(value)}h0` : "");
  const band = Math.min(Math.max((width - left) / values.length, 2), 8);
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${name} over time` },
    (finite.length ? [scale.low, scale.middle, scale.high] : []).flatMap((tick) =>
      [line(left, y(tick), width, y(tick), GRID), label(left - 5, y(tick) + 3, "end", format(tick))]),
    points.filter(([, value]) => isBroken(value, name)).map(([i]) =>
      svg("rect", { x: x(i) - band / 2, y: 8, width: band + 0.5, height: bottom - 8, fill: "#9fe6ee" })),
    limit > 0 && [line(left, y(limit), width, y(limit), RED, "4 3"), label(left + 3, y(limit) - 3, "start", "limit")],
    column !== null && line(x(column), 4, x(column), bottom, "#8a93a3", "2 3"),
    svg("path", { d: path.join(""), fill: "none", stroke: BLUE, "stroke-width": finite.length > 1 ? 1.8 : 6, "stroke-linecap": "round", "stroke-linejoin": "round" }),
    label(left, height - 2, "start", columns[0][0]),
    columns.length > 1 && label(width, height - 2, "end", columns.at(-1)[1]));
  const remarks = [
    scale.isLog && "log scale",
    points.some(([, value]) => isBroken(value, name)) && "shaded: not finite",
    points.some(([, value]) => value === Infinity && !isBroken(value, name)) && "a gap is no error",
  ];
  return [html("figcaption", {}, html("b", {}, name), remarks.filter(Boolean).map((remark) => ` · ${remark}`)), chart];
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
    ticks.flatMap((e) => [line(x(e), 4, x(e), floor + 3, GRID), label(x(e), floor + 14, "middle", ["2", svg("tspan", { dy: -4, "font-size": 8.5 }, String(e))])]),
    last.shares.map((share, i) => svg("rect",
      { x: x(last.from + i), y: y(share), width: 0.88 * (x(low + 1) - left), height: floor - y(share), fill: BLUE },
      svg("title", {}, `${share}% in [2^${last.from + i}, 2^${last.from + i + 1})`))),
    first && svg("path", { fill: "none", stroke: "#e08a1e", "stroke-width": 1.2,
      d: `M${x(first.from)} ${floor}${first.shares.map((share, i) => `V${y(share)}H${x(first.from + i + 1)}`).join("")}V${floor}` }),
    line(left, floor, width, floor, "#aab2bf"),
    ranges.flatMap(([name, tiny, normal, max], i) => {
      const top = floor + 22 + 12 * i, paint = name === own ? BLUE : "#8a93a3";
      const bar = (from, to, opacity) => svg("rect", { x: x(from), y: top, width: x(to) - x(from), height: 7, fill: paint, opacity });
      return [label(left - 5, top + 7, "end", name), bar(tiny - 1, normal, 0.35), bar(normal, max, 1)];
    }));
}
