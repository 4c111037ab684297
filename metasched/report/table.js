// The totals and the table: filtering, sorting, pages and CSV.

const PAGE_ROWS = 50;
// A TIR function races its own unscheduled form, which would flatter the totals.
const versusVendor = (row) => (row.dtype ? row.speedup : null);
const RESULTS = {
  "": () => true,
  faster: (row) => versusVendor(row) >= 1,
  slower: (row) => (versusVendor(row) ?? 1) < 1,
  failures: (row) => row.failures > 0,
};

const searchable = (text) => text.toLowerCase().replaceAll("×", "x");
for (const row of data.rows) {
  row.tflops = row.seconds && row.flops ? row.flops / row.seconds / 1e12 : null;
  row.speedup = row.seconds && row.vendorSeconds ? row.vendorSeconds / row.seconds : null;
  row.words = searchable([row.workload, row.dtype, row.target, row.space].join(" "));
}

// The gauges reach as far as the data do, unless an outlier would flatten the rest.
const doublings = (speedup) => Math.abs(Math.log2(speedup ?? 1));
const GAUGE_DOUBLINGS = Math.min(1.5, data.rows.reduce((most, row) => Math.max(most, doublings(versusVendor(row))), 0.25));

const distinct = (rows, name) => [...new Set(rows.map((row) => row[name]).filter(Boolean))];
const shortTarget = (target) => target.replace(/^\w+: (NVIDIA )?| \(sm_\w+\)$/g, "");
const severalTargets = distinct(data.rows, "target").length > 1;
const view = { sort: "speedup", descending: true, page: 0, open: location.hash.slice(1), rows: [] };

function workloadCell(row) {
  const [, first, rest] = row.workload.match(/^([^ (]*)(.*)$/s);
  const name = row.dtype ? first.replaceAll("x", "×") : first; // a function keeps its spelling
  const where = severalTargets && html("small", "quiet", shortTarget(row.target));
  const button = html("button", "", html("b", "", name), html("span", "quiet", rest), where);
  return filled(button, { type: "button", "aria-expanded": false }, []);
}

function speedupCell({ speedup, provisional, seconds, unverified }) {
  if (speedup === null) {
    return html("span", "quiet", provisional ? "provisional" : seconds ? "no baseline" : unverified ? "unverified" : "no kernel");
  }
  const gauge = html("span", "gauge", stripe(Math.min(1, doublings(speedup) / GAUGE_DOUBLINGS) / 2));
  return html("span", speedup >= 1 ? "good" : "bad", gauge, html("b", "", ratio(speedup)));
}

const optional = (name, format) => (row) => (row[name] ? format(row[name]) : html("span", "quiet", "–"));
const COLUMNS = [
  ["workload", "Workload", workloadCell],
  ["target", "Target", (row) => filled(html("span", "", shortTarget(row.target)), { title: row.target }, [])],
  ["space", "Space", optional("space", String)],
  ["trials", "Trials", (row) => whole(row.trials)],
  ["failures", "Failed", optional("failures", whole)],
  ["tflops", "TFLOPS", optional("tflops", (value) => figure(value, 3, 3))],
  ["seconds", "Time", optional("seconds", duration)],
  ["vendorSeconds", "Vendor", optional("vendorSeconds", duration)],
  ["speedup", "Speed-up", speedupCell],
].filter(([name]) => name !== "target" || severalTargets);

const collator = new Intl.Collator("en", { numeric: true });

// Rows without a value come last in both directions.
function compare(first, second) {
  const [a, b] = [first[view.sort], second[view.sort]];
  if (a === null || b === null) return (a === null) - (b === null);
  return (typeof a === "string" ? collator.compare(a, b) : a - b) * (view.descending ? -1 : 1);
}

function select() {
  const words = searchable(byId("search").value).split(/\s+/);
  const [target, dtype, result] = ["target", "dtype", "result"].map((id) => byId(id).value);
  view.page = 0;
  view.rows = data.rows
    .filter((row) => words.every((word) => row.words.includes(word)) && RESULTS[result](row))
    .filter((row) => (!target || row.target === target) && (!dtype || row.dtype === dtype))
    .sort(compare);
}

function drawTiles() {
  const { rows } = view;
  const total = (name) => rows.reduce((sum, row) => sum + row[name], 0);
  const raced = rows.filter(versusVendor);
  const mean = Math.exp(raced.reduce((sum, row) => sum + Math.log(row.speedup), 0) / raced.length);
  const targets = distinct(rows, "target");
  const vendors = [...new Set(distinct(raced, "vendor").map((name) => name.split(/[ ,]/)[0]))].join(", ");
  const tile = (name, value, remark, mood) =>
    html("div", "card", html("dt", "", name), html("dd", mood, value), html("dd", "", remark));
  const faster = raced.filter(RESULTS.faster).length;
  byId("tiles").replaceChildren(
    raced.length
      ? tile("Speed-up", ratio(mean), `geometric mean against ${vendors}`, mean >= 1 ? "good" : "bad")
      : tile("Speed-up", "–", "no race against a vendor"),
    tile("Faster than the vendor", whole(faster), `of ${whole(raced.length)} raced`),
    tile("Workloads", whole(rows.length), `on ${targets.length === 1 ? shortTarget(targets[0]) : counted(targets.length, "target")}`),
    tile("Trials", whole(total("trials")), `${total("failures") ? whole(total("failures")) : "none"} failed`),
  );
}

// A cell that spans hidden columns would add them back.
const shownColumns = () => [...byId("table").tHead.rows[0].cells].filter((cell) => cell.offsetWidth).length;

function expand(line, row) {
  const holder = html("div", "panels");
  line.after(html("tr", "details", filled(html("td", "", holder), { colspan: shownColumns() }, [])));
  line.querySelector("button").ariaExpanded = true;
  showDetails(holder, row);
}

function toggle(line, row) {
  const top = line.getBoundingClientRect().top;
  document.querySelector(".details")?.remove();
  document.querySelector("[aria-expanded=true]")?.setAttribute("aria-expanded", false);
  view.open = view.open === row.key ? "" : row.key;
  if (view.open) expand(line, row);
  scrollBy(0, line.getBoundingClientRect().top - top);
  history.replaceState(null, "", `${document.URL.split("#")[0]}#${view.open}`);
}

function drawTable() {
  const [table, start] = [byId("table"), view.page * PAGE_ROWS];
  const shown = view.rows.slice(start, start + PAGE_ROWS);
  for (const [index, [name]] of COLUMNS.entries()) {
    table.tHead.rows[0].cells[index].ariaSort = name !== view.sort ? null : view.descending ? "descending" : "ascending";
  }
  table.tBodies[0].replaceChildren();
  for (const row of shown) {
    const line = html("tr", "row", COLUMNS.map(([name, , cell]) => html("td", name, cell(row))));
    line.onclick = () => toggle(line, row);
    table.tBodies[0].append(line);
    if (row.key === view.open) expand(line, row);
  }
  const paged = view.rows.length > PAGE_ROWS;
  const range = paged ? `${whole(start + 1)}–${whole(start + shown.length)} of ` : "";
  byId("count").textContent = shown.length ? range + counted(view.rows.length, "workload") : "No workload matches.";
  Object.assign(byId("previous"), { hidden: !paged, disabled: !start });
  Object.assign(byId("next"), { hidden: !paged, disabled: start + PAGE_ROWS >= view.rows.length });
}

function refresh() {
  select();
  drawTiles();
  drawTable();
}

function sortBy(name) {
  const textual = ["workload", "target", "space"].includes(name);
  Object.assign(view, { sort: name, descending: name === view.sort ? !view.descending : !textual });
  refresh();
}

function turnPage(step) {
  view.page += step;
  drawTable();
  if (byId("filters").getBoundingClientRect().top < 0) byId("filters").scrollIntoView();
}

function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  // A spreadsheet would run it as a formula.
  const inert = /^(\s*[=+\-@]|[\t\r\n])/.test(value) ? `'${value}` : value;
  return `"${inert.replaceAll('"', '""')}"`;
}

function saveCsv() {
  const names = ["workload", "target", "space", "trials", "failures", "tflops", "seconds", "vendor", "vendorSeconds", "speedup"];
  const header = names.map((name) => name.replace("Seconds", "_seconds"));
  const lines = [header, ...view.rows.map((row) => names.map((name) => csvCell(row[name])))];
  const file = new Blob(["\ufeff", ...lines.map((cells) => `${cells.join(",")}\r\n`)], { type: "text/csv" });
  Object.assign(html("a"), { href: URL.createObjectURL(file), download: "metasched.csv" }).click();
}

function showLinked() {
  view.open = location.hash.slice(1);
  view.page = Math.floor(Math.max(0, view.rows.findIndex((row) => row.key === view.open)) / PAGE_ROWS);
  drawTable();
  document.querySelector(".details")?.previousSibling.scrollIntoView();
}

function start() {
  byId("origin").textContent = [data.database, data.details ? "" : "live", moment(data.made)].filter(Boolean).join(" · ");
  byId(data.rows.length ? "content" : "empty").hidden = false;
  for (const id of ["target", "dtype"]) {
    const choices = distinct(data.rows, id).sort(collator.compare);
    byId(id).append(...choices.map((choice) => new Option(choice, choice)));
    byId(id).hidden = choices.length < 2;
  }
  for (const [name, title] of COLUMNS) {
    const button = Object.assign(html("button", "", title), { type: "button", onclick: () => sortBy(name) });
    byId("table").tHead.rows[0].append(filled(html("th", name, button), { scope: "col" }, []));
  }
  byId("filters").oninput = refresh;
  byId("previous").onclick = () => turnPage(-1);
  byId("next").onclick = () => turnPage(1);
  byId("csv").onclick = saveCsv;
  onresize = () => document.querySelector(".details > td")?.setAttribute("colspan", shownColumns());
  onhashchange = showLinked;
  select();
  drawTiles();
  showLinked();
}

start();
