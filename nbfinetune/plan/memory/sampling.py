"""The memory that writing completions takes. The generator and the estimate both use it."""

from nbfinetune.plan.memory.shape import Shape

_MOST_ON_A_CPU, _MOST_ON_A_GPU = 64, 256  # sequences, past which a larger batch gains little
_UNKNOWN_MODEL = 8


def sequence_bytes(shape: Shape, number: int, tokens: int) -> int:
    """Its keys and values, and one token's logits in their several forms."""
    width = sum(linear.outputs for linear in shape.groups[0]) - shape.groups[1][0].inputs
    return shape.layers * width * number * tokens + 16 * shape.vocab_size


def sequences_at_once(shape: Shape | None, number: int, tokens: int, room: int, on_gpu: bool) -> int:
    if not shape:
        return _UNKNOWN_MODEL
    fitting = room // sequence_bytes(shape, number, tokens)
    return max(min(fitting, _MOST_ON_A_GPU if on_gpu else _MOST_ON_A_CPU), 1)
