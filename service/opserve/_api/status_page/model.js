// One model's dialog: its signature, and a form that tries it.

import { call } from "./api.js";
import { duration, element, tensorType } from "./elements.js";

const MAX_EXAMPLE_VALUES = 1024;
const MAX_SHOWN_VALUES = 200;
const dialog = document.querySelector("#model");
const form = document.querySelector("#try");
const fields = document.querySelector("#fields");
const result = document.querySelector("#result");
let opened = null; // This has the path and the needed inputs of the model that is shown.

function portItem(port) {
  const type = tensorType(port) + (port.parameters?.optional ? ", optional" : "");
  return element("li", {}, port.name, element("code", {}, type));
}

function withValues(port, value) {
  const shape = port.shape.map(Math.abs); // An axis of any size is -1.
  const count = shape.reduce((product, length) => product * length, 1);
  const data = count <= MAX_EXAMPLE_VALUES ? Array(count).fill(value) : [];
  return { name: port.name, datatype: port.datatype, shape, data };
}

function exampleJson(inputs) {
  const examples = { BYTES: "Hello", BOOL: true };
  const lines = inputs.map((port) => `  ${JSON.stringify(withValues(port, examples[port.datatype] ?? 1))}`);
  return `{"inputs": [\n${lines.join(",\n")}\n]}`;
}

function pictureField() {
  const preview = element("img", { alt: "", hidden: true });
  const input = element("input", { type: "file", accept: "image/*", required: true });
  input.onchange = () => {
    URL.revokeObjectURL(preview.src);
    preview.hidden = !input.files.length;
    if (input.files.length) preview.src = URL.createObjectURL(input.files[0]);
  };
  return [element("label", {}, opened.inputs[0].name, input), preview];
}

function showFields() {
  const makers = {
    text: () => opened.inputs.map((port) => element("label", {}, port.name, element("textarea", { rows: 2 }))),
    picture: pictureField,
    json: () => {
      const value = exampleJson(opened.inputs);
      return [element("textarea", { className: "code", rows: 6, spellcheck: false, ariaLabel: "The request", value })];
    },
  };
  fields.replaceChildren(...makers[form.elements.form.value]());
}

function requestBody() {
  const values = [...fields.querySelectorAll("textarea")].map((area) => area.value);
  if (form.elements.form.value === "picture") return fields.querySelector("input").files[0];
  if (form.elements.form.value === "json") return values[0];
  return JSON.stringify({ inputs: opened.inputs.map((port, at) => withValues(port, values[at])) });
}

function outputBlock(output) {
  const isFloat = /^(FP|BF)/.test(output.datatype);
  const spelled = (value) => (isFloat && typeof value === "number" ? Number(value.toPrecision(5)) : value);
  const shown = output.data.slice(0, MAX_SHOWN_VALUES).map(spelled);
  if (shown.length < output.data.length) shown.push(`and ${output.data.length - shown.length} more`);
  const values = element("pre", {}, shown.join(output.datatype === "BYTES" ? "\n" : ", "));
  return element("div", {}, output.name, element("code", {}, tensorType(output)), values);
}

// Draws a bar for each step, or for each phase if there are no steps. The time that it waited comes first.
function timingBlock(header) {
  const entries = new Map(header.split(", ").map((entry) => entry.split(";dur=")));
  const seconds = (name) => Number(entries.get(name) ?? 0) / 1000;
  const bar = (className, part) => {
    const made = element("span", { className });
    made.style.width = `${(100 * part) / seconds("total")}%`;
    return made;
  };
  const steps = [...entries.keys()].filter((name) => name.startsWith("step."));
  const cells = (steps.length ? steps : ["decoding", "computing", "encoding"]).flatMap((entry) => {
    const name = entry.replace(/^step\./, "");
    const waited = seconds(entry === "computing" ? "queued" : `wait.${name}`);
    return [
      element("span", { className: "note" }, name),
      element("span", { className: "bar" }, bar("waited", waited), bar("", seconds(entry))),
      element("span", { className: "note number" }, duration(waited + seconds(entry))),
    ];
  });
  const heading = element("h3", {}, `Answered in ${duration(seconds("total"))}`);
  return element("div", {}, heading, element("div", { className: "timing" }, ...cells));
}

async function run(event) {
  event.preventDefault();
  const asked = opened;
  const button = form.querySelector("button");
  button.disabled = true;
  let blocks;
  try {
    const { body, headers } = await call(`${asked.path}/infer?timings=true`, { method: "POST", body: requestBody() });
    const timings = headers.get("server-timing"); // A proxy may remove it.
    blocks = [...body.outputs.map(outputBlock), ...(timings ? [timingBlock(timings)] : [])];
  } catch (error) {
    blocks = [element("p", { className: "error" }, error.message)];
  }
  button.disabled = false;
  if (asked === opened) result.replaceChildren(...blocks);
}

function showForm(metadata) {
  const inputs = metadata.inputs.filter((port) => !port.parameters?.optional);
  const takesText = inputs.length > 0 && inputs.every((port) => port.datatype === "BYTES");
  const offered = { text: takesText, picture: takesText && inputs.length === 1, json: true };
  const looksLikePicture = offered.picture && /image|picture|photo|page/i.test(inputs[0].name);
  opened.inputs = inputs;
  for (const radio of form.elements.form) radio.parentElement.hidden = !offered[radio.value];
  form.elements.form.value = looksLikePicture ? "picture" : takesText ? "text" : "json";
  form.querySelector("button").textContent = metadata.parameters?.writes === "true" ? "Run, and store its result" : "Run";
  document.querySelector("#inputs").replaceChildren(...metadata.inputs.map(portItem));
  document.querySelector("#outputs").replaceChildren(...metadata.outputs.map(portItem));
  showFields();
}

export async function openModel(model) {
  const asked = (opened = { path: `v2/models/${encodeURIComponent(model.name)}/versions/${model.version}` });
  const signature = document.querySelector("#signature");
  document.querySelector("#model-name").textContent = model.name;
  document.querySelector("#model-note").textContent = model.reason;
  signature.hidden = form.hidden = true;
  result.replaceChildren();
  dialog.showModal();
  if (model.state !== "READY") return;
  try {
    const { body } = await call(asked.path);
    if (asked !== opened) return;
    document.querySelector("#model-name").append(element("span", { className: "count" }, `v${model.version} · ${body.platform}`));
    showForm(body);
    signature.hidden = form.hidden = false;
  } catch (error) {
    if (asked === opened) result.replaceChildren(element("p", { className: "error" }, error.message));
  }
}

form.onsubmit = run;
for (const radio of form.elements.form) radio.onchange = showFields;
