"""Transformers starts a weight that a model's files lack at random, and only logs that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from nbfinetune.errors import InputError
from nbfinetune.model.lora_targets import tower_modules


def refuse_missing(
    model: Any, report: dict[str, Any], name: object, sees: bool = False, classifies: bool = False
) -> None:
    """`report` is the loading info. A tower matters only if the model `sees`."""
    unneeded = set() if sees else tower_modules(model)
    if classifies:  # its head is new
        pooler = getattr(model.base_model, "pooler", None)
        unneeded |= set(model.modules()) - set(model.base_model.modules())
        unneeded |= set(pooler.modules() if pooler else ())
    needed = {
        name
        for path, module in model.named_modules()
        if module not in unneeded
        for name, _ in module.named_parameters(path, recurse=False)
    }
    missing = sorted(needed.intersection(report["missing_keys"]))
    if not missing:
        return
    unused = min(report["unexpected_keys"], default=None)
    instead = f" They have tensors that the model does not use, such as `{unused}`." if unused else ""
    raise InputError(
        f"The files of {name} lack {len(missing)} of the model's tensors, such as `{missing[0]}`, which "
        f"would be random.{instead} Use the published model, or save it again with `save_pretrained` from "
        "the plain Transformers model, with any adapter merged."
    )


@contextmanager
def refusing_missing(name: object) -> Iterator[None]:
    """For a model that another library loads inside, and whose loading info it keeps to itself."""
    from transformers import modeling_utils

    with patch.object(
        modeling_utils, "log_state_dict_report", wraps=modeling_utils.log_state_dict_report
    ) as logged:
        yield
    if logged.called:
        last = logged.call_args.kwargs
        refuse_missing(last["model"], last["loading_info"].to_dict(), name)
