"""`strategy: zero2` and `zero3`: DeepSpeed shards gradients and optimizer, and at stage 3 weights too."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import set_seed
from transformers.integrations import HfDeepSpeedConfig

from nbfinetune.compat import skip_deepspeed_cpu_build
from nbfinetune.errors import InputError
from nbfinetune.model.loading import load_base, with_adapter
from nbfinetune.runs.checkpoints import whole_checkpoints
from nbfinetune.runs.files import read_json
from nbfinetune.train.job import Job
from nbfinetune.train.strategies.base import MakeOptimizer
from nbfinetune.train.strategies.sharded import SHARDS, Sharded

_TAG = "zero"


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in section.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def engine_config(job: Job) -> dict[str, Any]:
    """The user's JSON, or ours, with what the recipe decides filled in."""
    compute, train, plan = job.recipe.compute, job.recipe.train, job.plan
    config = _without_auto(compute.deepspeed or {})
    config.pop("optimizer", None)  # it can only ask for the recipe's own
    zero: dict[str, Any] = {"stage": 3 if plan.strategy == "zero3" else 2}
    model = read_json(plan.base_dir(job.folder) / "config.json")
    if hidden := (model.get("text_config") or model).get("hidden_size"):
        # The sizes that "auto" stands for in Transformers.
        zero["reduce_bucket_size"] = hidden * hidden
        zero["stage3_prefetch_bucket_size"] = int(0.9 * hidden * hidden)
        zero["stage3_param_persistence_threshold"] = 10 * hidden
    if compute.offload:
        host = {"device": "cpu", "pin_memory": plan.device == "cuda"}
        zero |= {"offload_optimizer": host} | ({"offload_param": host} if zero["stage"] == 3 else {})
    # We say where a step ends. Told that it has one batch, an offloading ZeRO-2 keeps only the last.
    batches = max(train.gradient_accumulation_steps, 2)
    return config | {
        "zero_optimization": zero | config.get("zero_optimization", {}),
        "train_micro_batch_size_per_gpu": train.per_device_train_batch_size,
        "gradient_accumulation_steps": batches,
        "train_batch_size": train.per_device_train_batch_size * batches * job.group.size,
        "gradient_clipping": train.max_grad_norm,
        "bf16": config.get("bf16", {}) | {"enabled": plan.precision == "bf16"},
        "fp16": config.get("fp16", {}) | {"enabled": plan.precision == "fp16"},
        # Torch's fused AdamW runs on the host too, and unlike DeepSpeed's needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
    }


class Zero(Sharded):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        os.environ["DS_ACCELERATOR"] = job.plan.device
        os.environ.setdefault("LOCAL_RANK", "0")
        import deepspeed

        self._deepspeed, self._config = deepspeed, engine_config(job)
        skip_deepspeed_cpu_build(deepspeed)
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
        self._check_config()

    def load(self) -> Any:
        # While this object lives, Transformers shards a model for ZeRO-3 as it loads it.
        self._announced = HfDeepSpeedConfig(self._config)
        job, recipe, plan = self.job, self.job.recipe, self.job.plan
        options: dict[str, Any] = {"dtype": job.dtype}
        if plan.strategy == "zero2" and job.device.on_gpu:
            options["device_map"] = {"": job.device.torch_device}
        set_seed(recipe.train.seed)
        base = load_base(
            plan.base_dir(job.folder), recipe, plan, not whole_checkpoints(job.folder), **options
        )
        set_seed(recipe.train.seed)
        model = with_adapter(base, job.folder, recipe, plan).train()
        for parameter in model.parameters():
            # ZeRO wants one type throughout, and keeps its own fp32 copy of what is trained.
            parameter.data = parameter.data.to(job.dtype)
        return model

    def _check_config(self) -> None:
        try:
            self._deepspeed.DeepSpeedConfig(self._config)
        except (ValueError, TypeError, AssertionError) as error:
            raise InputError(f"compute.deepspeed: DeepSpeed refuses the JSON: {error}") from None

    def start(self, model: Any, module: nn.Module, make_optimizer: MakeOptimizer) -> nn.Module:
        self.model, self.optimizer = model, make_optimizer()
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        self._engine = self._deepspeed.initialize(
            model=module, optimizer=self.optimizer, config=self._config
        )[0]
        for name, buffer in self.model.named_buffers():
            buffer.data = buffers[name].to(buffer.device)  # rotary frequencies must not be rounded to 16 bits
        return self._engine

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss * self.job.group.size, scale_wrt_gas=False)  # ZeRO takes the ranks' mean

    def _update(self) -> Tensor:
        self._engine.step()
        norm = self._engine.get_global_grad_norm()
        # There is none yet if fp16 has overflowed at every step.
        return torch.tensor(torch.nan if norm is None else float(norm), device=self.job.device.torch_device)

    def own_weights(self) -> list[Tensor]:
        self._engine.empty_partition_cache()  # at stage 3, small weights would stay gathered
        return [getattr(parameter, "ds_tensor", parameter).data for parameter in self.trained()]

    def save(self, checkpoint: Path) -> None:
        self._engine.save_checkpoint(
            str(checkpoint / SHARDS), _TAG, save_latest=False, exclude_frozen_parameters=True
        )

    def restore(self, checkpoint: Path) -> None:
        strict = not self.job.recipe.lora
        if self._engine.load_checkpoint(str(checkpoint / SHARDS), _TAG, load_module_strict=strict)[0] is None:
            raise FileNotFoundError(f"DeepSpeed found no checkpoint in {checkpoint}.")

    def whole(self, tensor: Tensor) -> Tensor:
        with self._deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()

    def sizes(self, tensor: Any) -> tuple[int, int]:
        if hasattr(tensor, "ds_tensor"):
            return max(tensor.ds_tensor.numel(), tensor.numel()), tensor.ds_numel
        return tensor.numel(), tensor.numel()
