const { figures, template, data } = JSON.parse(document.getElementById("payload").textContent);
const plots = [...document.querySelectorAll(".plot")];
const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
// On a phone the buttons would cover the legend. A double click resets the zoom there too.
const config = { responsive: true, displaylogo: false, modeBarButtons, displayModeBar: innerWidth > 600 && "hover" };
const TICK_PIXELS = 66;

function clockTime(runSeconds, decimals = 0) {
  const time = new Date((data.startUnixS + runSeconds) * 1000).toISOString();
  return time.slice(11, decimals ? 20 + decimals : 19);
}

// Ticks at round run times, each with the time of day under it, to hold against a server's dashboards.
function clockTicks(plot, [from, to]) {
  if (!data?.startUnixS) return {};
  const least = (to - from) / Math.max(2, Math.floor(plot.clientWidth / TICK_PIXELS) - 1);
  const step = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(least))).find((size) => size >= least);
  const tickvals = Array.from({ length: Math.floor(to / step) - Math.ceil(from / step) + 1 }, (_, at) => (Math.ceil(from / step) + at) * step);
  const decimals = Math.min(Math.max(0, -Math.floor(Math.log10(step))), 3);
  const ticktext = tickvals.map((at) => `${at.toLocaleString("en-US")}<br>${clockTime(at, decimals)}`);
  return { tickvals, ticktext, tickangle: 0, title: { text: "run time, s, and UTC" } };
}

await Promise.all(
  figures.map(({ data, layout }, at) => {
    const ticks = layout.meta === "time" && layout.xaxis.range ? clockTicks(plots[at], layout.xaxis.range) : {};
    return Plotly.newPlot(plots[at], data, { ...layout, xaxis: { ...layout.xaxis, ...ticks }, template }, config);
  }),
);

// Zooming one chart over time zooms them all.
const overTime = plots.filter((plot) => plot.layout.meta === "time");
for (const plot of overTime) {
  plot.on("plotly_relayout", (changes) => {
    if (!Object.keys(changes).some((key) => key.startsWith("xaxis."))) return;
    const range = [...plot.layout.xaxis.range];
    for (const other of overTime) {
      const ticks = Object.entries(clockTicks(other, range)).map(([key, value]) => [`xaxis.${key}`, value]);
      Plotly.update(other, {}, { "xaxis.range": [...range], ...Object.fromEntries(ticks) });
    }
  });
}
