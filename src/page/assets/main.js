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
  const sheet = sheets.find(({ run }) => run === chosenRun()) ?? sheets[0];
  const nothing = recorded ? h("p.quiet", {}, "This report holds no run.") : daemon.overview && welcome();
  const page = h("div", { id: "page" },
    masthead(),
    h("div.notices", {}, daemon.isGone && notice(silence())),
    h(daemon.isGone ? "main.stale" : "main", {},
      h("div.notices", {}, notices.map(notice)),
      runs.length > 1 ? runList(runs, sheet.run) : h("nav"),
      sheet ? sheetParts(sheet, view) : nothing,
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
  const box = event.type !== "pointerleave" && event.target.closest?.(".chart")?.getBoundingClientRect();
  const pointer = box ? event.clientX - box.left : null;
  if (pointer === view.pointer) return;
  view.pointer = pointer;
  draw();
}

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
