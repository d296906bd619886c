"""Names every path in a run folder, and finds and creates such folders."""

import difflib
import itertools
import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nbfinetune import __version__
from nbfinetune.errors import InputError
from nbfinetune.runs.disk import check_room
from nbfinetune.runs.files import read_json, write_json
from nbfinetune.runs.home import home, make_home_private, private_folder
from nbfinetune.secrets import assigned_in

if TYPE_CHECKING:  # api/run.py says why
    from nbfinetune.recipe import Recipe
    from nbfinetune.recipe.function import Function

FORMAT_VERSION = 1
UPLOADS = "inputs/uploads"  # on an ssh host: each file that was sent, under its path on the sender
_NAME = re.compile(r"\w[\w.+-]{0,79}")


@dataclass(frozen=True)
class _File:
    """A path inside the folder that owns this attribute."""

    name: str

    def __get__(self, folder: Any, _: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class Attempt:
    """One start of a run: the first, a resume, or a job that Slurm has requeued."""

    path: Path

    start = _File("start.json")
    compute = _File("compute.json")  # only if a resume has changed it, for this attempt and later ones
    alive = _File("alive.lock")  # held by the supervisor
    claim = _File("claim.json")  # written by the supervisor once it has its devices
    preparation = _File("prepare.jsonl")  # written by the process that prepares the model and data
    events = _File("events.jsonl")  # written by rank 0
    rollouts = _File("rollouts.jsonl")  # written by rank 0 of a GRPO run
    row_losses = _File("rows.jsonl")  # written by rank 0 of any other
    halved = _File("halved")  # made when a sweep's halving has stopped the run
    registration = _File("afterwards.jsonl")  # written by the process that registers the result
    exit = _File("exit.json")  # written by the supervisor
    reserve = _File("reserve")  # room for exit.json on a full disk
    script = _File("launch.sh")
    environment = _File("environment.sh")  # compute.setup and compute.env, which the script sources
    job = _File("job.json")  # which Slurm job this is
    queue = _File("queue.json")  # Slurm's latest answer: a cache, which any reader may replace
    rendezvous = _File("rendezvous.json")  # written by the first node once the run is prepared
    interruption = _File("interrupted")  # made by the first node: the ranks checkpoint and end

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def stop_request(self) -> Path:
        return self.path.parent.parent / "requests" / f"stop-{self.number}"

    def asked_to_end(self) -> bool:
        """By the user, or by Slurm."""
        return self.stop_request.exists() or self.interruption.exists()

    def node_events(self, node: int) -> Path:
        return self.path / f"node-{node}.jsonl"

    def pulse(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.pulse.json"

    def stack(self, rank: int) -> Path:
        """Written by a rank that has stopped answering, at the supervisor's signal."""
        return self.path / f"rank-{rank}.stack"

    def log(self, process: str) -> Path:
        """The output of `supervisor`, `fetch`, `prepare` or `rank-R`."""
        return self.path / f"{process}.log"

    def error(self, process: str) -> Path:
        return self.path / f"{process}.error.json"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    info = _File("run.json")
    recipe_file = _File("recipe.yaml")
    function_file = _File("function.json")  # in place of a recipe, in a run of the user's own code
    code = _File("function.pkl")
    results = _File("results")
    plan_file = _File("plan.json")
    inputs = _File("inputs")  # notebook values, frozen at launch
    data = _File("data")  # the tokens that the run trains on
    sources = _File("data/sources.arrow")  # each row's file, line and text
    fork = _File("fork.json")  # only in a run that began at another's checkpoint
    fetched = _File("fetched.json")  # the model and data, as found before a job was submitted
    tokenizer = _File("data/tokenizer")  # with the chat template as trained
    base = _File("base")  # base weights that exist nowhere else: LoftQ's, or an earlier full fine-tune's
    first_adapter = _File("first-adapter")  # where the adapter starts, if not from nothing
    teacher = _File("teacher")  # of the model to distil from, what an earlier run made
    features = _File("features")  # of images, while the run trains; they can be made again
    checkpoints = _File("checkpoints")
    output = _File("output")
    exports = _File("exports")
    sweep = _File("sweep.json")  # only in a run of a sweep
    tensorboard = _File("tensorboard")
    tracking = _File("mlflow.json")
    tracking_lock = _File("mlflow.lock")
    tracking_log = _File("mlflow.log")
    requeue_request = _File("requests/requeue")  # from the first node to the job's script
    registering = _File("register.lock")  # held from launch until `register_as` has been seen to
    removing = _File("remove.lock")  # held while the run is being deleted
    remote = _File("remote.json")  # only in the mirror of a run on another host: how that run stands
    mirror_lock = _File("mirror.lock")
    mirror_log = _File("mirror.log")

    @property
    def name(self) -> str:
        return self.path.name

    def created(self) -> float | None:
        """None once the run is removed. It tells a run from a later one that has taken its name."""
        return (read_json(self.info) or {}).get("created")

    def is_at_home(self) -> bool:
        return self.path.parent.resolve() == (home() / "runs").resolve()

    def recipe(self) -> "Recipe":
        from nbfinetune.recipe.load import load_recipe

        if self.function_file.exists():
            raise InputError(f"The run {self.name} ran your own code, and has no recipe.")
        return load_recipe(self.recipe_file, self._moved())

    def function(self) -> "Function | None":
        from nbfinetune.recipe.function import Function

        fields = read_json(self.function_file)
        return Function(**fields | self._moved()) if fields else None

    def _moved(self) -> dict[str, Any]:
        changes = (read_json(attempt.compute) for attempt in reversed(self.attempts()))
        return next(({"compute": keys} for keys in changes if keys), {})

    def asked(self) -> "Recipe | Function":
        return self.function() or self.recipe()

    def private_values(self) -> dict[str, str]:
        """What `compute.env` and `compute.setup` assign, each with its name. No view may show these."""
        scripts = [attempt.environment for attempt in self.attempts() if attempt.environment.is_file()]
        values = assigned_in("\n".join(path.read_text(errors="replace") for path in scripts))
        # The run's own name and place are no secret, and messages have them in commands to copy.
        return {value: name for value, name in values.items() if value not in str(self.path)}

    def result(self, rank: int) -> Path:
        return self.results / f"rank-{rank}.pkl"

    def slurm_log(self, job: str) -> Path:
        return self.path / f"slurm-{job}.log"

    def attempt(self, number: int) -> Attempt:
        return Attempt(self.path / "attempts" / str(number))

    def attempts(self) -> list[Attempt]:
        numbers = [int(path.name) for path in self.path.glob("attempts/*") if path.name.isdigit()]
        return [self.attempt(number) for number in sorted(numbers)]

    @classmethod
    def create(cls, name: str) -> Self:
        """An empty folder that nobody else has: `name`, or `name-2` and so on if that is taken."""
        check_name(name)
        runs = home() / "runs"
        try:
            check_room(private_folder("runs"))
            for n in itertools.count(1):
                folder = cls(runs / (name if n == 1 else f"{name}-{n}"))
                try:
                    folder.path.mkdir(mode=0o700)  # `runs` may be another user's, and so open
                    break
                except FileExistsError:
                    continue
        except OSError as error:
            raise InputError(
                f"Cannot make a run in {runs}: {error.strerror}. Set NBFINETUNE_HOME to a writable folder."
            ) from None
        return folder

    def publish(self) -> None:
        """Makes the folder a run that others can find. It comes before any process of the run is started."""
        if not self.info.exists():
            info = {"format": FORMAT_VERSION, "created": time.time(), "nbfinetune": __version__}
            write_json(self.info, info)

    def remove(self) -> None:
        self.info.unlink(missing_ok=True)
        shutil.rmtree(self.path)

    @classmethod
    def find(cls, name: str | os.PathLike[str]) -> Self | None:
        """The run with this name, or in this folder."""
        for path in (home() / "runs" / name, Path(name).expanduser().absolute()):
            try:
                info = read_json(cls(path).info)
            except (OSError, ValueError):
                continue
            if isinstance(info, dict) and "nbfinetune" in info:
                if info["format"] > FORMAT_VERSION:
                    raise InputError(
                        f"The run {path.name} was made by nbfinetune {info['nbfinetune']}, in a format that "
                        f"this version ({__version__}) cannot read. Upgrade nbfinetune."
                    )
                return cls(path)
        return None

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> Self:
        make_home_private()
        if folder := cls.find(name):
            return folder
        close = difflib.get_close_matches(os.fspath(name), [folder.name for folder in cls.all()], 1)
        hint = f"Did you mean {close[0]}?" if close else "`nbfinetune ls` lists the runs."
        raise InputError(f"There is no run named {os.fspath(name)!r} in {home()}. {hint}")

    @classmethod
    def all(cls) -> list[Self]:
        """Every run, oldest first."""
        make_home_private()
        found = sorted(home().glob("runs/*/run.json"), key=lambda path: path.stat().st_mtime)
        return [cls(path.parent) for path in found]


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot be a run's name. Use up to 80 letters, digits, `-`, `_`, `+` and `.`, "
            "and start with a letter or digit."
        )
