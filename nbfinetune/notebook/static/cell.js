// The panel's equivalent %%finetune cell, with a button that copies it.

import { element, hideStill } from "./dom.js";

function render({ model, el }) {
  const code = element("pre", "");
  const copy = element("button", "nbf-copy", "Copy");
  const update = () => {
    code.textContent = model.get("text");
    copy.textContent = "Copy";
  };
  copy.onclick = async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      copy.textContent = "Copied";
    } catch {
      // Browsers keep the clipboard from pages on plain http.
      getSelection().selectAllChildren(code);
      copy.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
  };
  const title = element("summary", "", "The same as a cell");
  const details = element("details", "", title, element("div", "nbf-cell", code, copy));
  details.open = true;
  el.append(details, hideStill(model.get("key")));
  model.on("change:text", update);
  update();
  return () => model.off("change:text", update);
}

export default { render };
