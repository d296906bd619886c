// The chat widget: see chat.py.

import { element, keepKeys, needsKernel, setText } from "./dom.js";

function turnRow() {
  const side = (label) => element("div", "", element("small", "", label), element("p", ""));
  return element("div", "nbf-turn", element("p", "nbf-said"), side("Base"), side("Tuned"));
}

function render({ model, el }) {
  const turns = element("div", "nbf-turns");
  const input = element("textarea", "");
  const [send, clear] = ["Send", "Clear"].map((label) => element("button", "nbf-button", label));
  const [status, problem] = [element("p", "nbf-progress"), element("pre", "nbf-error")];
  Object.assign(input, { rows: 2, placeholder: "A message. Enter sends it, and Shift+Enter makes a new line." });
  input.setAttribute("aria-label", "Message");
  status.setAttribute("role", "status");
  problem.setAttribute("role", "alert");
  turns.tabIndex = 0; // it scrolls

  const say = () => {
    if (model.get("_answering") || !input.value.trim()) return;
    model.send({ say: input.value.trim() });
  };
  // A message leaves the box only once the kernel has taken it, and comes back if it finds no answer.
  const receive = ({ taken, returned }) => {
    if (taken && input.value.trimStart().startsWith(taken)) input.value = input.value.trimStart().slice(taken.length).trimStart();
    if (returned) input.value = [returned, input.value].filter(Boolean).join("\n");
  };
  send.onclick = () => (model.get("_answering") ? model.send({ stop: true }) : say());
  clear.onclick = () => model.send({ clear: true });
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    if (event.altKey || event.shiftKey) input.setRangeText("\n", input.selectionStart, input.selectionEnd, "end");
    else say();
  };

  const update = () => {
    const [said, atEnd] = [model.get("_turns"), turns.scrollTop + turns.clientHeight >= turns.scrollHeight - 4];
    while (turns.children.length > said.length) turns.lastChild.remove();
    said.forEach(({ prompt, base, tuned, step }, i) => {
      const texts = (turns.children[i] ?? turns.appendChild(turnRow())).querySelectorAll("p");
      [prompt, base, tuned].forEach((text, place) => setText(texts[place], text));
      setText(texts[2].previousSibling, step ? `Tuned, at step ${step.toLocaleString("en-US")}` : "Tuned");
    });
    if (atEnd) turns.scrollTop = turns.scrollHeight;
    turns.hidden = !said.length;
    turns.setAttribute("aria-busy", model.get("_answering"));
    send.textContent = model.get("_answering") ? "Stop" : "Send";
    setText(status, model.get("_status"));
    setText(problem, model.get("_problem"));
  };
  const node = element("section", "nbf nbf-chat", turns, element("div", "nbf-ask", input, send, clear), problem, status);
  needsKernel(model, el, "nbf-needs-kernel");
  el.append(keepKeys(node));
  model.on("change", update);
  model.on("msg:custom", receive);
  update();
  return () => {
    model.off("change", update);
    model.off("msg:custom", receive);
  };
}

export default { render };
