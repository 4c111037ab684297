// What opens under a workload's row.

const MOST_NEIGHBOURS = 200;
const ALIKE = ["target", "dtype", "timing", "provisional"]; // what rows on one roofline share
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

// The baseline is not drawn: its only stored time is from the race, which screening times cannot be set against.
function searchPanel(details) {
  const title = "Best time against trials";
  if (!details.steps.length) return panel("search", title, note("No kernel has passed its checks."));
  const [number, seconds] = details.steps.at(-1);
  return panel(
    "search",
    title,
    legend(["ours", "best so far"], ["", "trials"]),
    fitted((width) => searchChart(width, details)),
    note(
      `Trial ${whole(number)} of ${whole(details.trials)} screened fastest, at ${duration(seconds)} ${details.timing}. `,
      "Screening is brief, so only the race compares with the baseline.",
      details.unlike > 0 && ` Left out: ${counted(details.unlike, "trial")} timed by another method.`,
    ),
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
  if (!plottable(row)) return panel("roofline", "Roofline", note("There is no rate to plot."));
  const alike = data.rows.filter((each) => each.key !== row.key && plottable(each) && ALIKE.every((name) => each[name] === row[name]));
  const others = alike.filter((_, index) => index % Math.ceil(alike.length / MOST_NEIGHBOURS) === 0);
  return panel(
    "roofline",
    "Roofline",
    legend(["ours", "this kernel"], ["", others.length ? "others of this dtype, timed alike" : null], ["library", row.vendor]),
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

function figures(titles, lines) {
  const line = (tag, cells) => html("tr", "", cells.map((cell) => html(tag, "", cell)));
  return html("table", "figures", html("thead", "", line("th", titles)), html("tbody", "", lines.map((cells) => line("td", cells))));
}

// Each method of timing has a column of its own, and the bars are those of the first.
function racePanel({ race, winner }) {
  if (!race?.entries.length) return panel("race", "Latest race", note("None has been run, so any time here is a screening time."));
  const { entries, timing, method } = race;
  const second = timing !== "back to back" && entries.some((entry) => entry.backToBack);
  const kind = (entry) => (entry.name ? "library" : entry.id === winner?.id ? "winner" : "");
  const lines = entries.map((entry) => [
    bar(kind(entry), entry.name ?? `record ${entry.id}`, "", entry.seconds / entries.at(-1).seconds),
    duration(entry.seconds),
    ...(second ? [html("span", "quiet", entry.backToBack ? duration(entry.backToBack) : "–")] : []),
  ]);
  const title = race.byM.length ? `Latest race, at M = ${whole(race.byM.at(-1)[0])}` : "Latest race";
  return panel("race", title, figures(["", timing, ...(second ? ["back to back"] : [])], lines), note(method));
}

function byMPanel(row, { race }) {
  const lines = race.byM.map(([m, ours, theirs]) => [
    whole(m),
    ...[ours, theirs].map((seconds) => (seconds ? duration(seconds) : "–")),
    ours && theirs ? html("b", theirs >= ours ? "good" : "bad", ratio(theirs / ours)) : "–",
  ]);
  const table = figures(["M", "Fastest kernel", row.label, "Speed-up"], lines);
  return panel("whole by-m", "Times by M", table, note(`From the same race, timed ${race.timing}.`));
}

function failuresPanel({ failures, trials }) {
  const causes = failures.flatMap(({ status, count, messages }) => [
    bar("failure", CAUSES.get(status) ?? status, `${whole(count)} of ${whole(trials)}`, count / trials),
    ...messages.map(([text, times]) => note(`${whole(times)}× `, html("code", "", text))),
  ]);
  return panel("whole causes", "Failures by cause", causes.length ? causes : note(`None in ${counted(trials, "trial")}.`));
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

// The details of one row. It lasts while the row is open, and redraws only the panels whose data have changed.
class Details {
  holder = html("div", "panels");
  #drawn = new Map(); // by panel: its data as text, and its node
  #faults = {};
  #details; #extras; #askedFor; #loading;

  constructor(key) {
    this.key = key;
    this.#details = this.#extras = data.details?.[key];
  }

  // Called whenever the table is drawn. It asks the server only if the row has changed.
  update() {
    const state = sent(rowsByKey.get(this.key));
    if (!data.details && !this.#loading && state !== this.#askedFor) this.#load(state);
    else this.#draw();
  }

  async #load(state) {
    [this.#loading, this.#askedFor] = [true, state];
    this.#draw();
    const details = await this.#attempt("details", this.key);
    this.#loading = false;
    if (details) {
      // The row comes with them, so that both are of one moment.
      [this.#details, this.#askedFor] = [details, sent(details.row)];
      takeRows([details.row]);
    }
    redrawInPlace();
    if (details && this.#extras?.record !== details.row.record) this.#loadExtras(details.row.record);
  }

  async #loadExtras(record) {
    this.#extras = { record, roof: this.#extras?.roof };
    this.#draw();
    const extras = await this.#attempt("extras", `${this.key}/extras${record ? `?record=${record}` : ""}`);
    if (this.#extras.record !== record) return; // another kernel has won meanwhile
    Object.assign(this.#extras, extras);
    this.#draw();
  }

  async #attempt(part, path) {
    this.#faults[part] = null;
    try {
      return await fetched(path);
    } catch (error) {
      this.#faults[part] = error.message;
    }
  }

  #fault(part, opening) {
    const again = () => (part === "details" ? this.#load(this.#askedFor) : this.#loadExtras(this.#extras.record));
    const button = Object.assign(html("button", "again", "Try again"), { type: "button", onclick: again });
    return html("p", "note whole bad", `${opening}: ${this.#faults[part]}. `, button);
  }

  #draw() {
    const [details, faults, nodes] = [this.#details, this.#faults, []];
    const row = details?.row ?? rowsByKey.get(this.key);
    const { roof, source } = this.#extras ?? {};
    const add = (name, shown, draw) => {
      const text = JSON.stringify(shown);
      if (this.#drawn.get(name)?.[0] !== text) this.#drawn.set(name, [text, draw()]);
      nodes.push(this.#drawn.get(name)[1]);
    };
    const awaited = (classes, title, words) => () =>
      panel(classes, title, faults.extras ? this.#fault("extras", "This cannot be loaded") : note(words));
    if (faults.details) add("fault", faults.details, () => this.#fault("details", details ? "These are out of date" : "This cannot be loaded"));
    else if (!details) add("loading", true, () => html("p", "note whole", "Loading…"));
    if (details) {
      const { winner, race, failures, trials } = details;
      add("search", [trials, details.steps, details.dots], () => searchPanel(details));
      if (roof) add("roofline", [roof, row.seconds, row.vendorSeconds], () => rooflinePanel(row, roof));
      else add("roofline", [faults.extras], awaited("", "Roofline", "Finding the peaks…"));
      add("winner", [winner, row.unverified], () => winnerPanel(row, details));
      add("race", [race, winner?.id], () => racePanel(details));
      if (race?.byM.length) add("byM", race, () => byMPanel(row, details));
      add("failures", [failures, trials], () => failuresPanel(details));
      if (winner && source) add("source", [winner.id, source.absent], () => sourcePanel(winner, source));
      else if (winner) add("source", [faults.extras], awaited("whole", "Source", "Generating it…"));
    }
    arrange(this.holder, nodes);
  }
}
