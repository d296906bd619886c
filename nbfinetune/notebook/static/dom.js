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

/** What the page's widgets share: one plotly.js, and `lab` where the labextension is. */
export const page = (globalThis[Symbol.for("nbfinetune")] ??= {});

/** In a notebook JupyterLab takes the arrows and Enter from whatever has the focus, unless that says no. */
export function keepKeys(node) {
  node.addEventListener("focusin", ({ target }) => (target.dataset.lmSuppressShortcuts = ""));
  return node;
}
