// What opens under a workload's row.

const MOST_NEIGHBOURS = 200;
const CAUSES = new Map([
  ["build_error", "Did not compile"],
  ["wrong_result", "Wrong result"],
  ["timeout", "Timed out"],
  ["run_error", "Device fault"],
  ["crash", "Crashed"],
]);

const note = (...words) => html("p", "note", ...words);
const panel = (classes, title, ...children) => html("section", `card ${classes}`, html("h3", "", title), ...children);
const legend = (...items) => html("ul", "legend", items.map(([kind, name]) => name && html("li", kind, name)));

function bar(kind, name, value, fraction) {
  return html("div", `bar ${kind}`, html("p", "", html("span", "", name), html("span", "", value)), stripe(fraction));
}

function searchPanel(row, details) {
  const title = "Best time against trials";
  if (!details.steps.length) return panel("half search", title, note("No kernel has passed its checks."));
  const [number, seconds] = details.steps.at(-1);
  return panel(
    "half search",
    title,
    legend(["ours", "best so far"], ["", "trials"], ["library", row.vendor]),
    fitted((width) => searchChart(width, row, details)),
    note(`Trial ${whole(number)} of ${whole(details.trials)} screened fastest, at ${duration(seconds)}.`),
  );
}

function roofText(row, roof) {
  if (roof.absent) return roof.absent;
  const [computing, moving] = [row.flops / roof.flops, row.bytes / roof.bytes];
  const share = Math.max(computing, moving) / row.seconds;
  const peaks = `${figure(roof.flops / 1e12)} TFLOPS and ${figure(roof.bytes / 1e9)} GB/s, ${roof.origin}`;
  const above = share > 1 && moving > computing ? " Operands that stay in a cache can pass it." : "";
  return `${Math.round(100 * share)}% of the ${computing > moving ? "compute" : "memory"} roof (${peaks}).${above}`;
}

function rooflinePanel(row, roof) {
  if (!plottable(row)) return panel("half roofline", "Roofline", note("There is no rate to plot."));
  const alike = data.rows.filter((each) => each !== row && each.target === row.target && each.dtype === row.dtype && plottable(each));
  const others = alike.filter((_, index) => index % Math.ceil(alike.length / MOST_NEIGHBOURS) === 0);
  return panel(
    "half roofline",
    "Roofline",
    legend(["ours", "this kernel"], ["", others.length ? "others of this dtype" : null], ["library", row.vendor]),
    fitted((width) => rooflineChart(width, row, roof, others)),
    note(roofText(row, roof)),
  );
}

function winnerPanel(row, { winner }) {
  if (!winner) {
    const waiting = `${counted(row.unverified, "imported trial")} must be checked on this target first.`;
    return panel("winner", "Winner", note(row.unverified ? waiting : "There is none. Try more trials."));
  }
  return panel(
    "winner",
    "Winner",
    html("p", "", html("b", "", winner.space), html("span", "quiet", ` · record ${winner.id}`)),
    html("ul", "chips", winner.decisions.map(([name, value]) => html("li", "", `${name} `, html("b", "", String(value))))),
    note(`Found by ${winner.strategy}, ${moment(winner.stored)}, on ${row.target}.`),
  );
}

function racePanel({ race, winner }) {
  const kind = (entry) => (entry.name ? "library" : entry.id === winner?.id ? "winner" : "");
  const bars = race.map((entry) =>
    bar(kind(entry), entry.name ?? `record ${entry.id}`, duration(entry.seconds), entry.seconds / race.at(-1).seconds),
  );
  const ending = bars.length ? winner?.method : "None has been run, so any time here is a screening time.";
  return panel("race", "Latest race", bars, ending && note(ending));
}

function failuresPanel({ failures, trials }) {
  const causes = failures.flatMap(({ status, count, messages }) => [
    bar("failure", CAUSES.get(status) ?? status, `${whole(count)} of ${whole(trials)}`, count / trials),
    ...messages.map(([text, times]) => note(`${whole(times)}× `, html("code", "", text))),
  ]);
  return panel("causes", "Failures by cause", causes.length ? causes : note(`None in ${counted(trials, "trial")}.`));
}

function sourcePanel(winner, source) {
  const command = () => html("code", "", `metasched db show ${winner.id}`);
  if (source.absent) return panel("whole source", "Source", note(`Not shown: ${source.absent}. `, command(), " prints it."));
  const size = `${source.language}, ${counted(source.text.split("\n").length, "line")}`;
  return html(
    "details",
    "card whole source",
    html("summary", "", "Source ", html("span", "note", size)),
    filled(html("pre", "", source.text), { tabindex: 0 }, []),
    source.cut && note("This is its beginning. ", command(), " prints it all."),
  );
}

async function fetched(path) {
  // Not relative to the document, whose address may hold a password, which fetch refuses.
  const response = await fetch(new URL(`report/${path}`, location.origin + location.pathname));
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return response.json();
}

async function showDetails(holder, row) {
  const show = (details, roofline, source) =>
    holder.replaceChildren(
      searchPanel(row, details), roofline, winnerPanel(row, details), racePanel(details), failuresPanel(details),
      ...(details.winner ? [source] : []),
    );
  let details = data.details?.[row.key];
  if (!details) {
    try {
      holder.replaceChildren(html("p", "note whole", "Loading…"));
      details = await fetched(row.key);
      show(details, panel("half", "Roofline", note("Finding the peaks…")), panel("whole", "Source", note("Generating it…")));
      Object.assign(details, await fetched(`${row.key}/extras${details.winner ? `?record=${details.winner.id}` : ""}`));
    } catch (error) {
      return holder.replaceChildren(html("p", "note whole bad", `This cannot be loaded: ${error.message}.`));
    }
  }
  show(details, rooflinePanel(row, details.roof), details.winner && sourcePanel(details.winner, details.source));
}
