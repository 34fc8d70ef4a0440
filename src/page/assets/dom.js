// Building and updating elements. Strings only ever become text nodes and attribute values, never markup.
"use strict";

/** Children may be nested arrays, and whatever is null, false or undefined is left out. */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    // The policy forbids the style attribute, but not its object model.
    if (name === "style") Object.assign(element.style, value);
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child);
  }
  return element;
}

/** `h("p.note", {title}, "text")` makes a paragraph of class `note`. */
function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

function svg(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return fill(element, { class: classes.join(" ") || null, ...attributes }, children);
}

/** Makes `shown` equal to `wanted` with the fewest changes, so that focus, selection and scrolling survive an update. */
function patch(shown, wanted) {
  if (shown.nodeName !== wanted.nodeName) return shown.replaceWith(wanted);
  if (shown.nodeType === Node.TEXT_NODE) {
    if (shown.data !== wanted.data) shown.data = wanted.data;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) === value) continue;
    if (name === "style") shown.style.cssText = value;
    else shown.setAttribute(name, value);
  }
  const [have, want] = [[...shown.childNodes], [...wanted.childNodes]];
  want.forEach((child, i) => (i < have.length ? patch(have[i], child) : shown.append(child)));
  have.slice(want.length).forEach((child) => child.remove());
}

/** Text in which backticks enclose code. */
function prose(text) {
  return text.split("`").map((part, i) => (i % 2 ? h("code", {}, part) : part));
}

function percent(ratio, digits = 1) {
  return `${(100 * ratio).toFixed(digits)}%`;
}

/** Three significant digits, or all that stand before the point. */
function number(value) {
  return value.toLocaleString("en-US", value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
}

/** The two largest units, as in `45 s`, `2 min 30 s` or `3 d 4 h`. */
function duration(seconds) {
  if (seconds < 60) return `${number(seconds)} s`;
  const whole = Math.round(seconds);
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "min"], [whole % 60, "s"]];
  const first = parts.findIndex(([amount]) => amount >= 1);
  const shown = parts.slice(first, first + 2).filter(([amount]) => amount >= 1);
  return shown.map(([amount, unit]) => `${number(Math.floor(amount))} ${unit}`).join(" ");
}

function clock(time) {
  const date = new Date(1000 * time);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

