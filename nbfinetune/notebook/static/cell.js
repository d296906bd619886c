// The panel's equivalent %%finetune cell, to copy, to insert, or to edit.

import { element, hideStillWhileLive, keepKeys, needsKernel, page, setText } from "./dom.js";

async function copyText(text, node) {
  try {
    await navigator.clipboard.writeText(text);
    return "Copied";
  } catch {
    // Browsers keep the clipboard from pages on plain http.
    if (node.select) node.select();
    else getSelection().selectAllChildren(node);
    return document.execCommand("copy") ? "Copied" : "Selected";
  }
}

/** The panel is tall, and its run is drawn below it. */
function showRun(el) {
  const run = el.parentElement.closest(".nbf-saved-below").querySelector(".nbf-started");
  run.tabIndex = -1;
  run.focus({ preventScroll: true });
  run.scrollIntoView({ block: "start" });
}

function render({ model, el }) {
  const [code, editor, problem] = [element("pre", ""), element("textarea", ""), element("pre", "nbf-error")];
  const [copy, edit, cancel, insert] = ["Copy", "Edit", "Cancel", "Insert below"].map((label) => element("button", "nbf-button", label));
  let editedFrom = ""; // the cell as it was when the typing began
  let afterApplying = null;

  const draft = () => (editor.hidden || editor.value === editedFrom ? null : { cell: editor.value, from: editedFrom });
  const show = (text) => {
    if (!draft()) [editor.value, editor.rows, editedFrom] = [text, text.split("\n").length + 1, text];
    [code.textContent, copy.textContent] = [text, "Copy"];
  };
  const update = () => {
    show(model.get("text"));
    if (model.get("is_masked")) model.send({}); // asks for the whole text, which must not be saved
  };
  const setEditing = (on) => {
    const hadFocus = [editor, cancel].includes(document.activeElement);
    editor.hidden = true;
    show(code.textContent);
    [editor.hidden, cancel.hidden, code.hidden, edit.textContent] = [!on, !on, on, on ? "Apply" : "Edit"];
    setText(problem, "");
    if (on || hadFocus) (on ? editor : edit).focus();
    model.send({ draft: null });
  };
  const apply = (then) => {
    afterApplying = then;
    if (draft()) model.send({ draft: draft(), apply: true });
    else applied(code.textContent);
  };
  const applied = (text) => {
    code.textContent = text;
    setEditing(false);
    afterApplying?.(text);
    afterApplying = null;
  };
  const receive = (message) => {
    if (message.whole) show(message.whole);
    if (message.applied) applied(message.applied);
    if (message.started) showRun(el);
    if (message.problem) {
      afterApplying = null;
      setText(problem, message.problem);
      editor.focus();
    }
  };

  // The kernel knows what has been typed, so that Start and Preview go by what is on screen.
  editor.oninput = () => model.send({ draft: draft() });
  edit.onclick = () => (editor.hidden ? setEditing(true) : apply(null));
  cancel.onclick = () => setEditing(false);
  insert.onclick = () => apply((text) => page.lab.insertCell(text));
  copy.onclick = async () => {
    copy.textContent = await (editor.hidden ? copyText(code.textContent, code) : copyText(editor.value, editor));
  };
  editor.setAttribute("aria-label", "The cell");
  editor.spellcheck = false;
  problem.setAttribute("role", "alert");
  edit.title = "Change the cell, or paste another. The form follows.";
  insert.hidden = !page.lab;

  const title = element("summary", "", "The same as a cell");
  const cell = element("div", "nbf-cell", code, editor, element("div", "", copy, edit, cancel, insert));
  const details = element("details", "", title, cell, problem);
  details.open = true;
  needsKernel(model, el, "nbf-saved-below");
  el.append(keepKeys(details), ...["", "-run"].map((which) => hideStillWhileLive(model.get("key") + which, el)));
  model.on("change:text change:is_masked", update);
  model.on("msg:custom", receive);
  setEditing(false);
  update();
  return () => {
    model.off("change:text change:is_masked", update);
    model.off("msg:custom", receive);
  };
}

export default { render };
