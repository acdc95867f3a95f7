// Text from the model enters the page only through `append` and `textContent`, never as markup.

const byId = (id) => document.getElementById(id);
const { title, inputs, threads, profile, memory, kernels } = JSON.parse(byId("data").textContent);

const ROWS_AT_ONCE = 200;
const PLOT = { left: 58, right: 628, top: 18, bottom: 206 };

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const short = (number) => number.toLocaleString("en", { maximumSignificantDigits: 3 });
const percent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const duration = (microseconds) => (microseconds < 1e3 ? `${short(microseconds)} µs` : `${short(microseconds / 1e3)} ms`);
const size = (bytes) => (bytes < 1e6 ? `${short(bytes / 1e3)} kB` : `${short(bytes / 1e6)} MB`);
const roof = (intensity) => Math.min(profile.peak_gflops, intensity * profile.peak_gigabytes_per_second);

const launches = profile.launches.map((launch, position) => {
  const nanoseconds = Math.max(1, launch.microseconds * 1e3);
  return {
    ...launch,
    position,
    gflops: launch.operations / nanoseconds,
    bandwidth: launch.bytes / nanoseconds,
    intensity: launch.operations / Math.max(1, launch.bytes),
    nodes: launch.origins.join(", ") || launch.name,
    searched: [launch.file, launch.name, ...launch.origins].join("\n").toLowerCase(),
  };
});
// Host steps and the overhead have no kernel. With them, the rows add up to the run.
const overhead = { name: "runtime overhead", calls: 1, microseconds: profile.overhead_microseconds };
const hostRows = [...profile.host_steps, overhead].map((step, index) => {
  const nodes = step.origin === undefined ? step.name : `${step.origin} (host ${step.name})`;
  const origins = step.origin === undefined ? [] : [step.origin];
  return { ...step, position: launches.length + index, origins, nodes, searched: nodes.toLowerCase() };
});
const rows = [...launches, ...hostRows];
const longestTime = largest(rows.map((row) => row.microseconds));

// A column is its cell's text, and the key that sorts it.
const COLUMNS = {
  "#": [(x) => x.position, (x) => x.position],
  Time: [(x) => duration(x.microseconds), (x) => -x.microseconds],
  Share: [(x) => percent(x.microseconds / profile.run_microseconds), (x) => -x.microseconds],
  "GFLOP/s": [(x) => x.gflops?.toFixed(1) ?? "", (x) => -(x.gflops ?? 0)],
  "GB/s": [(x) => x.bandwidth?.toFixed(1) ?? "", (x) => -(x.bandwidth ?? 0)],
  Nodes: [(x) => x.nodes, (x) => -x.origins.length],
};
const TABS = {
  "Loop nest": (launch) => kernels[launch.kernel].loops,
  Trace: (launch) => kernels[launch.kernel].trace,
  Assembly: (launch) => kernels[launch.kernel].assembly,
  Nodes: (launch) => launch.origins.join("\n"),
};
const view = { order: "Time", tab: "Loop nest", rows: ROWS_AT_ONCE, chosen: undefined };

function filled(element, attributes, children) {
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(byId("roofline").namespaceURI, tag), attributes, children);

/** A button for each of `options`, which sets `view[setting]` and redraws. */
function choices(options, setting, redraw) {
  const buttons = Object.keys(options).map((name) => html("button", { "aria-pressed": name === view[setting] }, name));
  for (const button of buttons) {
    button.onclick = () => {
      view[setting] = button.textContent;
      buttons.forEach((other) => other.setAttribute("aria-pressed", other === button));
      redraw();
    };
  }
  return buttons;
}

function showTotals() {
  document.title = `${title} – Tilery`;
  byId("title").textContent = title;
  byId("inputs").textContent = inputs;
  const totals = {
    Run: duration(profile.run_microseconds),
    Threads: threads,
    Launches: launches.length,
    "Host steps": profile.host_steps.length,
    Kernels: kernels.length,
    Weights: size(profile.weight_bytes),
    Arena: size(memory.arena_bytes),
    Compiling: duration(1e3 * sum(profile.compile_milliseconds.map(([, time]) => time))),
  };
  for (const [name, value] of Object.entries(totals)) {
    byId("totals").append(html("div", {}, html("dt", {}, name), html("dd", {}, value)));
  }
}

function logScale(values, from, to) {
  const powers = values.map(Math.log10).sort((a, b) => a - b);
  const [low, high] = [Math.floor(powers[0]), Math.floor(powers.at(-1)) + 1];
  const ticks = Array.from({ length: high - low + 1 }, (_, step) => 10 ** (low + step));
  return { ticks, at: (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low) };
}

function linearScale(end, from, to) {
  const power = 10 ** Math.max(0, Math.floor(Math.log10(end / 5)));
  const step = power * [1, 2, 5, 10].find((factor) => end / (power * factor) <= 6);
  const ticks = Array.from({ length: Math.floor(end / step) + 1 }, (_, count) => count * step);
  return { ticks, at: (value) => from + ((to - from) * value) / Math.max(1, end) };
}

function drawAxes(plot, x, y, { across, up, yText = short }) {
  for (const tick of x.ticks) {
    plot.append(svg("path", { class: "grid", d: `M${x.at(tick)} ${PLOT.top}V${PLOT.bottom}` }));
    plot.append(svg("text", { x: x.at(tick), y: PLOT.bottom + 15, "text-anchor": "middle" }, short(tick)));
  }
  for (const tick of y.ticks) {
    plot.append(svg("path", { class: "grid", d: `M${PLOT.left} ${y.at(tick)}H${PLOT.right}` }));
    plot.append(svg("text", { x: PLOT.left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, yText(tick)));
  }
  plot.append(svg("text", { x: (PLOT.left + PLOT.right) / 2, y: PLOT.bottom + 30, "text-anchor": "middle" }, across));
  plot.append(svg("text", { x: PLOT.left, y: PLOT.top - 7 }, up));
}

function drawRoofline() {
  const { peak_gflops: peak, peak_gigabytes_per_second: bandwidth } = profile;
  const [plot, ridge] = [byId("roofline"), peak / bandwidth];
  // A launch that only moves data has no place on logarithmic axes.
  const computing = launches.filter((x) => x.operations > 0).sort((a, b) => b.microseconds - a.microseconds);
  const x = logScale([ridge, ...computing.map((launch) => launch.intensity)], PLOT.left, PLOT.right);
  const speeds = [peak, roof(x.ticks[0]), ...computing.map((launch) => launch.gflops)];
  const y = logScale(speeds, PLOT.bottom, PLOT.top);
  const up = `GFLOP/s, under measured peaks of ${short(peak)} GFLOP/s and ${short(bandwidth)} GB/s`;
  drawAxes(plot, x, y, { across: "operations per byte", up });
  const points = [x.ticks[0], ridge, x.ticks.at(-1)].map((corner) => [x.at(corner), y.at(roof(corner))]);
  plot.append(svg("polyline", { class: "roof", points }));
  for (const { position, intensity, gflops, microseconds, nodes } of computing) {
    const dot = { cx: x.at(intensity), cy: y.at(gflops), r: Math.max(2, 9 * Math.sqrt(microseconds / longestTime)) };
    const hint = svg("title", {}, `${nodes}: ${duration(microseconds)}, ${short(gflops)} GFLOP/s`);
    plot.append(svg("circle", { class: "mark", "data-launch": position, ...dot }, hint));
  }
}

function drawMemory() {
  const plot = byId("memory");
  const x = linearScale(launches.length, PLOT.left, PLOT.right);
  const y = linearScale(memory.arena_bytes, PLOT.bottom, PLOT.top);
  const unshared = sum(memory.allocations.map(({ bytes }) => bytes));
  const up = `offset in an arena of ${size(memory.arena_bytes)}, which would be ${size(unshared)} without reuse`;
  drawAxes(plot, x, y, { across: "launch", up, yText: size });
  for (const { name, offset, bytes, first, last } of memory.allocations) {
    const [left, top] = [x.at(first), y.at(offset + bytes)];
    const box = { x: left, y: top, width: x.at(last + 1) - left, height: Math.max(1, y.at(offset) - top) };
    const hint = svg("title", {}, `${name ?? "workspace"}: ${size(bytes)}, launches ${first} to ${last}`);
    plot.append(svg("rect", { class: name === null ? "mark workspace" : "mark", "data-launch": first, ...box }, hint));
  }
}

function showRows() {
  const [wanted, key] = [byId("find").value.toLowerCase(), COLUMNS[view.order][1]];
  const found = rows.filter((launch) => launch.searched.includes(wanted)).sort((a, b) => key(a) - key(b));
  const row = (launch) => {
    const cells = Object.values(COLUMNS).map(([text]) => html("td", {}, text(launch)));
    const style = `--time: ${percent(launch.microseconds / longestTime)}`;
    return html("tr", { "data-launch": launch.position, tabindex: 0, style }, ...cells);
  };
  byId("rows").replaceChildren(...found.slice(0, view.rows).map(row));
  byId("more").hidden = found.length <= view.rows;
  const time = sum(found.map((launch) => launch.microseconds));
  byId("matches").textContent = `${found.length} of ${rows.length} rows, ${duration(time)}`;
  view.chosen ??= found.find((launch) => "kernel" in launch);
  highlight();
}

function highlight() {
  document.querySelectorAll(".chosen").forEach((element) => element.classList.remove("chosen"));
  document.querySelectorAll(`[data-launch="${view.chosen?.position}"]`).forEach((x) => x.classList.add("chosen"));
  // The last dot is drawn on top.
  byId("roofline").append(...document.querySelectorAll("circle.chosen"));
}

function showKernel() {
  const launch = view.chosen;
  byId("kernel").hidden = launch?.kernel === undefined;
  if (byId("kernel").hidden) return;
  byId("kernel-name").textContent = `${launch.file}: ${launch.name}`;
  byId("kernel-facts").textContent = [
    `${duration(launch.microseconds)} in ${launch.calls === 1 ? "one call" : `${launch.calls} calls`}`,
    launch.fallback ? `${launch.rule} schedule, as a fallback: ${launch.fallback}` : `${launch.rule} rule`,
    `output [${launch.output_shape.join(", ")}]`,
    `${size(launch.bytes)} of data`,
    `${percent(launch.gflops / profile.peak_gflops)} of peak arithmetic`,
    `${percent(launch.bandwidth / profile.peak_gigabytes_per_second)} of memory bandwidth`,
  ].join(" · ");
  byId("listing").textContent = TABS[view.tab](launch);
  byId("listing").scrollTo(0, 0);
}

function choose(event) {
  const element = event.target.closest("[data-launch]");
  if (!element) return;
  view.chosen = rows[element.dataset.launch];
  highlight();
  showKernel();
}

document.onclick = choose;
document.onkeydown = (event) => {
  if (event.key === "Enter") choose(event);
};
byId("find").oninput = showRows;
byId("more").onclick = () => {
  view.rows *= 2;
  showRows();
};
byId("columns").append(...choices(COLUMNS, "order", showRows).map((button) => html("th", {}, button)));
byId("tabs").append(...choices(TABS, "tab", showKernel));
showTotals();
drawRoofline();
drawMemory();
showRows();
showKernel();
