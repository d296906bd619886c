"""Tab completion in a `%%finetune` cell: options, recipe keys, their fixed values, and `$variables`."""

import glob
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, SimpleMatcherResult, context_matcher

from nbfinetune.shell import current_shell

_OPTIONS = ["--gpus", "--name", "--wait", "--from", "--processes", "--python"]
_PATH_KEYS = {"model", "data", "data.source", "data.eval", "chat_template"}
_WORD = re.compile(r"[^\s{}\[\],:'\"]*$")


def _place(body: str) -> tuple[list[str], bool]:
    """The keys that enclose the end of some unfinished YAML, and whether a value goes there."""
    block: list[tuple[int, str]] = []  # each key, with its indent
    flow: list[str | None] = []  # the current key in each open brace
    for line in body.split("\n"):
        indent = len(line) - len(line.lstrip())
        for token in re.findall(r"\"[^\"]*\"|'[^']*'|#.*|\w+:(?=\s|$)|\[[^\]]*\]|[{},]", line):
            if token == "{":
                flow.append(None)
            elif flow and token == "}":
                flow.pop()
            elif flow and (token == "," or token.endswith(":")):
                flow[-1] = token[:-1] or None
            elif token.endswith(":") and token[0] != "#":
                block = [*(entry for entry in block if entry[0] < indent), (indent, token[:-1])]
    last = body.rpartition("\n")[2]
    if flow:
        in_value = flow[-1] is not None
    elif not (in_value := bool(last.strip())):
        block = [entry for entry in block if entry[0] < len(last)]
    return [key for _, key in block] + [key for key in flow if key], in_value


def _fixed_values(annotation: Any) -> Iterator[str]:
    if annotation is bool:
        yield from ("true", "false")
    elif typing.get_origin(annotation) is typing.Literal:
        yield from (str(value).lower() for value in typing.get_args(annotation))
    else:
        for member in typing.get_args(annotation):
            yield from _fixed_values(member)


def _in_recipe(body: str, word: str) -> list[tuple[str, str]]:
    from nbfinetune.plan.trainer_keys import trainer_keys
    from nbfinetune.recipe import Recipe
    from nbfinetune.recipe.messages import all_keys
    from nbfinetune.recipe.tasks import OBJECTIVE_KEYS, OBJECTIVES, TASKS

    fields = dict(all_keys(Recipe))
    keys, in_value = _place(body)
    dotted = ".".join(keys)
    if not in_value:
        names = [name for key in fields for parent, _, name in [key.rpartition(".")] if parent == dotted]
        names += OBJECTIVE_KEYS if dotted == "train" else ()
        # The trainer's hundred other keys would bury ours, so they wait for a first letter.
        names += sorted(trainer_keys()) if dotted == "train" and word else []
        return [(f"{name}: ", "property") for name in dict.fromkeys(names)]
    if dotted in _PATH_KEYS:
        paths = sorted(glob.glob(glob.escape(word) + "*"))  # noqa: PTH207  (keeps a leading ./ as typed)
        return [(path + "/" * Path(path).is_dir(), "path") for path in paths]
    annotations = {key: field.annotation for key, field in fields.items()}
    annotations |= {f"train.{k}": type(v) for each in OBJECTIVES.values() for k, v in each.settings.items()}
    values = list(_fixed_values(annotations.get(dotted)))
    if dotted == "train.loss_type":
        choices = [name for task in TASKS.values() if len(task.objectives) > 1 for name in task.objectives]
        values = [OBJECTIVES[name].trl_loss_type or name for name in choices]
    return [(text, "keyword") for text in values]


@context_matcher(identifier="nbfinetune.recipe", priority=100)
def complete_recipe(context: CompletionContext) -> SimpleMatcherResult:
    lines = context.full_text.split("\n")
    first = next((n for n, line in enumerate(lines) if line.strip()), 0)
    before = "\n".join([*lines[first : context.cursor_line], context.text_until_cursor])
    if not re.match(r"%%finetune\s", before) or re.match(r".*\s--python\b.*\n", before):
        return {"completions": []}
    word = _WORD.findall(before)[0]
    shell = current_shell()
    hidden = shell.user_ns_hidden if shell else {}
    variables = [name for name in (shell.user_ns if shell else {}) if name[0] != "_" and name not in hidden]
    _, newline, body = before.removesuffix(word).partition("\n")
    if word.startswith("$"):
        found = [(f"${name}", "instance") for name in variables]
    elif newline:
        found = _in_recipe(body, word)
    elif before.removesuffix(word).split()[-1] == "--from":
        found = [(name, "instance") for name in variables]
    else:
        found = [(option, "param") for option in _OPTIONS]
    completions = [SimpleCompletion(text, type=kind) for text, kind in found if text.startswith(word)]
    return {"completions": completions, "matched_fragment": word, "suppress": True, "ordered": True}
