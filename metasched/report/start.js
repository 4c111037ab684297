// Sets the page up, and follows links to workloads.

function drawOrigin() {
  const parts = [data.database, data.only && `only targets that match “${data.only}”`, !data.details && "live", moment(data.made)];
  put(byId("origin"), parts.filter(Boolean).join(" · "));
}

function showLinked() {
  view.open = location.hash.slice(1);
  const row = rowsByKey.get(view.open);
  let notice = "";
  if (row && pageOf(row.key) < 0) {
    byId("filters").reset();
    select();
    notice = "The filters hid the linked workload, so they are cleared.";
  } else if (view.open && !row) {
    notice = `The linked workload is not in this report${data.only ? `, which holds only targets that match “${data.only}”` : ""}.`;
  }
  if (row) view.page = pageOf(row.key);
  say("notice", notice);
  redraw();
  (notice ? byId("notice") : opened?.line)?.scrollIntoView();
}

// The browser's own restoring of forms is off, since it comes after this script and fires no event.
function restore({ view: saved, filters }) {
  Object.assign(view, saved);
  for (const [index, id] of FILTERS.entries()) {
    byId(id).value = filters[index];
    if (byId(id).selectedIndex < 0) byId(id).value = ""; // that choice has gone
  }
}

function start() {
  takeRows(data.rows);
  drawOrigin();
  if (data.only) put(byId("empty"), html("h2", "", `Nothing is tuned on a target that matches “${data.only}”`));
  for (const [name, title] of COLUMNS) {
    const button = Object.assign(html("button", "", title), { type: "button", onclick: () => sortBy(name) });
    byId("table").tHead.rows[0].append(filled(html("th", name, button), { scope: "col" }, []));
  }
  Object.assign(byId("filters"), { oninput: refresh, onsubmit: () => false });
  byId("previous").onclick = () => turnPage(-1);
  byId("next").onclick = () => turnPage(1);
  byId("csv").onclick = saveCsv;
  onresize = () => opened?.below.firstChild.setAttribute("colspan", shownColumns());
  onhashchange = showLinked;
  drawFilters();
  if (history.state) restore(history.state);
  select();
  // After Back or a reload, an open row that the filters hid stays hidden.
  if (history.state && rowsByKey.has(location.hash.slice(1))) {
    view.open = location.hash.slice(1);
    redraw();
  } else showLinked();
  if (!data.details) follow();
}

start();
