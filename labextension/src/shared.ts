export { element, hideStill, page, setText, watchTop } from "../../nbfinetune/notebook/static/dom.js";
export { News, View } from "../../nbfinetune/notebook/static/view.js";
