// Sends a file to the kernel, a piece at a time: see upload.py.

import { element, keepKeys, setText } from "./dom.js";

const PIECE = 4 * 2 ** 20;

function render({ model, el }) {
  const input = element("input", "");
  const button = element("button", "nbf-button", "Upload a file or a zip");
  const status = element("span", "nbf-progress");
  let answered = () => {};
  const receive = (answer) => answered(answer);
  Object.assign(input, { type: "file", hidden: true });
  status.setAttribute("role", "status");
  button.onclick = () => input.click();
  input.onchange = async () => {
    const [file] = input.files;
    let offset = 0;
    let problem;
    button.disabled = true;
    do {
      setText(status, `${Math.floor((100 * offset) / (file.size || 1))}%`);
      const piece = await file.slice(offset, offset + PIECE).arrayBuffer();
      model.send({ name: file.name, size: file.size, offset }, undefined, [piece]);
      ({ problem } = await new Promise((resolve) => (answered = resolve)));
      offset += PIECE;
    } while (offset < file.size && !problem);
    setText(status, problem ?? "");
    [button.disabled, input.value] = [false, ""];
  };
  el.append(keepKeys(element("div", "nbf-upload", button, input, status)));
  model.on("msg:custom", receive);
  return () => model.off("msg:custom", receive);
}

export default { render };
