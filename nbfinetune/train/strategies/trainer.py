"""The `trl` engine on a sharded model.

The strategy runs the backward pass and the update itself, and Accelerate never wraps the model. Accelerate
falls back to DDP without a word, as on a CPU; this way every device takes the path that the tests take.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from trl import SFTConfig

from nbfinetune.errors import RunError
from nbfinetune.train.arguments import sft_settings
from nbfinetune.train.engines.trl import TrlTrainer, trainer_inputs
from nbfinetune.train.job import Job
from nbfinetune.train.strategies.fsdp import FullShards
from nbfinetune.train.strategies.shards import Shards
from nbfinetune.train.strategies.zero import ZeroShards

_SHARDS = "shards"  # the folder in a checkpoint


class _Unplaced(SFTConfig):
    @property
    def place_model_on_device(self) -> bool:
        return False


def build_trainer(job: Job) -> "ShardedTrainer":
    # Placement and precision are the strategy's.
    arguments = _Unplaced(**sft_settings(job.folder, job.recipe, job.plan) | {"bf16": False, "fp16": False})
    if not dist.is_initialized():
        backend = "nccl" if job.plan.device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    shards: Shards = FullShards(job) if job.plan.strategy == "fsdp" else ZeroShards(job)
    trainer = ShardedTrainer(args=arguments, **trainer_inputs(job, shards.model))
    trainer.shards = shards
    # The Trainer leaves alone a model that comes wrapped.
    trainer.model_wrapped = shards.start(trainer.create_optimizer)
    # The Trainer schedules, logs and saves the learning rate on an optimizer that has nothing to update.
    trainer.optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], job.plan.learning_rate)
    return trainer


class ShardedTrainer(TrlTrainer):
    shards: Shards
    _grad_norm = torch.nan
    _checked = False

    def backward_pass(self, model: Any, inputs: Any, last: bool) -> torch.Tensor:
        model.train()
        with self.maybe_activation_offload_context:
            loss = self.compute_loss(model, inputs={k: v.to(self.args.device) for k, v in inputs.items()})
            self.shards.backward(loss, last)
        return loss.detach()

    def accumulate(self, model: Any, rows: list[int]) -> torch.Tensor:
        loss = super().accumulate(model, rows)
        for group in self.shards.optimizer.param_groups:
            group["lr"] = self.optimizer.param_groups[0]["lr"]
        self._grad_norm = self.shards.step()
        self._checked = self._checked or self._check_sharded()
        return loss

    def _check_sharded(self) -> bool:
        """Counts what each rank really holds. False until the optimizer has a state to count."""
        job, sizes, ranks = self.job, self.shards.sizes, self.job.group.size
        weights = [sizes(parameter) for parameter in self.model.parameters()]
        trained = sum(sizes(parameter)[1] for parameter in self.model.parameters() if parameter.requires_grad)
        moments = [state["exp_avg"] for state in self.shards.optimizer.state.values() if "exp_avg" in state]

        def largest(share: float) -> float:
            return max(job.group.sum(*(share * (rank == job.group.rank) for rank in range(ranks))))

        of_weights = largest(sum(own for own, _ in weights) / sum(whole for _, whole in weights))
        of_state = largest(sum(sizes(moment)[0] for moment in moments) / trained)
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

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        super().log(logs | {"grad_norm": self._grad_norm} if "loss" in logs else logs, *args, **kwargs)

    def prediction_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return super().prediction_step(self.model_wrapped, *args, **kwargs)

    def save_model(self, output_dir: str, **_: Any) -> None:
        self.shards.save(Path(output_dir) / _SHARDS)

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        # The one step of a resume for which the Trainer has no public hook.
        self.shards.restore(Path(checkpoint) / _SHARDS)

    @contextmanager
    def gathered(self, checkpoint: Path) -> Iterator[Path]:
        """A folder with the checkpoint's model, whole, as PEFT or Transformers saves it. Rank 0 writes it."""
        job, folder = self.job, self.job.folder.checkpoints / "gathered"
        self.shards.restore(checkpoint / _SHARDS)
        state: dict[str, torch.Tensor] = {}
        seen: dict[int, torch.Tensor] = {}  # tied weights must stay one tensor
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if tensor.requires_grad or not job.recipe.lora:
                with torch.no_grad():
                    whole = self.shards.whole(tensor)
                if job.group.rank == 0:
                    state[name] = seen.setdefault(id(tensor), whole.detach().cpu())
        if job.group.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
            options = {"save_embedding_layers": False} if job.recipe.lora else {}
            self.model.save_pretrained(folder, state_dict=state, **options)
        yield folder
        if job.group.rank == 0:
            shutil.rmtree(folder)
