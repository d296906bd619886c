"""Each Triton kernel of generating against the plain operation. Without a GPU, they are interpreted."""

import pytest
import torch

from nbfinetune.inference import choosing
from nbfinetune.inference.slot_cache import KeysAndValues, NewestTokens, place_of
from nbfinetune.train.engines.fast import plain
from tests.fast.tensors import DEVICE, DTYPE, assert_close, exact, random, random_term

pytest.importorskip("triton", reason="Triton is not installed; it exists for Linux only")
from nbfinetune.inference import slot_kernels
from nbfinetune.train.engines.fast import kernels, token_kernels


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "has_sinks"),
    [(8, 2, 128, None, False), (3, 3, 24, 70, False), (4, 1, 256, 1, False), (36, 2, 64, 9, True)],
)
def test_attention_for_the_newest_tokens(heads, kv_heads, dim, window, has_sinks):
    positions = torch.tensor([1, 64, 149, 5], device=DEVICE)
    new = (
        random(4, (heads + 2 * kv_heads) * dim).unflatten(1, (-1, dim)).split([heads, kv_heads, kv_heads], 1)
    )
    cache = list(torch.randn(2, 5, kv_heads, 150, dim, dtype=DTYPE, device=DEVICE))
    sinks, expected_cache = random(1, heads)[0] * 3 if has_sinks else None, exact(*cache)
    expected = NewestTokens(positions, 150).attend(exact(*new), expected_cache, window, 0.1, sinks)
    assert_close(slot_kernels.attend(*new, place_of(cache), positions, window, 0.1, sinks), expected)
    assert all(map(torch.equal, exact(*cache), expected_cache))


def test_a_place_that_is_kept_leads_to_the_newest_cache():
    places, layer, first = {}, torch.nn.Identity(), torch.zeros(1, dtype=torch.int64, device=DEVICE)
    caches, kept = [KeysAndValues(1, places) for _ in range(2)], None
    for cache in caches:
        q, k, v, *earlier = torch.randn(5, 1, 2, 16, dtype=DTYPE, device=DEVICE)
        cache.lengthen(1)
        cache.store(layer, *earlier, first, first)
        kept = places[layer] if kept is None else kept
        cache.lengthen(2)
        expected = NewestTokens(first + 1, 2).attend(exact(q, k, v), exact(*cache[layer]), None, 0.1, None)
        assert_close(slot_kernels.attend(q, k, v, kept, first + 1, None, 0.1, None), expected)


def product_with_term(tokens, width, rank):
    """As while generating, and an exact copy."""
    y, thin = random(tokens, width + rank).split([width, rank], 1)
    term = plain.Term(thin, random_term(tokens, width, rank).b) if rank else None
    return (y, term), (*exact(y), term and plain.Term(*exact(*term)))


@pytest.mark.parametrize(("dim", "rank", "has_norms"), [(128, 48, True), (24, 0, False), (96, 144, True)])
def test_the_kernels_between_a_new_tokens_products(dim, rank, has_norms):
    weights = list(random(2, dim).contiguous()) if has_norms else []
    angles = torch.randn(19, dim // 2, device=DEVICE).repeat(1, 2)
    rest = angles.cos(), angles.sin(), plain.HeadSizes(3, 1, dim, weights, 1e-6)
    given, same = product_with_term(19, 5 * dim, rank)
    assert_close(kernels.add_and_swiglu(*given), plain.add_and_swiglu(same[0].clone(), same[1]))
    stream, weight = random(19, 5 * dim).contiguous(), random(1, 5 * dim)[0]
    expected = plain.add_and_norm(same[0].clone(), same[1], *exact(stream, weight), 1e-6)
    for pair in zip(kernels.add_and_norm(*given, stream, weight, 1e-6), expected, strict=True):
        assert_close(*pair)
    kernels.finish_qkv(*given, *rest)
    plain.finish_qkv(*same, *rest)
    assert_close(given[0].clone(), same[0])


@pytest.mark.parametrize(
    ("tokens", "inner", "width", "rank", "parts"),
    [
        (5, 640, 80, 32, 3),
        (9, 1280, 80, 32, 3),
        (9, 512, 400, 16, 1),
        (20, 256, 500, 16, 1),
        (40, 640, 500, 16, 1),
    ],
)
def test_a_few_tokens_product_and_the_sum_of_its_parts(tokens, inner, width, rank, parts, monkeypatch):
    monkeypatch.setattr(token_kernels, "_processors", lambda _: 7)
    x, weights, b = random(tokens, inner), random(width + rank, inner).div_(25), random_term(1, width, rank).b
    rest = random(tokens, width).contiguous(), random(1, width)[0]

    def through(ops, x, weights, b, *rest):
        y, thin = ops.few_token_product(x, weights, True).split([width, rank], -1)
        assert ops is plain or y.numel() == parts * tokens * width
        return ops.add_and_norm(y, plain.Term(thin, b), *rest, 1e-6)[1]

    assert_close(through(kernels, x, weights, b, *rest), through(plain, *exact(x, weights, b, *rest)))


@pytest.mark.parametrize("vocabulary", [50, 9000])
def test_drawing_tokens(vocabulary):
    logits, heats = random(12, vocabulary).mul_(4), torch.tensor([0, 0.7, 1.0] * 4, device=DEVICE)
    logits[:, :3], logits[-1, 40:] = -torch.inf, -torch.inf
    shares = torch.tensor([0.5, 1e-9, *torch.rand(9), 1.0], device=DEVICE)
    tokens, log_probs = slot_kernels.draw(logits, heats, shares)
    expected = choosing.draw(logits, heats, shares, [1.0] * 12, None)
    assert tokens[:-1].tolist() == expected[0][:-1].tolist() and 3 <= tokens[-1] < 40
    torch.testing.assert_close(log_probs[:-1], expected[1][:-1], atol=1e-4, rtol=0)
