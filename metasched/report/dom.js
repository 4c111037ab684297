// Elements and numbers. Text enters the page as text nodes only, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

function html(tag, classes, ...children) {
  return filled(document.createElement(tag), classes ? { class: classes } : {}, children);
}

function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Leaves alone what would not change, so that selected text and the focus survive an update.
function put(holder, ...children) {
  const wanted = filled(holder.cloneNode(), {}, children);
  if (!wanted.isEqualNode(holder)) holder.replaceChildren(...wanted.childNodes);
}

// Makes `nodes` the children of `parent`. `fixed` is never moved, as that would reset its scrolling and focus.
function arrange(parent, nodes, fixed = []) {
  const kept = new Set(nodes);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = null;
  for (const node of nodes.toReversed()) {
    const stays = node.parentNode === parent && (fixed.includes(node) || node.nextSibling === next);
    if (!stays) parent.insertBefore(node, next);
    next = node;
  }
}

function say(id, words) {
  Object.assign(byId(id), { textContent: words, hidden: !words });
}

async function fetched(path) {
  // Not relative to the document, whose address may hold a password, which fetch refuses.
  const address = new URL(`report/${path}`, location.origin + location.pathname);
  const response = await fetch(address, { signal: AbortSignal.timeout(180_000) }).catch(() => null);
  if (!response?.ok) throw new Error(response ? `the server answered ${response.status}` : "the server does not answer");
  return response.json();
}

function stripe(fraction) {
  const node = html("i");
  node.style.width = `${100 * fraction}%`;
  return node;
}

const whole = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const moment = (text) => `${text.slice(0, 16).replace("T", " ")} UTC`;
const ratio = (value) => `${value.toFixed(2)}×`;
const figure = (value, most = 3, least = 1) =>
  value.toLocaleString("en", { maximumSignificantDigits: most, minimumSignificantDigits: least });

function duration(seconds, leastDigits = 4) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${figure(seconds * scale, 4, leastDigits)} ${unit}`;
}
