// The rows as data: what follows from their numbers, how they are filtered and sorted, and their CSV.

const rowsByKey = new Map();
const FILTERS = ["search", "target", "dtype", "timing", "result"];
const view = { sort: "speedup", descending: true, page: 0, open: "", rows: [] };

// A TIR function races its own unscheduled form, which would flatter the totals.
const versusVendor = (row) => (row.library ? row.speedup : null);
const RESULTS = {
  "": () => true,
  faster: (row) => versusVendor(row) >= 1,
  slower: (row) => (versusVendor(row) ?? 1) < 1,
  failures: (row) => row.failures > 0,
};

const searchable = (text) => text.toLowerCase().replaceAll("×", "x");
const distinct = (rows, name) => [...new Set(rows.map((row) => row[name]).filter(Boolean))];
// What changes in a row when more is tuned.
const sent = (row) => JSON.stringify([row.trials, row.failures, row.unverified, row.record, row.seconds, row.vendorSeconds, row.provisional]);

function outcome({ speedup, provisional, seconds, unverified }) {
  if (speedup) return "raced";
  return provisional ? "provisional" : seconds ? "no baseline" : unverified ? "unverified" : "no kernel";
}

// Adds these rows, or puts them in the place of their older selves.
function takeRows(rows) {
  for (const row of rows) {
    row.tflops = row.seconds && row.flops ? row.flops / row.seconds / 1e12 : null;
    row.speedup = row.seconds && row.vendorSeconds ? row.vendorSeconds / row.seconds : null;
    row.result = outcome(row);
    row.words = searchable([row.workload, row.dtype, row.target, row.space].join(" "));
    rowsByKey.set(row.key, row);
  }
  data.rows = [...rowsByKey.values()];
}

// A word matches from the start of a name or a size, and numbers match whole: f16 is not bf16, nor 64 640.
function wordPattern(word) {
  const start = /^\d/.test(word) ? "(?<![a-wyz\\d])" : /^(?!x\d)[a-z]/.test(word) ? "(?<![a-z\\d])" : "";
  return new RegExp(start + word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + (/\d$/.test(word) ? "(?!\\d)" : ""));
}

const collator = new Intl.Collator("en", { numeric: true });

// Rows without a value come last in both directions.
function compare(first, second) {
  const [a, b] = [first[view.sort], second[view.sort]];
  if (a === null || b === null) return (a === null) - (b === null);
  return (typeof a === "string" ? collator.compare(a, b) : a - b) * (view.descending ? -1 : 1);
}

function select() {
  const patterns = searchable(byId("search").value).split(/\s+/).map(wordPattern);
  const chosen = ["target", "dtype", "timing"].map((name) => [name, byId(name).value]).filter(([, value]) => value);
  const result = byId("result").value;
  view.rows = data.rows
    .filter((row) => chosen.every(([name, value]) => row[name] === value) && patterns.every((each) => each.test(row.words)))
    .filter(RESULTS[result] ?? ((row) => row.result === result))
    .sort(compare);
}

function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  // A spreadsheet would run it as a formula.
  const inert = /^(\s*[=+\-@]|[\t\r\n])/.test(value) ? `'${value}` : value;
  return `"${inert.replaceAll('"', '""')}"`;
}

function saveCsv() {
  const names = ["workload", "target", "space", "trials", "failures", "tflops", "seconds", "vendor", "vendorSeconds", "speedup", "result", "timing", "label"];
  const header = names.map((name) => name.replace("Seconds", "_seconds").replace("label", "baseline"));
  const lines = [header, ...view.rows.map((row) => names.map((name) => csvCell(row[name])))];
  const file = new Blob(["\ufeff", ...lines.map((cells) => `${cells.join(",")}\r\n`)], { type: "text/csv" });
  Object.assign(html("a"), { href: URL.createObjectURL(file), download: "metasched.csv" }).click();
}
