// The page's sections. All that the reader chooses is in `view`, and so in the URL after the #.
const lead = data.findings.find((finding) => finding.series !== null), leading = series[lead?.series ?? 0];
const DEFAULTS = {
  stat: lead?.stat ?? "cur_amax", tensor: leading.tensor, layer: leading.layer,
  order: "forward", filter: "", from: "", to: "", exponents: "", show: "worst", table: "", sort: "", descending: "",
};
const view = { ...DEFAULTS }, room = { histograms: 6, table: 200 };
const control = (name) => $(`[name="${name}"]`);
const heading = (s) => [html("b", { class: "name" }, s.layer), ` ${s.tensor}`];
const isChosen = (s) => s.layer === view.layer && s.tensor === view.tensor;
const nameButton = (s, text = s.layer) => html("button", { class: "name link", title: s.layer, onclick: () => goTo(s) },
  text.split(/(?<=\/)/).map((folder) => [folder, html("wbr")]));
let cursor = null; // the column that the map and the charts read out

// Offers these names, and falls back on the first if the view's is not among them.
function offer(name, names) {
  const select = control(name), offered = [...select.options].map((option) => option.value);
  if (JSON.stringify(offered) !== JSON.stringify(names)) select.replaceChildren(...names.map((each) => new Option(each, each)));
  if (!names.includes(view[name])) view[name] = names[0] ?? "";
}

function store() {
  for (const each of document.querySelectorAll("select, input")) {
    if (each.value !== view[each.name]) each.value = view[each.name];
  }
  const changed = new URLSearchParams(Object.entries(view).filter(([name, value]) => value !== DEFAULTS[name]));
  history.replaceState(null, "", location.href.split("#")[0] + (changed.size ? `#${changed}` : ""));
}

function restore() {
  const stored = new URLSearchParams(location.hash.slice(1));
  for (const name in DEFAULTS) view[name] = stored.get(name) ?? DEFAULTS[name];
  if (view.order !== "worst") view.order = DEFAULTS.order;
  if (view.show !== "last") view.show = DEFAULTS.show;
  drawLayers();
  drawTable();
  store();
}

function goTo(s, stat = view.stat) {
  const logged = [...stats.values()].filter((each) => each.last(s.id) !== null).map((each) => each.name);
  if (!logged.length) return;
  Object.assign(view, { layer: s.layer, tensor: s.tensor, stat: logged.includes(stat) ? stat : logged[0], filter: "" });
  drawLayers();
  store();
  $("#map").scrollIntoView();
  $("#heat").focus({ preventScroll: true });
}

function drawFindings() {
  document.querySelectorAll(".finding").forEach((card, i) => {
    const { series: id, stat, limit, moment } = data.findings[i];
    if (id === null) return;
    card.querySelector("figure").append(...lineChart(stats.get(stat), id, COLUMNS, { limit, moment }).parts);
    card.querySelector("button").onclick = () => goTo(series[id], stat);
  });
}

// The heat map, and under it the charts of the tensor that is chosen in it.
function drawLayers() {
  if (($("#map").hidden = !stats.size)) return drawHistograms();
  offer("stat", [...stats.keys()]);
  const stat = stats.get(view.stat), having = series.filter((s) => stat.last(s.id) !== null);
  offer("tensor", [...new Set(having.map((s) => s.tensor))]);
  const [from, to] = [view.from || -Infinity, view.to || Infinity].map(Number);
  const within = COLUMNS.filter((column) => times[lastMoment(column)] >= from && times[firstMoment(column)] <= to);
  const columns = within.length ? within : COLUMNS;
  let rows = having.filter((s) => s.tensor === view.tensor && matches(view.filter, s.layer));
  if (view.order === "worst") rows = sorted(rows, (s) => stat.worstOf(s.id, columns), byValue(stat.low), stat.low ? 1 : -1);

  let chosen, charts = [];
  const mark = drawMap(stat, rows, columns, (s, column) => {
    choose(s, column);
    store();
  });
  function choose(s, column) {
    if (!s || s !== chosen) {
      [chosen, view.layer] = [s, s?.layer ?? view.layer];
      charts = drawCharts(s, columns, (picked) => choose(s, picked));
      drawHistograms();
    }
    mark(s, (cursor = column));
    for (const chart of charts) chart.show(column);
  }
  if (!within.length) $("#heat-caption").prepend("No step was logged in that range, so all are shown. ");
  choose(rows.find(isChosen) ?? rows[0], columns.includes(cursor) ? cursor : columns.at(-1));
}

function drawCharts(s, columns, onPick) {
  $("#detail").replaceChildren();
  if (!s) return [];
  const logged = [...stats.values()].filter((stat) => stat.last(s.id) !== null);
  const zero = logged.filter((stat) => !stat.low && COLUMNS.every((column) => [0, null].includes(stat.value(s.id, column))));
  const charts = logged.filter((stat) => !zero.includes(stat)).map((stat) => lineChart(stat, s.id, columns, { width: 250, height: 92, onPick }));
  const remarks = [s.recipe && `recipe: ${s.recipe}`, zero.length > 0 && `never above 0: ${zero.map((stat) => stat.name).join(", ")}`];
  $("#detail").append(
    html("h4", {}, heading(s), html("span", { class: "muted" }, remarks.filter(Boolean).map((remark) => ` · ${remark}`))),
    html("div", { class: "small" }, charts.map((chart) => html("figure", {}, chart.parts))));
  return charts;
}

function drawHistograms() {
  if (!data.histograms.length) return;
  const matching = data.histograms.filter((h) => matches(view.exponents, `${series[h.series].layer} ${series[h.series].tensor}`));
  const shown = matching.sort((a, b) => isChosen(series[b.series]) - isChosen(series[a.series])).slice(0, room.histograms);
  $("#histogram-count").textContent = `${shown.length} of ${matching.length} tensors, the one chosen above first`;
  $("#histogram-more").hidden = shown.length === matching.length;
  $("#histograms").replaceChildren(...shown.map((h) => html("figure", {},
    html("figcaption", {}, heading(series[h.series]), " · ", h.last.when,
      h.last.zeros > 0 && ` · ${h.last.zeros}% zeros`, h.last.nonfinite > 0 && ` · ${h.last.nonfinite}% NaN or Inf`),
    histogramChart(h, data.formats))));
}

function drawHarm() {
  $("#harm .panels")?.replaceChildren(...data.harm.map(([stat, ranking]) => {
    const { prefix, short } = shortened(ranking.map(([id]) => series[id].layer));
    const scores = ranking.map(([, score]) => Number(score.replace("inf", "Infinity")));
    const width = (score) => (score && score === scores[0] ? 100 : (100 * score) / scores[0] || 0);
    return html("div", {},
      html("h4", {}, stat, html("span", { class: "muted" }, ` ${ranking.length} layers${prefix && ` under ${prefix}`}`)),
      html("div", { class: "scroll" }, html("table", { class: "bars" }, ranking.map(([id], i) => html("tr", {},
        html("td", { class: "name" }, nameButton(series[id], short[i])),
        html("td", { class: "bar" }, html("i", { style: `width: ${width(scores[i])}%` })),
        html("td", { class: "number" }, format(scores[i])))))));
  }));
}

const TABLE = [
  ...["layer", "tensor", "recipe"].map((name) => ({ name, key: name, of: (s) => s[name], isText: true })),
  ...[...stats.values()].map((stat) => ({ name: stat.name, key: `stats.${stat.name}`, of: (s) => stat[view.show](s.id), low: stat.low })),
];

// The headings are made once, so that the one that was pressed keeps the focus.
function drawHeadings() {
  $("#tensors thead").append(html("tr", {}, TABLE.map(({ name, key, isText, low }) => {
    const onclick = () => {
      const isDescending = view.sort === key ? !view.descending : !isText && !low;
      Object.assign(view, { sort: key, descending: isDescending ? "yes" : "" });
      drawTable();
      store();
    };
    return html("th", { class: isText ? "" : "number" }, html("button", { onclick }, name));
  })));
}

function drawTable() {
  const by = TABLE.find((column) => column.key === view.sort);
  let rows = series.filter((s) => matches(view.table, `${s.layer} ${s.tensor} ${s.recipe}`));
  if (by) rows = sorted(rows, by.of, by.isText ? byName : byValue(by.low), view.descending ? -1 : 1);
  document.querySelectorAll("#tensors th").forEach((cell, i) =>
    cell.setAttribute("aria-sort", TABLE[i] !== by ? "none" : view.descending ? "descending" : "ascending"));
  $("#tensors tbody").replaceChildren(...rows.slice(0, room.table).map((s) => html("tr", {},
    html("td", { class: "name" }, nameButton(s)),
    TABLE.slice(1).map(({ name, of, isText }) => {
      const x = of(s);
      if (isText) return html("td", {}, x);
      const isBad = s.flagged !== null && x !== null && (isBroken(x, name) || (/^(nan|inf)_count$/.test(name) && x > 0));
      return html("td", { class: isBad ? "number bad" : "number" }, format(x, 4));
    }))));
  $("#table-count").textContent = `${Math.min(rows.length, room.table)} of ${rows.length} rows. A heading sorts, and a name opens its charts.`;
  $("#table-more").hidden = rows.length <= room.table;
}

const SECTIONS = { map: drawLayers, exponents: drawHistograms, table: drawTable };
for (const each of document.querySelectorAll("select, input")) {
  each.oninput = () => {
    view[each.name] = each.value;
    SECTIONS[each.closest("section").id]();
    store();
  };
}
for (const [selector, part, draw] of [["#histogram-more", "histograms", drawHistograms], ["#table-more", "table", drawTable]]) {
  $(selector)?.addEventListener("click", () => {
    room[part] *= 5;
    draw();
  });
}
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => { // Following it would replace the view in the URL.
    event.preventDefault();
    fill($(link.hash), { tabindex: -1 }, []).focus({ preventScroll: true });
    $(link.hash).scrollIntoView();
  };
}
[control("from").placeholder, control("to").placeholder] = [times[0], times.at(-1)];
drawFindings();
drawHarm();
drawHeadings();
restore();
onhashchange = restore;
onresize = DARK.onchange = drawLayers;
document.body.dataset.ready = "";
