const KINDS = ["weights", "gradients", "optimizer state", "activations", "workspace"];
// Okabe and Ito's colours, which stay apart for the colour-blind.
const KIND_COLOURS = ["#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#e69f00"];
const INK = "#1c2430";
const RECOMPUTATION_COLOUR = "#d55e00";
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

const bytePower = (bytes) => Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
const trimmed = (number) => String(Number(number.toPrecision(6)));

function formatBytes(bytes) {
  const power = bytePower(bytes);
  return `${(bytes / 1024 ** power).toFixed(power === 0 ? 0 : 2)} ${BYTE_UNITS[power]}`;
}

function formatTime(ns) {
  if (ns === 0) return "0";
  if (ns < 1e6) return `${(ns / 1e3).toFixed(1)} \u00b5s`;
  return ns < 1e9 ? `${(ns / 1e6).toFixed(2)} ms` : `${(ns / 1e9).toFixed(2)} s`;
}

function axis(low, high, unit, suffix) {
  const rough = (high - low) / unit / 6;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = unit * power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const ticks = [];
  for (let i = Math.ceil(low / step); i * step <= high; ++i) ticks.push([i * step, trimmed((i * step) / unit) + suffix]);
  return { low, high, ticks };
}
const byteAxis = (high) => axis(0, Math.max(high, 1), 1024 ** bytePower(high), " " + BYTE_UNITS[bytePower(high)]);
const timeAxis = ([low, high]) => (high < 1e6 ? axis(low, high, 1e3, " \u00b5s") : axis(low, high, 1e6, " ms"));

// A cleared canvas with its axes drawn, and `spare` pixels left between the plot and the lower labels.
class Plot {
  constructor(canvas, across, up, spare = 0) {
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(this, { pen, across, up, left: 92, right: width - 24, top: 16, bottom: height - 20 - spare });
    pen.font = "12px system-ui, sans-serif";
    for (const [value, label] of up.ticks) {
      this.box(this.left, this.y(value), this.right - this.left, 1, "#e3e7ec");
      this.text(label, this.left - 6, this.y(value) + 4, "right");
    }
    for (const [value, label] of across.ticks) this.text(label, this.x(value), height - 4, "center");
  }

  x(value) {
    const share = (value - this.across.low) / (this.across.high - this.across.low);
    return this.left + Math.min(Math.max(share, 0), 1) * (this.right - this.left);
  }
  y(value) {
    return this.bottom - ((value - this.up.low) / (this.up.high - this.up.low)) * (this.bottom - this.top);
  }
  valueAtX(x) {
    const share = Math.min(Math.max((x - this.left) / (this.right - this.left), 0), 1);
    return this.across.low + share * (this.across.high - this.across.low);
  }
  valueAtY(y) {
    return this.up.low + ((this.bottom - y) / (this.bottom - this.top)) * (this.up.high - this.up.low);
  }
  shows(begin, end) {
    return end >= this.across.low && begin <= this.across.high;
  }
  box(x, y, width, height, colour) {
    this.pen.fillStyle = colour;
    this.pen.fillRect(x, y, width, height);
  }
  text(text, x, y, align, colour = "#5b6675") {
    Object.assign(this.pen, { textAlign: align, fillStyle: colour });
    this.pen.fillText(text, x, y);
  }
  // A labelled row of marks under the plot.
  lane(label, row, colour, spans) {
    const y = this.bottom + 8 + 14 * row;
    this.text(label, this.left - 6, y + 9, "right");
    for (const [begin, end] of spans.filter((marked) => this.shows(...marked))) {
      this.box(this.x(begin), y, Math.max(this.x(end) - this.x(begin), 0.7), 10, colour);
    }
  }
  line(points, colour, dashes = []) {
    Object.assign(this.pen, { strokeStyle: colour, lineWidth: 1.5 });
    this.pen.setLineDash(dashes);
    this.pen.beginPath();
    for (const [x, y] of points) this.pen.lineTo(x, y);
    this.pen.stroke();
  }
}

// The bytes of each kind from each moment at which they change.
function memoryLevels(stays) {
  const changes = new Map();
  const change = (time, kind, bytes) => {
    if (!changes.has(time)) changes.set(time, KINDS.map(() => 0));
    changes.get(time)[kind] += bytes;
  };
  for (const stay of stays) {
    change(stay.begin, stay.kind, stay.bytes);
    change(stay.end, stay.kind, -stay.bytes);
  }
  let held = KINDS.map(() => 0);
  return [...changes.keys()].sort((a, b) => a - b).map((begin, i, times) => {
    held = held.map((bytes, kind) => bytes + changes.get(begin)[kind]);
    return { begin, end: times[i + 1] ?? begin, held, total: held.reduce((a, b) => a + b) };
  });
}

function drawMemory(canvas, { levels, stays, runs, budget, peak }, span) {
  const showsBudget = budget !== null && budget <= 4 * peak;
  const plot = new Plot(canvas, timeAxis(span), byteAxis(showsBudget ? Math.max(budget, peak) : peak), 34);
  // Each column of pixels shows its fullest moment, so no peak is lost.
  const fullest = [];
  for (const level of levels.filter(({ begin, end }) => plot.shows(begin, end))) {
    for (let x = Math.floor(plot.x(level.begin)); x < plot.x(level.end); ++x) {
      if (!(fullest[x]?.total >= level.total)) fullest[x] = level;
    }
  }
  fullest.forEach((level, x) => {
    let top = level.total;
    for (let kind = KINDS.length - 1; kind >= 0; top -= level.held[kind--]) {
      if (level.held[kind] > 0) plot.box(x, plot.y(top), 1, plot.bottom - plot.y(top), KIND_COLOURS[kind]);
    }
  });
  if (showsBudget) plot.line([[plot.left, plot.y(budget)], [plot.right, plot.y(budget)]], INK, [6, 4]);
  if (budget !== null) plot.text(`budget ${formatBytes(budget)}`, plot.right, plot.top - 5, "right", INK);

  plot.lane("evicted", 0, INK, stays.filter((s) => s.evicted).map((s) => [s.end, s.end]));
  plot.lane("recomputed", 1, RECOMPUTATION_COLOUR, runs.filter((r) => r.again).map((r) => [r.begin, r.end]));
  return plot;
}

function drawArena(canvas, { stays }, span) {
  const top = stays.reduce((highest, stay) => Math.max(highest, stay.offset + stay.bytes), 0);
  const plot = new Plot(canvas, timeAxis(span), byteAxis(top));
  for (const stay of stays) {
    if (!plot.shows(stay.begin, stay.end)) continue;
    // Whole pixels: blending thousands of slivers would shift their colour.
    const [x, y] = [plot.x(stay.begin), Math.round(plot.y(stay.offset + stay.bytes))];
    const [width, height] = [plot.x(stay.end) - x, Math.round(plot.y(stay.offset)) - y];
    if (height === 0) continue;
    const withEdge = (size) => (size > 3 ? size - 0.7 : size);
    plot.box(x, y, withEdge(width), withEdge(height), KIND_COLOURS[stay.kind]);
    if (stay.evicted && stay.end <= span[1]) plot.box(x + width - 1.5, y, 1, withEdge(height), INK);
  }
  return plot;
}

function drawHost(canvas, { host_levels: levels, sends, fetches, stalls, end_ns: end }, peak, span) {
  const plot = new Plot(canvas, timeAxis(span), byteAxis(peak), 48);
  const corners = levels.flatMap(([from, bytes], i) => [from, levels[i + 1]?.[0] ?? end].map((time) => [plot.x(time), plot.y(bytes)]));
  plot.line(corners, KIND_COLOURS[0]);
  plot.lane("to the host", 0, KIND_COLOURS[1], sends);
  plot.lane("from the host", 1, KIND_COLOURS[3], fetches);
  plot.lane("stalled", 2, RECOMPUTATION_COLOUR, stalls);
  return plot;
}

function drawSlowdown(canvas, forecast, budget) {
  const worst = Math.max(1.05, ...forecast.costs.map((cost) => cost.slowdown));
  const plot = new Plot(canvas, byteAxis(forecast.peak_bytes), axis(1, 1 + (worst - 1) * 1.15, 1, "\u00d7"));
  const wall = plot.x(forecast.smallest_budget_bytes) - plot.left;
  plot.box(plot.left, plot.top, wall, plot.bottom - plot.top, "#d55e0026");
  plot.text(`out of memory below ${formatBytes(forecast.smallest_budget_bytes)}`, plot.left, plot.top - 5, "left");
  if (budget !== null && budget < forecast.peak_bytes) {
    plot.line([[plot.x(budget), plot.top], [plot.x(budget), plot.bottom]], INK, [6, 4]);
    plot.text("budget", plot.x(budget) + 5, plot.top + 11, "left", INK);
  }
  const points = forecast.costs.map((cost) => [plot.x(cost.budget_bytes), plot.y(cost.slowdown)]);
  plot.line(points, KIND_COLOURS[0]);
  for (const [x, y] of points) plot.box(x - 2.5, y - 2.5, 5, 5, KIND_COLOURS[0]);
  return plot;
}
