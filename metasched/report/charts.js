// The two charts of a workload, drawn in pixels for the width that they are given.

const HEIGHT = 228;
const MARGIN = { left: 56, right: 14, top: 28, bottom: 36 };

function evenTicks(low, high, most) {
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  const step = power * [1, 2, 5, 10].find((factor) => (high - low) / (factor * power) <= most);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

function logAxis(values, margin, most, label) {
  const low = values.reduce((a, b) => Math.min(a, b)) / margin;
  const high = values.reduce((a, b) => Math.max(a, b)) * margin;
  const powers = [];
  for (let exponent = Math.floor(Math.log10(low)); 10 ** exponent <= high; exponent++) powers.push(10 ** exponent);
  const within = (factors) => powers.flatMap((power) => factors.map((f) => f * power)).filter((t) => low <= t && t <= high);
  const sparse = within([1]).filter((_, index, all) => index % Math.ceil(all.length / most) === 0);
  const round = [within([1, 2, 5]), within([1, 3])].find((ticks) => ticks.length <= most) ?? sparse;
  const ticks = high / low < 6 ? evenTicks(low, high, most) : round;
  return { low, high, ticks, label, at: (value) => Math.log(value / low) / Math.log(high / low) };
}

function plot(width, across, up, titles) {
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const x = (value) => MARGIN.left + across.at(value) * (right - MARGIN.left);
  const y = (value) => bottom - up.at(value) * (bottom - MARGIN.top);
  const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
  const node = svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": `${titles[1]} against ${titles[0]}` },
    svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: bottom, y2: bottom }),
    up.ticks.map((tick) => svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) })),
    up.ticks.map((tick) => text(MARGIN.left - 8, y(tick) + 4, "end", up.label(tick))),
    across.ticks.map((tick) => text(x(tick), bottom + 15, "middle", across.label(tick))),
    text((MARGIN.left + right) / 2, HEIGHT - 4, "middle", titles[0]),
    text(MARGIN.left - 8, 16, "end", titles[1]),
  );
  return {
    node,
    line: (kind, points) => node.append(svg("path", { class: kind, d: `M${points.map(([a, b]) => `${x(a)} ${y(b)}`).join("L")}` })),
    dot: (kind, [a, b], r, tip) => node.append(svg("circle", { class: kind, cx: x(a), cy: y(b), r }, svg("title", {}, tip))),
  };
}

function searchChart(width, { trials, steps, dots }) {
  const ticks = evenTicks(0, trials, width / 70).filter(Number.isInteger);
  const across = { ticks, label: whole, at: (value) => value / trials };
  const times = [...steps, ...dots].map(([, seconds]) => seconds);
  const chart = plot(width, across, logAxis(times, 1.15, 6, (value) => duration(value, 1)), ["trial", "time"]);
  const tip = ([number, seconds]) => `trial ${number}: ${duration(seconds)}`;
  for (const point of dots) chart.dot("trial", point, 2.5, tip(point));
  chart.line("ours", steps.flatMap(([number, seconds], index) => [[number, seconds], [steps[index + 1]?.[0] ?? trials, seconds]]));
  for (const point of steps) chart.dot("ours", point, 3.5, tip(point));
  return chart.node;
}

const intensity = (row) => row.flops / row.bytes;
const plottable = (row) => row.seconds && row.flops && row.bytes;

function rooflineChart(width, row, roof, others) {
  const point = (each, seconds = each.seconds) => [intensity(each), each.flops / seconds / 1e12];
  const points = [row, ...others].map((each) => point(each));
  if (row.vendorSeconds) points.push(point(row, row.vendorSeconds));
  const ridge = roof.flops / roof.bytes;
  const height = (a) => Math.min(roof.flops, a * roof.bytes) / 1e12;
  const across = logAxis(points.map(([a]) => a).concat(roof.absent ? [] : [ridge / 4, ridge]), 2.5, width / 70, figure);
  const outline = roof.absent ? [] : [across.low, ridge, across.high].map((a) => [a, height(a)]);
  const up = logAxis([...points, ...outline].map(([, b]) => b), 1.3, 6, figure);
  const chart = plot(width, across, up, ["operations for each byte moved", "TFLOPS"]);
  if (outline.length) chart.line("roof", outline);
  const tip = (name, [, tflops]) => `${name}: ${figure(tflops)} TFLOPS`;
  for (const other of others) chart.dot("other", point(other), 2.5, tip(other.workload, point(other)));
  if (row.vendorSeconds) chart.dot("library", points.at(-1), 6, tip(row.vendor, points.at(-1)));
  chart.dot("ours", points[0], 4.5, tip(row.workload, points[0]));
  return chart.node;
}

// Redrawn when the width changes, so that its text keeps its size.
function fitted(draw) {
  const holder = html("div");
  let drawnFor = 0;
  holder.style.height = `${HEIGHT}px`;
  new ResizeObserver(() => {
    if (holder.clientWidth && holder.clientWidth !== drawnFor) holder.replaceChildren(draw((drawnFor = holder.clientWidth)));
  }).observe(holder);
  return holder;
}
