// On a server's page: the jobs and the devices, and asking for what has changed.

const POLL_MILLISECONDS = 2000;
const SILENT_SECONDS = 150; // a running server reports its devices every minute
let jobsUnderWay = false;

const span = (seconds) =>
  seconds < 120 ? `${Math.round(seconds)} s` : seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
const headline = (state, ...words) => html("p", "", html("span", "", ...words), html("span", "state", state));

function progressOf({ progress, workloads, trials, time, elapsed }) {
  if (!progress) return [note("starting")];
  const words = [
    workloads > 1 && progress.workload,
    progress.phase,
    time ? counted(progress.trials, "trial") : `${whole(progress.trials)} of ${counted(trials, "trial")}`,
    progress.failures && `${whole(progress.failures)} failed`,
    progress.seconds && `best screened ${duration(progress.seconds)}`,
    time ? `${span(elapsed)} of ${span(time)}` : span(elapsed),
  ];
  const done = Math.min(1, time ? elapsed / time : progress.trials / trials);
  return [html("div", "progress", stripe(done)), note(words.filter(Boolean).join(" · "))];
}

function jobLine(job) {
  const what = job.workloads > 1 ? `${job.first} and ${whole(job.workloads - 1)} more` : job.first;
  return html(
    "div",
    `job ${job.state}`,
    headline(job.cancelling ? "cancelling" : job.state, html("b", "", `Job ${job.id} `), what, html("span", "quiet", ` on ${job.target}`)),
    job.state === "running" && progressOf(job),
    job.error && html("p", "note bad", job.error),
  );
}

function deviceLine({ host, name, target, job, unseen }) {
  const [kind, state] = unseen > SILENT_SECONDS ? ["silent", `silent for ${span(unseen)}`] : job ? ["busy", `job ${job}`] : ["", "idle"];
  return html("div", `device ${kind}`, headline(state, html("b", "", name), ` on ${host}`), note(target.replace(/^\w+: /, "")));
}

function drawActivity({ jobs, counts, devices }) {
  jobsUnderWay = counts.running + counts.queued > 0;
  byId("activity").hidden = false;
  put(byId("queue"), Object.entries(counts).filter(([, count]) => count).map(([state, count]) => `${whole(count)} ${state}`).join(" · "));
  put(byId("jobs"), jobs.length ? jobs.map(jobLine) : note("None waits or runs, and none has ended within a day."));
  put(byId("devices"), devices.length ? devices.map(deviceLine) : note("No server has offered one."));
}

async function poll() {
  try {
    const news = await fetched(`changes?${data.revision.map((part) => `since=${part}`).join("&")}`);
    const linkedWasAbsent = view.open && !rowsByKey.has(view.open);
    redrawInPlace(() => {
      Object.assign(data, { revision: news.revision, made: news.made });
      if (news.whole) rowsByKey.clear();
      takeRows(news.rows);
      drawActivity(news);
      drawOrigin();
      say("outage", "");
    });
    if (linkedWasAbsent && rowsByKey.has(view.open)) showLinked();
  } catch (error) {
    redrawInPlace(() => say("outage", `This page is as of ${moment(data.made)}: ${error.message}. It keeps trying.`));
  }
}

// A hidden tab asks nothing, since the server may be timing kernels on its CPU.
async function follow() {
  if (!document.hidden) await poll();
  setTimeout(follow, POLL_MILLISECONDS);
}
