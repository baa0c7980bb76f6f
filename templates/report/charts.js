// Charts are drawn without this. It adds the values under the pointer or the arrow keys, and a
// legend that picks out or hides a series. It listens on the document, so charts may come and go.

const MOST_READINGS = 10;

function nearest(readings, place) {
  const distance = (reading) => Math.abs(reading[0] - place);
  return readings.reduce((best, each) => (distance(each) < distance(best) ? each : best));
}

function readoutLine(text, colour = "") {
  const line = document.createElement("div");
  line.textContent = text;
  line.style.color = colour;
  return line;
}

function showReadings(chart, pointed) {
  const traces = [...chart.querySelectorAll(".trace:not(.off)")];
  if (!traces.length) return;
  const readings = traces.map((trace) => nearest(JSON.parse(trace.dataset.readings), pointed));
  const [place, x] = nearest(readings, pointed);
  const lines = traces.flatMap((trace, n) => {
    const text = `${trace.dataset.label}: ${readings[n][2]}`;
    return readings[n][0] === place ? [readoutLine(text, getComputedStyle(trace).color)] : [];
  });
  const rest = lines.splice(MOST_READINGS);
  if (rest.length) lines.push(readoutLine(`and ${rest.length} more`));

  const readout = chart.querySelector(".readout");
  readout.replaceChildren(readoutLine(`${chart.dataset.xLabel} ${x}`), ...lines);
  readout.style.inset = place > 50 ? "0 auto auto 0" : "0 0 auto auto";
  readout.hidden = false;
  for (const end of ["x1", "x2"]) chart.querySelector(".pointer").setAttribute(end, `${place}%`);
}

function followPointer(event, plot) {
  const box = plot.getBoundingClientRect();
  showReadings(plot.closest(".chart"), (100 * (event.clientX - box.left)) / box.width);
}

function followKeys(event, plot) {
  const traces = [...plot.querySelectorAll(".trace:not(.off)")];
  const places = traces.flatMap((trace) => JSON.parse(trace.dataset.readings).map(([at]) => at));
  const isShown = !plot.querySelector(".readout").hidden;
  const now = isShown ? parseFloat(plot.querySelector(".pointer").getAttribute("x1")) : 101;
  const place = {
    ArrowLeft: Math.max(0, ...places.filter((at) => at < now)),
    ArrowRight: Math.min(100, ...places.filter((at) => at > now)),
    Home: 0,
    End: 100,
  }[event.key];
  if (place === undefined || event.altKey || event.metaKey) return;
  event.preventDefault();
  showReadings(plot.closest(".chart"), place);
}

function hideReadings(event, plot) {
  if (!plot.contains(event.relatedTarget)) plot.querySelector(".readout").hidden = true;
}

// A legend outside any chart is that of all the charts beside it.
function applyLegend(legend, pointedKey) {
  const off = [...legend.querySelectorAll('.key[aria-pressed="false"]')].map((k) => k.textContent);
  const picked = pointedKey?.ariaPressed === "true" ? pointedKey.textContent : null;
  for (const trace of legend.parentElement.querySelectorAll(".trace")) {
    trace.classList.toggle("off", off.includes(trace.dataset.label));
    trace.classList.toggle("faint", picked !== null && trace.dataset.label !== picked);
  }
}

function listen(type, selector, action) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) action(event, element);
  });
}

listen("pointermove", ".plot", followPointer);
listen("pointerdown", ".plot", followPointer);
listen("keydown", ".plot", followKeys);
listen("mouseout", ".plot", hideReadings);
listen("focusout", ".plot", hideReadings);
listen("pointerover", ".key", (_, key) => applyLegend(key.parentElement, key));
listen("pointerout", ".key", (_, key) => applyLegend(key.parentElement));
listen("click", ".key", (_, key) => {
  key.ariaPressed = key.ariaPressed !== "true";
  applyLegend(key.parentElement);
});
