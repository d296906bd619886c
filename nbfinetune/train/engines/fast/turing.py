"""The step's operations on a T4 and its like, where Triton's products do not use the tensor cores.

A kernel that has no product is kept. Attention and the adapters' terms are torch's.
"""

from functools import partial

from nbfinetune.train.engines.fast import kernels, plain

add, delta_rule = plain.add, plain.delta_rule
attention, attention_backward = plain.attention, plain.attention_backward
few_token_product, finish_qkv = plain.few_token_product, plain.finish_qkv
add_and_norm, add_and_swiglu = plain.add_and_norm, plain.add_and_swiglu
norm, norm_backward, rotate = kernels.norm, kernels.norm_backward, kernels.rotate
swiglu, swiglu_backward, convolve = kernels.swiglu, kernels.swiglu_backward, kernels.convolve
copier, cross_entropy, dequantize = kernels.copier, kernels.cross_entropy, kernels.dequantize
finish_heads = kernels.finish_heads
add_and_rotate = partial(plain.add_and_rotate, rotate=rotate)
swiglu_with_adapters = partial(plain.swiglu_with_adapters, swiglu=swiglu)
swiglu_backward_with_adapters = partial(
    plain.swiglu_backward_with_adapters, swiglu=swiglu, swiglu_backward=swiglu_backward
)
