// What charts.py embeds, unpacked. A moment is a logged step, and a column is `data.width` moments.
const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent), NOT_LOGGED = 0x7fc00001;

async function unpacked(text, Type) {
  const deflated = atob(text), packed = new Uint8Array(deflated.length);
  for (let i = 0; i < packed.length; i++) packed[i] = deflated.charCodeAt(i);
  const stream = new Response(packed).body.pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const size = Type.BYTES_PER_ELEMENT, count = planes.length / size, bytes = new Uint8Array(planes.length);
  for (let plane = 0; plane < size; plane++) {
    for (let i = 0; i < count; i++) bytes[i * size + plane] = planes[plane * count + i];
  }
  return new Type(bytes.buffer);
}

async function cellReader(text) {
  const words = await unpacked(text, Uint32Array), values = new Float32Array(words.buffer);
  return (i) => (words[i] === NOT_LOGGED ? null : values[i]);
}

const times = await unpacked(data.times, Float64Array);
const COLUMNS = Array.from({ length: Math.ceil(times.length / data.width) }, (_, column) => column);
const firstMoment = (column) => column * data.width;
const lastMoment = (column) => Math.min((column + 1) * data.width, times.length) - 1;
const columnOf = (moment) => Math.floor(moment / data.width);
const when = (moment) => (moment < data.steps ? `step ${times[moment]}` : `call ${moment - data.steps}`);

const ALL = "all"; // in place of a kind of tensor

async function statistic({ name, low, by, cells, offsets, last }) {
  const cell = await cellReader(cells), offset = await unpacked(offsets, Uint32Array), worsts = new Map();
  const value = (id, column) => cell(id * COLUMNS.length + column), ranker = () => stats.get(by);
  const isWorse = (a, b) => a !== null && (b === null || (Number.isNaN(a) ? !Number.isNaN(b) : low ? a < b : a > b));
  // The column of a tensor's worst value, or undefined if none of these has one.
  function worstColumn(id, columns) {
    const rank = ranker().value;
    let found, worst = null;
    for (const column of columns) {
      if (value(id, column) === null) continue;
      if (found === undefined || isWorse(rank(id, column), worst)) [found, worst] = [column, rank(id, column)];
    }
    return found;
  }
  const worstOf = (id, columns) => ((column) => (column === undefined ? null : value(id, column)))(worstColumn(id, columns));
  return {
    name, low, value, ranker, isWorse, worstColumn, worstOf,
    last: await cellReader(last),
    worst: (id) => (worsts.has(id) ? worsts : worsts.set(id, worstOf(id, COLUMNS))).get(id),
    lastColumn: (id, columns) => columns.findLast((column) => value(id, column) !== null),
    point: (id, column) =>
      ({ column, moment: firstMoment(column) + (offset[id * COLUMNS.length + column] ?? 0), value: value(id, column) }),
  };
}

const stats = new Map((await Promise.all(data.stats.map(statistic))).map((stat) => [stat.name, stat]));
// `flagged` is the moment from which a finding names the tensor, or null.
const series = data.series.map(([layer, tensor, recipe, flagged], id) => ({ id, layer, tensor, recipe, flagged }));

// The names without the folders that all of them start with, and those folders.
function shortened(names) {
  const folders = (names[0] ?? "").split("/").slice(0, -1);
  while (folders.length && !names.every((name) => name.startsWith(`${folders.join("/")}/`))) folders.pop();
  const prefix = names.length > 1 ? folders.map((folder) => `${folder}/`).join("") : "";
  return { prefix, short: names.map((name) => name.slice(prefix.length)) };
}

// A test of a layer's name: it holds each word, or it is what stands in quotes.
function matcher(text) {
  const exact = /^["“”](.*)["“”]$/s.exec(text.trim())?.[1], words = text.toLowerCase().replace(/^\s*["“”]/, "").split(/\s+/);
  return (name) => (exact === undefined ? words.every((word) => name.toLowerCase().includes(word)) : name === exact);
}
const byName = new Intl.Collator("en", { numeric: true }).compare;
const byValue = (isWorseLow) => {
  const key = (x) => (Number.isNaN(x) ? (isWorseLow ? -Infinity : Infinity) : x); // NaN is the worst of all.
  return (a, b) => (key(a) > key(b)) - (key(a) < key(b));
};
const sorted = (rows, of, compare, sign) => // What was not logged comes last.
  rows.map((s) => [of(s), s]).sort(([a], [b]) => (a === null) - (b === null) || sign * compare(a, b)).map(([, s]) => s);
