// Charts are drawn without this. It adds the values under the pointer, and a legend that picks
// out or hides a series.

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

function showReadings(chart, event) {
  const box = chart.querySelector(".plot").getBoundingClientRect();
  const pointed = (100 * (event.clientX - box.left)) / box.width;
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

function connectKey(key, traces) {
  const isOwn = (trace) => trace.dataset.label === key.textContent;
  const pickOut = (on) => traces.forEach((t) => t.classList.toggle("faint", on && !isOwn(t)));
  key.addEventListener("pointerenter", () => pickOut(key.ariaPressed === "true"));
  key.addEventListener("pointerleave", () => pickOut(false));
  key.addEventListener("click", () => {
    key.ariaPressed = key.ariaPressed !== "true";
    traces.filter(isOwn).forEach((trace) => trace.classList.toggle("off"));
    pickOut(false);
  });
}

for (const chart of document.querySelectorAll(".chart")) {
  const plot = chart.querySelector(".plot");
  for (const type of ["pointermove", "pointerdown"]) {
    plot.addEventListener(type, (event) => showReadings(chart, event));
  }
  plot.addEventListener("mouseleave", () => (chart.querySelector(".readout").hidden = true));
  const traces = [...chart.querySelectorAll(".trace")];
  chart.querySelectorAll(".key").forEach((key) => connectKey(key, traces));
}
