// Hosts the chart module in anywidget. All data comes as messages, which a saved notebook never holds.

import { Curves, RunChart } from "./chart.js";
import { hideStill } from "./dom.js";

const SILENCE_MS = 20_000;

// One plotly.js for the page, however many runs and kernels it shows.
const page = (globalThis[Symbol.for("nbfinetune")] ??= { plotly: null, asked: 0, loading: false });
page.ready ??= new Promise((resolve) => (page.resolve = resolve));

async function loadPlotly(gzipped) {
  if (page.loading) return;
  page.loading = true;
  const stream = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"));
  const source = await new Response(stream).blob();
  // Given a `module`, the bundle exports to it, whatever loader the page has.
  const parts = ["const module = { exports: {} };\n", source, "\n;export default module.exports;"];
  const url = URL.createObjectURL(new Blob(parts, { type: "text/javascript" }));
  page.plotly = (await import(url)).default;
  URL.revokeObjectURL(url);
  page.resolve();
}

export default () => {
  let curves = null;
  let status = null;
  let notice = "";
  const views = new Set();
  const refresh = () => views.forEach((draw) => draw());

  function initialize({ model }) {
    let timer;
    const ask = () => {
      const plotly = !page.loading && Date.now() - page.asked > SILENCE_MS;
      if (plotly) page.asked = Date.now();
      if (plotly || !curves) model.send({ want: { plotly, events: !curves } });
    };
    const receive = (message, buffers) => {
      if (message.plotly) return loadPlotly(buffers[0]);
      if (message.from_start) curves = new Curves();
      if (!curves) return;
      curves.take(message.events);
      [status, notice] = [message.status, ""];
      clearTimeout(timer);
      if (status.state === "running") timer = setTimeout(warnOfSilence, SILENCE_MS);
      refresh();
    };
    const warnOfSilence = () => {
      notice = `No word from the kernel. The run does not need it: nbfinetune.Run("${status.name}") shows it again.`;
      refresh();
    };
    model.on("msg:custom", receive);
    // A new widget is sent all it needs unasked, since a busy kernel cannot answer. This is for a reload.
    const asking = setTimeout(ask, 300);
    page.ready.then(refresh);
    return () => {
      model.off("msg:custom", receive);
      clearTimeout(asking);
      clearTimeout(timer);
    };
  }

  function render({ model, el }) {
    let chart = null;
    const draw = () => {
      if (!curves || !page.plotly) return;
      if (!chart) {
        chart = new RunChart(el, page.plotly, { onStop: () => model.send({ stop: true }) });
        // The still picture stays in sight until now, and so wherever the live view cannot work.
        el.append(hideStill(model.get("key")));
      }
      chart.show(curves, status, notice);
    };
    views.add(draw);
    draw();
    return () => {
      views.delete(draw);
      chart?.dispose();
    };
  }

  return { initialize, render };
};
