// The page's sections. All that the reader chooses is in `view`, and so in the URL after the #.
const lead = data.findings.find((finding) => finding.series !== null), leading = series[lead?.series ?? 0];
const DEFAULTS = {
  section: "", stat: lead?.stat ?? "cur_amax", tensor: leading.tensor, layer: leading.layer, step: lead ? `${times[lead.moment]}` : "",
  order: "forward", filter: "", from: "", to: "", exponents: "", "exponents-tensor": ALL,
  show: "worst", table: "", "table-tensor": ALL, sort: "", descending: "",
};
const view = { ...DEFAULTS }, room = { histograms: 6, table: 200 };
const control = (name) => $(`[name="${name}"]`);
const heading = (s) => [html("b", { class: "name" }, s.layer), ` ${s.tensor}`];
const isChosen = (s) => s.layer === view.layer && s.tensor === view.tensor;
const stepOf = (column) => `${times[firstMoment(column)]}`;
const nameButton = (s, onclick, text = s.layer) => html("button", { class: "name link", title: s.layer, onclick },
  text.split(/(?<=\/)/).map((folder) => [folder, html("wbr")]));
let lastActor = null; // the field or the chart whose keys made the latest entry of the history

// The tensors that a section's filter and its choice of tensor leave.
function filtered(section, all, seriesOf = (s) => s) {
  const matches = matcher(view[section]), name = `${section}-tensor`;
  offer(name, [ALL, ...new Set(all.map((each) => seriesOf(each).tensor))]);
  return all.filter((each) => matches(seriesOf(each).layer) && [ALL, seriesOf(each).tensor].includes(view[name]));
}

// Offers these names, and falls back on the first if the view's is not among them.
function offer(name, names) {
  const select = control(name), offered = [...select.options].map((option) => option.value);
  if (JSON.stringify(offered) !== JSON.stringify(names)) select.replaceChildren(...names.map((each) => new Option(each, each)));
  if (!names.includes(view[name])) view[name] = names[0] ?? "";
}

function address() {
  const changed = new URLSearchParams(Object.entries(view).filter(([name, value]) => value !== DEFAULTS[name]));
  return location.href.split("#")[0] + (changed.size ? `#${changed}` : "");
}

function fillControls() {
  for (const each of document.querySelectorAll("select, input")) {
    if (each.value !== view[each.name]) each.value = view[each.name];
  }
}

// Does what the reader asked for in a section, so that Back undoes it. Keys in a row, by one `actor`, count as one.
function act(section, change, actor = null) {
  view.section = section;
  const before = address(), isNew = actor === null || actor !== lastActor;
  if (isNew) history.replaceState({ scrollY }, "", before);
  change();
  fillControls();
  if (address() === before) return;
  history[isNew ? "pushState" : "replaceState"](null, "", address());
  lastActor = actor;
}

function restore() {
  const stored = new URLSearchParams(location.hash.slice(1));
  for (const name in DEFAULTS) view[name] = stored.get(name) ?? DEFAULTS[name];
  if (view.order !== "worst") view.order = DEFAULTS.order;
  if (view.show !== "last") view.show = DEFAULTS.show;
  lastActor = null;
  drawLayers();
  drawTable();
  fillControls();
  if (history.state) scrollTo(0, history.state.scrollY);
  else (document.getElementById(view.section) ?? document.getElementById(location.hash.slice(1)) ?? $("header")).scrollIntoView();
}

// Opens a tensor's charts at this column, or else at the worst or the last one of the statistic.
function goTo(event, s, name, column = "worst") {
  const logged = [...stats.values()].filter((each) => each.last(s.id) !== null);
  const stat = logged.find((each) => each.name === name) ?? logged[0];
  if (!stat) return;
  const step = stepOf(typeof column === "string" ? stat[`${column}Column`](s.id, COLUMNS) : column);
  act(event.target.closest("section").id, () => {
    Object.assign(view, { section: "map", layer: s.layer, tensor: s.tensor, stat: stat.name, step, filter: "", from: "", to: "" });
    drawLayers();
    $("#map").scrollIntoView();
    if ($("#detail figure")?.getBoundingClientRect().bottom > innerHeight) $("#detail figure").scrollIntoView(false);
    $("#heat").focus({ preventScroll: true });
  });
}

function drawFindings() {
  document.querySelectorAll(".finding").forEach((card, i) => {
    const { series: id, stat, limit, moment } = data.findings[i];
    if (id !== null) card.querySelector("figure").append(...lineChart(stats.get(stat), id, COLUMNS, { limit, moment }).parts);
  });
  for (const button of document.querySelectorAll("[data-place]")) {
    const [layer, tensor, stat, since] = JSON.parse(button.dataset.place);
    const s = series.find((each) => each.layer === layer && each.tensor === tensor);
    const column = () => (since ? columnOf(times.findIndex((_, moment) => when(moment) === since)) : "worst");
    if (s) button.onclick = (event) => goTo(event, s, stat, column());
    else button.disabled = true;
  }
}

// The heat map, and under it the charts of the tensor that is chosen in it.
function drawLayers() {
  if (($("#map").hidden = !stats.size)) return drawHistograms();
  offer("stat", [...stats.keys()]);
  const stat = stats.get(view.stat), having = series.filter((s) => stat.last(s.id) !== null);
  offer("tensor", [...new Set(having.map((s) => s.tensor))]);
  const [from, to] = [view.from || -Infinity, view.to || Infinity].map(Number);
  const within = COLUMNS.filter((column) => times[lastMoment(column)] >= from && times[firstMoment(column)] <= to);
  const columns = within.length ? within : COLUMNS, matches = matcher(view.filter);
  let rows = having.filter((s) => s.tensor === view.tensor && matches(s.layer));
  if (view.order === "worst") rows = sorted(rows, (s) => stat.ranker().worstOf(s.id, columns), byValue(stat.low), stat.low ? 1 : -1);

  let chosen, cursor, charts = [];
  const pick = (s, column, actor) => act("map", () => {
    view.step = stepOf(column);
    choose(s, column);
  }, actor);
  const mark = drawMap(stat, rows, columns, pick);
  function point(column) {
    mark(chosen, column ?? cursor);
    for (const chart of charts) chart.show(column ?? cursor);
  }
  function choose(s, column) {
    if (!s || s !== chosen) {
      [chosen, view.layer] = [s, s?.layer ?? view.layer];
      charts = drawCharts(s, columns, { onPoint: point, onPick: (...picked) => pick(s, ...picked) });
      drawHistograms();
    }
    point((cursor = column));
  }
  if (!within.length) $("#heat-caption").prepend("No step was logged in that range, so all are shown. ");
  const s = rows.find(isChosen) ?? rows[0], step = Number(view.step || NaN);
  const asked = columns.find((column) => times[firstMoment(column)] <= step && step <= times[lastMoment(column)]);
  choose(s, asked ?? (s && stat.lastColumn(s.id, columns)) ?? columns.at(-1));
}

// The chosen statistic comes first.
function drawCharts(s, columns, handlers) {
  $("#detail").replaceChildren();
  if (!s) return [];
  const logged = [...new Set([stats.get(view.stat), ...stats.values()])].filter((stat) => stat.last(s.id) !== null);
  const isZero = (stat) => !stat.low && stat.ranker() === stat && COLUMNS.every((column) => [0, null].includes(stat.value(s.id, column)));
  const zero = logged.slice(1).filter(isZero);
  const charts = logged.filter((stat) => !zero.includes(stat)).map((stat) => lineChart(stat, s.id, columns, { width: 250, height: 92, ...handlers }));
  const remarks = [s.recipe && `recipe: ${s.recipe}`, zero.length > 0 && `never above 0: ${zero.map((stat) => stat.name).join(", ")}`];
  $("#detail").append(
    html("h4", {}, heading(s), html("span", { class: "muted" }, remarks.filter(Boolean).map((remark) => ` · ${remark}`))),
    html("div", { class: "small" }, charts.map((chart) => html("figure", {}, chart.parts))));
  return charts;
}

function drawHistograms() {
  if (!data.histograms.length) return;
  const matching = filtered("exponents", data.histograms, (h) => series[h.series]);
  const shown = matching.sort((a, b) => isChosen(series[b.series]) - isChosen(series[a.series])).slice(0, room.histograms);
  $("#histogram-count").textContent = `${shown.length} of ${matching.length} tensors, the one chosen above first`;
  $("#histogram-more").hidden = shown.length === matching.length;
  $("#histograms").replaceChildren(...shown.map((h) => html("figure", {},
    html("figcaption", {}, heading(series[h.series]), " · ", h.last.when,
      h.last.zeros > 0 && ` · ${h.last.zeros}% zeros`, h.last.nonfinite > 0 && ` · ${h.last.nonfinite}% NaN or Inf`),
    histogramChart(h, data.formats))));
}

function drawHarm() {
  const scoresOf = ({ ranking }) => ranking.map(([, score]) => Number(score.replace("inf", "Infinity")));
  $("#harm .panels")?.replaceChildren(...data.harm.map(({ stat, unit, ranking }) => {
    const { prefix, short } = shortened(ranking.map(([id]) => series[id].layer)), scores = scoresOf({ ranking });
    const alike = data.harm.filter((other) => other.unit === unit).flatMap(scoresOf);
    const most = alike.filter(Number.isFinite).reduce((a, b) => Math.max(a, b), 0);
    const width = (score) => clamp((100 * score) / most || 0, 0, 100);
    return html("div", {},
      html("h4", {}, stat, html("span", { class: "muted" }, ` ${ranking.length} layers${prefix && ` under ${prefix}`}`)),
      html("div", { class: "scroll" }, html("table", { class: "bars" }, ranking.map(([id], i) => html("tr", {},
        html("td", { class: "name" }, nameButton(series[id], (event) => goTo(event, series[id], stat), short[i])),
        html("td", { class: "bar" }, html("i", { style: `width: ${width(scores[i])}%` })),
        html("td", { class: "number" }, format(scores[i])))))));
  }));
}

const TABLE = [
  ...["layer", "tensor", "recipe"].map((name) => ({ name, key: name, of: (s) => s[name], rank: (s) => s[name], isText: true })),
  ...[...stats.values()].map((stat) => ({ name: stat.name, key: `stats.${stat.name}`, low: stat.low,
    of: (s) => stat[view.show](s.id), rank: (s) => stat.ranker()[view.show](s.id) })),
];

// The headings are made once, so that the one that was pressed keeps the focus.
function drawHeadings() {
  $("#tensors thead").append(html("tr", {}, TABLE.map(({ name, key, isText, low }) => {
    const onclick = () => act("table", () => {
      const isDescending = view.sort === key ? !view.descending : !isText && !low;
      Object.assign(view, { sort: key, descending: isDescending ? "yes" : "" });
      drawTable();
    });
    return html("th", { class: isText ? "" : "number" }, html("button", { onclick }, name));
  })));
}

function drawTable() {
  const by = TABLE.find((column) => column.key === view.sort);
  let rows = filtered("table", series);
  if (by) rows = sorted(rows, by.rank, by.isText ? byName : byValue(by.low), view.descending ? -1 : 1);
  document.querySelectorAll("#tensors th").forEach((cell, i) =>
    cell.setAttribute("aria-sort", TABLE[i] !== by ? "none" : view.descending ? "descending" : "ascending"));
  $("#tensors tbody").replaceChildren(...rows.slice(0, room.table).map((s) => html("tr", {},
    html("td", { class: "name" }, nameButton(s, (event) => goTo(event, s, by && !by.isText ? by.name : view.stat, view.show))),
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
  const section = each.closest("section").id, isTyped = each.matches("input");
  each[isTyped ? "oninput" : "onchange"] = () => act(section, () => {
    view[each.name] = each.value;
    SECTIONS[section]();
  }, isTyped ? each : null);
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
    [view.section, lastActor] = [link.hash.slice(1), null];
    if (address() !== location.href) history.pushState(null, "", address());
  };
}
[control("from").placeholder, control("to").placeholder] = [times[0], times.at(-1)];
$("#map").style.setProperty("--digits", `${times.at(-1)}`.length);
drawFindings();
drawHarm();
drawHeadings();
history.scrollRestoration = "manual";
restore();
onpopstate = restore;
onresize = DARK.onchange = drawLayers;
document.body.dataset.ready = "";
