"use strict";

// Numbers come before text, and empty cells last in either direction.
function sortBy(table, heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const collator = new Intl.Collator("en", { numeric: true });
  const rank = (cell) => ("number" in cell.dataset ? 0 : ["", "-"].includes(cell.textContent) ? 2 : 1);
  const rows = [...table.tBodies[0].rows].sort((one, other) => {
    const [a, b] = [one.cells[heading.cellIndex], other.cells[heading.cellIndex]];
    if (rank(a) !== rank(b)) return rank(a) - rank(b);
    return sign * (rank(a) ? collator.compare(a.textContent, b.textContent) : a.dataset.number - b.dataset.number);
  });
  table.tBodies[0].append(...rows);
}

for (const table of document.querySelectorAll("table.sortable")) {
  for (const heading of table.tHead.rows[0].cells) heading.addEventListener("click", () => sortBy(table, heading));
}

const figures = JSON.parse(document.getElementById("figures").textContent);
const boxes = [...document.querySelectorAll("input[data-group]")];
const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "pan2d", "zoom2d", "autoScale2d"]] };

async function draw() {
  delete document.body.dataset.drawn;
  for (const [index, figure] of figures.entries()) {
    // In a sweep, a trace's `meta` is its group.
    const shown = figure.data.filter((trace) => trace.meta === undefined || boxes[trace.meta].checked);
    await Plotly.react(`plot-${index}`, shown, figure.layout, config);
    // A run may have hundreds of metrics: let the browser show the first ones meanwhile.
    if (index % 8 === 7) await new Promise((resolve) => setTimeout(resolve));
  }
  document.body.dataset.drawn = figures.length;
}

for (const box of boxes) box.addEventListener("change", draw);
draw();
