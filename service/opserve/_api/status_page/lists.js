// The lists of models, tables and tensors.

import { drawChart, duration, element, number, setText, size, svgElement, tensorType } from "./elements.js";
import { modelKey } from "./history.js";
import { openModel } from "./model.js";

const IDLE_REASONS = ["unloaded", "not loaded"];
const modelRows = new Map();

function stateOf(model, figures) {
  if (model.state === "READY") return figures?.failures ? ["Errors", "warn"] : ["Ready", "good"];
  return IDLE_REASONS.includes(model.reason) ? ["Not loaded", ""] : ["Not served", "bad"];
}

function newModelRow() {
  const row = {
    name: element("button", { className: "name" }),
    version: element("span", { className: "count" }),
    reason: element("p", { className: "note reason" }),
    state: element("span"),
    chart: svgElement("svg", { class: "chart", "aria-hidden": "true" }),
    rate: element("td", { className: "number" }),
    latency: element("td", { className: "number" }),
    batch: element("td", { className: "number wide" }),
  };
  row.element = element(
    "tr",
    { onclick: () => openModel(row.model) },
    element("td", {}, row.name, row.version, row.reason),
    element("td", {}, row.state),
    element("td", { className: "wide" }, row.chart),
    row.rate,
    row.latency,
    row.batch,
  );
  return row;
}

function updateModelRow(row, model, figures) {
  const [state, tone] = stateOf(model, figures);
  const rates = figures?.rates ?? [];
  row.model = model;
  setText(row.name, model.name);
  setText(row.version, model.version && `v${model.version}`);
  setText(row.reason, IDLE_REASONS.includes(model.reason) ? "" : model.reason);
  setText(row.state, state);
  row.state.className = `pill ${tone}`;
  drawChart(row.chart, rates.some(Boolean) ? rates : []);
  setText(row.rate, number(rates.at(-1) ?? null));
  setText(row.latency, duration(figures?.latency ?? null));
  setText(row.batch, number(figures?.batch ?? null));
}

// Faults come first, and then the models that have been busy while this page was open.
function rank(model, figures) {
  if (stateOf(model)[1] === "bad") return 0;
  return figures?.rates.some(Boolean) ? 1 : model.state === "READY" ? 2 : 3;
}

function showRows(section, rows, count, emptyText) {
  const body = section.querySelector("tbody");
  const isSame = rows.length === body.rows.length && rows.every((row, at) => row === body.rows[at]);
  if (!isSame) body.replaceChildren(...rows);
  section.querySelector(".rows").hidden = !rows.length;
  setText(section.querySelector(".heading .count"), count);
  setText(section.querySelector(".empty"), rows.length ? "" : emptyText);
}

export function showModels(models, history) {
  const section = document.querySelector("#models");
  const filter = section.querySelector("input");
  const figuresOf = (model) => history.models.get(modelKey(model));
  const wanted = filter.value.trim().toLowerCase();
  const shown = models.filter((model) => model.name.toLowerCase().includes(wanted));
  shown.sort((first, second) => rank(first, figuresOf(first)) - rank(second, figuresOf(second)));
  const earlier = new Map(modelRows);
  modelRows.clear();
  const rows = shown.map((model) => {
    const key = `${modelKey(model)}/${model.reason}`; // A name may be listed twice, with two faults.
    const row = earlier.get(key) ?? newModelRow();
    modelRows.set(key, row);
    updateModelRow(row, model, figuresOf(model));
    return row.element;
  });
  const ready = models.filter((model) => model.state === "READY").length;
  const emptyText = models.length ? "No model has that in its name." : "No models. Start the server with --models FOLDER.";
  filter.hidden = !models.length;
  showRows(section, rows, models.length ? `${ready} of ${models.length} ready` : "", emptyText);
}

function showLargest(section, listing, cellsOf, emptyText) {
  const existing = section.querySelector("tbody").rows;
  const rows = listing.largest.map((each, at) => {
    const [detail, figure] = cellsOf(each);
    const row = element(
      "tr",
      {},
      element("td", {}, element("span", { className: "name" }, each.name), element("p", { className: "note reason" }, detail)),
      element("td", { className: "number" }, figure),
      element("td", { className: "number" }, size(each.bytes)),
    );
    return row.isEqualNode(existing[at] ?? null) ? existing[at] : row;
  });
  const count = rows.length < listing.count ? `the largest ${rows.length} of ${number(listing.count)}` : rows.length || "";
  showRows(section, rows, String(count), listing.error ?? emptyText);
}

function tableCells(table) {
  const columns = Object.keys(table.columns).map((name) => {
    const index = table.indexes?.[name];
    return index ? `${name} (index ${index.state})` : name;
  });
  return [columns.join(", "), number(table.rows)];
}

export function showData(status) {
  const tensorCells = (tensor) => [tensorType(tensor), tensor.file ? "file" : number(tensor.version)];
  showLargest(document.querySelector("#tables"), status.tables, tableCells, "No tables. Load one with opserve put --table.");
  showLargest(document.querySelector("#tensors"), status.tensors, tensorCells, "No tensors. Upload one with opserve put.");
}
