"""How `fast` cuts a step into micro-batches that fit. The engine and the estimate both use it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

# Tokens in a micro-batch. A CPU is at full speed on few. A GPU gains nothing past the most, and with under
# the fewest it waits for the host and the weights, which costs more than recomputing does.
_CPU_TOKENS = 512
_FEWEST_GPU_TOKENS, _MOST_GPU_TOKENS = 2048, 16384
MLP_TILE = 4096  # tokens; enough to keep a GPU at full speed


def room_for_activations(free: float, held: float, cap: int | None, on_gpu: bool) -> int:
    """`free` is what the device has left, `held` what the rank has taken, and `cap` the most it may take."""
    allowed = (cap or 2**50) - held
    # A GPU's libraries take some later, and its allocator wastes some. A CPU's heap wastes much more.
    return int(min(free - 2**29, allowed) * 0.97) - 2**25 if on_gpu else int(min(free, allowed) * 0.6)


@dataclass(frozen=True)
class Savings:
    """What a pass does to need less memory."""

    recomputed: int = 0
    """This many layers, from the first, keep only their input ..."""
    offloaded: int = 0
    """... and this many of those keep it in the host's memory."""
    tile: int = 0
    """If not 0, an MLP takes this many tokens at a time, and keeps only its input."""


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
    kept_by_mlp: int = 0
    """Its part of `kept`; or 0, if the decoder cannot tile."""
    can_offload: bool = True
    always_recomputes: bool = False
    most_tokens: int = _MOST_GPU_TOKENS

    @property
    def head_chunk(self) -> int:
        """Tokens whose logits exist at once. Fixed on a CPU, so that its bits never depend on free memory."""
        return min(max(self.free // 10 // self.logits, 128), 8192) if self.on_gpu else 256

    def need(self, tokens: int, recomputed: int) -> int:
        layer = tokens * self.kept + self.kept_fixed
        held = (self.layers - recomputed) * layer + (recomputed + 1) * tokens * self.stream
        # The head and a layer's backward pass, which needs two fifths more, never run at the same time.
        return held + max(layer * 2 // 5, min(self.head_chunk, tokens) * self.logits) + self.scratch

    def need_with(self, tokens: int, savings: Savings) -> int:
        if not savings.tile:
            return self.need(tokens, savings.recomputed) - savings.offloaded * tokens * self.stream
        attention = tokens * (self.kept - self.kept_by_mlp) + self.kept_fixed
        inputs = (savings.recomputed - savings.offloaded) * tokens * self.stream
        passing = max(savings.tile * self.kept_by_mlp * 8 // 5, self.head_chunk * self.logits)
        # The peak is in the last layer, which also holds the hidden states, their gradient and two copies.
        return inputs + attention + 4 * tokens * self.stream + passing + self.scratch

    def _most_tokens(self, recomputed: int) -> int:
        fitting = (
            n
            for n in range(min(self.most_tokens, _MOST_GPU_TOKENS), 0, -32)
            if self.need(n, recomputed) <= self.free
        )
        return next(fitting, 0)

    @cached_property
    def batch_tokens(self) -> int:
        if not self.on_gpu:
            return _CPU_TOKENS
        if not self.always_recomputes and (tokens := self._most_tokens(recomputed=0)) >= min(
            _FEWEST_GPU_TOKENS, self.most_tokens
        ):
            return tokens
        return self._most_tokens(recomputed=self.layers - 1)

    def recomputed(self, tokens: int) -> int:
        """Never the last layer: its backward pass comes straight after its forward pass."""
        if self.always_recomputes:
            return self.layers - 1
        return next((n for n in range(self.layers) if self.need(tokens, n) <= self.free), self.layers - 1)

    def savings(self, tokens: int) -> Savings:
        """The fewest with which a pass fits. Only a row that is too long to fit by itself needs more
        than recomputing.
        """
        again = self.recomputed(tokens)
        choices = [Savings(again)]
        if self.on_gpu and self.can_offload and tokens > MLP_TILE:
            tile = MLP_TILE if self.kept_by_mlp else 0
            choices += [Savings(again, offloaded, tile) for offloaded in range(again + 1)]
        return next((each for each in choices if self.need_with(tokens, each) <= self.free), choices[-1])

    def smaller(self) -> Self:
        return replace(self, free=int(self.free * 0.8))
