// The chat widget: see chat.py.

import { element, keepKeys, needsKernel, pictures, setText } from "./dom.js";

function turnRow() {
  const side = (label) => element("div", "", element("small", "", label), element("p", ""));
  return element("div", "nbf-turn", element("p", "nbf-said"), side("Base"), side("Tuned"));
}

function render({ model, el }) {
  const turns = element("div", "nbf-turns");
  const input = element("textarea", "");
  const [file, attached] = [element("input", ""), element("div", "nbf-said")];
  Object.assign(file, { type: "file", accept: "image/*", hidden: true });
  const [send, attach, clear] = ["Send", "Add image", "Clear"].map((label) => element("button", "nbf-button", label));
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
  attach.onclick = () => file.click();
  file.onchange = async () => {
    const [chosen] = file.files;
    // A message to the kernel may not pass 10 MiB.
    if (chosen) model.send({ attach: chosen.name }, undefined, chosen.size < 9 * 2 ** 20 ? [await chosen.arrayBuffer()] : []);
    file.value = "";
  };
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
    said.forEach(({ prompt, images, base, tuned, step }, i) => {
      const texts = (turns.children[i] ?? turns.appendChild(turnRow())).querySelectorAll("p");
      if (texts[0].textContent !== prompt) texts[0].replaceChildren(...pictures(images), prompt);
      [base, tuned].forEach((text, place) => setText(texts[place + 1], text));
      setText(texts[2].previousSibling, step ? `Tuned, at step ${step.toLocaleString("en-US")}` : "Tuned");
    });
    if (atEnd) turns.scrollTop = turns.scrollHeight;
    attached.replaceChildren(...pictures(model.get("_attached")));
    attached.hidden = !attached.children.length;
    attach.hidden = !model.get("_sees");
    turns.hidden = !said.length;
    turns.setAttribute("aria-busy", model.get("_answering"));
    send.textContent = model.get("_answering") ? "Stop" : "Send";
    setText(status, model.get("_status"));
    setText(problem, model.get("_problem"));
  };
  const node = element("section", "nbf nbf-chat", turns, attached, element("div", "nbf-ask", input, send, attach, file, clear), problem, status);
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
