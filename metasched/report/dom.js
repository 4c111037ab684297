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
