// MFU over time, with its baseline, pauses and regressions. A run without an MFU gets its throughput instead.
//
// The time axis adds up the windows' own durations, so that it also serves logs and reports that arrived late.

const CHART = { height: 250, left: 52, right: 10, top: 26, bottom: 40 };
/** A narrower pause does not break the line. */
const VISIBLE_PAUSE_PIXELS = 3;
const LETTER_PIXELS = 6.4;
const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];

/** The least of 1, 2 and 5 times a power of ten that is at least `value`. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value * 0.999999);
}

function multiples(step, from, to) {
  const first = Math.ceil(from / step);
  const count = Math.floor(to / step + 1e-9) - first + 1;
  return Array.from({ length: Math.min(Math.max(count, 0), 50) }, (_, i) => (first + i) * step);
}

/** Places each point: its pause lies from `x0` to `x1`, and its training from there to `x2`. */
function layOut(scope, width) {
  const isMfu = scope.points.some((point) => point.mfu != null);
  const length = scope.points.reduce((sum, point) => sum + point.paused + point.seconds, 0) || 1;
  const [left, right, top, bottom] = [CHART.left, width - CHART.right, CHART.top, CHART.height - CHART.bottom];
  const x = (seconds) => left + ((seconds - scope.start) / length) * (right - left);
  let elapsed = scope.start;
  const points = scope.points.map((point) => ({
    ...point,
    value: isMfu ? point.mfu : point.tokens_per_second,
    x0: x(elapsed),
    x1: x((elapsed += point.paused)),
    x2: x((elapsed += point.seconds)),
  }));
  const highest = Math.max(...points.flatMap((point) => [point.value, point.range?.[1], point.baseline].map((v) => v ?? 0)));
  const tick = roundUp((highest || 1) / 5);
  const ceiling = tick * Math.ceil((1.08 * highest) / tick || 1);
  const y = (value) => bottom - (value / ceiling) * (bottom - top);
  return { points, isMfu, start: scope.start, length, left, right, top, bottom, x, y, tick, ceiling };
}

function valueAxis({ isMfu, left, right, y, tick, ceiling }) {
  const format = { style: isMfu ? "percent" : "decimal", notation: "compact", maximumSignificantDigits: 3 };
  const label = (value) => value.toLocaleString("en-US", format);
  return multiples(tick, 0, ceiling).map((value) => [
    svg(value ? "line.grid" : "line.axis", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    svg("text.tick", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
}

/** Between the ends of two windows the steps are taken to be even. */
function stepAt(points, x) {
  const next = points.findIndex((point) => point.x2 >= x);
  const [before, after] = [points[next - 1], points[next]];
  if (!before || after.step < before.step) return null;
  const share = Math.max((x - after.x1) / (after.x2 - after.x1) || 0, 0);
  return before.step + Math.floor(share * (after.step - before.step) + 1e-6);
}

function timeAxis({ points, start, length, left, right, bottom, x }) {
  const least = length / Math.max((right - left) / 100, 3);
  const days = 86400 * roundUp(Math.max(least / 86400, 1));
  const step = least < 0.5 ? roundUp(least) : (TIME_STEPS.find((step) => step >= least) ?? days);
  return multiples(step, start, start + length).map((seconds) => {
    const at = x(seconds);
    const done = stepAt(points, at);
    const anchor = { x: at, "text-anchor": at > right - 36 ? "end" : "middle" };
    return [
      svg("line.axis", { x1: at, x2: at, y1: bottom, y2: bottom + 4 }),
      svg("text.tick", { ...anchor, y: bottom + 18 }, duration(seconds)),
      done != null && svg("text.tick.faint", { ...anchor, y: bottom + 33 }, `step ${number(done)}`),
    ];
  });
}

/** The points that a regression covers. It is declared over only some windows after MFU is back, and those are left out. */
function slowPoints(points, regression) {
  const isLater = (point) => point.step >= regression.step && (point.time ?? Infinity) >= (regression.time ?? 0);
  const first = points.findIndex(isLater);
  if (first < 0) return [];
  const after = points.slice(first);
  if (regression.ended_step == null) return after;
  if (first === 0 && points[0].windows === 1 && points[0].step > regression.ended_step) return [];
  const last = after.findIndex((point) => point.step >= regression.ended_step);
  const covered = last < 0 ? after : after.slice(0, last + 1);
  const lastSlow = covered.findLastIndex((point) => (point.range?.[0] ?? point.mfu) < regression.slow_below);
  return covered.slice(0, lastSlow + 1);
}

function bands({ points, top, bottom, left, right }, regressions) {
  const band = (kind, from, to) => svg(`rect.${kind}`, { x: from, y: top, width: Math.max(to - from, 1), height: bottom - top });
  const placed = regressions.toReversed().map((it) => ({ title: it.title, points: slowPoints(points, it) }));
  const slow = placed.filter((it) => it.points.length);
  const paused = points.filter((point) => point.paused > 0);
  const spans = [
    ...slow.map(({ title, points }) => ({ kind: "regression", title, from: points[0].x1, to: points.at(-1).x2 })),
    ...paused.map((point) => ({ kind: "pause", title: point.pause ?? "pauses", from: point.x0, to: point.x1 })),
  ];
  // The latest regression has first claim to the room for a label. A pause's stands inside its band.
  const taken = [];
  const label = ({ kind, title, from, to }) => {
    const middle = (from + to) / 2;
    if (kind === "pause") {
      const fits = to - from >= 13 && title.length * LETTER_PIXELS < bottom - top - 16;
      return fits && svg("text.pause-label", { transform: `translate(${middle + 4} ${bottom - 8}) rotate(-90)` }, title);
    }
    const half = (title.length * LETTER_PIXELS) / 2;
    const at = Math.min(Math.max(middle, left + half), right - half);
    if (taken.some((other) => Math.abs(other.at - at) < other.half + half + 8)) return null;
    taken.push({ at, half });
    return svg("text.regression-label", { x: at, y: top - 8, "text-anchor": "middle" }, title);
  };
  const drawn = (kind) => spans.filter((span) => span.kind === kind).map((span) => [band(kind, span.from, span.to), label(span)]);
  return { regressions: drawn("regression"), pauses: drawn("pause") };
}

/** Stretches of points that have a value, with no visible pause between them. */
function unbroken(points) {
  const stretches = [[]];
  for (const point of points) {
    if (point.value == null || point.x1 - point.x0 >= VISIBLE_PAUSE_PIXELS) stretches.push([]);
    if (point.value != null) stretches.at(-1).push(point);
  }
  return stretches.filter((stretch) => stretch.length);
}

function curves({ points, isMfu, y, bottom }) {
  const pair = (x, y) => `${x.toFixed(1)},${y.toFixed(1)}`;
  const trace = (stretch, value) => [
    pair(stretch[0].x1, y(value(stretch[0]))),
    ...stretch.map((point) => pair((point.x1 + point.x2) / 2, y(value(point)))),
    pair(stretch.at(-1).x2, y(value(stretch.at(-1)))),
  ];
  const paths = { area: "", range: "", baseline: "", value: "" };
  for (const stretch of unbroken(points)) {
    const line = trace(stretch, (point) => point.value);
    paths.value += `M${line.join(" ")}`;
    paths.area += `M${pair(stretch[0].x1, bottom)} ${line.join(" ")} ${pair(stretch.at(-1).x2, bottom)}Z`;
    const [low, high] = [0, 1].map((end) => trace(stretch, (point) => point.range?.[end] ?? point.value));
    paths.range += `M${high.join(" ")} ${low.reverse().join(" ")}Z`;
  }
  points.forEach((point, i) => {
    if (!isMfu || point.baseline == null) return;
    const move = points[i - 1]?.baseline == null ? "M" : "L";
    paths.baseline += `${move}${pair(point.x0, y(point.baseline))} ${pair(point.x2, y(point.baseline))}`;
  });
  return Object.fromEntries(Object.entries(paths).map(([name, d]) => [name, d ? svg(`path.${name}`, { d }) : null]));
}

function tooltip(point, x, width) {
  const lines = [
    ["MFU", point.mfu != null && percent(point.mfu)],
    [`Range of ${number(point.windows)} windows`, point.range?.map((mfu) => percent(mfu)).join(" to ")],
    ["Baseline", point.baseline != null && percent(point.baseline)],
    ["Tokens/s per device", point.tokens_per_second != null && number(point.tokens_per_second)],
    [point.pause ?? "Pauses", point.paused > 0 && duration(point.paused)],
  ];
  const side = x > width / 2 ? { right: `${width - x + 12}px` } : { left: `${x + 12}px` };
  return h("div.tooltip", { style: side },
    h("b", {}, `Step ${number(point.step)}`),
    h("span", {}, point.time != null && clock(point.time)),
    lines.filter(([, value]) => value).map(([name, value]) => [h("span", {}, name), h("b", {}, value)]),
  );
}

function pointAt(points, pointer) {
  return points.find((point) => point.x2 >= pointer) ?? points.at(-1);
}

/** Where a key moves the pointer to, or undefined for a key that does not. */
function pointerAfterKey(scope, { chartWidth, pointer }, key) {
  if (key === "Escape") return null;
  const { points } = layOut(scope, chartWidth);
  const now = pointer == null ? points.length : points.indexOf(pointAt(points, pointer));
  const next = { ArrowLeft: now - 1, ArrowRight: now + 1, PageUp: now - 10, PageDown: now + 10, Home: 0, End: Infinity }[key];
  const point = points[Math.min(Math.max(next, 0), points.length - 1)];
  return point && (point.x1 + point.x2) / 2;
}

/** `pointer` is the pointer's distance from the chart's left edge, or null. */
function chart(scope, regressions, width, pointer) {
  const plot = layOut(scope, width);
  if (!plot.points.some((point) => point.value != null)) {
    return h("div.chart.blank", {}, "The chart begins with the first window that has an MFU or tokens.");
  }
  const near = pointer != null && pointAt(plot.points, pointer);
  const at = near && (near.x1 + near.x2) / 2;
  const title = plot.isMfu ? "MFU" : "Tokens/s per device";
  const [marks, paths] = [bands(plot, regressions), curves(plot)];
  const keys = [
    ["value", title],
    paths.baseline && ["baseline", "Baseline"],
    marks.pauses.length && ["pause", "Pause"],
    marks.regressions.length && ["regression", "Regression"],
  ];
  return h("div.chart", { tabindex: 0, role: "group", "aria-label": "Chart. The arrow keys read its values." },
    svg("svg", { width, height: CHART.height, role: "img", "aria-label": `${title} over time` },
      // The area hides a regression's band up to the line, so that what stays coloured is what was lost.
      [marks.regressions, paths.area, marks.pauses],
      [valueAxis(plot), timeAxis(plot)],
      [paths.range, paths.baseline, paths.value],
      near && svg("line.cursor", { x1: at, x2: at, y1: plot.top, y2: plot.bottom }),
      near && near.value != null && svg("circle.dot", { cx: at, cy: plot.y(near.value), r: 4 }),
    ),
    h("div.legend", {}, keys.filter(Boolean).map(([kind, name]) => h("span", {}, h(`i.key.${kind}`), name))),
    h("div", { "aria-live": "polite" }, near && tooltip(near, at, width)),
  );
}

