"use strict";
(async () => {
  const figures = JSON.parse(document.getElementById("figures").textContent);
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "pan2d", "zoom2d", "autoScale2d"]] };
  for (const [index, figure] of figures.entries()) {
    await Plotly.newPlot(`plot-${index}`, figure.data, figure.layout, config);
    // A run may have hundreds of metrics: let the browser show the first ones meanwhile.
    if (index % 8 === 7) await new Promise((resolve) => setTimeout(resolve));
  }
  document.body.dataset.drawn = figures.length;
})();
