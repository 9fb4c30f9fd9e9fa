// Draws the last three charts: all sessions, one session, and one request. The address names the request.
const [overview, sessionPlot, requestPlot] = plots.slice(-3);
const [blue, orange, green, purple, red, , , grey] = template.layout.colorway;
const requests = data.requests.id.map((_, at) =>
  Object.fromEntries(Object.entries(data.requests).map(([name, column]) => [name, column[at]])),
);
const PHASES = [
  { name: "before sending", from: "due", to: "sent", color: "#cbd5e1", ok: true },
  { name: "before first token", from: "sent", to: "first", color: orange, ok: true },
  { name: "output", from: "first", to: "end", color: blue, ok: true },
  { name: "not ok", from: "due", to: "end", color: red, ok: false },
];
const OUTPUT_COLORS = { text: blue, reasoning: purple, tool: green };
const NAME_CHARS = innerWidth < 600 ? 10 : 28;

// plotly reads tags in its labels.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function bars(shown, rowOf, width) {
  const pointing = (some, repeat) => ({
    customdata: some.flatMap((request) => Array(repeat).fill(request.id)),
    hovertemplate: "request %{customdata}<extra></extra>",
  });
  const phases = PHASES.map(({ name, from, to, color, ok }) => {
    const some = shown.filter((request) => (request.status === "ok") === ok);
    const x = some.flatMap((request) => [request[from], request[to], null]);
    const y = some.flatMap((request) => [rowOf(request), rowOf(request), null]);
    return { name, x, y, mode: "lines", line: { color, width, simplify: false }, ...pointing(some, 3) };
  });
  // A request can be far narrower than a pixel, so each also has a mark to see and to click.
  const color = shown.map((request) => (request.status === "ok" ? grey : red));
  const marker = { symbol: "line-ns-open", size: width, color };
  const marks = { x: shown.map((request) => request.due), y: shown.map(rowOf), mode: "markers", marker };
  return [...phases, { ...marks, showlegend: false, ...pointing(shown, 1) }];
}

function caption(plot, title, text) {
  plot.parentNode.querySelector("h2").textContent = title;
  plot.parentNode.querySelector("p").textContent = text;
}

function redraw(plot, traces, xaxis, yaxis, more) {
  const { layout } = plot;
  const axes = { xaxis: { ...layout.xaxis, ...xaxis }, yaxis: { ...layout.yaxis, ...yaxis } };
  return Plotly.react(plot, traces, { ...layout, ...axes, showlegend: true, ...more });
}

function drawOverview() {
  const ticktext = data.sessions.map((name) => escaped(name.length > NAME_CHARS ? `…${name.slice(-NAME_CHARS)}` : name));
  const rows = { tickvals: [...ticktext.keys()], ticktext, tickfont: { size: 9 }, range: [ticktext.length, -1] };
  return redraw(overview, bars(requests, (request) => request.session, 7), {}, { ...rows, zeroline: false });
}

function drawSession(chosen) {
  const own = requests.filter((request) => request.session === chosen.session);
  const rows = new Map(own.map((request, row) => [request, row]));
  const row = rows.get(chosen);
  const band = { type: "rect", xref: "paper", x0: 0, x1: 1, y0: row - 0.5, y1: row + 0.5, layer: "below" };
  const shapes = [{ ...band, fillcolor: "#fef3c7", line: { width: 1, color: "#fcd34d" } }];
  const named = own.filter((_, at) => at % Math.ceil(own.length / 8) === 0);
  const ticks = { tickvals: named.map((request) => rows.get(request)), ticktext: named.map((request) => `${request.turn}`) };
  caption(sessionPlot, `Session ${data.sessions[chosen.session]}`, `A row for each request. Request ${chosen.id} is in yellow.`);
  const traces = bars(own, (request) => rows.get(request), Math.max(2, Math.min(14, 160 / own.length)));
  return redraw(sessionPlot, traces, { autorange: true }, { ...ticks, range: [own.length, -1], zeroline: false }, { shapes });
}

function facts(request) {
  const known = (value, words) => (value === null ? [] : [words.replace("#", () => value.toLocaleString("en-US"))]);
  const parts = [
    ...known(request.turn, "Turn #"),
    request.status,
    ...known(request.error_kind, "#"),
    ...known(request.replica, "replica #"),
    ...known(data.startUnixS && clockTime(request.due), "due at # UTC"),
    ...known(request.input_tokens, "# tokens in"),
    ...known(request.cached_tokens, "# cached"),
    ...known(request.output_tokens, "# out"),
    ...known(request.ttft_ms, "TTFT # ms"),
    ...known(request.tpot_ms, "TPOT # ms"),
    ...known(request.e2e_ms, "E2E # ms"),
  ];
  if (!request.seq) return `${parts.join(", ")}. No chunk came.`;
  const isThinned = request.seq.length < request.chunk_count;
  const thinned = ` ${request.seq.length.toLocaleString("en-US")} of its ${request.chunk_count.toLocaleString("en-US")} chunks are drawn.`;
  return `${parts.join(", ")}.${isThinned ? thinned : ""}`;
}

function drawRequest(request) {
  const dots = [...new Set(request.kind)].map((kind) => {
    const own = (column) => column?.filter((_, at) => request.kind[at] === kind);
    const color = OUTPUT_COLORS[kind];
    const marker = color ? { size: 5, color } : { size: 9, symbol: "circle-open" };
    const y = own(request.seq).map((seq) => seq + 1);
    return { name: escaped(String(kind)), x: own(request.at), y, text: own(request.text), mode: "markers", marker };
  });
  caption(requestPlot, `Request ${request.id}`, facts(request));
  const fresh = { autorange: true, rangemode: "tozero" };
  return redraw(requestPlot, dots, fresh, fresh);
}

async function show(id) {
  const request = requests.find((each) => each.id === id);
  if (request) await Promise.all([drawSession(request), drawRequest(request)]);
}

async function followAddress() {
  if (!location.hash.startsWith("#request-")) return;
  await show(location.hash.slice("#request-".length));
  sessionPlot.parentNode.scrollIntoView();
}

for (const plot of [overview, sessionPlot]) {
  plot.on("plotly_click", ({ points }) => (location.hash = `request-${points[0].customdata}`));
}
addEventListener("hashchange", followAddress);
// A second click on the same link changes no address.
addEventListener("click", ({ target }) => target.hash === location.hash && followAddress());
await drawOverview();
await show(data.first);
await followAddress();
