"use strict";
// Text from tasks and tools only ever enters the page as text nodes.
const sources = new Map(JSON.parse(document.getElementById("data").textContent));
const byId = (id) => document.getElementById(id);
const FILTERS = ["result", "tag", "cause", "tool"];
const NODE = { width: 118, height: 24, across: 146, down: 32 };

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const number = (value) => (value === null ? "" : String(Math.round(value * 100) / 100));

function graph(episode) {
  const places = new Map(), rows = [], edges = [], nodes = [];
  episode.attempts.forEach((attempt, index) => {
    for (const step of attempt.steps) {
      const used = step.uses.map((n) => places.get(n)).filter(Boolean);
      const column = Math.max(0, ...used.map((place) => place.column + 1));
      rows[column] = (rows[column] ?? -1) + 1;
      const x = 1 + column * NODE.across, y = 1 + rows[column] * NODE.down, middle = NODE.height / 2;
      places.set(step.number, { column, x, y });
      for (const from of used)
        edges.push(svg("line", { x1: from.x + NODE.width, y1: from.y + middle, x2: x, y2: y + middle }));
      nodes.push(svg("g", { class: `node ${step.outcome} ${index ? "repair" : ""}` },
        svg("title", {}, step.line),
        svg("rect", { x, y, width: NODE.width, height: NODE.height, rx: 4 }),
        svg("text", { x: x + 6, y: y + 16 }, `${step.number}. ${step.tool}`.slice(0, 17))));
    }
  });
  const size = { width: rows.length * NODE.across, height: (Math.max(-1, ...rows) + 1) * NODE.down };
  return html("div", { class: "wide" }, svg("svg", { class: "graph", ...size }, ...edges, ...nodes));
}

function attemptView(attempt, index) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  const steps = attempt.steps.map((step) => row("td", [
    html("code", {}, step.line), html("span", { class: `chip ${step.outcome}` }, step.outcome ?? ""),
    step.why, number(step.score), number(step.credit)]));
  const reflection = (title, text) => (text ? [html("div", {}, html("b", {}, title), html("pre", {}, text))] : []);
  return html("section", {},
    html("h4", {}, `Attempt ${index + 1}: ${attempt.success ? "solved" : "failed"}`),
    ...Object.entries(attempt.changed).map(([name, own]) =>
      html("p", { class: "change" }, html("b", {}, `${name}: `), own.join("; "))),
    html("table", { class: "steps" }, row("th", ["step", "outcome", "why", "score", "credit"]), ...steps),
    html("div", { class: "pair" },
      ...reflection("The critic said", attempt.said), ...reflection("The truth", attempt.truth)));
}

function show(episode, button) {
  for (const other of byId("list").children) other.setAttribute("aria-current", other === button);
  byId("episode").replaceChildren(...(episode ? [
    html("h3", {}, episode.goal), html("p", { class: "note" }, `Stopped: ${episode.stop}`),
    graph(episode), ...episode.attempts.map(attemptView)] : ["No episode matches."]));
}

function list() {
  const all = sources.get(byId("source").value), words = byId("words").value.toLowerCase();
  const text = (e) => [e.goal, ...e.attempts.flatMap((a) => a.steps.map((s) => s.line))].join("\n").toLowerCase();
  const found = all.filter((episode) => text(episode).includes(words) &&
    FILTERS.every((name) => !byId(name).value || [episode[name]].flat().includes(byId(name).value)));
  byId("count").textContent = `${found.length} of ${all.length}`;
  byId("list").replaceChildren(...found.map((episode) => {
    const button = html("button", {}, html("span", { class: `chip ${episode.result}` }, episode.result), episode.goal);
    button.addEventListener("click", () => show(episode, button));
    return button;
  }));
  show(found[0], byId("list").firstChild);
}

function offerFilters() {
  for (const name of FILTERS) {
    const values = [...new Set(sources.get(byId("source").value).flatMap((episode) => episode[name]))].sort();
    byId(name).replaceChildren(html("option", { value: "" }, "any"), ...values.map((v) => html("option", { value: v }, v)));
  }
  list();
}

byId("source").append(...[...sources.keys()].map((name) => html("option", {}, name)));
byId("source").addEventListener("change", offerFilters);
for (const name of FILTERS) byId(name).addEventListener("change", list);
byId("words").addEventListener("input", list);
offerFilters();
