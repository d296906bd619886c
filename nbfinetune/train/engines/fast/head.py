"""The model's head and its loss, a chunk of tokens at a time. The logits of only one chunk ever exist."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Head:
    ops: ModuleType
    targets: Tensor
    chunk: int
    scale: float = 1.0
    cap: float | None = None
    """Logits are multiplied by `scale`, and then squeezed into -cap to cap by tanh."""

    @classmethod
    def of(cls, config: Any, ops: ModuleType, targets: Tensor, chunk: int, temperature: float = 1.0) -> Self:
        text = config.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        cap = getattr(text, "final_logit_softcapping", None)
        return cls(ops, targets, chunk, scale / temperature, cap / temperature if cap else None)

    def cross_entropy(self, hidden: Tensor, matrix: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        """`weight` times the sum of the tokens' losses, and those. The gradient is made in the same pass."""
        if not torch.is_grad_enabled():
            return (losses := self.run(hidden, matrix)[0]).sum() * weight, losses
        return _CrossEntropy.apply(hidden, matrix, self, weight)

    def log_probs(self, hidden: Tensor, matrix: Tensor) -> Tensor:
        return (
            _LogProbs.apply(hidden, matrix, self) if torch.is_grad_enabled() else -self.run(hidden, matrix)[0]
        )

    def run(
        self, hidden: Tensor, matrix: Tensor, weight: float | None = None, inputs: Tensor | None = None
    ) -> tuple[Tensor, Any, Any]:
        """Each token's loss. With a `weight`, also that multiple of their gradient for `hidden`.

        With `inputs` too, the gradient for `matrix`: they are `hidden`, each token's times its own factor.
        """
        tokens, cast = len(self.targets), matrix.to(hidden.dtype)
        hidden_grad = (
            None if weight is None else torch.empty_like(hidden, memory_format=torch.contiguous_format)
        )
        matrix_grad = None if inputs is None else torch.zeros_like(matrix, dtype=torch.float32)
        size = -(-tokens // -(-tokens // self.chunk) // 2) * 2  # even, to keep the targets on 16 bytes
        losses = []
        for start in range(0, tokens, size):
            part = slice(start, start + size)
            logits = hidden[part] @ cast.T
            losses.append(
                self.ops.cross_entropy(logits, self.targets[part], weight or 0.0, self.scale, self.cap)
            )
            if hidden_grad is not None:
                torch.mm(logits, cast, out=hidden_grad[part])
            if matrix_grad is not None and inputs is not None:
                if logits.dtype == matrix_grad.dtype:
                    matrix_grad.addmm_(logits.T, inputs[part])
                else:
                    matrix_grad.add_(logits.T @ inputs[part])
            del logits
        return torch.cat(losses), hidden_grad, matrix_grad


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, matrix: Tensor, head: Head, weight: float) -> Any:
        losses, *grads = head.run(hidden, matrix, weight, hidden if matrix.requires_grad else None)
        ctx.save_for_backward(*grads)
        ctx.mark_non_differentiable(losses)
        return losses.sum() * weight, losses

    @staticmethod
    def backward(ctx: Any, factor: Tensor, _: Tensor) -> Any:
        return *(None if grad is None else grad.mul_(factor) for grad in ctx.saved_tensors), None, None


class _LogProbs(torch.autograd.Function):
    """A token's gradient is known but for its factor. Only a head that is trained needs the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, matrix: Tensor, head: Head) -> Tensor:
        ctx.head = head
        losses, hidden_grad, _ = head.run(hidden, matrix, None if matrix.requires_grad else -1.0)
        ctx.save_for_backward(*((hidden, matrix) if matrix.requires_grad else (hidden_grad,)))
        return -losses

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> Any:
        saved, factors = ctx.saved_tensors, factors[:, None]
        if len(saved) == 1:
            return saved[0].mul_(factors), None, None
        hidden, matrix = saved
        _, hidden_grad, matrix_grad = ctx.head.run(hidden, matrix, -1.0, (hidden * factors).to(hidden.dtype))
        return hidden_grad.mul_(factors), matrix_grad, None
