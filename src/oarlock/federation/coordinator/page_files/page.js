// Everything that a silo sent becomes a text node, never markup.
const SVG_TAGS = new Set(["svg", "line", "text", "polyline", "circle"]);
const NOT_FIGURES = new Set(["round", "step", "samples", "seconds", "bytes_down", "bytes_up"]);
const TROUBLE = new Set(["not answering", "refused", "left", "revoked", "invite expired"]);
const SERIES = { train: "training", silos: "validation on silos", coordinator: "validation at coordinator" };

function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function siloRow([name, silo]) {
  const usage = silo.usage;
  const cell = (...content) => make("td", {}, ...content);
  return make("tr", {},
    cell(name),
    make("td", { class: TROUBLE.has(silo.state) ? "bad" : "" }, silo.state, make("small", {}, silo.note ?? "")),
    cell(silo.layout ?? "", make("small", {}, silo.system ?? "")),
    cell(silo.last_counted ? `round ${silo.last_counted}` : "–"),
    cell(usage ? `${Math.round(usage.cpu)}%` : "–"),
    cell(usage ? `${size(usage.memory)} of ${size(usage.memory_total)}` : "–"),
    cell(usage?.gpu == null ? "–" : `${Math.round(usage.gpu)}%, ${size(usage.gpu_memory)}`));
}

function curve(figure, lines, rounds) {
  const known = lines.filter((line) => typeof line[figure] === "number");
  let low = known.reduce((least, line) => Math.min(least, line[figure]), Infinity);
  let high = known.reduce((most, line) => Math.max(most, line[figure]), -Infinity);
  if (low === high) [low, high] = [low - 0.5, high + 0.5];
  const x = (round) => 56 + (410 * (round - 1)) / Math.max(1, rounds - 1);
  const y = (value) => 190 - (178 * (value - low)) / (high - low);
  const chart = make("svg", { viewBox: "0 0 480 220", role: "img", "aria-label": `${figure} by round` });
  for (const value of [0, 1, 2, 3].map((third) => low + ((high - low) * third) / 3)) {
    chart.append(
      make("line", { x1: 56, x2: 466, y1: y(value), y2: y(value) }),
      make("text", { x: 50, y: y(value) + 4, "text-anchor": "end" }, Number(value.toPrecision(3))));
  }
  for (const round of new Set([0, 1, 2, 3, 4].map((quarter) => 1 + Math.round(((rounds - 1) * quarter) / 4)))) {
    chart.append(make("text", { x: x(round), y: 212, "text-anchor": "middle" }, round));
  }
  const legend = make("p", { class: "legend" });
  for (const [kind, title] of Object.entries(SERIES)) {
    const points = known.filter((line) => (line.on ?? line.split) === kind);
    if (!points.length) continue;
    const last = points.at(-1);
    chart.append(
      make("polyline", { class: kind, points: points.map((line) => `${x(line.round)},${y(line[figure])}`).join(" ") }),
      make("circle", { class: kind, cx: x(last.round), cy: y(last[figure]), r: 3 }));
    legend.append(make("span", { class: kind }, `${title} ${Number(last[figure].toPrecision(4))}`), " ");
  }
  return make("section", {}, make("h2", {}, `${figure} by round`), legend, chart);
}

function timeline(line) {
  const absent = line.absent.length ? `; without ${line.absent.join(", ")}` : "";
  const heading = `${line.seconds.toFixed(1)} s, ${size(line.bytes_down)} out, ${size(line.bytes_up)} in${absent}`;
  const round = make("div", { class: "round" }, make("p", {}, make("b", {}, `Round ${line.round}`), ` ${heading}`));
  for (const [name, silo] of Object.entries(line.silos)) {
    const bar = make("div", { class: "bar" });
    for (const [phase, seconds] of Object.entries(silo.seconds)) {
      const part = make("span", { class: phase, title: `${phase}: ${seconds} s` });
      part.style.flex = `${seconds * 1000} 0 0`;
      bar.append(part);
    }
    round.append(make("small", { title: name }, name), bar);
  }
  return round;
}

function show(status) {
  const set = (id, ...children) => document.getElementById(id).replaceChildren(...children);
  const closed = status.lines.filter((line) => line.split === "train");
  const total = (way) => size(closed.reduce((sum, line) => sum + line[way], 0));
  const figures = new Set(status.lines.flatMap((line) =>
    Object.keys(line).filter((name) => typeof line[name] === "number" && !NOT_FIGURES.has(name))));
  const progress = `${status.algorithm}, ${status.rounds_done} of ${status.rounds} rounds`;
  set("name", `Federation ${status.name}`);
  set("summary", status.rounds ? `${status.state}: ${progress}; ${total("bytes_down")} out, ${total("bytes_up")} in` : status.state);
  set("hindrance", status.hindrance ?? "");
  document.getElementById("progress").value = status.rounds_done / Math.max(1, status.rounds);
  set("silos", ...Object.entries(status.silos).map(siloRow));
  set("curves", ...[...figures].slice(0, 8).map((figure) => curve(figure, status.lines, status.rounds)));
  set("timeline", ...(closed.length ? closed.filter((line) => line.silos).reverse().map(timeline) : ["No round has closed yet."]));
}

async function refresh() {
  let status;
  try {
    status = await (await fetch("status.json")).json();
  } catch {
    document.getElementById("hindrance").textContent = "The coordinator has finished or stopped. This is the last that it said.";
  }
  setTimeout(refresh, 2000);
  if (status) show(status);
}

refresh();
