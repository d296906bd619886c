"""Each Triton kernel of training against the plain operation. Without a GPU, they are interpreted."""

import copy
import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nbfinetune.model import row_attention
from nbfinetune.model.lora_targets import Targets
from nbfinetune.recipe import Lora
from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast import experts, plain
from nbfinetune.train.engines.fast.batch import PackedBatch
from tests import families, tiny
from tests.fast.reference import (
    FAMILIES,
    adapted,
    assert_same_gradients,
    gradient_errors,
    random_rows,
    stock_gradients,
)
from tests.fast.step import Step
from tests.fast.tensors import (
    DEVICE,
    DTYPE,
    ON_GPU,
    TOLERANCE,
    assert_close,
    blank,
    exact,
    random,
    random_term,
)

pytest.importorskip("triton", reason="Triton is not installed; it exists for Linux only")
from nbfinetune.train.engines.fast import attention_kernels, kernels, long_attention, turing


@pytest.mark.parametrize(("groups", "width", "add"), [(1, 3072, True), (1, 80, False), (5, 128, False)])
def test_norm(groups, width, add):
    x, grad, out, grad_out = (random(5, groups * width) for _ in range(4))
    residual, weight = random(5, groups * width) if add else None, random(1, width)[0]
    out32, grad_out32 = exact(out, grad_out)
    scale32 = plain.norm(*exact(x, weight), 1e-5, out32)
    plain.norm_backward(*exact(grad, x, scale32, weight, residual), grad_out32)
    scale = kernels.norm(x, weight, 1e-5, out)
    kernels.norm_backward(grad, x, scale, weight, residual, grad_out)
    for actual, expected in zip((scale, out, grad_out), (scale32, out32, grad_out32), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("rank", "with_residual"), [(16, True), (48, False), (112, True)])
def test_add(rank, with_residual):
    y, term = random(70, 200), random_term(70, 200, rank)
    residual = random(70, 200) if with_residual else None
    expected = plain.add(*exact(y), plain.Term(*exact(*term)), *exact(residual))
    assert kernels.add(y, term, residual) is y
    assert_close(y, expected)


@pytest.mark.parametrize(
    ("head_dim", "rotated", "rank"),
    [(128, 128, 48), (96, 96, 16), (24, 24, 16), (128, 96, 48), (64, 64, 192)],
)
def test_add_and_rotate(head_dim, rotated, rank):
    qkv, term = random(40, 7 * head_dim), random_term(40, 7 * head_dim, rank)
    angles, (expected,) = torch.randn(40, rotated // 2, device=DEVICE).repeat(1, 2), exact(qkv)
    rest = angles.cos(), angles.sin(), head_dim, 5 * head_dim
    plain.add_and_rotate(expected, plain.Term(*exact(*term)), *rest)
    kernels.add_and_rotate(qkv, term, *rest)
    assert_close(qkv, expected)


def test_a_term_too_small_for_16_bits_is_lost_in_each_kernel_as_it_is_in_peft():
    def short(tensor):  # the interpreter has no bf16
        return tensor.to(DTYPE if ON_GPU else torch.float16)

    y, (thin, b) = short(random(40, 256).abs() + 1), random_term(40, 256, 16)
    residual, down_a, angles = short(-y), short(random(16, 128)), torch.randn(40, 128, device=DEVICE)

    def results(size):
        term, qkv, active = plain.Term(short(thin), short(b * size)), y.clone(), short(blank(40, 128))
        kernels.add_and_rotate(qkv, term, angles.cos(), angles.sin(), 128, 128)
        kernels.swiglu_with_adapters(y.clone(), term, down_a, active)
        return qkv, active, kernels.add(y.clone(), term, residual)

    for none, small, large in zip(*map(results, (0, torch.finfo(y.dtype).eps / 20, 1)), strict=True):
        assert torch.equal(small, none)
        assert not torch.equal(large, none)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("head_dim", "rotated"), [(128, 128), (96, 96), (128, 96)])
def test_rotate(head_dim, rotated, backward):
    heads, angles = random(5, 6 * head_dim), torch.randn(5, rotated // 2, device=DEVICE).repeat(1, 2)
    (expected,) = exact(heads)
    plain.rotate(expected, angles.cos(), angles.sin(), head_dim, backward)
    kernels.rotate(heads, angles.cos(), angles.sin(), head_dim, backward)
    assert_close(heads, expected)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("gelu", [False, True])
def test_swiglu(gelu):
    gate_up, grad, out = random(3, 2 * 1500), random(3, 1500), blank(3, 1500)
    gate_up[0, :2] = torch.tensor([-200, 20])  # the first overflows an exponential
    gate_up32, grad32, out32 = exact(gate_up, grad, out)
    for ops, tensors in ((plain, (gate_up32, grad32, out32)), (kernels, (gate_up, grad, out))):
        ops.swiglu(tensors[0], tensors[2], gelu)
        ops.swiglu_backward(tensors[1], tensors[0], gelu)
    assert_close(out, out32)
    assert_close(gate_up, gate_up32)


def packed(*lengths):
    return PackedBatch.of_lengths(lengths, Device.named(DEVICE.type))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "sinks"),
    [
        (3, 1, 128, None, False),
        (2, 2, 96, 70, False),
        (2, 1, 64, 5, True),
        (1, 1, 256, 70, False),
        (2, 1, 512, None, False),
    ],
)
def test_attention(heads, kv_heads, head_dim, window, sinks, monkeypatch):
    if not ON_GPU and head_dim == 512:
        monkeypatch.setattr(attention_kernels, "_tunings", lambda *_: (attention_kernels._Tuning(2),) * 3)
    if ON_GPU and not kernels.takes_head(DEVICE, head_dim):
        pytest.skip("this GPU has too little shared memory")
    piece = (
        packed(1, 199, 64, 65) if ON_GPU or head_dim == 128 else packed(1, 131, 65) if window else packed(70)
    )
    how = plain.Heads(head_dim, window, *((0.2, random(1, heads)[0]) if sinks else ()))
    assert_same_attention(piece, heads, kv_heads, how)


def assert_same_attention(piece, heads, kv_heads, how):
    tokens, widths = sum(piece.lengths), [count * how.dim for count in (heads, kv_heads, kv_heads)]
    given = (
        random(tokens, sum(widths)),
        random(tokens, widths[0]),
        blank(tokens, widths[0]),
        blank(tokens, sum(widths)),
    )
    wanted = exact(*given)
    for ops, (qkv, grad, out, qkv_grad) in ((plain, wanted), (kernels, given)):
        saved = ops.attention(*qkv.split(widths, 1), piece, how, out)
        ops.attention_backward(grad, saved, piece, how, qkv_grad.split(widths, 1))
    assert_close(given[2], wanted[2])
    for actual, expected in zip(given[3].split(widths, 1), wanted[3].split(widths, 1), strict=True):
        assert_close(actual, expected)


def assert_same_function(function, inputs, slack=1):
    """Of an operation that is under autograd."""
    found = []
    for ops, tensors in ((kernels, inputs), (plain, exact(*inputs))):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        result = function(ops, *leaves)
        incoming = torch.linspace(0, 9999, result.numel(), device=DEVICE).sin().view_as(result)
        found.append([result, *torch.autograd.grad(result, leaves, incoming.to(result.dtype))])
    for actual, expected in zip(*found, strict=True):
        assert (actual.float() - expected).norm() <= 2 * slack * TOLERANCE * expected.norm()


@pytest.mark.parametrize(("taps", "silu"), [(4, True), (3, False)])
def test_convolve(taps, silu):
    batch, weight = packed(1, 2, 40, 5), random(130, taps)
    assert_same_function(lambda ops, x: ops.convolve(x, weight, batch.positions, silu), [random(48, 130)])


@pytest.mark.parametrize(
    ("size", "forgetting", "keys_repeat"), [(64, 0.02, False), (16, 3.0, False), (16, 0.001, True)]
)
def test_delta_rule(size, forgetting, keys_repeat):
    batch, size = packed(1, 131, 64), size * (2 if ON_GPU else 1)
    qk = random(196, 2 * size).unflatten(1, (2, size))
    qk += 3 * keys_repeat  # cosines of 0.9; nearer 1, fp32 itself is too coarse for the decay's gradient
    qk /= qk.norm(dim=2, keepdim=True)
    decay, beta = (
        -forgetting * torch.rand(196, 2, device=DEVICE),
        (random(196, 2) + 2 * keys_repeat).sigmoid(),
    )
    v = random(196, 2 * size).unflatten(1, (2, size))
    assert_same_function(
        lambda ops, *given: ops.delta_rule(*given, batch),
        [qk, v, decay, beta],
        4 if keys_repeat and ON_GPU else 1,
    )


@pytest.mark.parametrize("factor", [1.0, 0.5, torch.nan])
def test_the_delta_rule_falls_back_to_torch_if_its_kernels_give_a_wrong_gradient(factor):
    def miscompiled(qk, *rest):
        qk = qk.clone()
        qk.register_hook(lambda grad: grad * factor)
        return plain.delta_rule(qk, *rest)

    ops, device = SimpleNamespace(**vars(plain) | {"delta_rule": miscompiled}), Device()
    device.on_gpu, device.upload = True, Device().upload
    model, rows = adapted(families.build("qwen3_5"), {"target_modules": ["in_proj_qkv"]}), random_rows()
    expected, step = stock_gradients(copy.deepcopy(model), rows), Step(model, ops, device=device, stock=True)
    assert (step.decoder.check_kernels(torch.float32) is None) == (factor == 1)
    assert_same_gradients(step.run(rows), expected, 1e-5)


def test_a_t4_has_no_kernel_with_a_product_and_gets_the_stock_gradients(monkeypatch):
    monkeypatch.delattr("triton.language.dot")
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in any run
    model, rows = adapted(tiny.build_model(), {}).to(DEVICE), random_rows((9, 3))
    expected = stock_gradients(copy.deepcopy(model), rows)
    for parameter in model.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.half()
    found = Step(model, turing, torch.float16, Device.named(DEVICE.type)).run(
        rows, by_log_probs=True, scale=1024
    )
    assert_same_gradients(found, expected, 0.03)


@pytest.mark.parametrize(
    ("width", "rank", "gelu"), [(256, 32, False), (128, 16, True), (128, 48, True), (96, 16, False)]
)
def test_swiglu_with_adapters(width, rank, gelu):
    tokens = 300 if ON_GPU or rank == 32 else 20  # 300 are more than one tile for some groups of tokens
    inputs = random(tokens, 2 * width), random(tokens, width), random(16, width), random(tokens, 16)
    results = blank(tokens, width), blank(tokens, rank), blank(2 * width, rank), blank(16, width)
    given = [*inputs, *random_term(tokens, 2 * width, rank), *results]
    wanted = exact(*given)
    for ops, tensors in ((plain, wanted), (kernels, given)):
        gate_up, grad, down_a, down_thin_grad, thin, b, active, *grads = tensors
        tensors.append(ops.swiglu_with_adapters(gate_up, plain.Term(thin, b), down_a, active, gelu))
        ops.swiglu_backward_with_adapters(
            grad, gate_up, plain.MlpAdapters(thin, b, down_thin_grad, *grads), gelu
        )
    for actual, expected in zip(given, wanted, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("final", [(), (0.5, 3.0)], ids=["plain", "capped"])
def test_cross_entropy(final):
    logits, targets = (random(3, 20001) * 4).contiguous(), torch.tensor([0, 20000, 9000], device=DEVICE)
    (gradient,) = exact(logits)
    losses = plain.cross_entropy(gradient, targets, 0.25, *final)
    assert_close(kernels.cross_entropy(logits, targets, 0.25, *final), losses)
    assert_close(logits, gradient)


@pytest.mark.parametrize(
    ("dim", "weight", "eps", "half", "gated"),
    [
        (256, True, 0.1, 32, False),
        (96, False, 0.1, 0, False),
        (64, False, None, 32, False),
        (128, True, 1e-6, 0, True),
    ],
)
def test_finish_heads(dim, weight, eps, half, gated):
    angles = torch.randn(7, 2 * half, device=DEVICE)
    angles = (angles.cos()[:, :half], angles.sin()[:, :half]) if half else None
    steps = plain.HeadSteps(random(1, dim)[0] if weight else None, eps, 1.0, angles)
    inputs = [random(7, 6 * dim).unflatten(1, (3, 2 * dim))[..., :dim]]
    inputs += [random(7, 3 * dim).unflatten(1, (3, dim))] * gated
    assert_same_function(lambda ops, x, *gate: ops.finish_heads(x, steps, *gate), inputs)


@pytest.mark.parametrize(
    ("gating", "width", "adapted"),
    [
        (plain.Gating(), 96, True),
        (plain.Gating(gelu=True), 40, False),
        (plain.Gating(False, 1.7, 4.0), 1100, True),
    ],
)
def test_the_passes_between_the_experts_products(gating, width, adapted):
    routes = experts._routes(torch.tensor([[3, 0], [0, 1], [1, 3]], device=DEVICE), 4)
    shapes = [(6, 2 * width), (6, width), (3, 2), (6, 2 * width), (4, 2 * width), (6, width)]
    # In eighths, so that no sum is rounded across gpt-oss's limit.
    given = [(random(*shape) * 16).round().contiguous() / 8 for shape in shapes]
    given[3:] = given[3:] if adapted else [None] * 3
    wanted = exact(*given)
    for ops, tensors in ((plain, wanted), (kernels, given)):
        gate_up, grad, weights, term, bias, grad_term = tensors
        tensors.append(ops.gate_experts(gate_up, term, bias, routes, weights, gating))
        tensors.append(ops.gate_experts_backward(grad, grad_term, gate_up, routes, weights, gating))
        tensors.append(ops.sum_experts(grad.clone(), grad_term, routes))
    for actual, expected in zip(given, wanted, strict=True):
        if expected is not None:
            assert_close(actual, expected)


@pytest.mark.skipif(not ON_GPU or torch.cuda.get_device_capability() < (8, 9), reason="needs a GPU with fp8")
def test_fp8_product():
    x, weight, out = random(70, 208), random(96, 208), blank(70, 96)
    x *= torch.logspace(-12, 3, 70, device=DEVICE)[:, None]
    x[5] = 0
    kernels.fp8_product(kernels.to_fp8(x), kernels.to_fp8(weight), out)
    expected = x.float() @ weight.float().T
    assert ((out - expected).norm(dim=1) <= 0.06 * expected.norm(dim=1)).all()
    assert_close(out, plain.fp8_product(plain.to_fp8(x), plain.to_fp8(weight), expected))


@pytest.mark.skipif(not ON_GPU or torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU")
@pytest.mark.parametrize("most_queries", [1000, 10_000])
def test_attention_over_long_rows(monkeypatch, most_queries):
    monkeypatch.setattr(long_attention, "SHORTEST", 200)
    monkeypatch.setattr(long_attention, "_MOST_QUERIES", most_queries)
    monkeypatch.delattr(attention_kernels, "_forward")
    assert_same_attention(packed(256, 333), 6, 2, plain.Heads(128, scale=0.1))


def test_dequantize():
    from bitsandbytes.nn import Params4bit

    weight = Params4bit(torch.randn(6, 4288).to(DTYPE), compress_statistics=True, quant_type="nf4").to(DEVICE)
    out, expected = blank(6, 4288), torch.empty(6, 4288, device=DEVICE)
    kernels.dequantize(weight, out)
    plain.dequantize(weight, expected)
    assert_close(out, expected)


@pytest.mark.parametrize("add", [False, True])
def test_copier(add):
    blocks = [
        (random(*shape), random(*shape), factor) for shape, factor in (((3, 1500), 1.0), ((50, 1), 0.3))
    ]
    expected = [(*exact(source, target), factor) for source, target, factor in blocks]
    kernels.copier(blocks, add)()
    plain.copier(expected, add)()
    for (_, target, _), (_, wanted, _) in zip(blocks, expected, strict=True):
        assert_close(target, wanted)


def after_compiling(step):
    """The engine compiles in a pass that launches nothing. Its garbage must not outlive it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(kernels._norm), "run", lambda *_, **__: None)
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
            patch.setattr(owner, name, with_nan(getattr(owner, name)))
        step.run(random_rows((9,)))
    step.model.zero_grad(set_to_none=False)
    return step


def with_nan(make):
    def made(*arguments, **options):
        return x.fill_(torch.nan) if (x := make(*arguments, **options)).is_floating_point() else x

    return made


@pytest.mark.parametrize("lora", [{}, {"r": 16}, None], ids=["r4", "r16", "full"])
@pytest.mark.parametrize("family", FAMILIES if ON_GPU else ["qwen3"])
def test_the_whole_step_on_kernels_gives_the_stock_gradients(family, lora):
    model_type, changes = FAMILIES[family]
    # The second setting takes SwiGLU's kernels with adapters.
    model = adapted(
        tiny.build_model(model_type, **changes | ({"intermediate_size": 128} if lora else {})), lora
    )
    model.to(DEVICE)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else DTYPE)
    rows = random_rows((37, 2, 70, 21) if ON_GPU else (14, 3))
    expected = stock_gradients(copy.deepcopy(model).float(), rows)
    step = after_compiling(Step(model, kernels, DTYPE, Device.named(DEVICE.type)))
    as_a_long_row = {"tile": 48 if ON_GPU else 8, "offloaded": 1} if lora else {}
    found = step.run(rows, recomputed=1, head_chunk=16, by_log_probs=not lora, **as_a_long_row)
    assert_same_gradients(found, expected, 0.08 if ON_GPU else 1e-4)


@pytest.mark.parametrize("family", families.FAMILIES if ON_GPU else ["qwen3_5", "gemma3", "gpt_oss", "lfm2"])
def test_a_familys_own_layers_on_kernels_give_the_stock_gradients(family, monkeypatch):
    # On a GPU these sizes take SwiGLU's kernels with adapters.
    model = families.build(family, **{"intermediate_size": 128} if ON_GPU else {})
    model = adapted(model, asdict(Targets.of(model, Lora())) | {"r": 16 if ON_GPU else 4}).to(DEVICE)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else DTYPE)
        if name.endswith("A_log"):
            parameter.data.fill_(-5)  # with a quick decay, a row would forget the one before it anyway
    rows = random_rows((37, 2, 70, 21) if ON_GPU else (19, 3))
    expected = stock_gradients(copy.deepcopy(model).float(), rows)
    tolerance = 1e-4
    if ON_GPU:  # rounding moves some families far, as when a router sends a token to another expert
        with torch.autocast("cuda", DTYPE):
            rounded = stock_gradients(copy.deepcopy(model), rows)[1]
        tolerance = max(
            2 * max(gradient_errors(rounded, expected[1]).values()), 0.3 * ("experts" in str(model))
        )
    monkeypatch.delattr(row_attention, "by_scores")
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    step = after_compiling(Step(model, kernels, DTYPE, Device.named(DEVICE.type), stock=True))
    assert_same_gradients(step.run(rows, recomputed=1), expected, tolerance)


@pytest.mark.slow
def test_the_kernels_compile_for_a_desktop_gpu_and_fit_its_shared_memory():
    command = [sys.executable, "-m", "tests.fast.compile_only", "89"]
    shared = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert {"_forward", "_query_gradients", "_key_gradients", "_add", "_add_and_rotate"} <= shared.keys()
    assert {"_forward_with_adapters", "_backward_with_adapters"} <= shared.keys()
    assert {"_finish_heads_backward", "_gate_experts_backward", "_sum_experts", "_to_fp8"} <= shared.keys()
    assert {"_convolve", "_prepare", "_scan", "_scan_backward", "_gradients", "_attend"} <= shared.keys()
    assert max(shared.values()) <= 99 * 1024
