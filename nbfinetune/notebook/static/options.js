// A list to pick from: each row is a button, with some facts beside its name.

import { element, keepKeys } from "./dom.js";

function render({ model, el }) {
  const title = element("div", "nbf-progress");
  const list = element("div", "nbf-options");
  const update = () => {
    const hadFocus = list.contains(document.activeElement);
    const buttons = model.get("rows").map(([value, ...texts], i) => {
      const button = element("button", "", ...texts.map((text) => element("span", "", text)));
      button.tabIndex = i ? -1 : 0; // one stop for Tab, and the arrows within
      button.onclick = () => model.send({ picked: value });
      return button;
    });
    title.textContent = model.get("title");
    list.replaceChildren(...buttons);
    if (hadFocus) buttons[0]?.focus();
  };
  list.onkeydown = (event) => {
    const sibling = { ArrowDown: "nextSibling", ArrowUp: "previousSibling" }[event.key];
    if (!sibling) return;
    event.preventDefault();
    event.target[sibling]?.focus();
  };
  el.append(title, keepKeys(list));
  model.on("change", update);
  update();
  return () => model.off("change", update);
}

export default { render };
