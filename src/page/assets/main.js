// Keeps the page up to date. A file carries its overview; a daemon is asked for one again and again.

const REFRESH_MS = 1000;
const TIMEOUT_MS = 10000;
/** The page waits this many times as long as an answer took, so that a large one does not keep the daemon busy. */
const REST_FACTOR = 3;

const recorded = document.getElementById("recorded");
const daemon = { overview: recorded && JSON.parse(recorded.textContent), answered: null, isGone: false };
/** What the reader has chosen, and the chart's measures. */
const view = { scope: null, figure: null, chartWidth: 0, pointer: null };

function chosenRun() {
  return new URLSearchParams(location.hash.slice(1)).get("run");
}

/** A report may hold several runs of one name, and `n` counts them from 1. */
function chosenSheet(sheets) {
  if (chosenRun() == null) return sheets[0];
  const nth = new URLSearchParams(location.hash.slice(1)).get("n") ?? 1;
  return sheets.filter(({ run }) => run === chosenRun())[nth - 1];
}

function masthead() {
  const [tone, text] = recorded ? ["plain", "Report"] : daemon.isGone ? ["bad", "No answer"] : ["good", "Live"];
  return h("header.masthead", {},
    h("b", {}, "mfud"),
    h(`span.link.${tone}`, { role: "status" }, !recorded && h("i.light"), text),
    !recorded && [h("a", { href: "metrics" }, "Metrics"), h("a", { href: "api/v1/runs" }, "JSON")],
  );
}

function silence() {
  const age = daemon.answered ? `What you see is from ${clock(daemon.answered)}. ` : "";
  return { tone: "bad", title: "The daemon does not answer", text: `${age}This page keeps trying.` };
}

function draw() {
  const { runs = [], sheets = [], notices = [], devices } = daemon.overview ?? {};
  const sheet = chosenSheet(sheets);
  const isMissing = !sheet && daemon.overview && chosenRun() != null;
  const shown = recorded ? sheets.indexOf(sheet) : runs.findIndex(({ run }) => run === sheet?.run);
  const nothing = recorded ? h("p.quiet", {}, "This report holds no run.") : daemon.overview && welcome();
  const page = h("div", { id: "page" },
    masthead(),
    h("div.notices", {}, daemon.isGone && notice(silence())),
    h(daemon.isGone ? "main.stale" : "main", {},
      h("div.notices", {}, notices.map(notice)),
      runs.length > (sheet ? 1 : 0) ? runList(runs, shown) : h("nav"),
      sheet ? sheetParts(sheet, view) : isMissing ? missing(chosenRun(), Boolean(recorded)) : nothing,
      h("div.pair", {},
        sheet && table("ranks", "Ranks", sheet.ranks, view),
        devices && table("devices", "Devices", devices, view),
      ),
    ),
  );
  patch(document.getElementById("page"), page);
  const mfu = !daemon.isGone && sheet?.scopes[0].figures[0].value;
  document.title = [mfu, sheet?.run, "mfud"].filter(Boolean).join(" · ");

  const width = document.querySelector(".chart")?.clientWidth;
  if (width && width !== view.chartWidth) {
    view.chartWidth = width;
    draw();
  }
}

async function refresh() {
  const run = chosenRun();
  try {
    const query = new URLSearchParams(run == null ? {} : { run });
    const response = await fetch(`page/overview?${query}`, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!response.ok) throw new Error(response.statusText);
    const overview = await response.json();
    if (run !== chosenRun()) return;
    Object.assign(daemon, { overview, answered: Date.now() / 1000, isGone: false });
  } catch {
    daemon.isGone = true;
  }
}

async function keepRefreshing() {
  const began = performance.now();
  if (!document.hidden) await refresh();
  const rest = Math.min(REST_FACTOR * (performance.now() - began), TIMEOUT_MS);
  setTimeout(keepRefreshing, Math.max(REFRESH_MS, rest));
  draw();
}

function point(event) {
  // A finger leaves as soon as it is lifted, and what it tapped should stay.
  if (event.type === "pointerleave" && event.pointerType === "touch") return;
  const box = event.type !== "pointerleave" && event.target.closest?.(".chart")?.getBoundingClientRect();
  const pointer = box ? event.clientX - box.left : null;
  if (pointer === view.pointer) return;
  view.pointer = pointer;
  draw();
}

function stepThroughChart(event) {
  if (!event.target.matches?.(".chart")) return;
  const pointer = pointerAfterKey(shownScope(chosenSheet(daemon.overview.sheets), view), view, event.key);
  if (pointer === undefined) return;
  event.preventDefault();
  view.pointer = pointer;
  draw();
}

addEventListener("keydown", stepThroughChart);
addEventListener("click", (event) => {
  const { key, value } = event.target.closest("button")?.dataset ?? {};
  if (!key) return;
  view[key] = value;
  draw();
});
for (const type of ["pointermove", "pointerdown", "pointerleave"]) document.documentElement.addEventListener(type, point);
addEventListener("resize", draw);
addEventListener("hashchange", () => (recorded ? draw() : refresh().then(draw)));

if (recorded) draw();
else keepRefreshing();
