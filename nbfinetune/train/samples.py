"""The callback that answers the recipe's `samples:` as the model learns."""

import gc
import math
import time
from typing import Any

import torch
from transformers import AutoTokenizer, TrainerCallback

from nbfinetune.model.loading import DTYPES
from nbfinetune.model.prompts import as_prompt
from nbfinetune.model.served import generate, prompt_tokens
from nbfinetune.train.checkpoint_policy import Flow
from nbfinetune.train.job import Job

_TIMES_WITH_NO_EVAL_DATA = 4


class Samples(TrainerCallback):
    """Every rank answers, though only the first is heard: one that waited would be taken for hung."""

    def __init__(self, job: Job, model: Any, flow: Flow) -> None:
        self._job, self._model, self._flow = job, model, flow
        self._every = job.plan.eval_steps or math.ceil(job.plan.max_steps / _TIMES_WITH_NO_EVAL_DATA)
        self._rows: list[list[int]] = []
        self._on = True
        if job.plan.task == "classify":
            self._give_up("a classifier answers no prompts")
        elif job.plan.strategy != "ddp":
            self._give_up(f"the model is sharded ({job.plan.strategy}); run.chat() answers afterwards")

    # Before the next step and not after this one, whose loss an engine may still have to log.
    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._on and state.global_step % self._every == 0:
            began = time.perf_counter()
            self._answer(state.global_step)
            self._job.clock.aside[state.global_step] = time.perf_counter() - began
            self._job.log.phase("training")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._on and not self._flow.stopped:
            self._answer(state.global_step)

    def _answer(self, step: int) -> None:
        job, samples, plan = self._job, self._job.recipe.samples, self._job.plan
        assert samples
        job.log.phase("sampling")
        try:
            self._rows = self._rows or self._tokenise(samples.prompts, samples.system)
            with torch.autocast(plan.device, DTYPES[plan.precision], enabled=plan.precision != "fp32"):
                found = generate(self._model.eval(), self._rows, self._stops, samples.max_new_tokens)
            texts = self._tokenizer.batch_decode(found, skip_special_tokens=True)
            pairs = zip(samples.prompts, texts, strict=True)
            job.log.write("samples", step=step, answers=[{"prompt": p, "answer": text} for p, text in pairs])
        except Exception as error:  # they are for watching, and must not cost the run
            self._give_up(f"{type(error).__name__}: {str(error)[:300]}", "error")
        finally:
            self._model.train()
        if plan.device == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _tokenise(self, prompts: list[str], system: str | None) -> list[list[int]]:
        job = self._job
        self._tokenizer = tokenizer = AutoTokenizer.from_pretrained(
            job.folder.tokenizer, trust_remote_code=job.recipe.trust_remote_code
        )
        ends = [*job.plan.data["stop_token_ids"], tokenizer.eos_token_id]
        self._stops = [token for token in dict.fromkeys(ends) if token is not None]
        return [prompt_tokens(tokenizer, as_prompt(job.plan, tokenizer, system, [text])) for text in prompts]

    def _give_up(self, why: str, level: str = "warning") -> None:
        self._on = False
        self._job.log.note(f"The samples are left unanswered: {why}.", level)
