// YAML's colours in a %%finetune cell.

import { yamlLanguage } from "@codemirror/lang-yaml";
import { Compartment, EditorState, Extension, Prec } from "@codemirror/state";
import { EditorView } from "@codemirror/view";
import { EditorExtensionRegistry, IEditorExtensionRegistry } from "@jupyterlab/codemirror";

import { MAGIC } from "./cells";

// An editor takes the first language that it is given. The cell's MIME type stays the kernel's.
const RECIPE = [Prec.highest(yamlLanguage), EditorView.contentAttributes.of({ class: "nbf-recipe" })];
const OTHER: Extension = [];
const suiting = (text: string) => (MAGIC.test(text) ? RECIPE : OTHER);

function yamlInTheMagic(source: string): Extension {
  const slot = new Compartment();
  const switching = EditorState.transactionExtender.of(({ startState, newDoc }) => {
    const wanted = suiting(newDoc.sliceString(0, 300));
    return slot.get(startState) === wanted ? null : { effects: slot.reconfigure(wanted) };
  });
  return [slot.of(suiting(source)), switching];
}

export function highlightRecipes(extensions: IEditorExtensionRegistry): void {
  extensions.addExtension({
    name: "nbfinetune:yaml",
    factory: ({ inline, model }) =>
      inline ? EditorExtensionRegistry.createImmutableExtension(yamlInTheMagic(model.sharedModel.getSource())) : null,
  });
}
