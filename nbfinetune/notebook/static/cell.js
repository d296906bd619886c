// The panel's equivalent %%finetune cell, to copy, to insert, or to edit.

import { element, hideStill, keepKeys, page, setText } from "./dom.js";

function render({ model, el }) {
  const code = element("pre", "");
  const copy = element("button", "nbf-button", "Copy");
  const update = () => {
    code.textContent = model.get("text");
    copy.textContent = "Copy";
    if (model.get("is_masked")) model.send({}); // asks for the whole text, which must not be saved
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
  const editor = element("textarea", "");
  const edit = element("button", "nbf-button", "Edit");
  const problem = element("pre", "nbf-error");
  const setEditing = (on) => {
    [editor.hidden, code.hidden, edit.textContent] = [!on, on, on ? "Apply" : "Edit"];
    setText(problem, "");
  };
  editor.setAttribute("aria-label", "The cell");
  editor.spellcheck = false;
  problem.setAttribute("role", "alert");
  edit.title = "Change the cell, or paste another. The form follows.";
  edit.onclick = () => {
    if (!editor.hidden) return model.send({ cell: editor.value });
    editor.value = code.textContent;
    editor.rows = editor.value.split("\n").length + 1;
    setEditing(true);
    editor.focus();
  };
  const answered = (answer) => {
    if (answer.whole) return void (code.textContent = answer.whole);
    if (answer.problem) return setText(problem, answer.problem);
    setEditing(false);
    update();
  };
  const buttons = element("div", "", copy, edit);
  if (page.lab) {
    const insert = buttons.appendChild(element("button", "nbf-button", "Insert below"));
    insert.onclick = () => page.lab.insertCell(code.textContent);
  }
  const title = element("summary", "", "The same as a cell");
  const details = element("details", "", title, element("div", "nbf-cell", code, editor, buttons), problem);
  details.open = true;
  el.append(keepKeys(details), hideStill(model.get("key")));
  model.on("change:text", update);
  model.on("msg:custom", answered);
  update();
  setEditing(false);
  return () => {
    model.off("change:text", update);
    model.off("msg:custom", answered);
  };
}

export default { render };
