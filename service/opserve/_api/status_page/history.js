// Works out rates and latencies from the changes in the server's counts.

const MAX_POINTS = 90;
const WINDOW = 5; // A latency or a batch size is that of the last so many intervals.

// A count falls if a worker restarts or a model is loaded again.
function growth(now, before) {
  return Math.max(now - before, 0);
}

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

function ratio(total, count) {
  return count ? total / count : null;
}

// Estimates a quantile as Prometheus does, within its bucket.
function quantile(share, counts, bounds) {
  let left = share * sum(counts);
  for (const [at, count] of counts.entries()) {
    if (count && left <= count) {
      const low = bounds[at - 1] ?? 0;
      return low + (((bounds[at] ?? low) - low) * left) / count;
    }
    left -= count;
  }
  return null;
}

function extend(series, value) {
  series.push(value);
  if (series.length > MAX_POINTS) series.shift();
}

export function modelKey(model) {
  return `${model.name}/${model.version}`;
}

export class History {
  series = { rate: [], latency: [], memory: [], load: [] };
  figures = { rate: null, errorRate: 0, median: null, slowest: null };
  models = new Map();
  #recent = [];

  add(status) {
    const last = this.#recent.at(-1);
    if (last && !(status.clock > last.clock)) this.#recent = [];
    const counts = new Map(status.models.map((model) => [modelKey(model), model.counts]));
    this.#recent = [...this.#recent.slice(-WINDOW), { ...status, counts }];
    extend(this.series.memory, status.memory.used);
    extend(this.series.load, status.in_flight);
    if (this.#recent.length > 1) {
      this.#addRequests(status);
      this.#addModels(status, counts);
    }
  }

  #addRequests(status) {
    const previous = this.#recent.at(-2);
    const seconds = status.clock - previous.clock;
    const since = (earlier) => status.latency_counts.map((count, at) => growth(count, earlier.latency_counts[at]));
    const oldest = this.#recent[0];
    this.figures = {
      rate: sum(since(previous)) / seconds,
      errorRate: growth(status.errors, oldest.errors) / (status.clock - oldest.clock),
      median: quantile(0.5, since(oldest), status.latency_bounds),
      slowest: quantile(0.99, since(oldest), status.latency_bounds),
    };
    extend(this.series.rate, this.figures.rate);
    extend(this.series.latency, this.figures.median ?? 0);
  }

  #addModels(status, counts) {
    const previous = this.#recent.at(-2);
    const models = new Map();
    for (const [key, now] of counts) {
      if (!now) continue;
      const since = (earlier, name) => growth(now[name], (earlier.counts.get(key) ?? now)[name]);
      const recently = (name) => since(this.#recent[0], name);
      const rates = this.models.get(key)?.rates ?? [];
      extend(rates, (since(previous, "requests") + since(previous, "failures")) / (status.clock - previous.clock));
      models.set(key, {
        rates,
        latency: ratio(recently("seconds"), recently("requests")),
        batch: ratio(recently("rows"), recently("runs")),
        failures: recently("failures"),
      });
    }
    this.models = models;
  }
}
