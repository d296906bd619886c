"""How `fast` shares its memory among the pieces of a step. The engine and the estimate both go by this."""

from dataclasses import dataclass, replace
from typing import Self

# Tokens in a piece. A CPU is at full speed on few. A GPU gains nothing past the most, and with under
# the fewest it waits for the host and the weights, which costs more than recomputing does.
_CPU_TOKENS = 512
_FEWEST_GPU_TOKENS, _MOST_GPU_TOKENS = 2048, 16384


@dataclass(frozen=True)
class MemoryBudget:
    """All sizes are bytes."""

    free: int
    on_gpu: bool
    layers: int
    kept: int
    """What a layer keeps of a token for the backward pass ..."""
    kept_fixed: int
    """... and what it keeps whatever the length: 16-bit copies of weights that are trained."""
    stream: int
    """What a recomputed layer keeps of a token."""
    logits: int
    """A token's logits."""
    scratch: int
    """Weights that are cast for a moment, and their gradients."""

    @property
    def head_chunk(self) -> int:
        """Tokens whose logits exist at once. Fixed on a CPU, so that its bits never depend on free memory."""
        return min(max(self.free // 10 // self.logits, 128), 8192) if self.on_gpu else 256

    def need(self, tokens: int, recomputed: int) -> int:
        layer = tokens * self.kept + self.kept_fixed
        held = (self.layers - recomputed) * layer + (recomputed + 1) * tokens * self.stream
        # The head and a layer's backward pass, which needs two fifths more, never run at the same time.
        return held + max(layer * 2 // 5, min(self.head_chunk, tokens) * self.logits) + self.scratch

    def _most_tokens(self, recomputed: int) -> int:
        fitting = (n for n in range(_MOST_GPU_TOKENS, 0, -32) if self.need(n, recomputed) <= self.free)
        return next(fitting, 0)

    def piece_tokens(self) -> int:
        if not self.on_gpu:
            return _CPU_TOKENS
        if (tokens := self._most_tokens(recomputed=0)) >= _FEWEST_GPU_TOKENS:
            return tokens
        return self._most_tokens(recomputed=self.layers - 1)

    def recomputed(self, tokens: int) -> int:
        """Never the last layer: its backward pass comes straight after its forward pass."""
        return next((n for n in range(self.layers) if self.need(tokens, n) <= self.free), self.layers - 1)

    def smaller(self) -> Self:
        return replace(self, free=int(self.free * 0.8))
