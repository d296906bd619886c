"""Notices when a GRPO run has nothing to learn from, and says why."""

from nbfinetune.errors import RunError
from nbfinetune.inference.rollouts import Group
from nbfinetune.recipe.grpo import GrpoSettings
from nbfinetune.runs.events import History
from nbfinetune.train.advantages import are_alike, rewards_of
from nbfinetune.train.job import Job
from nbfinetune.train.source import Halt

_STEPS_BEFORE_NAMING = 5


class Stalls:
    """Every rank shows it all of a step's groups. A resume starts its counts again."""

    def __init__(self, job: Job, settings: GrpoSettings) -> None:
        self._job, self._settings = job, settings
        self._steps = self._alike = self._cut_off = 0
        self._varying: set[str] = set()
        self._said: set[str] = set()

    def after_step(self, step: int, groups: list[Group]) -> None:
        every, job = [one for group in groups for one in group], self._job
        self._steps += 1
        taught = bool(job.recipe.teacher)
        self._alike = self._alike + 1 if not taught and are_alike(rewards_of(groups)).all() else 0
        self._cut_off = self._cut_off + 1 if not taught and all(one.truncated for one in every) else 0
        self._note_gaps(groups)
        if not (patience := self._settings.stall_patience):
            return
        if self._cut_off >= patience:
            raise Halt(
                f"Every completion of the last {self._cut_off} steps was cut off before the model ended it. "
                f"Raise train.max_completion_length (now {self._settings.max_completion_length:,}), ask for "
                "shorter answers, or turn reasoning off: `chat_template_kwargs: {enable_thinking: false}`. "
                "If that is intended, set `train.stall_patience: 0`.",
                RunError,
            )
        if self._alike >= patience or (self._alike == step == job.plan.max_steps):
            self._halt_for_equal_rewards(groups)

    def _halt_for_equal_rewards(self, groups: list[Group]) -> None:
        job, scores = self._job, {one.reward for group in groups for one in group} - {None}
        steps = f"the last {self._alike} steps" if self._alike > 1 else "the step"
        if not scores:
            raise Halt(
                f"No completion of {steps} got a reward: the functions gave None or NaN, or ran out of time. "
                "Check that each ends with `return`.",
                RunError,
            )
        value = f" (all got {scores.pop():g})" if len(scores) == 1 else ""
        cause = f"In {steps}, each prompt's completions got the same reward{value}, so nothing was learned."
        earlier = History(job.folder).rows.values() if job.group.rank == 0 else ()
        if self._varying or job.group.sum(any(row.get("frac_reward_zero_std", 1) < 1 for row in earlier))[0]:
            raise Halt(
                f"Ended early. {cause} Either the model has mastered these prompts, or it has settled on one "
                "answer: run.rollouts shows which.",
                None,
            )
        raise Halt(
            f"{cause} Look at them in run.rollouts. If the reward is wrong, fix it. If the task is too hard, "
            "give partial credit, use easier prompts or raise train.num_generations. If it is too easy, use "
            "harder prompts.",
            RunError,
        )

    def _note_gaps(self, groups: list[Group]) -> None:
        names = list(groups[0][0].rewards)
        for group in groups:
            scored = [one for one in group if one.reward is not None]
            self._varying |= {name for name in names if len({one.rewards[name] for one in scored}) > 1}
            for one in group:
                if one.timed_out:
                    self._say(
                        f"{one.timed_out} did not finish for some completions: it took over "
                        f"{self._settings.reward_timeout:g} s (train.reward_timeout), or its process died. "
                        "Those are unscored, and not trained on."
                    )
                elif names and one.reward is None:
                    self._say(
                        "A reward function gave None or NaN for some completions. Those are unscored, and "
                        "not trained on. To penalise such a completion, return a low number."
                    )
        due = self._steps == min(_STEPS_BEFORE_NAMING, self._job.plan.max_steps)
        for name in (
            names if due and len(groups[0]) > 1 and (self._varying or self._job.recipe.teacher) else ()
        ):
            if name not in self._varying:
                self._say(f"{name} has not differed within any group so far, so it teaches nothing yet.")

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._job.log.note(text, "warning")
