"use strict";
const byId = (id) => document.getElementById(id);
const words = (text) => (text || "").split(/[\s,-]+/).filter(Boolean);
const tables = [...document.querySelectorAll(".grid")];
const shownRows = (table) => [...table.tBodies[0].rows].filter((row) => !row.hidden);
const modeOf = (cell) => cell.closest("table").dataset.modes.split(" ")[cell.cellIndex - 1];
const outcomeOf = (cell) => cell.getAttribute("aria-label");

// Each grid is one stop for Tab, so that thousands of cells are not thousands of stops.
function makeStop(table, cell) {
  table.querySelector("td[tabindex]")?.removeAttribute("tabindex");
  if (cell) cell.tabIndex = 0;
}

function filter() {
  const name = byId("name").value.trim().toLowerCase();
  const asked = words(byId("mode").value.toLowerCase());
  const outcome = byId("outcome").value;
  const group = byId("group").value;
  let cells = 0;
  let cases = 0;
  for (const table of tables) {
    const columns = table.dataset.modes.toLowerCase().split(" ").map(
      (mode) => asked.every((word) => words(mode).some((each) => each.startsWith(word))));
    for (const row of table.tBodies[0].rows) {
      const [heading, ...others] = row.cells;
      const isNamed = heading.textContent.toLowerCase().includes(name);
      let found = 0;
      others.forEach((cell, column) => {
        const fits = columns[column]
          && (outcome === "failed" ? cell.matches(".failed, .changed") : !outcome || outcomeOf(cell) === outcome)
          && (!group || words(cell.dataset.groups).includes(group));
        cell.classList.toggle("off", !fits);
        found += isNamed && fits && "detail" in cell.dataset;
      });
      row.hidden = !found;
      cells += found;
      cases += found > 0;
    }
    const [first] = shownRows(table);
    table.hidden = !first;
    makeStop(table, first?.querySelector("td[data-detail]:not(.off)"));
  }
  byId("shown").textContent =
    `${cells} cell${cells === 1 ? "" : "s"} in ${cases} case${cases === 1 ? "" : "s"}`;
}

function open(cell) {
  const name = cell.parentElement.cells[0].textContent;
  byId("title").textContent = `${name} [${modeOf(cell)}]: ${outcomeOf(cell)}`;
  byId("rerun").textContent = cell.dataset.rerun || "";
  byId("rerun").hidden = !cell.dataset.rerun;
  const detail = byId(`detail-${cell.dataset.detail}`);
  const parts = detail ? [detail, ...words(detail.dataset.diffs).map((id) => byId(`diff-${id}`))] : [];
  byId("detail").replaceChildren(...parts.map((part) => part.content.cloneNode(true)));
  byId("dialog").showModal();
}

function focus(table, cell) {
  makeStop(table, cell);
  cell.focus();
}

function move(table, cell, event) {
  const rows = shownRows(table);
  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
  const far = event.ctrlKey ? rows.length : 0;
  const step = {
    ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1],
    PageUp: [-20, 0], PageDown: [20, 0], Home: [-far, -99], End: [far, 99],
  }[event.key];
  if (!step || event.altKey) return false;
  const row = rows[clamp(rows.indexOf(cell.parentElement) + step[0], 0, rows.length - 1)];
  focus(table, row.cells[clamp(cell.cellIndex + step[1], 1, row.cells.length - 1)]);
  return true;
}

for (const table of tables) {
  table.addEventListener("click", (event) => {
    if (!event.target.matches("td")) return;
    focus(table, event.target);
    open(event.target);
  });
  table.addEventListener("keydown", (event) => {
    if (event.key === "Enter" || event.key === " ") open(event.target);
    else if (!move(table, event.target, event)) return;
    event.preventDefault();
  });
}
for (const button of document.querySelectorAll("[data-group]")) {
  button.addEventListener("click", () => {
    byId("filters").reset();
    byId("group").value = button.dataset.group;
    filter();
    byId("cases").focus();
    byId("cases").scrollIntoView();
  });
}
byId("filters").addEventListener("input", filter);
byId("filters").addEventListener("change", filter);
byId("filters").addEventListener("reset", () => setTimeout(filter));
byId("filters").addEventListener("submit", (event) => event.preventDefault());
filter();
