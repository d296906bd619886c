"""Finds the layers that a recipe's `lora:` section means: the language model's, unless it says `vision`."""

import difflib
from dataclasses import dataclass
from typing import Any, Self

from torch import nn
from transformers.pytorch_utils import Conv1D

from nbfinetune.errors import InputError
from nbfinetune.plan.memory.projections import EXPERT_NAMES
from nbfinetune.recipe import Lora

_ROUTERS = ("gate", "shared_expert_gate")  # beside experts. Elsewhere a gate is an ordinary projection


def language_model(model: Any) -> Any:
    """Without the head."""
    return model.base_model if model.config.get_text_config() is model.config else model.get_decoder()


def tower_modules(model: Any) -> set[nn.Module]:
    """All that only images or sound pass through."""
    body, head = language_model(model), model.get_output_embeddings()
    outside = set(model.base_model.modules()) - {*body.modules(), head}
    return {module for module in outside if body not in module.modules()}


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, Conv1D) or hasattr(module, "in_features")  # quantised ones too


def _sees(name: str, module: nn.Module) -> bool:
    """A tower's layer that images pass through. A pooling head, if there is one, is not used."""
    is_unused = "audio" in name or ".head." in name or "patch_embed" in name
    return isinstance(module, nn.Linear) and not is_unused


def is_router(model: Any, name: str) -> bool:
    """Whether a module or parameter is part of what chooses a token's experts."""
    parts = name.split(".")
    for depth, part in enumerate(parts):
        if "router" in part:
            return True
        if part in _ROUTERS and hasattr(model.get_submodule(".".join(parts[:depth])), "experts"):
            return True
    return False


def _is_read_directly(model: Any, name: str) -> bool:
    """Mamba's fused kernels take these weights and never call the layer, which would skip an adapter."""
    parent, _, leaf = name.rpartition(".")
    return leaf != "in_proj" and all(hasattr(model.get_submodule(parent), part) for part in ("A_log", "D"))


def expert_stacks(name: str, module: nn.Module) -> list[str]:
    """The parameters that hold a matrix for each expert. ZeRO-3 keeps their shapes aside."""
    if "expert" not in f"{name} {type(module).__name__}".lower():
        return []
    own = module.named_parameters(name, recurse=False)
    return [path for path, weight in own if len(getattr(weight, "ds_shape", weight.shape)) == 3]


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _no_such_layer(key: str, wanted: str, names: list[str]) -> InputError:
    offered = sorted({name.removesuffix(".weight").rpartition(".")[2] for name in names})
    close = difflib.get_close_matches(wanted, offered, 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return InputError(
        f"lora.{key}: {wanted!r} matches no layer of the language model.{hint} "
        f"Its layers are {', '.join(offered)}."
    )


@dataclass(frozen=True)
class Targets:
    """For PEFT's LoraConfig. PEFT by itself is content if any one name matches, and matches towers too."""

    target_modules: list[str]
    target_parameters: list[str]
    """Experts, and routers that are no Linear."""
    modules_to_save: list[str]

    @classmethod
    def of(cls, model: Any, lora: Lora) -> Self:
        towers, head = tower_modules(model), model.get_output_embeddings()
        modules = {name: module for name, module in model.named_modules() if module not in towers}
        stacks = [stack for name, module in modules.items() for stack in expert_stacks(name, module)]
        if lora.target_modules == ["all-linear"]:
            body = set(language_model(model).modules()) - {head}
            linear = [name for name, module in modules.items() if module in body and _is_linear(module)]
            layers = [
                name for name in linear if not (is_router(model, name) or _is_read_directly(model, name))
            ]
            parameters = stacks
        else:
            layers, parameters = _named(model, modules, stacks, lora.target_modules)
        if parameters:
            _check_stacks_can_take(lora)
        if lora.vision:
            layers += [
                name for name, module in model.named_modules() if module in towers and _sees(name, module)
            ]
        whole: list[str] = []
        for wanted in lora.modules_to_save:
            if not (found := [name for name in modules if _ends_with(name, wanted)]):
                weighted = [name for name, module in modules.items() if hasattr(module, "weight")]
                raise _no_such_layer("modules_to_save", wanted, weighted)
            whole += found if towers else [wanted]
        return cls(layers, parameters, whole)


def _named(
    model: Any, modules: dict[str, Any], stacks: list[str], names: list[str]
) -> tuple[list[str], list[str]]:
    others = nn.Embedding | nn.Conv1d
    layers = [name for name, module in modules.items() if _is_linear(module) or isinstance(module, others)]
    routers = [name for name in modules if name not in layers and is_router(model, name)]
    spellings = {name: [name] for name in layers}
    spellings |= {f"{name}.weight": [name] for name in routers if hasattr(modules[name], "weight")}
    for stack in stacks:
        parent, _, leaf = stack.removesuffix(".weight").rpartition(".")
        spellings[stack] = [f"{parent}.{word}" for word in (leaf, *EXPERT_NAMES.get(leaf, ()))]
    chosen: set[str] = set()
    for wanted in names:
        found = [name for name, ways in spellings.items() if any(_ends_with(way, wanted) for way in ways)]
        if not found:
            raise _no_such_layer("target_modules", wanted, list(spellings))
        if all(name in layers and _is_read_directly(model, name) for name in found):
            raise InputError(f"lora.target_modules: a Mamba layer skips an adapter on {wanted}. Remove it.")
        chosen.update(found)
    endings = {name.rpartition(".")[2] for name in names}
    halves = [endings & pair for pair in ({"gate_proj", "w1"}, {"up_proj", "w3"})]
    if (
        any(name.endswith(".gate_up_proj") for name in chosen & set(stacks))
        and any(halves)
        and not all(halves)
    ):
        raise InputError(
            "lora.target_modules: the experts hold gate and up as one matrix. Name both, or neither."
        )
    layers = [name for name in layers if name in chosen and not _is_read_directly(model, name)]
    return layers, [name for name in spellings if name in chosen and name not in modules]


def _check_stacks_can_take(lora: Lora) -> None:
    asked = {"lora_dropout": lora.lora_dropout, "use_dora": lora.use_dora}
    asked["init_lora_weights"] = lora.init_lora_weights == "loftq"
    if key := next((key for key, value in asked.items() if value), None):
        raise InputError(
            f"lora.{key} does not work on a mixture's experts. Remove the key, or leave the experts out: "
            "`target_modules: [q_proj, k_proj, v_proj, o_proj]`."
        )


def token_rows(model: Any, tokens: list[int]) -> list[int] | dict[str, list[int]]:
    """For PEFT's `trainable_token_indices`, which follows a tied head by itself."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or head.weight is embeddings.weight:
        return tokens
    return {name: tokens for name, module in model.named_modules() if module in (embeddings, head)}
