// Hosts the chart module in anywidget. All data comes as messages, which a saved notebook never holds.

import { hideStillWhileLive, needsKernel, page, watchTop } from "./dom.js";
import { News, View } from "./view.js";

const SILENCE_MS = 20_000;

// A kernel sends plotly.js once, to whichever of its widgets is first.
page.sent ??= new Promise((resolve) => (page.receivePlotly = resolve));

async function importPlotly(gzipped) {
  const stream = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"));
  // Given a `module`, the bundle exports to it, whatever loader the page has.
  const parts = ["const module = { exports: {} };\n", await new Response(stream).blob(), "\n;export default module.exports;"];
  const url = URL.createObjectURL(new Blob(parts, { type: "text/javascript" }));
  const { default: plotly } = await import(url);
  URL.revokeObjectURL(url);
  return plotly;
}

export default () => {
  const news = new News();
  let notice = "";
  const views = new Set();
  let awaiting = [];
  const refresh = () => views.forEach((draw) => draw());

  function initialize({ model }) {
    let timer;
    const receive = (message, buffers) => {
      if (message.plotly) {
        page.hasPlotly = true;
        return page.receivePlotly(buffers[0]);
      }
      if (message.about) {
        const isAnswered = ({ what, step }) => what === message.about && step === message.step;
        awaiting.filter(isAnswered).forEach(({ resolve }) => resolve(message.found));
        awaiting = awaiting.filter((each) => !isAnswered(each));
        return;
      }
      notice = message.refused ?? "";
      if (!message.refused) news.take(message);
      clearTimeout(timer);
      if (news.status?.state === "running") timer = setTimeout(tellOfSilence, SILENCE_MS);
      refresh();
    };
    const tellOfSilence = () => {
      const { kind, names } = model.get("subject");
      const call = `${{ run: "Run", sweep: "Sweep", compare: "compare" }[kind]}("${names.join('", "')}")`;
      notice = `No word from the kernel. Training does not need it: nbfinetune.${call} shows it again.`;
      refresh();
    };
    model.on("msg:custom", receive);
    return () => {
      model.off("msg:custom", receive);
      clearTimeout(timer);
    };
  }

  function fromKernel(model, el) {
    let plotly = null;
    let view = null;
    const ask = (what, step) => {
      model.send({ want: { [what]: step } });
      return new Promise((resolve) => awaiting.push({ what, step, resolve }));
    };
    const draw = () => {
      if (!news.status || !plotly) return;
      if (!view) {
        view = new View(el, plotly, (action) => model.send({ action }), ask);
        // The still picture stays in sight until now, and so wherever the live view cannot work.
        el.append(hideStillWhileLive(model.get("key"), el));
      }
      view.show(news, notice);
    };
    const unwatch = watchTop(el);
    views.add(draw);
    (page.plotly ??= page.sent.then(importPlotly)).then((loaded) => {
      plotly = loaded;
      if (views.has(draw)) draw();
    });
    // A new widget is sent enough unasked, since a busy kernel cannot answer. This is for a reload, or a long run.
    const asking = setTimeout(() => {
      const lacks = !page.hasPlotly && Date.now() - (page.asked ?? 0) > SILENCE_MS;
      if (lacks) page.asked = Date.now();
      if (lacks || !news.whole) model.send({ want: { plotly: lacks, events: !news.whole } });
    }, 1000);
    return () => {
      clearTimeout(asking);
      unwatch();
      views.delete(draw);
      view?.dispose();
    };
  }

  function render({ model, el }) {
    needsKernel(model, el, "nbf-saved-below");
    if (!page.lab) return fromKernel(model, el);
    // From the server if it has the run: then Stop works in a busy kernel, and the view outlives it.
    let leave = page.lab.follow(el, model.get("subject"), {
      shown: () => el.append(hideStillWhileLive(model.get("key"), el)),
      unavailable: () => (leave = fromKernel(model, el)),
    });
    return () => leave();
  }

  return { initialize, render };
};
