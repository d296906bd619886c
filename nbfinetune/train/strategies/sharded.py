"""What FSDP and ZeRO have in common.

Both are driven directly, and not through Accelerate, which falls back to DDP without a word on a CPU.
"""

import shutil
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from nbfinetune.errors import RunError
from nbfinetune.train.job import Job
from nbfinetune.train.strategies.base import Strategy

SHARDS = "shards"  # the folder in a checkpoint


class Sharded(Strategy):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._checked = False
        if not dist.is_initialized():
            dist.init_process_group(job.device.backend, store=dist.HashStore(), rank=0, world_size=1)

    @abstractmethod
    def whole(self, tensor: Tensor) -> Tensor:
        """A parameter or buffer, gathered."""

    @abstractmethod
    def sizes(self, tensor: Tensor) -> tuple[int, int]:
        """How many of a tensor's numbers this rank holds, and how many it has in all."""

    def update(self, learning_rate: float) -> Tensor:
        norm = super().update(learning_rate)
        self._checked = self._checked or self._check_sharded()
        return norm

    def _check_sharded(self) -> bool:
        """Counts what each rank really holds. False until the optimizer has a state to count."""
        job, sizes, ranks = self.job, self.sizes, self.job.group.size
        weights = [sizes(parameter) for parameter in self.model.parameters()]
        trained = sum(sizes(parameter)[1] for parameter in self.trained())
        moments = [state["exp_avg"] for state in self.optimizer.state.values() if "exp_avg" in state]
        of_weights = max(job.group.gather(sum(own for own, _ in weights) / sum(all_ for _, all_ in weights)))
        of_state = max(job.group.gather(sum(sizes(moment)[0] for moment in moments) / trained))
        if not of_state:
            return False
        held = (
            f"a rank holds up to {of_weights:.0%} of the weights and {of_state:.0%} of the optimizer's state"
        )
        if ranks > 1 and max(of_state, 0 if job.plan.strategy == "zero2" else of_weights) > 0.9:
            raise RunError(f"{job.plan.strategy} did not engage: {held}. Choose another compute.strategy.")
        if ranks == 1:
            job.log.note(f"With one rank, {job.plan.strategy} has nobody to share the model with.", "warning")
        else:
            job.log.note(f"Sharded over {ranks} ranks: {held}.")
        return True

    @contextmanager
    def whole_model(self, checkpoint: Path) -> Iterator[Path]:
        job, folder = self.job, self.job.folder.checkpoints / "gathered"
        self.restore(checkpoint)
        state: dict[str, Tensor] = {}
        seen: dict[int, Tensor] = {}  # tied weights must stay one tensor
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if tensor.requires_grad or not job.recipe.lora:
                with torch.no_grad():
                    whole = self.whole(tensor)
                if job.group.rank == 0:
                    state[name] = seen.setdefault(id(tensor), whole.detach().cpu())
        if job.group.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
            options = {"save_embedding_layers": False} if job.recipe.lora else {}
            self.model.save_pretrained(folder, state_dict=state, **options)
        yield folder
        if job.group.rank == 0:
            shutil.rmtree(folder)
