// The heat map. Blue is ordinary. Only a tensor that a finding names is warm, from the finding's step.
const DARK = matchMedia("(prefers-color-scheme: dark)"), NOT_FINITE = [214, 40, 220];
const RAMPS = {
  light: { calm: [[240, 245, 252], [112, 156, 216]], alarm: [[255, 232, 176], [246, 144, 68], [200, 44, 56], [96, 12, 36]] },
  dark: { calm: [[34, 44, 62], [78, 122, 186]], alarm: [[92, 62, 28], [186, 84, 40], [246, 112, 84], [255, 220, 170]] },
};
const MARK = 3; // pixels, the least that a NaN takes
const LINE_HEIGHT = 14, MAX_LINES = 4, LETTER = 7; // pixels; a letter of the 11.5 px monospace names

function colour(ramp, t) {
  const position = clamp(t, 0, 1) * (ramp.length - 1), i = Math.min(Math.floor(position), ramp.length - 2);
  return ramp[i].map((channel, k) => channel + (ramp[i + 1][k] - channel) * (position - i));
}

// Where each column begins, and the last ends, from 0 to 1. A step lasts until the next logged one.
function edgesOf(columns) {
  const last = lastMoment(columns.at(-1)), start = times[firstMoment(columns[0])];
  const span = times[last] - start + (last > firstMoment(columns[0]) ? times[last] - times[last - 1] : 1);
  const end = start + span, at = (time) => (time - start) / span;
  const edges = [...columns.map((column) => at(times[firstMoment(column)])), 1];
  const densest = columns.reduce((least, _, c) => Math.min(least, edges[c + 1] - edges[c]), 1);
  return { start, end, at, edges, densest };
}

// Every row is as tall as its name needs, so that none is cut where it differs from the others.
function drawNames(rows) {
  const { prefix, short } = shortened(rows.map((s) => s.layer));
  const longest = short.reduce((most, name) => Math.max(most, name.length), 1);
  const letters = Math.min(longest, Math.floor((0.45 * $("#heat").clientWidth) / LETTER) || longest);
  const lines = Math.min(Math.ceil(longest / letters), MAX_LINES), room = lines * letters;
  const rowHeight = lines * LINE_HEIGHT + (rows.length > 20 ? 2 : 8);
  $("#heat-rows").style.cssText = `--letters: ${letters}; --row: ${rowHeight}px`;
  $("#heat-layers").replaceChildren(...rows.map((s, r) => html("div", { title: s.layer, class: s.flagged === null ? "" : "bad" },
    short[r].length > room ? `…${short[r].slice(1 - room)}` : short[r])));
  return { prefix, rowHeight };
}

// A NaN does not last until the next step, as a value does: it is as wide as the densest logging.
function paint(stat, rows, columns, { edges, densest }, scale, ramps) {
  const canvas = $("#heat canvas"), width = Math.max($("#heat-plot").clientWidth, 1);
  [canvas.width, canvas.height] = [width, Math.max(rows.length, 1)];
  const image = new ImageData(width, canvas.height), pixel = (edge) => Math.floor(edge * width + 1e-6);
  rows.forEach((s, r) => {
    const painted = Array(width).fill(null); // Columns that share a pixel show their worst.
    columns.forEach((column, c) => {
      const value = stat.value(s.id, column);
      if (value === null) return;
      const isBad = isBroken(value, stat.name), least = isBad ? MARK : 1, rank = isBad ? NaN : value;
      const from = clamp(pixel(edges[c]), 0, width - least), to = pixel(isBad ? edges[c] + densest : edges[c + 1]);
      const ramp = s.flagged !== null && lastMoment(column) >= s.flagged ? ramps.alarm : ramps.calm;
      const rgb = isBad ? NOT_FINITE : colour(ramp, stat.low ? 1 - scale.at(value) : scale.at(value));
      for (let x = from, i = 4 * (r * width + x); x < clamp(to, from + least, width); x++, i += 4) {
        if (!stat.isWorse(rank, painted[x])) continue;
        [painted[x], image.data[i], image.data[i + 1], image.data[i + 2], image.data[i + 3]] = [rank, ...rgb, 255];
      }
    });
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function drawAxis({ start, end, at }) {
  const plot = $("#heat-plot"), axis = $("#heat-steps"), letters = `step ${end}`.length, room = 8 * Math.max(letters, 10);
  const least = (room * (end - start)) / Math.max(plot.clientWidth, room);
  const stride = Math.max([1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((n) => n >= least), 1);
  const firstCall = times[data.steps] ?? Infinity, ticks = [];
  const tick = (i) => (Math.ceil(start / stride) + i) * stride;
  while ((1 - at(tick(ticks.length))) * plot.clientWidth > 7.4 * letters) ticks.push(tick(ticks.length));
  axis.style.cssText = `margin-left: ${plot.offsetLeft}px; width: ${plot.clientWidth}px`;
  axis.replaceChildren(...(ticks.length ? [...new Set(ticks)] : [start]).map((time) =>
    html("span", { style: `left: ${100 * at(time)}%` }, time < firstCall ? `step ${time}` : `call ${time - firstCall}`)));
}

function drawLegend(stat, scale, ramps, { hasFindings, hasBroken }) {
  const bar = (ramp) => html("i", { class: "ramp", style: `background: linear-gradient(90deg, ${ramp.map((rgb) => `rgb(${rgb})`)})` });
  const [mild, severe] = (stat.low ? [scale.high, scale.low] : [scale.low, scale.high]).map((x) => format(x));
  $("#legend").replaceChildren(...[
    html("span", {}, mild, bar(ramps.calm), severe, scale.isLog && " (log)"),
    hasFindings && html("span", {}, bar(ramps.alarm), "the same, with a finding"),
    hasBroken && html("span", {}, html("i", { style: `background: rgb(${NOT_FINITE})` }), "NaN or Inf"),
  ].filter(Boolean));
}

const hideTip = () => ($("#tip").hidden = true);
for (const kind of ["pointerdown", "scroll", "keydown"]) addEventListener(kind, hideTip, { capture: true, passive: true });

// Draws the map, and returns a function that marks a row and a column in it.
function drawMap(stat, rows, columns, onPick) {
  const ramps = RAMPS[DARK.matches ? "dark" : "light"], axis = edgesOf(columns), { edges } = axis;
  const coloured = stat.ranker(), values = rows.flatMap((s) => columns.map((column) => coloured.value(s.id, column)));
  const scale = scaleOf(values, coloured.name, { calm: true }), { prefix, rowHeight } = drawNames(rows);
  paint(coloured, rows, columns, axis, scale, ramps);
  drawAxis(axis);
  drawLegend(stat, scale, ramps, {
    hasFindings: rows.some((s) => s.flagged !== null),
    hasBroken: values.some((x) => x !== null && isBroken(x, stat.name)),
  });
  $("#heat-caption").textContent = [
    rows.length ? `${rows.length} ${rows.length > 1 ? "layers" : "layer"}${prefix && ` under ${prefix}`}.` : "No layer matches.",
    data.width > 1 && `The run is too large to hold every step, so a cell is the ${extreme(stat)} of ${data.width} logged steps.`,
    coloured !== stat && `Colours show ${coloured.name}.`,
    values.includes(null) && "Hatched cells were not logged.",
    "Click, or use the arrow keys, to choose a layer and a step.",
  ].filter(Boolean).join(" ");

  const heat = $("#heat"), tip = $("#tip");
  let marked = { row: 0, column: columns.at(-1) };
  const cellAt = (event) => {
    const box = $("#heat-plot").getBoundingClientRect(), across = (event.clientX - box.left) / box.width;
    const s = rows[clamp(Math.floor((event.clientY - box.top) / rowHeight), 0, rows.length - 1)];
    return [s, across < 0 ? marked.column : columns[Math.min(edges.findLastIndex((edge) => edge <= across), columns.length - 1)]];
  };
  $("#heat-rows").onclick = (event) => rows.length && onPick(...cellAt(event));
  $("#heat-plot").onpointerleave = (event) => void (event.pointerType === "touch" || hideTip()); // A finger leaves at once.
  $("#heat-plot").onpointermove = $("#heat-plot").onpointerup = (event) => {
    const [s, column] = cellAt(event);
    if ((tip.hidden = !s)) return;
    tip.textContent = `${s.layer}\n${reading(stat, stat.point(s.id, column))}`;
    tip.style.left = `${clamp(innerWidth - tip.offsetWidth - 20, 0, event.clientX + 14)}px`;
    tip.style.top = `${event.clientY + 14}px`;
  };
  heat.onkeydown = (event) => {
    const isVertical = /Up|Down/.test(event.key);
    const next = isVertical
      ? moved(event.key, ["ArrowUp", "ArrowDown"], marked.row, rows.length)
      : moved(event.key, ["ArrowLeft", "ArrowRight"], columns.indexOf(marked.column), columns.length);
    if (next === null || !rows.length) return;
    event.preventDefault();
    onPick(rows[isVertical ? next : marked.row], isVertical ? marked.column : columns[next], heat);
  };

  return (s, column) => {
    const row = rows.indexOf(s), c = columns.indexOf(column), top = row * rowHeight;
    marked = { row, column };
    $("#heat-row").hidden = $("#heat-column").hidden = !s;
    $("#heat-row").style.top = $("#heat-column").style.top = `${top}px`;
    $("#heat-column").style.left = `${100 * edges[c]}%`;
    $("#heat-column").style.width = `${100 * (edges[c + 1] - edges[c])}%`;
    $("#readout").textContent = s ? `${s.layer} ${s.tensor}, ${stat.name} at ${reading(stat, stat.point(s.id, column))}` : "";
    const isInView = top >= heat.scrollTop && top + rowHeight <= heat.scrollTop + heat.clientHeight;
    if (!isInView) heat.scrollTop = top - heat.clientHeight / 2;
  };
}
