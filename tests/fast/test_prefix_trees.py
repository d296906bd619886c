"""Rows that share their beginnings, against the stock model on each row alone."""

import numpy as np
import pytest
import torch

from nbfinetune.data.store.rows import IGNORED
from nbfinetune.model import prefix_tree
from nbfinetune.plan.memory.budget import Savings
from nbfinetune.train.cutting import cut_sharing
from nbfinetune.train.device import Device
from nbfinetune.train.engines.fast import plain
from nbfinetune.train.engines.fast.batch import PackedBatch
from nbfinetune.train.engines.fast.fused import FusedDecoder
from nbfinetune.train.engines.fast.head import Head
from nbfinetune.train.engines.fast.stock import StockDecoder
from tests.train.test_generator import DENSE, adapted


def rows_that_share(seed):
    draw, rows = np.random.RandomState(seed), []
    system = draw.randint(3, 250, 11)
    for _ in range(3):
        prompt = np.append(system, draw.randint(3, 250, draw.randint(1, 9)))
        for _ in range(4):
            written = draw.randint(3, 5, draw.randint(1, 12))  # of two tokens, so that they too begin alike
            rows.append(
                {"input_ids": np.append(prompt, written), "labels": np.append(prompt * 0 + IGNORED, written)}
            )
    return [*rows, rows[0]]


def gradient(model, log_probs):
    for parameter in (trained := [p for p in model.parameters() if p.requires_grad]):
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()
    found = log_probs()
    (found * torch.linspace(-1, 2, len(found))).sum().backward()
    return found.detach(), torch.cat([parameter.grad.flatten() for parameter in trained])


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gemma4", "gpt_oss", "qwen3_moe"])
def test_a_tree_has_the_gradient_of_its_rows_alone(family, monkeypatch):
    monkeypatch.setattr(prefix_tree, "_QUERIES_ON_A_CPU", 24)
    model, rows = adapted(family).train(), rows_that_share(0)

    def each_alone():
        found = []
        for row in rows:
            logits = model(input_ids=torch.tensor(row["input_ids"][None]), use_cache=False).logits[0, :-1]
            trained = (labels := torch.tensor(row["labels"][1:])) != IGNORED
            found.append((logits[trained] / 0.7).log_softmax(-1).gather(1, labels[trained, None])[:, 0])
        return torch.cat(found)

    def as_a_tree():
        decoder = (
            FusedDecoder(model, plain, torch.float32, Device())
            if family in DENSE
            else StockDecoder(model, plain, torch.float32, Device())
        )
        decoder.take_adapters()
        head = Head.of(model.config, plain, batch.targets, 32, temperature=0.7)
        return head.log_probs(decoder(batch, Savings(recomputed=1)), model.get_output_embeddings().weight)

    batch = PackedBatch.of(rows, Device(), as_tree=True)
    assert len(batch.ids) == len(
        {tuple(row["input_ids"][:n]) for row in rows for n in range(1, len(row["labels"]))}
    )
    for theirs, ours in zip(gradient(model, each_alone), gradient(model, as_a_tree), strict=True):
        assert (ours - theirs).norm() / theirs.norm() < 1e-5


@pytest.mark.parametrize("seed", range(5))
def test_a_cut_has_each_row_once_and_counts_what_is_shared_once(seed):
    rows = [row["input_ids"] for row in rows_that_share(seed)]
    every = cut_sharing(rows, ranks=2, most_tokens=40)
    passes = [one for own in every for one in own]
    assert all(every) and sorted(place for places, _ in passes for place in places) == list(range(len(rows)))
    for places, tokens in passes:
        assert (
            tokens == len(prefix_tree.PrefixTree.of([rows[n] for n in places], torch.device("cpu")).ids) <= 40
        )
