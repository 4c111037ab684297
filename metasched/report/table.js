// Draws the totals and the table.

const PAGE_ROWS = 50;
const doublings = (speedup) => Math.abs(Math.log2(speedup ?? 1));
let variety; // what differs among all the rows, and so has to be shown
let opened = null; // the open row: its line, the line below it, and its Details

function surveyRows() {
  const [targets, timings, labels] = ["target", "timing", "label"].map((name) => distinct(data.rows, name));
  // The gauges reach as far as the data do, unless an outlier would flatten the rest.
  const gauge = Math.min(1.5, data.rows.reduce((most, row) => Math.max(most, doublings(versusVendor(row))), 0.25));
  variety = { targets, timings, labels, gauge };
}

const modelOf = (target) => target.replace(/^\w+: (NVIDIA )?| \([^()]*\)$/g, "");
// Only where the model alone would not tell two targets apart.
const variantOf = (target) =>
  variety.targets.some((other) => other !== target && modelOf(other) === modelOf(target)) ? target.match(/\(([^()]*)\)$/)[1] : "";
const shortTarget = (target) => [modelOf(target), variantOf(target)].filter(Boolean).join(", ");
const remark = (words) => words && html("small", "quiet", words);

function workloadCell(row) {
  const [, first, rest] = row.workload.match(/^([^ (]*)(.*)$/s);
  const name = row.dtype ? first.replaceAll("x", "×") : first; // a function keeps its spelling
  const where = variety.targets.length > 1 && remark(shortTarget(row.target));
  const button = html("button", "", html("b", "", name), html("span", "quiet", rest), where);
  return filled(button, { type: "button", "aria-expanded": row.key === view.open }, []);
}

function speedupCell({ speedup, result }) {
  if (speedup === null) return html("span", "quiet", result);
  const gauge = html("span", "gauge", stripe(Math.min(1, doublings(speedup) / variety.gauge) / 2));
  return html("span", speedup >= 1 ? "good" : "bad", gauge, html("b", "", ratio(speedup)));
}

const optional = (name, format) => (row) => (row[name] ? format(row[name], row) : html("span", "quiet", "–"));
const COLUMNS = [
  ["workload", "Workload", workloadCell],
  ["target", "Target", ({ target }) => filled(html("span", "", modelOf(target), remark(variantOf(target))), { title: target }, [])],
  ["space", "Space", optional("space", String)],
  ["trials", "Trials", (row) => whole(row.trials)],
  ["failures", "Failed", optional("failures", whole)],
  ["tflops", "TFLOPS", optional("tflops", (value) => figure(value, 3, 3))],
  ["seconds", "Time", optional("seconds", (value, row) => [duration(value), variety.timings.length > 1 && remark(row.timing)])],
  ["vendorSeconds", "Baseline", optional("vendorSeconds", (value, row) => [duration(value), variety.labels.length > 1 && remark(row.label)])],
  ["speedup", "Speed-up", speedupCell],
];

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
  const methods = distinct(raced, "timing");
  const timed = methods.length > 1 ? `over ${methods.length} timing methods` : methods[0];
  put(
    byId("tiles"),
    raced.length
      ? tile("Speed-up", ratio(mean), `geometric mean against ${vendors}, ${timed}`, mean >= 1 ? "good" : "bad")
      : tile("Speed-up", "–", "no race against a vendor"),
    tile("Faster than the vendor", whole(faster), `of ${whole(raced.length)} raced`),
    tile("Workloads", whole(rows.length), `on ${targets.length === 1 ? shortTarget(targets[0]) : counted(targets.length, "target")}`),
    tile("Trials", whole(total("trials")), `${total("failures") ? whole(total("failures")) : "none"} failed`),
  );
}

function drawFilters() {
  for (const id of ["target", "dtype", "timing"]) {
    const menu = byId(id);
    const { value } = menu; // it stays a choice even when its last row has gone
    const choices = distinct([...data.rows, { [id]: value }], id).sort(collator.compare);
    put(menu, menu.options[0].cloneNode(true), choices.map((choice) => new Option(choice, choice)));
    Object.assign(menu, { value, hidden: choices.length < 2 && !value });
  }
}

function drawHeadings() {
  for (const [index, [name, title]] of COLUMNS.entries()) {
    const heading = byId("table").tHead.rows[0].cells[index];
    put(heading.firstChild, name === "vendorSeconds" && variety.labels.length === 1 ? variety.labels[0] : title);
    heading.ariaSort = name !== view.sort ? null : view.descending ? "descending" : "ascending";
  }
  byId("table").classList.toggle("one-target", variety.targets.length < 2);
}

// A cell that spans hidden columns would add them back.
const shownColumns = () => [...byId("table").tHead.rows[0].cells].filter((cell) => cell.offsetWidth).length;

function lineOf(row) {
  const kept = [...byId("table").tBodies[0].rows].find((line) => line.dataset.key === row.key);
  const line = kept ?? filled(html("tr", "row", COLUMNS.map(([name]) => html("td", name))), { "data-key": row.key }, []);
  for (const [index, [, , cell]] of COLUMNS.entries()) put(line.cells[index], cell(row));
  line.onclick = () => toggle(line, row.key);
  return line;
}

function drawTable() {
  view.page = Math.max(0, Math.min(view.page, Math.ceil(view.rows.length / PAGE_ROWS) - 1));
  const start = view.page * PAGE_ROWS;
  const shown = view.rows.slice(start, start + PAGE_ROWS);
  const focused = document.activeElement.closest(".row");
  if (opened?.details.key !== view.open) opened = null;
  const lines = shown.flatMap((row) => {
    if (row.key !== view.open) return [lineOf(row)];
    const details = opened?.details ?? new Details(row.key);
    opened = { details, line: lineOf(row), below: opened?.below ?? html("tr", "details", html("td", "", details.holder)) };
    opened.below.firstChild.colSpan = shownColumns();
    details.update();
    return [opened.line, opened.below];
  });
  arrange(byId("table").tBodies[0], lines, [opened?.line, opened?.below]);
  focused?.querySelector("button").focus({ preventScroll: true });
  const paged = view.rows.length > PAGE_ROWS;
  const range = paged ? `${whole(start + 1)}–${whole(start + shown.length)} of ` : "";
  byId("count").textContent = shown.length ? range + counted(view.rows.length, "workload") : "No workload matches.";
  Object.assign(byId("previous"), { hidden: !paged, disabled: !start });
  Object.assign(byId("next"), { hidden: !paged, disabled: start + PAGE_ROWS >= view.rows.length });
}

function redraw() {
  surveyRows();
  byId("content").hidden = !data.rows.length;
  byId("empty").hidden = data.rows.length > 0 || jobsUnderWay;
  drawFilters();
  drawHeadings();
  drawTiles();
  drawTable();
  remember();
}

// In the browser's history, from which Back and a reload restore it.
function remember() {
  const { sort, descending, page, open } = view;
  const state = { view: { sort, descending, page }, filters: FILTERS.map((id) => byId(id).value) };
  const address = document.URL.split("#")[0] + (open && `#${open}`);
  if (address !== document.URL || JSON.stringify(state) !== JSON.stringify(history.state)) history.replaceState(state, "", address);
}

function keepingInView(node, change) {
  const top = node?.getBoundingClientRect().top;
  change();
  if (node?.isConnected) scrollBy(0, node.getBoundingClientRect().top - top);
}

const pageOf = (key) => Math.floor(view.rows.findIndex((row) => row.key === key) / PAGE_ROWS); // or -1

// For news from the server, which `change` takes in. What the reader is looking at stays where it is.
function redrawInPlace(change = () => {}) {
  const showing = opened?.line.isConnected;
  const inSight = showing && opened.below.getBoundingClientRect().bottom > 0 && opened.line.getBoundingClientRect().top < innerHeight;
  keepingInView(scrollY > 0 ? (inSight ? opened.line : byId("table")) : null, () => {
    change();
    select();
    if (showing && pageOf(view.open) >= 0) view.page = pageOf(view.open);
    redraw();
  });
}

function toggle(line, key) {
  view.open = view.open === key ? "" : key;
  say("notice", "");
  keepingInView(line, redraw);
}

function refresh() {
  view.page = 0;
  select();
  redraw();
}

function sortBy(name) {
  const textual = ["workload", "target", "space"].includes(name);
  Object.assign(view, { sort: name, descending: name === view.sort ? !view.descending : !textual });
  refresh();
}

function turnPage(step) {
  view.page += step;
  redraw();
  if (byId("filters").getBoundingClientRect().top < 0) byId("filters").scrollIntoView();
}
