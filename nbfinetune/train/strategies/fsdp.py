"""`strategy: fsdp`: torch's FSDP2. Each rank keeps a slice of every weight, gradient and optimizer state."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import GradientCheckpointingLayer

from nbfinetune.model.loading import empty_trainable, load_trainable
from nbfinetune.train.strategies.base import MakeOptimizer
from nbfinetune.train.strategies.sharded import SHARDS, Sharded


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The layers that are gathered one at a time. A model that does not mark them has them in a list."""
    if marked := [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]:
        return marked
    return list(
        max((each for each in model.modules() if isinstance(each, nn.ModuleList)), key=len, default=[])
    )


class Fsdp(Sharded):
    def load(self) -> Any:
        return empty_trainable(self.job.folder, self.job.recipe, self.job.plan)

    def start(self, model: Any, module: nn.Module, make_optimizer: MakeOptimizer) -> nn.Module:
        job, self.model = self.job, model
        self._scaler = torch.amp.GradScaler(job.plan.device, enabled=job.plan.precision == "fp16")
        mesh = init_device_mesh(job.plan.device, (job.group.size,))
        policy = MixedPrecisionPolicy(param_dtype=job.dtype, reduce_dtype=torch.float32)
        # Inner blocks first. The root keeps the embeddings and the head, which may be one tensor.
        self._units = [*reversed(_blocks(model)), module]
        for unit in self._units:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        module.to_empty(device=job.device.torch_device)
        self._fill()
        self.optimizer = make_optimizer()
        return module

    @torch.no_grad()
    def _fill(self) -> None:
        """Rank 0 alone reads the model, into host memory, and deals it out one tensor at a time."""
        job, source = self.job, {}
        if job.group.rank == 0:
            loaded = load_trainable(job.folder, job.recipe, job.plan, torch.device("cpu"))
            source = dict(loaded.named_parameters(remove_duplicate=False))
            source |= dict(loaded.named_buffers(remove_duplicate=False))
        for name, own in [*self.model.named_parameters(), *self.model.named_buffers()]:
            whole = torch.empty(own.shape, dtype=own.dtype, device=job.device.torch_device)
            if source:
                whole.copy_(source[name])
            if isinstance(own, DTensor):
                own.copy_(distribute_tensor(whole, own.device_mesh, own.placements, src_data_rank=0))
            else:
                dist.broadcast(whole, src=0)
                own.copy_(whole)

    def backward(self, loss: Tensor, last: bool) -> None:
        # Gradients are scattered after every batch: to wait for the last, a rank would hold them whole.
        self._scaler.scale(loss * self.job.group.size).backward()  # FSDP takes the ranks' mean

    def _update(self) -> Tensor:
        for parameter in self.trained():
            if parameter.grad is None:
                # An unused weight needs an optimizer state too, or a resume would miss it in the checkpoint.
                parameter.grad = torch.zeros_like(parameter)
        self._scaler.unscale_(self.optimizer)
        limit = self.job.recipe.train.max_grad_norm or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        return self.whole(norm).float()

    def own_weights(self) -> list[Tensor]:
        self._reshard()
        return [parameter.detach().to_local() for parameter in self.trained()]

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """The weights stay gathered from the first pass on, which all ranks must still make together."""
        blocks: list[Any] = self._units[:-1]
        for block in blocks:
            block.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for block in blocks:
                block.set_reshard_after_forward(True, recurse=False)
            self._reshard()

    def _reshard(self) -> None:
        """A pass with no gradient leaves the root gathered."""
        for unit in self._units:
            assert isinstance(unit, FSDPModule)
            unit.reshard()

    def _state(self) -> dict[str, Any]:
        self._reshard()
        return {
            "model": {name: own.detach() for name, own in self.model.named_parameters() if own.requires_grad},
            "optimizer": get_optimizer_state_dict(self.model, self.optimizer),
            "scaler": self._scaler.state_dict(),
        }

    def save(self, checkpoint: Path) -> None:
        dcp.save(self._state(), checkpoint_id=checkpoint / SHARDS)

    def restore(self, checkpoint: Path) -> None:
        """From any number of ranks."""
        state = self._state()
        dcp.load(state, checkpoint_id=checkpoint / SHARDS)
        set_optimizer_state_dict(self.model, self.optimizer, state["optimizer"])
        self._scaler.load_state_dict(state["scaler"])

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def sizes(self, tensor: Tensor) -> tuple[int, int]:
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).numel(), tensor.numel()
