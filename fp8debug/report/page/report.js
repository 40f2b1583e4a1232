// The page's sections, from the data that charts.py embeds.
const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent), COLUMNS = data.columns.length, NOT_LOGGED = 0x7fc00001;

function reader(text) {
  const bytes = atob(text), view = new DataView(new ArrayBuffer(bytes.length));
  for (let i = 0; i < bytes.length; i++) view.setUint8(i, bytes.charCodeAt(i));
  return (i) => (view.getUint32(4 * i, true) === NOT_LOGGED ? null : view.getFloat32(4 * i, true));
}
const stats = new Map(data.stats.map(({ name, low, cells, last }) => {
  const cell = reader(cells), track = (id) => Array.from({ length: COLUMNS }, (_, i) => cell(id * COLUMNS + i));
  const worst = (id) => {
    const values = track(id).filter((x) => x !== null);
    return values.length ? (low ? Math.min : Math.max)(...values) : null;
  };
  return [name, { name, low, track, worst, last: reader(last) }];
}));
const series = data.series.map(([layer, tensor, recipe], id) => ({ id, layer, tensor, recipe }));
const matches = (input, text) => input.value.toLowerCase().split(/\s+/).every((word) => text.toLowerCase().includes(word));
const heading = (s) => [html("b", { class: "name" }, s.layer), ` ${s.tensor}`];
const span = ([from, to]) => (from === to ? from : `${from} to ${to}`);
const flagged = new Set(data.findings.map((finding) => finding.series));
const byName = new Intl.Collator("en", { numeric: true }).compare;
const byValue = (isWorseLow) => {
  const key = (x) => (Number.isNaN(x) ? (isWorseLow ? -Infinity : Infinity) : x); // NaN is the worst of all.
  return (a, b) => (key(a) > key(b)) - (key(a) < key(b));
};
const sorted = (rows, of, compare, sign) => // What was not logged comes last.
  rows.map((s) => [of(s), s]).sort(([a], [b]) => (a === null) - (b === null) || sign * compare(a, b)).map(([, s]) => s);
const options = (select, names, chosen) => {
  select.replaceChildren(...names.map((name) => new Option(name, name)));
  if (names.includes(chosen)) select.value = chosen;
};

function drawFindings() {
  document.querySelectorAll(".finding figure").forEach((figure, i) => {
    const { series: id, stat, limit, column } = data.findings[i];
    if (id !== null) figure.append(...lineChart(stat, stats.get(stat).track(id), data.columns, { limit, column }));
  });
}

function drawDetail(s) {
  const logged = [...stats.values()].filter((stat) => stat.last(s.id) !== null);
  const zero = logged.filter((stat) => !stat.low && stat.track(s.id).every((x) => x === 0 || x === null));
  const charts = logged.filter((stat) => !zero.includes(stat)).map((stat) =>
    html("figure", {}, lineChart(stat.name, stat.track(s.id), data.columns, { width: 250, height: 92 })));
  $("#detail").replaceChildren(
    html("h4", {}, heading(s), html("span", { class: "muted" }, ` ${s.recipe}`,
      zero.length > 0 && ` · never above 0: ${zero.map((stat) => stat.name).join(", ")}`)),
    html("div", { class: "small" }, charts));
}

function drawMap() {
  const stat = stats.get($("#map-stat").value), canvas = $("#heat canvas"), tip = $("#tip");
  const having = series.filter((s) => stat.last(s.id) !== null);
  options($("#map-tensor"), [...new Set(having.map((s) => s.tensor))], $("#map-tensor").value);
  const matching = having.filter((s) => s.tensor === $("#map-tensor").value && matches($("#map-filter"), s.layer));
  const isRanked = $("#map-order").value === "worst";
  const rows = isRanked ? sorted(matching, (s) => stat.worst(s.id), byValue(stat.low), stat.low ? 1 : -1).slice(0, 25) : matching;
  const tracks = rows.map((s) => stat.track(s.id)), scale = scaleOf(tracks.flat(), stat.name);
  // Each layer keeps a whole pixel or more, so that no bad one can fall between two.
  const rowHeight = Math.min(Math.max(Math.floor(560 / rows.length), 1), 22), every = Math.ceil(14 / rowHeight);
  [canvas.width, canvas.height] = [COLUMNS, Math.max(rows.length, 1)];
  const image = new ImageData(canvas.width, canvas.height);
  tracks.forEach((track, r) => track.forEach((x, c) => {
    if (x === null) return;
    const paint = isBroken(x, stat.name) ? NOT_FINITE : colour(stat.low ? 1 - scale.at(x) : scale.at(x));
    image.data.set([...paint, 255], 4 * (r * COLUMNS + c));
  }));
  canvas.getContext("2d").putImageData(image, 0, 0);
  $("#heat-plot").style.height = `${Math.max(rows.length * rowHeight, 22)}px`;
  // Where rows share a label, it is that of the one with a finding.
  const named = rows.flatMap((s, r) => (r % every ? [] : [rows.slice(r, r + every).find((each) => flagged.has(each.id)) ?? s]));
  $("#heat-layers").replaceChildren(...named.map((s) => html("div",
    { title: s.layer, class: flagged.has(s.id) ? "bad" : "", style: `height: ${every * rowHeight}px; line-height: ${every * rowHeight}px` }, s.layer)));
  const stride = Math.ceil(COLUMNS / Math.min(8, canvas.clientWidth / 90 || 8));
  $("#heat-steps").replaceChildren(...data.columns.flatMap(([from], c) =>
    c % stride || c > 0.93 * COLUMNS ? [] : [html("span", { style: `left: ${(100 * c) / COLUMNS}%` }, from)]));
  const ramp = RAMP.map((rgb) => `rgb(${rgb})`).join();
  $("#legend").replaceChildren(
    html("span", {}, format(stat.low ? scale.high : scale.low)),
    html("i", { class: "ramp", style: `background: linear-gradient(90deg, ${ramp})` }),
    html("span", {}, format(stat.low ? scale.low : scale.high) + (scale.isLog ? " (log)" : "")),
    html("i", { style: `background: rgb(${NOT_FINITE})` }), html("span", {}, "NaN or Inf"));
  $("#heat-caption").textContent = [
    rows.length ? `${rows.length} ${rows.length > 1 ? "layers" : "layer"}${isRanked ? ` of ${matching.length}, worst first` : ""}.` : "No layer matches.",
    every > 1 && `One in ${every} is named.`,
    data.columns[0][0] !== data.columns[0][1] && `A cell is the ${stat.low ? "lowest" : "highest"} value of its steps.`,
    tracks.some((track) => track.includes(null)) && "Hatched cells were not logged.",
    "Click a row to chart its statistics below.",
  ].filter(Boolean).join(" ");

  const cellAt = (event) => {
    const box = canvas.getBoundingClientRect(), within = (t, n) => Math.min(Math.max(Math.floor(t * n), 0), n - 1);
    return [within((event.clientY - box.top) / box.height, rows.length), within((event.clientX - box.left) / box.width, COLUMNS)];
  };
  canvas.onmousemove = (event) => {
    const [r, c] = cellAt(event);
    if ((tip.hidden = !rows[r])) return;
    tip.textContent = `${rows[r].layer}\n${span(data.columns[c])}: ${format(tracks[r][c]) || "not logged"}`;
    tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
    tip.style.top = `${event.clientY + 14}px`;
  };
  canvas.onmouseleave = () => (tip.hidden = true);
  canvas.onclick = (event) => rows.length && drawDetail(rows[cellAt(event)[0]]);
}

function drawHistograms() {
  const found = data.histograms.filter((h) => matches($("#histogram-filter"), `${series[h.series].layer} ${series[h.series].tensor}`));
  const order = data.findings.length ? ", those with findings first" : "";
  $("#histogram-count").textContent = `${Math.min(found.length, 6)} of ${found.length} tensors${order}`;
  $("#histograms").replaceChildren(...found.slice(0, 6).map((h) => html("figure", {},
    html("figcaption", {}, heading(series[h.series]), html("br"), h.last.when,
      h.last.zeros > 0 && ` · ${h.last.zeros}% zeros`, h.last.nonfinite > 0 && ` · ${h.last.nonfinite}% NaN or Inf`),
    histogramChart(h, data.formats))));
}

const table = { by: null, sign: 1, room: 200 };
function drawTable() {
  const which = $("#table-which").value;
  const columns = [
    ...["layer", "tensor", "recipe"].map((name) => ({ name, of: (s) => s[name], isText: true })),
    ...[...stats.values()].map((stat) => ({ name: stat.name, of: (s) => stat[which](s.id), low: stat.low })),
  ];
  let rows = series.filter((s) => matches($("#table-filter"), `${s.layer} ${s.tensor} ${s.recipe}`));
  if (table.by !== null) {
    const { of, isText, low } = columns[table.by];
    rows = sorted(rows, of, isText ? byName : byValue(low), table.sign);
  }
  $("#tensors thead").replaceChildren(html("tr", {}, columns.map(({ name, isText, low }, i) => {
    const sort = table.by !== i ? "none" : table.sign > 0 ? "ascending" : "descending";
    const cell = html("th", { class: isText ? "" : "number", "aria-sort": sort }, html("button", {}, name));
    cell.onclick = () => {
      Object.assign(table, { by: i, sign: table.by === i ? -table.sign : isText || low ? 1 : -1 });
      drawTable();
    };
    return cell;
  })));
  $("#tensors tbody").replaceChildren(...rows.slice(0, table.room).map((s) => {
    const row = html("tr", {}, columns.map(({ name, of, isText }, i) => {
      if (isText) return html("td", i ? {} : { class: "name", title: s.layer }, of(s));
      const x = of(s), isBad = x !== null && (isBroken(x, name) || (/^(nan|inf)_count$/.test(name) && x > 0));
      return html("td", { class: isBad ? "number bad" : "number" }, format(x));
    }));
    row.onclick = () => {
      drawDetail(s);
      $("#detail").scrollIntoView({ behavior: "smooth", block: "center" });
    };
    return row;
  }));
  $("#table-count").textContent = `${Math.min(rows.length, table.room)} of ${rows.length} rows. Click a heading to sort.`;
  $("#table-more").hidden = rows.length <= table.room;
}

function onInput(selectors, draw) {
  for (const selector of selectors) $(selector).oninput = draw;
  draw();
}

drawFindings();
const lead = data.findings.find((finding) => finding.series !== null), first = series[lead ? lead.series : 0];
$("#map").hidden = !stats.size;
if (stats.size) {
  options($("#map-stat"), [...stats.keys()], lead ? lead.stat : "cur_amax");
  options($("#map-tensor"), [first.tensor], first.tensor);
  onInput(["#map-stat", "#map-tensor", "#map-order", "#map-filter"], drawMap);
  drawDetail(first);
}
if (data.histograms.length) onInput(["#histogram-filter"], drawHistograms);
onInput(["#table-which", "#table-filter"], drawTable);
$("#table-more").onclick = () => {
  table.room *= 5;
  drawTable();
};
