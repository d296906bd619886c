"""The `%%finetune` magic. Its heavier imports wait until it is used, so that `%load_ext` is instant."""

from collections.abc import Mapping
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class

from nbfinetune.errors import InputError
from nbfinetune.notebook.magic.completion import complete_recipe
from nbfinetune.notebook.options import compute_overrides, parse_options

_SECTIONS = ("data", "lora", "train", "compute")


def _base(variable: str, namespace: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The recipe's keys and the run's name that `--from` starts with."""
    from nbfinetune.notebook.panel.panel import Panel
    from nbfinetune.recipe import Recipe
    from nbfinetune.recipe.load import given_keys

    if variable not in namespace:
        raise InputError(
            f"--from: the notebook has no variable named {variable}. "
            f"Run `{variable} = nbfinetune.Panel()` first."
        )
    base = namespace[variable]
    if isinstance(base, Panel):
        return base._form.resolved_keys(), base._form.run_name()
    if not isinstance(base, Recipe | Mapping):
        raise InputError(f"--from takes a Panel, a Recipe or a dict; {variable} is a {type(base).__name__}.")
    return dict(given_keys(base)), None


def _overlay(base: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    from nbfinetune.recipe.data import is_section
    from nbfinetune.recipe.load import with_key

    for key, value in keys.items():
        if key == "data" and not is_section(value) and "data" in base:
            value = {"source": value}
        if key in _SECTIONS and isinstance(value, Mapping) and value:
            for inner, item in value.items():
                base = with_key(base, f"{key}.{inner}", item)
        else:
            base = with_key(base, key, value)
    return base


def _start_recipe(
    shell: InteractiveShell, body: str, keys: dict[str, Any], compute: dict[str, Any], name: str | None
) -> Any:
    from nbfinetune.api.finetune import finetune
    from nbfinetune.notebook.values import with_values
    from nbfinetune.recipe.load import load_recipe, parse_keys, with_overrides

    written = with_values(parse_keys(body, "the cell"), shell.user_ns)
    overrides = {f"compute.{key}": value for key, value in compute.items()}
    return finetune(load_recipe(_overlay(keys, with_overrides(written, {})), overrides), name=name)


def _start_python(
    shell: InteractiveShell, body: str, keys: dict[str, Any], compute: dict[str, Any], name: str | None
) -> Any:
    from nbfinetune.api.cell import Cell
    from nbfinetune.api.distributed import start_function
    from nbfinetune.recipe.function import compute_for_function

    settings = compute_for_function({**(keys.get("compute") or {}), **compute})
    # The number of the cell that is running: some versions of IPython have already counted on.
    filename = shell.compile.cache(body, len(shell.history_manager.input_hist_raw) - 1)  # type: ignore[union-attr]
    own = {
        key: value
        for key, value in shell.user_ns.items()
        if shell.user_ns_hidden.get(key, shell) is not value
    }
    return start_function(Cell(body, filename, own), (), {}, settings, name)


class WaitingInterrupted(KeyboardInterrupt):
    """Still an interrupt, so that Run All goes no further, but shown with no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


@magics_class
class FinetuneMagics(Magics):
    @line_cell_magic
    def finetune(self, line: str, cell: str = "") -> None:
        """Fine-tune a language model in the background, and show the run live.

        Usage::

            %%finetune [VARIABLE] [--gpus N] [--processes N] [--name NAME] [--wait] [--from PANEL] [--python]
            model: HuggingFaceTB/SmolLM2-135M-Instruct
            data: $rows
            lora: {r: 16}
            train: {max_steps: 100, learning_rate: 2e-4}

        The cell's body is a recipe in YAML. Tab completes its keys. A value of
        `$name` is that variable of the notebook: a DataFrame, a Dataset, a list
        of dicts, a function, an earlier Run, a number or text. A LLaMA-Factory
        or Axolotl recipe can be pasted as it is.

        VARIABLE      Gets the Run. Default: `run`.
        --gpus N      How many GPUs, or their ids (0,3). 0 trains on the CPU.
        --processes N How many ranks on the CPU.
        --name NAME   The run's name. One that is taken becomes NAME-2, so
                      running the cell again never overwrites a run.
        --wait        Keep the cell running until the run ends. An interrupt
                      ends the waiting, not the run.
        --from PANEL  Start from this variable's settings: a Panel, a Recipe or
                      a dict. Keys in the cell's body win.
        --python      The body is Python, and runs on every rank with the
                      notebook's values that it reads. run.results() has each
                      rank's last value. Of --from, only `compute` counts.

        Then: run.wait(), run.stop(), run.resume(), run.metrics, run.figure(),
        run.chat("Hello"), run.merge(), run.register("name"). The run outlives
        the kernel, and nbfinetune.Run("NAME") finds it again.
        """
        from nbfinetune.api.distributed import attend
        from nbfinetune.notebook.live.view import show

        assert self.shell is not None
        options, namespace = parse_options(line), self.shell.user_ns
        keys, name = _base(options.base, namespace) if options.base else ({}, None)
        # The newline stands for the magic's own line, so that an error's line number is the cell's.
        start = _start_python if options.python else _start_recipe
        run = start(self.shell, "\n" + cell, keys, compute_overrides(options), options.name or name)
        namespace[options.variable] = run
        try:
            show(run)
            if options.wait and options.python:
                attend(run)
            elif options.wait:
                run.wait()
        except KeyboardInterrupt:
            raise WaitingInterrupted(
                f"Stopped waiting. The run {run.name} goes on: {options.variable}.stop() stops it, "
                f"and {options.variable}.wait() waits again."
            ) from None


def _allow_empty_body(lines: list[str]) -> list[str]:
    # IPython refuses a cell magic with no body, and `%%finetune --from panel` needs none.
    alone = len(lines) == 1 and lines[0].split()[:1] == ["%%finetune"]
    return [*lines, "\n"] if alone else lines


def register(shell: InteractiveShell) -> None:
    shell.register_magics(FinetuneMagics)
    if _allow_empty_body not in shell.input_transformers_cleanup:  # %reload_ext comes here again
        shell.input_transformers_cleanup.append(_allow_empty_body)
        shell.Completer.custom_matchers.append(complete_recipe)
