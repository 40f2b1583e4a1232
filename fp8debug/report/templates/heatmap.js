// The heat map. Blue is ordinary. Only a tensor that a finding names is warm, from the finding's step.
const DARK = matchMedia("(prefers-color-scheme: dark)"), NOT_FINITE = [214, 40, 220];
const RAMPS = {
  light: { calm: [[240, 245, 252], [112, 156, 216]], alarm: [[255, 232, 176], [246, 144, 68], [200, 44, 56], [96, 12, 36]] },
  dark: { calm: [[34, 44, 62], [78, 122, 186]], alarm: [[92, 62, 28], [186, 84, 40], [246, 112, 84], [255, 220, 170]] },
};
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
  return { start, end, at, edges: [...columns.map((column) => at(times[firstMoment(column)])), 1] };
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

function paint(stat, rows, columns, edges, scale, ramps) {
  const canvas = $("#heat canvas"), width = Math.max($("#heat-plot").clientWidth, 1);
  [canvas.width, canvas.height] = [width, Math.max(rows.length, 1)];
  const image = new ImageData(width, canvas.height), pixels = edges.map((edge) => Math.floor(edge * width));
  rows.forEach((s, r) => {
    let value = null; // Columns that share a pixel show their worst, so that no bad one is hidden.
    columns.forEach((column, c) => {
      value = stat.worse(value, stat.value(s.id, column));
      if (pixels[c + 1] === pixels[c]) return;
      if (value !== null) {
        const ramp = s.flagged !== null && lastMoment(column) >= s.flagged ? ramps.alarm : ramps.calm;
        const rgb = isBroken(value, stat.name) ? NOT_FINITE : colour(ramp, stat.low ? 1 - scale.at(value) : scale.at(value));
        for (let x = pixels[c], i = 4 * (r * width + x); x < pixels[c + 1]; x++, i += 4) {
          [image.data[i], image.data[i + 1], image.data[i + 2], image.data[i + 3]] = [rgb[0], rgb[1], rgb[2], 255];
        }
      }
      value = null;
    });
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function drawAxis({ start, end, at }) {
  const plot = $("#heat-plot"), axis = $("#heat-steps"), room = 8 * Math.max(`step ${end}`.length, 10);
  const least = (room * (end - start)) / Math.max(plot.clientWidth, room);
  const stride = Math.max([1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((n) => n >= least), 1);
  const firstCall = times[data.steps] ?? Infinity, ticks = [];
  const tick = (i) => (Math.ceil(start / stride) + i) * stride;
  while ((1 - at(tick(ticks.length))) * plot.clientWidth > room - 20) ticks.push(tick(ticks.length));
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

// Draws the map, and returns a function that marks a row and a column in it.
function drawMap(stat, rows, columns, onPick) {
  const ramps = RAMPS[DARK.matches ? "dark" : "light"], axis = edgesOf(columns), { edges } = axis;
  const values = rows.flatMap((s) => columns.map((column) => stat.value(s.id, column)));
  const scale = scaleOf(values, stat.name, { calm: true }), { prefix, rowHeight } = drawNames(rows);
  paint(stat, rows, columns, edges, scale, ramps);
  drawAxis(axis);
  drawLegend(stat, scale, ramps, {
    hasFindings: rows.some((s) => s.flagged !== null),
    hasBroken: values.some((x) => x !== null && isBroken(x, stat.name)),
  });
  $("#heat-caption").textContent = [
    rows.length ? `${rows.length} ${rows.length > 1 ? "layers" : "layer"}${prefix && ` under ${prefix}`}.` : "No layer matches.",
    data.width > 1 && `The run is too large to hold every step, so a cell is the ${stat.low ? "lowest" : "highest"} of ${data.width} logged steps.`,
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
  $("#heat-plot").onmouseleave = () => (tip.hidden = true);
  $("#heat-plot").onmousemove = (event) => {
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
    onPick(rows[isVertical ? next : marked.row], isVertical ? marked.column : columns[next]);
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
