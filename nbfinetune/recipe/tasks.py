"""What a run can learn. The recipe, the planner, the data and the views all read these two tables."""

from dataclasses import dataclass, field
from typing import Any, Literal

from nbfinetune.recipe.grpo import GrpoSettings
from nbfinetune.recipe.train import Train

TaskName = Literal["chat", "text", "classify", "prefer", "kto", "grpo"]


@dataclass(frozen=True)
class Task:
    title: str
    objectives: tuple[str, ...]
    """The first is the default. `train.loss_type` names any other."""
    rows_per_example: int = 1
    """A preference is stored as two rows: the chosen, and then the rejected."""
    chats: bool = False
    """Its rows are conversations, which the chat template writes."""
    classifies: bool = False
    """The model gets a head that gives a class, and so generates no text."""
    rated: bool = False
    """Each row says whether its answer is desirable. The stored `label` is 1 if so, and else 0."""
    on_policy: bool = False
    """Its rows are prompts, and the model is trained on completions that it samples itself."""
    packs: bool = True
    """Whether `train.packing` can apply."""

    @property
    def paired(self) -> bool:
        return self.rows_per_example == 2

    @property
    def imitates(self) -> bool:
        """The model learns to write every answer in the data."""
        return self.objectives == ("sft",)


@dataclass(frozen=True)
class Objective:
    """Its loss is the class of the same name in train/objectives/NAME.py."""

    title: str
    settings: dict[str, Any] = field(default_factory=dict)
    """The `train:` keys that it reads, with their defaults."""
    learning_rates: tuple[float, float] = (2e-4, 2e-5)
    """The defaults with LoRA, and for a full fine-tune."""
    has_reference: bool = False
    """It compares the model with what it was at the start of the run."""
    fewest_examples: int = 1
    """In a step."""
    trl_config: Literal["SFTConfig", "DPOConfig"] | None = None
    """The class whose keys pass through. With one, the `trl` engine takes the loss from TRL's trainer."""
    trl_loss_type: str | None = None
    """What TRL calls this very loss."""


TASKS: dict[str, Task] = {
    "chat": Task("Chat", ("sft",), chats=True),
    "text": Task("Plain text", ("sft",)),
    "classify": Task("Classification", ("classify",), classifies=True),
    "prefer": Task("Preferences", ("dpo", "simpo", "orpo"), rows_per_example=2, chats=True, packs=False),
    "kto": Task("KTO", ("kto",), chats=True, rated=True, packs=False),
    "grpo": Task("GRPO (rewards)", ("grpo",), chats=True, on_policy=True, packs=False),
}
_GENTLE = 1e-5, 1e-6
OBJECTIVES: dict[str, Objective] = {
    "sft": Objective("SFT", trl_config="SFTConfig", trl_loss_type="nll"),
    "classify": Objective("classification", {"label_smoothing_factor": 0.0}),
    "dpo": Objective("DPO", {"beta": 0.1}, _GENTLE, True, trl_config="DPOConfig", trl_loss_type="sigmoid"),
    "simpo": Objective("SimPO", {"beta": 2.0, "simpo_gamma": 0.5}, _GENTLE),
    "orpo": Objective("ORPO", {"beta": 0.1, "nll_on_prompt": True}, _GENTLE),
    "kto": Objective(
        "KTO", {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0}, _GENTLE, True, 2
    ),
    "grpo": Objective("GRPO", GrpoSettings().model_dump(), _GENTLE),
}
OBJECTIVE_KEYS = ("loss_type", *dict.fromkeys(key for each in OBJECTIVES.values() for key in each.settings))
"""The `train:` keys that choose an objective or belong to one."""


def loss_type(train: Train) -> object:
    """TRL also takes a list, to add losses up."""
    given = train.passed_through.get("loss_type")
    return given[0] if isinstance(given, list) and len(given) == 1 else given


def objective_name(task: str, train: Train) -> str:
    default, *others = TASKS[task].objectives
    return next((name for name in others if name == loss_type(train)), default)


def objective_of(task: str, train: Train) -> Objective:
    return OBJECTIVES[objective_name(task, train)]


def setting_of(task: str, train: Train, key: str) -> object:
    """The value of one of the objective's own keys. None if it has no such key."""
    settings = objective_of(task, train).settings
    return train.passed_through.get(key, settings[key]) if key in settings else None


def has_reference(task: str, train: Train) -> bool:
    return (
        bool(setting_of(task, train, "beta"))
        if TASKS[task].on_policy
        else objective_of(task, train).has_reference
    )


def library_keys(task: str, train: Train) -> dict[str, object]:
    """The pass-through keys that are not the objective's own."""
    name = objective_name(task, train)
    own = set(OBJECTIVES[name].settings)
    if loss_type(train) in (OBJECTIVES[name].trl_loss_type, None if OBJECTIVES[name].trl_config else name):
        own.add("loss_type")
    return {key: value for key, value in train.passed_through.items() if key not in own}
