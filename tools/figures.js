// Draw the figures that tools/figures.py describes. nbs/styles.css arranges their panels.

const isTouchScreen = matchMedia("(any-pointer: coarse)").matches;
const PLOT_CONFIG = {displaylogo: false, displayModeBar: isTouchScreen ? false : "hover"};
const LEGEND = {xref: "container", yref: "container", x: 0, y: 0, yanchor: "bottom", maxheight: 1};
const MARGIN = {l: 45, r: 10, t: 8, b: 40};  // pixels; plotly enlarges them to fit the labels
const DEFAULT_HEIGHT = 360;  // pixels, as in `ccnn.plots.figure`

function appendElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Return a panel's traces. `ccnn.plots.panels` lists a legend group once for the whole figure,
// whereas each panel here has its own legend.
function getPanelTraces(figure, panel) {
  const traces = panel.traces.map(index => ({...figure.traces[index]}));
  for (const trace of traces.filter(trace => trace.name && trace.name === trace.legendgroup))
    trace.showlegend = trace === traces.find(other => other.name === trace.name);
  return traces;
}

// Draw a panel at its container's width, and add the height of the wrapped legend.
async function drawPanel(plot, figure, panel) {
  const height = panel.layout.height ?? DEFAULT_HEIGHT;
  const getLegendHeight = () => plot.querySelector(".legend .bg")?.height.baseVal.value ?? 0;
  const layout = {
    ...structuredClone(panel.layout),
    template: figure.template,
    width: plot.clientWidth,
    height: height + getLegendHeight(),
    margin: {...MARGIN},
    legend: {...LEGEND, orientation: "h", tracegroupgap: 0},
    dragmode: isTouchScreen ? false : "zoom",  // a swipe must scroll the page
  };
  await Plotly.react(plot, getPanelTraces(figure, panel), layout, PLOT_CONFIG);
  const totalHeight = height + getLegendHeight();
  if (totalHeight !== layout.height) await Plotly.relayout(plot, {height: totalHeight});
}

function drawFigure(container, figure) {
  const {states, activeIndex} = figure;
  const control = appendElement(container, "label", {hidden: states.length === 1});
  const readout = appendElement(control, "span");
  const slider = appendElement(control, "input", {type: "range", max: states.length - 1});
  slider.value = activeIndex;
  const caption = appendElement(container, "figcaption");
  const grid = appendElement(container, "div", {className: "panels"});
  grid.style.setProperty("--column-count", states[0].columnCount);
  const cells = states[0].panels.map(() => {
    const cell = appendElement(grid, "div");
    return {title: appendElement(cell, "p"), plot: appendElement(cell, "div", {className: "plot"})};
  });
  function drawState() {
    const state = states[slider.value];
    readout.textContent = figure.prefix + state.label;
    caption.textContent = state.caption;
    state.panels.forEach((panel, index) => {
      cells[index].title.textContent = panel.title;
      drawPanel(cells[index].plot, figure, panel);
    });
  }
  slider.addEventListener("input", drawState);
  let width = 0;
  new ResizeObserver(() => {
    if (width !== grid.clientWidth) requestAnimationFrame(drawState);
    width = grid.clientWidth;
  }).observe(grid);
}

function drawFigures(figures) {
  document.querySelectorAll(".figure-group").forEach((container, index) =>
    drawFigure(container, figures[index]));
}
