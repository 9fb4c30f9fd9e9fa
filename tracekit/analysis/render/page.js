const { figures, template, data } = JSON.parse(document.getElementById("payload").textContent);
const plots = [...document.querySelectorAll(".plot")];
const config = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };
await Promise.all(figures.map(({ data, layout }, i) => Plotly.newPlot(plots[i], data, { ...layout, template }, config)));
