// The parts of the page. Each is a function of the overview and of what the reader has chosen.

const REGRESSIONS_LISTED = 4;
const TRAINING_LOOP = `import mfud

tracker = mfud.Tracker(model.config, run="my-run")
for batch in tracker.iterate(loader):
    tracker.add(batch)
    ...
    tracker.step()`;

/** A button that sets `view[key]` to `value`. */
function choice(selector, key, value, isChosen, ...children) {
  return h(selector, { "data-key": key, "data-value": value, "aria-pressed": isChosen }, children);
}

/** A button that shows all of a long list, or a few again. */
function expander(key, view, count) {
  const isOpen = Boolean(view[key]);
  return choice("button.more", key, isOpen ? "" : "all", null, isOpen ? "Show fewer" : `Show all ${number(count)}`);
}

function card(name, title, caption, ...children) {
  return h(`section.card.${name}`, {}, h("header", {}, h("h2", {}, title), h("span.caption", {}, caption)), children);
}

function notice({ tone, title, text }) {
  return h(`p.notice.${tone}`, {}, h("b", {}, title), " ", h("span", {}, prose(text)));
}

/** `shown` is a place in `runs`. */
function runList(runs, shown) {
  const link = ({ run, tone, mfu, remark }, at) => {
    const n = runs.slice(0, at + 1).filter((other) => other.run === run).length;
    const href = `#${new URLSearchParams(n > 1 ? { run, n } : { run })}`;
    return h(`a.${tone}`, { href, title: run, "aria-current": at === shown ? "page" : null },
      h("bdi", {}, n > 1 ? `${run} (${n})` : run),
      h("b", {}, mfu ?? "–"),
      h("small", {}, h("i.light"), remark),
    );
  };
  return h("nav.runs", { "aria-label": "Runs" }, runs.map(link));
}

function missing(run, isRecorded) {
  const why = isRecorded ? "This report holds no such run." : "It has not begun, has ended a while ago, or is on another node.";
  return h("section.card.welcome", {},
    h("h1", {}, "The run ", h("bdi", {}, run), " is not here"),
    h("p", {}, why, " ", h("a", { href: "#" }, "Show what is here")),
  );
}

function shownScope({ scopes }, view) {
  return scopes.find(({ name }) => name === view.scope) ?? scopes[0];
}

function heading(sheet, scope) {
  return h("div.heading", {},
    h("div", {},
      h("h1", {}, h("bdi", {}, sheet.run)),
      sheet.simulated && h("span.badge.simulated", { title: "No real job stands behind these figures" }, "Simulated"),
      h("span.badge", {}, sheet.state),
      h("p.setup", {}, sheet.setup.join(" · ")),
    ),
    sheet.scopes.length > 1 &&
      h("div.switch", {}, sheet.scopes.map(({ name }) => choice("button", "scope", name, name === scope.name, name))),
  );
}

function headline(sheet, scope, view) {
  const [mfu] = scope.figures;
  const { tone, title, text } = sheet.verdict;
  return h("section.card.headline", {},
    h("div.summary", {},
      h(scope.implausible ? "div.mfu.implausible" : "div.mfu", {},
        h("span", {}, `MFU, ${scope.name.toLowerCase()}`, scope.implausible && ": implausible"),
        h(mfu.value ? "strong" : "strong.absent", {}, mfu.value ?? "unknown"),
      ),
      h(`div.verdict.${tone}`, {}, h("b", {}, h("i.light"), title), h("p", {}, prose(text))),
    ),
    chart(scope, sheet.regressions, view.chartWidth, view.pointer),
  );
}

function working({ name, value, meaning, formula, inputs }) {
  const fraction = (kind, [top, bottom]) => h(`span.fraction.${kind}`, {}, h("span", {}, top), h("span", {}, bottom));
  const term = (...children) => h("span.term", {}, "=", children);
  return h("div.working", {},
    h("div.equation", {},
      h("b", {}, name),
      formula && term(fraction("words", formula)),
      inputs && term(fraction("numbers", inputs)),
      value && term(h("b", {}, value)),
    ),
    h("p", {}, prose(meaning)),
  );
}

function figures(scope, view) {
  const chosen = scope.figures.find(({ name }) => name === view.figure) ?? scope.figures[0];
  const tile = ({ name, value }) =>
    choice("button", "figure", name, name === chosen.name, h("span", {}, name), h(value ? "b" : "b.absent", {}, value ?? "–"));
  return h("section.card.figures", {}, h("div.tiles", {}, scope.figures.map(tile)), working(chosen));
}

/** The scopes' shares under `key` stand side by side, so that a loss of the moment is seen against the whole run's. */
function shares(key, title, caption, ifNone, scopes) {
  const known = scopes.filter((scope) => scope[key].length);
  if (!known.length) return card(key, title, null, h("p.quiet", {}, ifNone));
  const isVisible = (part) => Math.abs(part?.share) >= 0.00005;
  const partOf = (scope, name) => scope[key].find((part) => part.name === name);
  const fullest = known.reduce((a, b) => (b[key].length > a[key].length ? b : a));
  const parts = fullest[key].filter(({ name }) => known.some((scope) => isVisible(partOf(scope, name))));
  // Several pauses take turns between two colours.
  const colour = ({ kind, name }) => `${kind}.${parts.findIndex((part) => part.name === name) % 2 ? "odd" : "even"}`;
  // Shares that add up to less than 1 leave the rest of the bar empty.
  const slice = (part) => h(`i.${colour(part)}`, { title: part.name, style: { flexGrow: Math.max(part.share, 0) } });
  const stack = (scope) => [h("span", {}, scope.name), h("div.stack", {}, scope[key].filter(isVisible).map(slice))];
  const amount = (part) => h("td", {}, isVisible(part) ? percent(part.share, Math.abs(part.share) < 0.001 ? 2 : 1) : "–");
  const line = (part) =>
    h("tr", {}, h("td", {}, h(`i.key.${colour(part)}`), part.name), known.map((scope) => amount(partOf(scope, part.name))));
  return card(key, title, caption,
    h("div.stacks", {}, known.map(stack)),
    h("table", {},
      h("thead", {}, h("tr", {}, h("th", {}, "Share"), known.map(({ name }) => h("th", { scope: "col" }, name)))),
      h("tbody", {}, parts.map(line)),
    ),
  );
}

function findingList({ findings }) {
  const item = ({ title, share, summary, advice }) =>
    h("li", {}, h("b", {}, title), h("small", {}, `${share} of training time`), h("p", {}, prose(summary)), h("p.advice", {}, prose(advice)));
  return card("findings", "Findings", findings.length > 1 && "largest first",
    findings.length ? h("ol", {}, findings.map(item)) : h("p.quiet", {}, "No measured cost stands out. ", prose("`mfud profile` looks into the kernels.")),
  );
}

function regressionList({ regressions, scopes }, view) {
  const isWatched = scopes[0].points.some((point) => point.baseline != null);
  const none = isWatched ? "None was found." : "Finding them needs a baseline of MFU.";
  const listed = regressions.toReversed().slice(0, view.regressions ? Infinity : REGRESSIONS_LISTED);
  const item = ({ title, summary, outcome, open }) =>
    h(open ? "li.open" : "li", {}, h("b", {}, title), h("small", {}, outcome), h("p", {}, prose(summary)));
  return card("regressions", "Regressions", regressions.length > 1 && "latest first",
    listed.length ? h("ol", {}, listed.map(item)) : h("p.quiet", {}, none),
    regressions.length > REGRESSIONS_LISTED && expander("regressions", view, regressions.length),
  );
}

/** A long table gets a square for each row, and lists the rows that most need a look. */
function table(name, title, { caption, header, rows }, view) {
  if (!rows.length) return null;
  const isLong = rows.some((row) => !row.featured);
  const bar = (share) => h("i.bar", {}, h("i", { style: { width: percent(Math.min(share, 1)) } }));
  const cell = ({ text, bar: share }, i, tone) =>
    h("td", {}, i === 0 && tone !== "plain" && h("i.light"), text ?? "–", share != null && bar(share));
  const line = ({ tone, cells }) => h(`tr.${tone}`, {}, cells.map((it, i) => cell(it, i, tone)));
  const square = ({ tone, cells }) => h(`i.${tone}`, { title: `${header[0]} ${cells[0].text}: ${cells[1].text}` });
  return card(name, title, caption,
    isLong && h("div.squares", {}, rows.map(square)),
    h("div.scroller", {},
      h("table", {},
        h("thead", {}, h("tr", {}, header.map((name) => h("th", { scope: "col" }, name)))),
        h("tbody", {}, rows.filter((row) => row.featured || view[name]).map(line)),
      ),
    ),
    isLong && h("p.quiet", {}, !view[name] && "These stand out most. ", expander(name, view, rows.length)),
  );
}

function sheetParts(sheet, view) {
  const scope = shownScope(sheet, view);
  return [
    heading(sheet, scope),
    headline(sheet, scope, view),
    h("div.notices", {}, sheet.notices.map(notice)),
    figures(scope, view),
    h("div.pair", {},
      shares("parts", "Where the step went", "over training time", "No rank reports the parts of its steps.", sheet.scopes),
      findingList(sheet),
    ),
    h("div.pair", {},
      shares("breakdown", "Where the peak went", "over wall-clock time", "This needs an MFU and a goodput.", sheet.scopes),
      regressionList(sheet, view),
    ),
  ];
}

function welcome() {
  const way = (title, code) => h("li", {}, h("span", {}, title), h("pre", {}, code));
  return h("section.card.welcome", {},
    h("h1", {}, "No run is reporting"),
    h("p", {}, "The daemon is up. A run appears here as soon as one of its ranks connects."),
    h("ul", {},
      way("Report from a training loop", TRAINING_LOOP),
      way("Or run a script unchanged, beside a daemon of its own", "mfud run -- python train.py"),
      way("Or watch a simulated job", "mfud demo --listen 127.0.0.1:0"),
      way("If a trainer is running and does not show", "mfud doctor"),
    ),
  );
}

