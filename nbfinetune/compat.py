"""Differences between the library versions that we support, each with the version that ends it."""

import inspect
import re
import sys
from importlib.metadata import version
from typing import Any

from packaging.version import Version

from nbfinetune.plan.hardware.compiler import triton_obstacle
from nbfinetune.plan.trainer_keys import transformers_keys


def checkpointing_settings(on: bool) -> dict[str, Any]:
    """Transformers 5.23 renamed the key. Ends when Unsloth, and so we, need 5.23."""
    renamed = "activation_checkpointing" in transformers_keys()
    return {"activation_checkpointing" if renamed else "gradient_checkpointing": on}


def enable_checkpointing(model: Any, arguments: Any) -> None:
    """The same renaming. Reentrant checkpointing gives no gradient to a layer whose input needs none."""
    name = next(iter(checkpointing_settings(True)))
    options = {"use_reentrant": False} | (getattr(arguments, f"{name}_kwargs", None) or {})
    getattr(model, f"{name}_enable")(options)


def cache_keyword(model: Any) -> str:
    """Transformers is renaming this argument of a model's `forward`. Ends when we need 5.40."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return "cache" if "cache" in inspect.signature(base.forward).parameters else "past_key_values"


def takes_image_features(model: Any) -> bool:
    """Whether a model can be given its vision encoder's results. In 5.17 none can. Ends with that."""
    return "mm_encoder_outputs" in inspect.signature(model.forward).parameters


def expose_head_bias(model: Any) -> None:
    """TRL reads `lm_head.bias`, which PEFT 0.22 hides if the head has trainable tokens. Ends with that."""
    head = model.get_output_embeddings()
    if hasattr(head, "token_adapter") and not hasattr(head, "bias"):
        vars(head)["bias"] = head.original_module.bias


def keep_four_bits_trainable(model: Any) -> Any:
    """On a CPU with AVX512-BF16, bitsandbytes 0.51 repacks a weight for good at its first use in eval mode.

    From then on no gradient passes through the layer, and unpacking the weight scrambles it, with no error.
    Ends when `train()` undoes that.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def hide_deepspeed() -> None:
    """Accelerate imports DeepSpeed wherever it is installed, just to test a model's class.

    That takes seconds, and can fail on a GPU machine with no CUDA toolkit. Ends when Accelerate stops.
    """
    sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]


def hide_what_fast_never_uses() -> None:
    """Transformers imports these wherever they are installed, for other tasks. Ends when it stops.

    With pandas, which they bring, they are a fifth of the time and memory that a rank's imports take.
    """
    for name in ("datasets", "scipy", "sklearn"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def skip_deepspeed_cpu_build(deepspeed: Any) -> None:
    """On a CPU, DeepSpeed 0.20 compiles an operator that only inference uses. Ends when it has a switch.

    That needs a compiler and a minute or two, and if stopped leaves a lock on which later runs hang.
    """
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def trl_loss_runs_on(device: str) -> bool:
    """TRL computes its loss with a Triton kernel: on a GPU, and in 1.15 on a CPU too, where none runs."""
    return Version(version("trl")) >= Version("1.16") if device == "cpu" else not triton_obstacle()


def tell_unsloth_rows_are_cut(rows: Any, max_length: int) -> None:
    """Unsloth 2026.10 pads the batches of rows that it did not cut itself. Ends when it has a switch."""
    rows._unsloth_truncated_to = max_length


def collectives_entered() -> int:
    """In all of this rank's process groups. Ends when torch has public names for these.

    Any thread may call it, also while torch is being imported or a group is being made.
    """
    try:
        groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (KeyError, AttributeError, RuntimeError):
        return 0


def accept_numbered_cpu() -> None:
    """Transformers 5.17 loads a CPU rank's optimizer onto `cpu:0`, which torch refuses. Ends with 5.17."""
    from torch.serialization import register_package

    register_package(11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None)


def complete_reference_adapter(model: Any) -> None:
    """TRL 1.20 leaves trained token rows and embeddings out of DPO's copy of an adapter. Ends with that."""
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if (twin := parameters.get(re.sub(r"\.default\b", ".ref", name), parameter)) is not parameter:
            twin.data = parameter.data.clone()


def served_object(pyfunc_model: Any) -> Any:
    """What model/served.py loaded. MLflow unwraps only a PythonModel. Ends when it unwraps others."""
    return pyfunc_model._model_impl
