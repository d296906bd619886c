"""The optimizer and its learning rate, as Transformers' Trainer would make them."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.trainer_pt_utils import get_parameter_names

_NO_DECAY = ["bias", "layernorm", "rmsnorm", r"(^|[._])norm($|\.)"]


def make_optimizer(model: Any, arguments: TrainingArguments) -> torch.optim.Optimizer:
    """A checkpoint knows a parameter by its place in these two groups."""
    decayed = set(get_parameter_names(model, [torch.nn.LayerNorm], _NO_DECAY))
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for name, p in trained if name in decayed], "weight_decay": arguments.weight_decay},
        {"params": [p for name, p in trained if name not in decayed], "weight_decay": 0.0},
    ]
    kind, options = Trainer.get_optimizer_cls_and_kwargs(arguments, model)
    optimizer = kind(groups, **options)
    if options.get("optim_bits") == 8:
        from bitsandbytes.optim import GlobalOptimManager

        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):  # their rare, large gradients are unstable in 8 bits
                GlobalOptimManager.get_instance().register_module_override(
                    module, "weight", {"optim_bits": 32}
                )
    return optimizer


def learning_rates(optimizer: torch.optim.Optimizer, arguments: TrainingArguments) -> Callable[[int], float]:
    """The rate of each step, counted from 0. It depends on nothing else, so a checkpoint need not hold it."""
    warmup, steps = int(arguments.warmup_steps), arguments.max_steps
    kind, options = arguments.lr_scheduler_type, arguments.lr_scheduler_kwargs
    factor = get_scheduler(kind, optimizer, warmup, steps, options).lr_lambdas[0]
    for group in optimizer.param_groups:
        del group["initial_lr"]  # the scheduler's, which FSDP would look for in a checkpoint
    return lambda step: arguments.learning_rate * factor(step)
