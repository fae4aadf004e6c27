// This only chooses among results that were computed with the page. The address holds the choice.
const ROWS_AT_A_TIME = 50;
const PANEL = ["dataset", "test_domain", "model", "algorithm", "variant"];
const SCORING = ["select", "metric"];
const PLOT = { displaylogo: false, responsive: true, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]] };

const byId = (id) => document.getElementById(id);
const make = (tag, ...children) => {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
};
const row = (tag, cells) => make("tr", ...cells.map((cell) => make(tag, cell)));
const asText = (text) => make("span", text).innerHTML; // Plotly reads tags in its text
const quoted = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`);
const state = () => new URLSearchParams(location.search);

function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

function go(changes) {
  const next = state();
  for (const [name, value] of Object.entries(changes)) value ? next.set(name, value) : next.delete(name);
  history.pushState(null, "", `?${next}`);
  return show();
}

const controls = [...byId("controls").elements];
const own = Object.fromEntries(["verdict", "bars", "scene"].map((id) => [id, byId(id).innerHTML]));
const loading = unpack(PACKED).json();
let held, shownScene = "[]", shownRows = ROWS_AT_A_TIME;

// Return the most of a choice that `stored` holds, keeping its earlier parts.
function nearest(choice, stored) {
  const parts = choice.reduce((sets, pair) => sets.flatMap((set) => [[...set, pair], set]), [[]]);
  parts.sort((a, b) => b.length - a.length);
  return parts.find((part) => JSON.stringify(part) in stored) ?? [];
}

function showScene(choice) {
  const found = nearest(choice, held.scenes), key = JSON.stringify(found);
  if (key !== shownScene) {
    for (const [id, html] of Object.entries(held.scenes[key] ?? own)) byId(id).innerHTML = html;
    shownScene = key;
  }
  // The choice replaces the page's own value of each option.
  const flags = choice.map(([name]) => `--${name.replace("_", "-")}=`);
  const kept = held.command.filter((word) => !flags.some((flag) => word.startsWith(flag)));
  const words = [...kept, ...choice.map(([, value], i) => flags[i] + value)];
  byId("wanted").textContent = byId("chosen").textContent = words.map(quoted).join(" ");
  byId("nearest").textContent = found.map(([, value]) => value).join(", ") || "its first view";
  byId("unheld").hidden = found.length === choice.length;
  byId("fixed").hidden = !choice.length;
}

function layout(x, y, height, more = {}) {
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
  const axis = (text) => ({ title: { text }, zeroline: false, gridcolor: colour("--line"), automargin: true });
  return {
    height, margin: { t: 25, r: 10, b: 10, l: 10 }, font: { color: colour("--ink") }, showlegend: true,
    paper_bgcolor: colour("--paper"), plot_bgcolor: colour("--paper"),
    legend: { orientation: "h", y: 1, yanchor: "bottom" }, xaxis: axis(x), yaxis: { ...axis(y), ...more },
  };
}

function showTrials(choice, points) {
  const { trials } = held, form = byId("listing").elements, filters = choice.filter(([name]) => !SCORING.includes(name));
  const passes = trials.cells.map((cell) => filters.every(([name, value]) => cell[name] === value));
  const varying = (labels) => labels.filter((label) => new Set(trials.cells.map((cell) => cell[label])).size > 1);
  const telling = varying(PANEL), labels = varying([...PANEL, "optimizer"]);
  const panelOf = trials.cells.map((cell) => telling.map((label) => cell[label]).filter(Boolean).join(" / "));
  const panels = [...new Set(panelOf.filter((_, i) => passes[i]))];
  form.panel.replaceChildren(...panels.map((name) => new Option(name, name)));
  form.panel.parentElement.hidden = panels.length < 2;
  form.panel.value = panels.includes(state().get("panel")) ? state().get("panel") : panels[0];
  for (const name of ["order", "threshold"]) form[name].value = state().get(name) ?? "";

  const all = [...trials.cell.keys()].filter((i) => passes[trials.cell[i]] && panelOf[trials.cell[i]] === form.panel.value);
  const floor = form.threshold.valueAsNumber;
  const listed = all.filter((i) => Number.isNaN(floor) || points.id[i] === null || points.id[i] > floor);
  const column = points[form.order.value.replace("-", "") || "winner"], up = form.order.value[0] === "-" ? 1 : -1;
  listed.sort((a, b) => (column[a] === null) - (column[b] === null) || up * (column[a] - column[b]));
  const hidden = Number.isNaN(floor) ? "" : `, and ${all.length - listed.length} hidden by the threshold`;
  byId("count").textContent = `${listed.length} trials${hidden}. ${points.about}`;

  const rows = listed.slice(0, shownRows).map((i) => {
    const cell = trials.cells[trials.cell[i]], button = make("button", trials.trial_id[i]);
    button.onclick = () => go({ trial: trials.trial_id[i] });
    const scores = [points.step[i], points.id_text[i], points.ood_text[i]];
    return row("td", [points.winner[i] ? "★" : "", button, ...labels.map((label) => cell[label]), trials.seed[i], trials.status[i], ...scores]);
  });
  const headings = labels.map((label) => label.replace("_", " "));
  byId("list").replaceChildren(row("th", ["", "trial", ...headings, "seed", "status", "step", "ID", "OOD"]), ...rows);
  byId("more").hidden = listed.length <= shownRows;

  const traces = new Map();
  for (const i of listed) {
    const { optimizer, colour } = trials.cells[trials.cell[i]];
    if (!traces.has(optimizer)) {
      const marker = { color: colour, size: 8, opacity: 0.75, symbol: [] };
      traces.set(optimizer, { name: asText(optimizer), mode: "markers", x: [], y: [], customdata: [], marker });
    }
    const trace = traces.get(optimizer);
    trace.x.push(points.id[i]);
    trace.y.push(points.ood[i]);
    trace.customdata.push(trials.trial_id[i]);
    trace.marker.symbol.push(points.winner[i] ? "star" : "circle");
  }
  Plotly.react("chart", [...traces.values()], { ...layout("ID", "OOD", 380), hovermode: "closest" }, PLOT);
}

async function showTrial(points) {
  const { trials } = held, i = trials.trial_id.indexOf(state().get("trial")), dialog = byId("trial");
  if (i < 0) return dialog.close();
  const cell = trials.cells[trials.cell[i]], labels = [...PANEL, "optimizer"].map((label) => cell[label]);
  const selected = points.step[i] && ` At step ${points.step[i]} it has ID ${points.id_text[i]} and OOD ${points.ood_text[i]}.`;
  byId("trial-title").textContent = `Trial ${trials.trial_id[i]}`;
  byId("trial-about").textContent =
    `${labels.filter(Boolean).join(" / ")}, seed ${trials.seed[i]}, number ${trials.number[i]}: ${trials.status[i]}.${selected}`;
  byId("trial-error").textContent = trials.error[i];
  const searched = cell.varied.map((key, k) => row("td", [make("b", key), make("b", trials.values[i][k])]));
  const fixed = Object.entries(cell.settings).filter(([key]) => !cell.varied.includes(key));
  byId("trial-settings").replaceChildren(...searched, ...fixed.map((pair) => row("td", pair)));

  const data = new Float32Array(await unpack(CURVES.chunks[Math.floor(i / CURVES.size)]).arrayBuffer());
  const [trial, series, step, value] = [0, 1, 2, 3].map((k) => data.subarray((k * data.length) / 4, ((k + 1) * data.length) / 4));
  const lines = CURVES.names.map((name) => ({ name: asText(name), x: [], y: [], yhoverformat: ".3g" }));
  for (let k = trial.indexOf(i); trial[k] === i; k++) {
    lines[series[k]].x.push(step[k]);
    lines[series[k]].y.push(value[k]);
  }
  const drawn = lines.filter((line) => line.x.length), isTerm = (line) => line.name.startsWith("objective");
  const terms = drawn.filter(isTerm), positive = terms.every((line) => line.y.every((y) => y > 0));
  if (!dialog.open) dialog.showModal();
  await Plotly.react("trial-scores", drawn.filter((line) => !isTerm(line)), layout("step", "the study's score", 260), PLOT);
  await Plotly.react("trial-terms", terms, layout("step", "", 260, { type: positive ? "log" : "linear", minorloglabels: "complete", nticks: 5 }), PLOT);
}

async function show() {
  held ??= await loading;
  for (const control of controls) control.value = state().get(control.name) ?? "";
  const choice = controls.filter((control) => control.value).map((control) => [control.name, control.value]);
  const points = held.points[JSON.stringify(nearest(choice.filter(([name]) => SCORING.includes(name)), held.points))];
  showScene(choice);
  showTrials(choice, points);
  await showTrial(points);
}

const darkness = matchMedia("(prefers-color-scheme: dark)");
document.documentElement.classList.toggle("dark", darkness.matches);
darkness.onchange = () => (document.documentElement.classList.toggle("dark", darkness.matches), show());
byId("theme").onclick = () => (document.documentElement.classList.toggle("dark"), show());
for (const link of document.querySelectorAll("a.svg")) link.href = link.closest("details").querySelector("img").src;
for (const form of [byId("controls"), byId("listing")]) {
  form.onsubmit = (event) => event.preventDefault();
  form.onchange = ({ target }) => ((shownRows = ROWS_AT_A_TIME), go({ [target.name]: target.value }));
}
byId("more").onclick = () => ((shownRows += ROWS_AT_A_TIME), show());
byId("trial").onclose = async () => {
  const id = state().get("trial");
  if (!id) return;
  await go({ trial: "" });
  [...byId("list").querySelectorAll("button")].find((button) => button.textContent === id)?.focus();
};
window.onpopstate = show;
show().then(() => byId("chart").on("plotly_click", ({ points }) => go({ trial: points[0].customdata })));
