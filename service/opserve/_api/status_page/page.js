// Asks the server for its status every two seconds, and shows it.

import { call, hasKey, rememberKey } from "./api.js";
import { drawChart, duration, number, setText, size } from "./elements.js";
import { History } from "./history.js";
import { showData, showModels } from "./lists.js";

const POLL_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 10000;
const FULL_SHARE = 0.9;
const history = new History();
const main = document.querySelector("main");
const signIn = document.querySelector("#sign-in");
let models = [];

function showState(text, tone) {
  const pill = document.querySelector("#state");
  setText(pill, text);
  pill.className = `pill ${tone}`;
  document.title = tone === "good" ? "opserve" : `${text} · opserve`;
}

function showTile(name, figure, note, { isAlarming = false, limit } = {}) {
  const tile = document.getElementById(name);
  setText(tile.querySelector(".figure"), figure);
  setText(tile.querySelector(".note"), note);
  tile.classList.toggle("alarm", isAlarming);
  drawChart(tile.querySelector(".chart"), history.series[name], limit);
}

function show(status) {
  history.add(status);
  const { rate, errorRate, median, slowest } = history.figures;
  const { used, budget } = status.memory;
  const workers = status.workers > 1 ? ` · ${status.workers} workers` : "";
  setText(document.querySelector("#about"), `${status.version} · ${status.backend}${workers}`);
  showState(status.state[0].toUpperCase() + status.state.slice(1), status.state === "ready" ? "good" : "warn");
  const errors = errorRate ? `${number(errorRate)} refused or failed` : "No errors";
  showTile("rate", number(rate), errors, { isAlarming: errorRate > 0 });
  showTile("latency", duration(median), median === null ? "No recent requests" : `99% within ${duration(slowest)}`);
  const fullness = `${number(100 * used / budget)}% of ${size(budget)}`;
  showTile("memory", size(used), fullness, { isAlarming: used > FULL_SHARE * budget, limit: budget });
  showTile("load", number(status.in_flight), `${number(status.queued)} queued`);
  models = status.models;
  showModels(models, history);
  showData(status);
  main.hidden = false;
}

function askForKey(message) {
  showState("Locked", "");
  setText(signIn.querySelector(".error"), hasKey() ? message : "");
  main.hidden = true;
  signIn.hidden = false;
  signIn.elements.key.focus();
}

async function poll() {
  if (!document.hidden) {
    try {
      const { body } = await call("v2/status", { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
      signIn.hidden = true;
      main.classList.remove("stale");
      show(body);
    } catch (error) {
      if (error.status === 401) return askForKey(error.message);
      showState(error.status ? `Error ${error.status}` : "No answer", "bad");
      if (error.status) setText(document.querySelector("#about"), error.message);
      main.classList.add("stale");
    }
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

signIn.onsubmit = (event) => {
  event.preventDefault();
  rememberKey(signIn.elements.key.value);
  signIn.reset();
  signIn.hidden = true;
  poll();
};
document.querySelector("#models input").oninput = () => showModels(models, history);
poll();
