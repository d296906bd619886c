"""Inputs for a kernel and the check of its result: in bf16 on a GPU, else in fp32."""

import torch

from nbfinetune.train.engines.fast import plain

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE, TOLERANCE = (torch.bfloat16, 1e-2) if ON_GPU else (torch.float32, 1e-5)


def random(tokens, width):
    """With a gap after each row, which holds NaN: a kernel must neither read nor write there."""
    wide = torch.full((tokens, width + 16), torch.nan, dtype=DTYPE, device=DEVICE)
    return wide[:, :width].normal_()


def blank(tokens, width):
    return random(tokens, width).fill_(torch.nan)


def exact(*tensors):
    return [None if tensor is None else tensor.float().clone() for tensor in tensors]


def assert_close(actual, expected):
    assert (actual.float() - expected).norm() <= TOLERANCE * expected.norm()
    if actual._base is not None and actual._base.shape[1:] == (actual.shape[1] + 16,):
        assert actual._base[:, -16:].isnan().all()


def random_term(tokens, width, rank):
    return plain.Term(random(tokens, rank).contiguous(), random(width, rank).contiguous() / rank**0.5)
