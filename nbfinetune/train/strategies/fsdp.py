"""`strategy: fsdp`: torch's FSDP2. Each rank keeps a slice of every weight, gradient and optimizer state."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from nbfinetune.errors import InputError
from nbfinetune.model.loading import DTYPES, empty_trainable, load_trainable
from nbfinetune.train.job import Job


class _Autocast(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, device: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self._device, self._dtype = module, device, dtype

    def forward(self, **inputs: Any) -> Any:
        with torch.autocast(self._device, self._dtype, enabled=self._dtype != torch.float32):
            return self.module(**inputs)


class FullShards:
    optimizer: torch.optim.Optimizer

    def __init__(self, job: Job) -> None:
        self._job = job
        self._scaler = torch.amp.GradScaler(job.plan.device, enabled=job.plan.precision == "fp16")
        self.model = empty_trainable(job.folder, job.recipe, job.plan)

    def start(self, make_optimizer: Callable[[], torch.optim.Optimizer]) -> torch.nn.Module:
        plan, dtype = self._job.plan, DTYPES[self._job.plan.precision]
        mesh = init_device_mesh(plan.device, (self._job.group.size,))
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        # Inner blocks first. The root keeps the embeddings and the head, which may be one tensor.
        for module in [*reversed(self._blocks()), self.model]:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        self.model.to_empty(device=self._job.group.device)
        self._fill()
        self.optimizer = make_optimizer()
        return _Autocast(self.model, plan.device, dtype)

    def _blocks(self) -> list[torch.nn.Module]:
        """The layers that are gathered one at a time."""
        kinds = getattr(self.model, "_no_split_modules", None) or ()
        if blocks := [module for module in self.model.modules() if type(module).__name__ in kinds]:
            return blocks
        raise InputError(
            f"compute.strategy: {self._job.plan.model_name} does not name its layers (_no_split_modules), "
            "so fsdp would gather all of it at once. Use `strategy: zero3` or ddp."
        )

    @torch.no_grad()
    def _fill(self) -> None:
        """Rank 0 alone reads the model, into host memory, and deals it out one tensor at a time."""
        job, source = self._job, {}
        if job.group.rank == 0:
            loaded = load_trainable(job.folder, job.recipe, job.plan, torch.device("cpu"))
            source = dict(loaded.named_parameters(remove_duplicate=False))
            source |= dict(loaded.named_buffers(remove_duplicate=False))
        for name, own in [*self.model.named_parameters(), *self.model.named_buffers()]:
            whole = torch.empty(own.shape, dtype=own.dtype, device=job.group.device)
            if source:
                whole.copy_(source[name])
            if isinstance(own, DTensor):
                own.copy_(distribute_tensor(whole, own.device_mesh, own.placements, src_data_rank=0))
            else:
                dist.broadcast(whole, src=0)
                own.copy_(whole)

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        # Gradients are scattered after every batch: to wait for the last, a rank would hold them whole.
        self._scaler.scale(loss).backward()

    def step(self) -> float:
        for parameter in self.model.parameters():
            if parameter.requires_grad and parameter.grad is None:
                # An unused weight needs an optimizer state too, or a resume would miss it in the checkpoint.
                parameter.grad = torch.zeros_like(parameter)
        self._scaler.unscale_(self.optimizer)
        limit = self._job.recipe.train.max_grad_norm or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        return float(self.whole(norm))

    def _state(self) -> dict[str, Any]:
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # an evaluation leaves the root gathered
        return {
            "model": {name: own.detach() for name, own in self.model.named_parameters() if own.requires_grad},
            "optimizer": get_optimizer_state_dict(self.model, self.optimizer),
            "scaler": self._scaler.state_dict(),
        }

    def save(self, path: Path) -> None:
        dcp.save(self._state(), checkpoint_id=path)

    def restore(self, path: Path) -> None:
        """From any number of ranks."""
        state = self._state()
        dcp.load(state, checkpoint_id=path)
        set_optimizer_state_dict(self.model, self.optimizer, state["optimizer"])
        self._scaler.load_state_dict(state["scaler"])

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def sizes(self, tensor: torch.Tensor) -> tuple[int, int]:
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).numel(), tensor.numel()
