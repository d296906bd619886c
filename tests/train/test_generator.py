"""The generator against Transformers' `generate`, and against the model's own forward pass."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from nbfinetune.inference import generator as generating
from nbfinetune.inference import slots
from nbfinetune.inference.choosing import Completion
from nbfinetune.inference.generator import Generator, greedy
from nbfinetune.model.loading import lora_settings
from nbfinetune.model.lora_targets import Targets
from nbfinetune.recipe import Lora
from nbfinetune.train.device import Device
from tests import families, tiny
from tests.fast.step import Step
from tests.train.graphs import use_graphs

DENSE = {"llama": {}, "mistral": {"sliding_window": 16}, "phi3": {}, "qwen2": {}, "qwen3": {"head_dim": 16}}
WITHOUT_SLOTS = "gpt2", "bloom"
draw = np.random.RandomState(0)
SHARED = draw.randint(3, 250, 9).tolist()
PROMPTS = [SHARED + draw.randint(3, 250, n).tolist() for n in (0, 21, 3, 8)] + [[7]]
PROMPTS.insert(2, PROMPTS[1])
STOPS = list(range(3, 264, 12))  # many, so that answers end at different times


def adapted(family):
    model = (
        families.build(family)
        if family in families.FAMILIES
        else tiny.build_model(family, **DENSE.get(family, {}))
    )
    targets = {key: names for key, names in vars(Targets.of(model, Lora())).items() if names}
    settings = lora_settings(Lora(r=8)) | targets | {"init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return get_peft_model(model, LoraConfig(**settings, fan_in_fan_out=family == "gpt2")).eval()


def alone(model, prompt, limit):
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": limit, "eos_token_id": STOPS, "pad_token_id": 0}
    new = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[
        0, len(prompt) :
    ].tolist()
    return new[:-1] if new[-1] in STOPS else new


@torch.no_grad()
def log_probs(model, one, temperature):
    logits = model(input_ids=torch.tensor([one.prompt + one.ids])).logits[0, len(one.prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(one.ids)), one.ids].tolist()


@pytest.mark.smoke
@pytest.mark.parametrize("family", [*DENSE, *families.FAMILIES, *WITHOUT_SLOTS])
def test_greedy_answers_are_generates_and_samples_have_the_models_log_probs(family, monkeypatch):
    monkeypatch.setattr(generating, "sequences_at_once", lambda *_: 3)  # so that rows join a running batch
    monkeypatch.setattr(slots, "_GROWTH", 8)
    model = adapted(family)
    assert slots.has_slots(model) == (family not in WITHOUT_SLOTS)
    assert greedy(model, PROMPTS, STOPS, 8) == [alone(model, prompt, 8) for prompt in PROMPTS]
    samples = [Completion(prompt, 12, (number,)) for number, prompt in enumerate(PROMPTS)]
    Generator(model, STOPS, 1.3).complete(samples)
    assert len({len(one.ids) for one in samples}) > 1
    for one in samples:
        assert one.log_probs == pytest.approx(log_probs(model, one, 1.3), abs=1e-4)
        assert one.stopped == (one.ids[-1] in STOPS) and not {*one.ids[:-1]} & {*STOPS}


def sampled(model, **options):
    samples = [Completion(prompt, 20, (number,)) for number, prompt in enumerate(PROMPTS)]
    Generator(model, STOPS[::2], 1.3, **options).complete(samples)
    return samples


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", *families.FAMILIES])
def test_graphs_follow_rows_that_come_and_go_and_a_cache_that_grows(family, monkeypatch):
    monkeypatch.setattr(generating, "sequences_at_once", lambda *_: 3)
    for name in ("_GROWTH", "_FEWEST_GRAPH_SLOTS", "_FEWEST_GRAPH_TOKENS"):
        monkeypatch.setattr(slots, name, 2)
    model, graphs = adapted(family), use_graphs(monkeypatch)
    samples = sampled(model.to("cuda" if torch.cuda.is_available() else "cpu"))
    waits = torch.cuda.is_available() and "experts" in str(model)  # as grouped products do in fp32
    assert waits or 1 < len(graphs) < 6
    for one in samples:
        assert one.log_probs == pytest.approx(log_probs(model.cpu(), one, 1.3), abs=1e-4)


@pytest.mark.parametrize("family", DENSE)
@pytest.mark.parametrize("in_graphs", [False, True])
def test_fasts_own_layers_sample_from_the_model(family, in_graphs, monkeypatch):
    on_gpu = in_graphs and torch.cuda.is_available()
    model, device = adapted(family), Device.named("cuda" if on_gpu else "cpu")
    decoder = Step(own := copy.deepcopy(model).to(device.torch_device), device=device).decoder
    decoder.take_adapters()
    graphs, passes = use_graphs(monkeypatch) if in_graphs else [], []
    own.get_decoder().register_forward_hook(lambda *_: passes.append(1))
    for one in sampled(own, token_step=decoder.token_step()):
        assert one.log_probs == pytest.approx(log_probs(model, one, 1.3), abs=1e-4)
    assert (len(passes), len(graphs)) == (0, in_graphs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_fasts_graphs_last_while_the_cache_moves_and_the_adapter_changes(monkeypatch):
    from nbfinetune.train.engines.fast import kernels

    monkeypatch.setattr(slots, "_FEWEST_LASTING_SLOTS", 2)
    monkeypatch.setattr(slots, "_FEWEST_GRAPH_TOKENS", 2)
    monkeypatch.setattr(slots, "_GROWTH", 2)
    model, graphs = adapted("qwen3").cuda(), use_graphs(monkeypatch)
    model.get_base_model().to(torch.bfloat16)
    decoder = Step(model, kernels, torch.bfloat16, Device.named("cuda")).decoder
    token_step, in_the_way = decoder.token_step(), []
    for _ in range(3):
        decoder.take_adapters()
        samples, exact = sampled(model, token_step=token_step), copy.deepcopy(model).cpu().float()
        for one in samples:
            assert one.log_probs == pytest.approx(log_probs(exact, one, 1.3), abs=0.05)
        in_the_way += [torch.full((1024 * n,), torch.nan, device="cuda") for n in range(1, 40)]
        for name, weights in model.named_parameters():
            if "lora_B" in name:
                weights.data.neg_()
    assert 1 < len(graphs) <= 3


def test_every_family_with_slots_is_tested():
    kinds = {
        (keys.get("text_config") and f"{kind}_text") or kind for kind, keys in families.FAMILIES.values()
    }
    assert set(slots.FAMILIES) == kinds | DENSE.keys()


def test_a_sample_depends_on_its_seed_and_not_on_its_batch():
    model = tiny.build_model().eval()
    together, apart = ([Completion(p, 10, (n,)) for n, p in enumerate(PROMPTS)] for _ in range(2))
    Generator(model, STOPS, 1.0).complete(together)
    Generator(model, STOPS, 1.0, room=0).complete(apart[::-1])
    assert [one.ids for one in together] == [one.ids for one in apart]
    assert together[1].ids != together[2].ids


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_tokens_are_drawn_from_the_whole_distribution_whatever_the_generation_config_says(family):
    model = tiny.build_model(family, initializer_range=0.4).eval()
    model.generation_config.update(do_sample=True, temperature=0.01, top_k=1, repetition_penalty=9.0)
    samples = [Completion(SHARED, 1, (seed,)) for seed in range(1000)]
    Generator(model, [], 0.9).complete(samples)
    expected = (model(torch.tensor([SHARED])).logits[0, -1] / 0.9).softmax(-1).detach().numpy()
    found = np.bincount([one.ids[0] for one in samples], minlength=len(expected)) / len(samples)
    assert 0.05 < expected.max() < 0.9
    assert np.abs(found.cumsum() - expected.cumsum()).max() < 0.06  # Kolmogorov's bound, for 1 in 500


def test_a_prompt_is_read_once_and_a_finished_row_is_replaced_at_once(monkeypatch):
    monkeypatch.setattr(generating, "sequences_at_once", lambda *_: 4)
    model, shapes = tiny.build_model().eval(), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    group = [Completion(SHARED, limit, (limit,)) for limit in (2, 3, 3)]
    Generator(model, [], 1.0).complete([*group, Completion([*SHARED, 5], 3), Completion([6, 6], 2)])
    assert shapes == [(1, len(SHARED) + 1), (4, 1), (1, 2), (4, 1)]
