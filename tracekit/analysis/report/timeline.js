// The last two charts are the sessions and the chunks of one request.
const [sessions, detail] = plots.slice(-2);
const outputs = { text: template.layout.colorway[0], reasoning: template.layout.colorway[3], tool: template.layout.colorway[2] };

function showRequest(place) {
  const { title, about, series } = data.requests[place];
  detail.parentNode.querySelector("h2").textContent = title;
  detail.parentNode.querySelector("p").textContent = about;
  const dots = series.map((one) => ({ ...one, mode: "markers", marker: outputs[one.name] ? { size: 5, color: outputs[one.name] } : { size: 9, symbol: "circle-open" } }));
  const { xaxis, yaxis } = detail.layout;
  const fresh = { autorange: true, rangemode: "tozero" };
  return Plotly.react(detail, dots, { ...detail.layout, xaxis: { ...xaxis, ...fresh }, yaxis: { ...yaxis, ...fresh } });
}

sessions.on("plotly_click", ({ points }) => showRequest(points[0].customdata).then(() => detail.scrollIntoView({ block: "nearest" })));
await showRequest(data.slowest);

// Zooming one chart over time zooms them all.
const overTime = plots.filter((plot) => plot.layout.meta === "time");
for (const plot of overTime) {
  plot.on("plotly_relayout", () => {
    const range = plot.layout.xaxis.range;
    for (const other of overTime) {
      if (String(other.layout.xaxis.range) !== String(range)) Plotly.update(other, {}, { "xaxis.range": [...range] });
    }
  });
}
