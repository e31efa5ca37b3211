// Builds elements, charts and figures. A string always becomes a text node, so no name or error can be markup.

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Writing the same text again would clear what the user has selected.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function svgElement(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

// Draws the values across the whole width, from zero up to the limit, or else to a little above the largest.
export function drawChart(chart, values, limit) {
  chart.setAttribute("viewBox", "0 0 100 100");
  chart.setAttribute("preserveAspectRatio", "none");
  if (values.length < 2) return chart.replaceChildren();
  const top = limit ?? (1.15 * Math.max(...values) || 1);
  const points = values.map((value, at) => `${(100 * at) / (values.length - 1)},${96 - (94 * value) / top}`).join(" ");
  chart.replaceChildren(
    svgElement("polygon", { class: "area", points: `0,100 ${points} 100,100` }),
    svgElement("polyline", { class: "line", points }),
  );
}

export function number(value) {
  if (value === null) return "–";
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds >= 1) return `${number(seconds)} s`;
  return `${seconds < 0.001 ? (1000 * seconds).toFixed(2) : number(1000 * seconds)} ms`;
}

export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${number(bytes / 1024 ** power)} ${units[power]}`;
}

export function tensorType({ datatype, shape }) {
  return `${datatype} [${shape.join(", ")}]`;
}
