"""What a family's own layers keep of a token for the backward pass, on `fast`'s kernels, with plain LoRA."""

from nbfinetune.plan.memory.projections import Linear
from nbfinetune.plan.memory.shape import Shape


def kept_numbers(shape: Shape, rank: int) -> float:
    """The mean over the layers. Each projection counts what is kept between it and the next."""
    norms = 4 if shape.family.startswith("gemma") else 2
    own = sum(_around(linear, shape) + rank for linear in shape.projections)
    return own / shape.layers + (norms + 2) * shape.hidden  # the norms' inputs, and two outputs


def _around(linear: Linear, shape: Shape) -> float:
    name, inputs, outputs = linear.name, linear.inputs, linear.outputs
    if linear.copies > 1 and shape.gates_experts:  # of a token's copies only gate and up are kept
        return shape.experts_per_token * outputs * (name != "down_proj")
    if linear.copies > 1:  # a token is copied for each of its experts, and so is their result
        return shape.experts_per_token * (inputs + outputs * (1 if name == "down_proj" else 1.5))
    if name in ("q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn"):
        normed = shape.family.startswith(("qwen3", "gemma3", "gemma4", "lfm2")) and name != "v_proj"
        return outputs * (1 + normed)
    if name == "in_proj_qkv":  # before and after the convolution, and the normalised queries and keys
        return 2.5 * outputs
    if name == "in_proj_z":  # the delta rule's matrices, values and states; then the gated norm
        return 7 * outputs
    if name in ("down_proj", "w2"):  # a gated MLP makes this input again
        return 0 if shape.family != "nemotron_h" else 2 * inputs
    return inputs if name in ("o_proj", "out_proj") else outputs
