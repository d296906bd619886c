"""`strategy: ddp`, and one rank alone: every rank holds the whole model.

The gradients lie in one buffer, which is summed over the ranks once a step. Unlike with torch's DDP, ranks
may make different numbers of passes, gradients need not come from autograd, and there is no second copy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import load_peft_weights, set_peft_model_state_dict
from torch import Tensor, nn

from nbfinetune.errors import RunError
from nbfinetune.model.loading import load_frozen, made_trainable, trainables_in_fp32
from nbfinetune.runs.files import read_json
from nbfinetune.train.job import Job
from nbfinetune.train.strategies.base import MakeOptimizer, Strategy


def one_gradient_buffer(parameters: list[Any]) -> Tensor:
    sizes = [-(-parameter.numel() // 4) * 4 for parameter in parameters]  # each starts on 16 bytes
    buffer = parameters[0].new_zeros(sum(sizes))
    for parameter, room in zip(parameters, buffer.split(sizes), strict=True):
        parameter.grad = room[: parameter.numel()].view_as(parameter)
    return buffer


def _changes_base(job: Job) -> bool:
    """An adapter that began as PiSSA, for one, rewrites the base's weights as it loads."""
    earlier = read_json(job.folder.first_adapter / "adapter_config.json") or {}
    return earlier.get("init_lora_weights", True) not in (True, False, "gaussian")


class Replicated(Strategy):
    def load(self) -> Any:
        job = self.job
        load = partial(load_frozen, job.folder, job.recipe, job.plan, job.device.torch_device)
        base = (
            job.turn.base.get(job.recipe, job.plan, load) if job.turn and not _changes_base(job) else load()
        )
        return made_trainable(base, job.folder, job.recipe, job.plan)

    def start(self, model: Any, module: nn.Module, make_optimizer: MakeOptimizer) -> nn.Module:
        self.model = trainables_in_fp32(model)  # TRL rounds a quantised model's adapter to bf16
        self._trained = self.trained()
        self._gradients = one_gradient_buffer(self._trained)
        if self.job.group.size > 1:
            for parameter in self._trained:
                dist.broadcast(parameter.data, 0)
        self.optimizer = make_optimizer()
        self._scaler = torch.amp.GradScaler(self.job.plan.device, enabled=self.job.plan.precision == "fp16")
        return module

    def backward(self, loss: Tensor, last: bool) -> None:
        # In this thread: handing over to autograd's own only costs time with one device.
        with torch.autograd.set_multithreading_enabled(False):
            self._scaler.scale(loss).backward()

    def zero_grad(self) -> None:
        self._gradients.zero_()

    def _update(self) -> Tensor:
        if self.job.group.size > 1:
            dist.all_reduce(self._gradients)
        self._scaler.unscale_(self.optimizer)
        # Not norm(): on a CPU it adds millions of squares one by one, and loses digits.
        norm = torch.stack([part.square().sum() for part in self._gradients.split(2**24)]).sum().sqrt()
        if limit := self.job.recipe.train.max_grad_norm:
            self._gradients.mul_((limit / (norm + 1e-6)).clamp(max=1))
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.zero_grad()
        return norm

    def own_weights(self) -> list[Tensor]:
        return [parameter.data for parameter in self._trained]

    def save(self, checkpoint: Path) -> None:
        if self.job.group.rank == 0:
            # TRL keeps DPO's reference as a second adapter, which a resume makes anew.
            options = {"selected_adapters": ["default"]} if self.job.recipe.lora else {}
            self.model.save_pretrained(checkpoint, **options)
            torch.save(self.optimizer.state_dict(), checkpoint / "optimizer.pt")
            if self._scaler.is_enabled():
                torch.save(self._scaler.state_dict(), checkpoint / "scaler.pt")

    def restore(self, checkpoint: Path) -> None:
        """Through the host's memory, since the files name rank 0's GPU."""
        model = self.model
        if self.job.recipe.lora:
            missing = set_peft_model_state_dict(model, load_peft_weights(str(checkpoint), "cpu")).missing_keys
        else:
            # Transformers renames and fuses tensors as it loads them.
            saved = type(model).from_pretrained(checkpoint, config=model.config, dtype=torch.float32)
            missing = model.load_state_dict(saved.state_dict(), strict=False).missing_keys
            del saved
        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        if lacking := sorted(trained.intersection(missing)):
            raise RunError(f"{checkpoint} lacks {lacking[0]}, so the run cannot go on from it.")
        self.optimizer.load_state_dict(torch.load(checkpoint / "optimizer.pt", "cpu", weights_only=True))
        if self._scaler.is_enabled():
            self._scaler.load_state_dict(torch.load(checkpoint / "scaler.pt", "cpu", weights_only=True))

    @contextmanager
    def whole_model(self, checkpoint: Path) -> Iterator[Path]:
        if self.job.group.size > 1:
            self._check_ranks_agree()
        yield checkpoint

    def _check_ranks_agree(self) -> None:
        """Ranks whose gradients were not shared train on, each by itself, with losses that look right."""
        group = self.job.group
        checksum = float(sum(w.view(torch.int32).sum(dtype=torch.int64) for w in self.own_weights()) % 2**40)
        if group.sum(checksum)[0] != checksum * group.size:
            raise RunError(
                "The ranks ended with different weights, so they did not train one model together."
            )
        self.job.log.note(f"All {group.size} ranks ended with the same weights.")
