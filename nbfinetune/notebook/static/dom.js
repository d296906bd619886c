/** An element. Strings among its children become text, never markup: names, notes and errors are users'. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

/** Leaves equal text alone, so that a selection in it survives an update. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
  node.hidden = !text;
}

/** For as long as this style is on the page, the output that stands in for a widget (still.py) is hidden. */
export function hideStill(key) {
  const still = `.nbf-still-${CSS.escape(key)}`;
  return element("style", "", `${still}, .jp-OutputArea-child:has(${still}) { display: none !important; }`);
}

const GONE = "jupyter-widgets-disconnected";

/** Marks `el` once its kernel is gone, as ipywidgets does its own widgets. chart.css says what `kind` then shows. */
export function needsKernel(model, el, kind) {
  el.classList.add(kind);
  model.on("comm_live_update", () => el.classList.add(GONE));
}

/** As `hideStill`, until the kernel of the widget in `el` is gone. */
export function hideStillWhileLive(key, el) {
  const style = hideStill(key);
  const look = () => (style.media = el.classList.contains(GONE) ? "not all" : "");
  new MutationObserver(look).observe(el, { attributeFilter: ["class"] });
  look();
  return style;
}

/** Marks `node` while its top is in the window: see chart.css. Returns the function that ends that. */
export function watchTop(node) {
  const top = element("div", "");
  const observer = new IntersectionObserver((entries) => top.classList.toggle("nbf-top-in-sight", entries.at(-1).isIntersecting));
  node.prepend(top);
  observer.observe(top);
  return () => {
    observer.disconnect();
    top.remove();
  };
}

/** What the page's widgets share: one plotly.js, and `lab` where the labextension is. */
export const page = (globalThis[Symbol.for("nbfinetune")] ??= {});

/** Only our labextension can write into a notebook. Without it the cell is shown in `fallback`, to copy. */
export function offerCell(cell, ready, fallback) {
  if (page.lab) page.lab.insertCell(cell, ready);
  else setText(fallback, `# Run this in a cell:\n${cell}`);
}

/** In a notebook JupyterLab takes the arrows and Enter from whatever has the focus, unless that says no. */
export function keepKeys(node) {
  node.addEventListener("focusin", ({ target }) => (target.dataset.lmSuppressShortcuts = ""));
  return node;
}

/** Thumbnails. Only those that are held in their address: a run's folder must not make the page fetch anything. */
export function pictures(uris = []) {
  const held = uris.filter((uri) => String(uri).startsWith("data:image/"));
  return held.map((src) => Object.assign(element("img", "nbf-picture"), { src, alt: "An image of the prompt" }));
}
