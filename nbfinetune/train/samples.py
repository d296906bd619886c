"""Answers the recipe's `samples:` as the model learns."""

import math
from pathlib import Path

from transformers import AutoTokenizer

from nbfinetune.inference.generator import greedy
from nbfinetune.model.prompts import asking
from nbfinetune.model.vision import Vision
from nbfinetune.pictures import open_image, thumbnail
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.train.engines.base import Engine
from nbfinetune.train.job import Job

_TIMES_WITH_NO_EVAL_DATA = 4


class Samples:
    """Every rank answers, though only the first is heard: one that waited would be taken for hung."""

    def __init__(self, job: Job, engine: Engine) -> None:
        self._job, self._engine, self._model = job, engine, engine.model
        self._every = job.plan.eval_steps or math.ceil(job.plan.max_steps / _TIMES_WITH_NO_EVAL_DATA)
        self._rows: list[list[int]] = []
        self._vision: Vision | None = None
        self.are_on = job.recipe.samples is not None
        if self.are_on and TASKS[job.plan.task].classifies:
            self._give_up("a classifier answers no prompts")
        elif self.are_on and job.plan.strategy != "ddp":
            self._give_up(f"the model is sharded ({job.plan.strategy}); run.chat() answers afterwards")

    def are_due(self, step: int) -> bool:
        return self.are_on and step % self._every == 0

    def answer(self, step: int) -> None:
        job, samples = self._job, self._job.recipe.samples
        assert samples
        self._engine.release()
        try:
            images = [[path] if path else [] for path in samples.images or [None] * len(samples.prompts)]
            if any(images) and not self._vision:
                self._vision = Vision.of(
                    self._model,
                    job.folder.tokenizer if self._engine.vision else Path(job.plan.model_dir),
                    lambda path: open_image(Path(path).read_bytes()),
                )
            self._rows = self._rows or self._tokenise(samples.prompts, samples.system, images)
            with job.autocast():
                found = greedy(
                    self._model.eval(),
                    self._rows,
                    self._stops,
                    samples.max_new_tokens,
                    vision=self._vision,
                    images=images,
                )
            texts = self._tokenizer.batch_decode(found, skip_special_tokens=True)
            answers = [
                {"prompt": prompt, "answer": text}
                | ({"images": [thumbnail(self._vision.open(own[0]))]} if own and self._vision else {})
                for prompt, text, own in zip(samples.prompts, texts, images, strict=True)
            ]
            job.log.write("samples", step=step, answers=answers)
        except Exception as error:  # they are for watching, and must not cost the run
            self._give_up(f"{type(error).__name__}: {str(error)[:300]}", "error")
        finally:
            self._model.train()
        job.device.empty_cache()

    def _tokenise(self, prompts: list[str], system: str | None, images: list[list[str]]) -> list[list[int]]:
        job = self._job
        self._tokenizer = tokenizer = AutoTokenizer.from_pretrained(
            job.folder.tokenizer, trust_remote_code=job.recipe.trust_remote_code
        )
        ends = [*job.plan.data["stop_token_ids"], tokenizer.eos_token_id]
        self._stops = [token for token in dict.fromkeys(ends) if token is not None]
        pairs = zip(prompts, images, strict=True)
        return [asking(job.plan, tokenizer, system, [text], [own], self._vision) for text, own in pairs]

    def _give_up(self, why: str, level: str = "warning") -> None:
        self.are_on = False
        self._job.log.note(f"The samples are left unanswered: {why}.", level)
