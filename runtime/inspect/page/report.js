const byId = (id) => document.getElementById(id);
const profile = JSON.parse(byId("data").textContent);
const { total, forecast, timeline, host, budget_bytes: budget } = profile;

function showSummary() {
  if (profile.title) byId("title").textContent = document.title = profile.title;
  byId("subtitle").textContent = `Device: ${profile.device}. Policy: ${profile.policy}.`;
  const figures = [
    ["peak", formatBytes(total.at_peak_bytes)],
    ["budget", budget === null ? "none" : formatBytes(budget)],
    ["peak with no budget", forecast && formatBytes(forecast.peak_bytes)],
    ["smallest budget", forecast && formatBytes(forecast.smallest_budget_bytes)],
    ["evictions", total.evictions.toLocaleString("en")],
    ["compute", formatTime(total.compute_ns)],
    ["recomputation", `+${((100 * total.recompute_ns) / (total.compute_ns || 1)).toFixed(1)}%`],
    ["peak on the host", host && formatBytes(host.host_peak_bytes)],
    ["sent / fetched", host && `${formatBytes(host.offloaded_bytes)} / ${formatBytes(host.reloaded_bytes)}`],
    ["stalls", host && formatTime(host.stall_ns)],
  ];
  for (const [name, value] of figures.filter(([, known]) => known)) {
    byId("figures").append(element("div", {}, element("dt", {}, name), element("dd", {}, value)));
  }
  KINDS.forEach((kind, i) => byId("legend").append(element("span", {}, element("i", { style: `background: ${KIND_COLOURS[i]}` }), kind)));
  byId("host-section").hidden = !host;
  byId("cut").hidden = !timeline.is_cut;
}

function showTables() {
  const bytes = (heading, key) => numberColumn(heading, key, formatBytes);
  const account = [
    bytes("asked for", "requested_bytes"),
    bytes("aligned", "aligned_bytes"),
    bytes("workspace", "workspace_bytes"),
    bytes("running total", "running_total_bytes"),
    bytes("at the peak", "at_peak_bytes"),
    numberColumn("compute", "compute_ns", formatTime),
    numberColumn("evictions", "evictions"),
    numberColumn("recomputation", "recompute_ns", formatTime),
  ];
  const shapes = profile.modules.some((row) => row.outputs.length > 0) ? [textColumn("inputs", "inputs"), textColumn("outputs", "outputs")] : [];
  showTable(byId("modules"), [textColumn("module", "name"), textColumn("type", "type"), textColumn("pass", "pass"), ...account, ...shapes], profile.modules, total);
  showTable(byId("ops"), [textColumn("op", "name"), numberColumn("runs", "runs"), ...account], profile.ops, total);
  showTable(byId("largest"), [...["module", "pass", "op", "kind", "shape"].map((key) => textColumn(key, key)), bytes("size", "bytes")], profile.largest_at_peak);
  const kinds = KINDS.map((name) => ({
    name,
    at_peak_bytes: total.at_peak[name],
    requested_bytes: name === "workspace" ? total.workspace_bytes : total.requested[name],
  }));
  showTable(byId("kinds"), [textColumn("kind", "name"), bytes("at the peak", "at_peak_bytes"), bytes("asked for", "requested_bytes")], kinds,
            { ...total, requested_bytes: total.requested_bytes + total.workspace_bytes });
}

function explainOnHover(canvas, explain) {
  const tooltip = byId("tooltip");
  canvas.addEventListener("pointerleave", () => (tooltip.hidden = true));
  canvas.addEventListener("pointermove", (event) => {
    tooltip.textContent = explain(event.offsetX, event.offsetY) ?? "";
    tooltip.hidden = tooltip.textContent === "";
    tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20))}px`;
    tooltip.style.top = `${event.clientY + 14}px`;
  });
}

function showCharts() {
  const stays = timeline.stays.map(([begin, end, offset, bytes, kind, module, op, shape, evicted]) => ({ begin, end, offset, bytes, kind, module, op, shape, evicted }));
  const runs = timeline.runs.map(([begin, end, module, op, again]) => ({ begin, end, module, op, again }));
  const history = { stays, runs, levels: memoryLevels(stays), budget, peak: total.at_peak_bytes };
  const whole = [0, Math.max(timeline.end_ns, 1)];
  const plots = {};
  let span = whole;
  const draw = () => {
    plots.memory = drawMemory(byId("memory"), history, span);
    plots.arena = drawArena(byId("arena"), history, span);
    if (host) plots.host = drawHost(byId("host"), timeline, host.host_peak_bytes, span);
    if (forecast) plots.slowdown = drawSlowdown(byId("slowdown"), forecast, budget);
  };
  const zoom = (to) => {
    span = to;
    draw();
  };
  draw();
  addEventListener("resize", draw);

  for (const name of ["memory", "arena", "host"]) {
    let pressedAt = null;
    byId(name).ondblclick = () => zoom(whole);
    byId(name).onpointerdown = (event) => (pressedAt = event.offsetX);
    byId(name).onpointerleave = () => (pressedAt = null);
    byId(name).onpointerup = (event) => {
      const [from, to] = [pressedAt ?? event.offsetX, event.offsetX].sort((a, b) => a - b);
      const chosen = [plots[name].valueAtX(from), plots[name].valueAtX(to)];
      pressedAt = null;
      if (to - from > 4 && chosen[1] - chosen[0] > 100) zoom(chosen);
    };
  }

  const during = (time) => ({ begin, end }) => begin <= time && time < end;
  const source = ({ op, module }) => `${profile.ops[op].name} in ${profile.modules[module].name} (${profile.modules[module].pass})`;
  explainOnHover(byId("memory"), (x) => {
    const time = plots.memory.valueAtX(x);
    const [level, run] = [history.levels.find(during(time)), runs.find(during(time))];
    return level && [
      `${formatTime(time)}: ${run ? (run.again ? "recomputing " : "") + source(run) : host ? "moving a tensor, or waiting for one" : "moving a tensor"}`,
      ...KINDS.map((kind, i) => `${kind}: ${formatBytes(level.held[i])}`),
      `total: ${formatBytes(level.total)}`,
    ].join("\n");
  });
  explainOnHover(byId("arena"), (x, y) => {
    const address = plots.arena.valueAtY(y);
    const stay = stays.filter(during(plots.arena.valueAtX(x))).find(({ offset, bytes }) => offset <= address && address < offset + bytes);
    return stay && `${source(stay)}\n${formatBytes(stay.bytes)} of ${KINDS[stay.kind]} ${timeline.shapes[stay.shape]}` + (stay.evicted ? `\nevicted at ${formatTime(stay.end)}` : "");
  });
  if (!forecast) {
    byId("slowdown").remove();
    byId("slowdown-note").textContent = "The profile has no ops, or too many to replay. Profile one step to see this chart.";
    return;
  }
  explainOnHover(byId("slowdown"), (x) => {
    const cost = forecast.costs.find(({ budget_bytes }) => Math.abs(plots.slowdown.x(budget_bytes) - x) < 15);
    return cost && `${cost.slowdown.toFixed(3)}\u00d7 in ${formatBytes(cost.budget_bytes)}`;
  });
}

showSummary();
showTables();
showCharts();
