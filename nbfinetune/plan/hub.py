"""Finds a model's files: in a folder, in an earlier run, or on the Hugging Face Hub."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from nbfinetune.errors import InputError
from nbfinetune.plan.fingerprint import check_model_unchanged, weight_files
from nbfinetune.plan.model_config import language_config
from nbfinetune.plan.plan import Plan
from nbfinetune.runs.files import read_json, whole_folder
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.home import private_folder

_SMALL_FILES = [
    "*.json",
    "*.jinja",
    "*.txt",
    "*.model",
    "*.tiktoken",
    "*.py",
    "tokenizer*",
    "LICENSE*",
    "NOTICE*",
    "USE_POLICY*",
]
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
# Other formats of the same weights, which repositories keep beside the ones we need.
_NEVER = ["*/*", "consolidated*"]


@dataclass(frozen=True)
class ModelFiles:
    name: str
    """The pretrained model: a hub id, or a folder's absolute path."""
    commit: str | None
    pretrained: Path
    base: Path
    """The weights to load. They differ from the pretrained ones after a full fine-tune, or LoftQ."""
    adapter: Path | None
    tokenizer: Path
    """A folder with config.json and the tokenizer."""

    def config(self) -> dict[str, Any]:
        adapter = read_json(self.adapter / "adapter_config.json") if self.adapter else None
        return language_config(json.loads((self.base / "config.json").read_bytes()), adapter)


def check_model_name(name: str) -> None:
    """Refuses, with no network, what can be neither a run, a folder nor a hub id."""
    if RunFolder.find(name) or Path(name).expanduser().is_dir():
        return
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        raise InputError(
            f"model: {name!r} is not a folder, a run or a hub id. Give a folder that holds config.json, "
            "or an id such as HuggingFaceTB/SmolLM2-135M-Instruct."
        ) from None


def earlier_run(name: str) -> RunFolder | None:
    """The run that a recipe's `model` names. A model's folder wins over a run of the same name."""
    local = Path(name).expanduser()
    is_model = (local / "config.json").is_file() or (local / "adapter_config.json").is_file()
    return None if is_model else RunFolder.find(name)


def fetch_model(name: str, revision: str | None = None) -> ModelFiles:
    """Everything but the weights of a hub model, which `fetch_weights` gets."""
    check_model_name(name)
    if run := earlier_run(name):
        return _from_run(run)
    local = Path(name).expanduser()
    if local.is_dir():
        folder, name, commit = local.absolute(), str(local.absolute()), None
    else:
        folder = _download(name, revision, _SMALL_FILES)
        commit = folder.name
    if adapter := read_json(folder / "adapter_config.json"):
        if commit:
            _download(name, commit, ["adapter_model.*"])
        base = fetch_model(adapter["base_model_name_or_path"], adapter.get("revision"))
        has_own = (folder / "tokenizer_config.json").is_file()
        tokenizer = _with_config(folder, base.base) if has_own else base.tokenizer
        return ModelFiles(base.name, base.commit, base.pretrained, base.base, folder, tokenizer)
    if not (folder / "config.json").is_file():
        raise InputError(f"model: {name} has no config.json. Give a model in the Transformers format.")
    return ModelFiles(name, commit, folder, folder, None, folder)


def fetch_config(name: str, revision: str | None = None) -> tuple[dict[str, Any], Path | None]:
    """The model's config.json alone; and where its weights will go, if they are still to be downloaded."""
    check_model_name(name)
    if run := earlier_run(name):
        plan = Plan.read(run)
        config = fetch_config(str(plan.base_dir(run)) if plan else run.recipe().model)[0]
        return config | {"adapter_config": read_json(run.output / "adapter_config.json")}, None
    local = Path(name).expanduser()
    folder = local if local.is_dir() else _download_quietly(name, revision)
    try:
        if adapter := read_json(folder / "adapter_config.json"):
            config, missing_from = fetch_config(adapter["base_model_name_or_path"], adapter.get("revision"))
            return config | {"adapter_config": adapter}, missing_from
        keys = read_json(folder / "config.json")
    except json.JSONDecodeError:
        keys = None
    if not isinstance(keys, dict):
        raise InputError(f"model: {name} has no config.json. Give a model in the Transformers format.")
    return language_config(keys), None if folder == local or weight_files(folder) else folder


def _download_quietly(name: str, revision: str | None) -> Path:
    """This runs in the user's kernel, where the client would draw a progress bar for a kilobyte."""
    from huggingface_hub import utils

    was_quiet = utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        return _download(name, revision, ["config.json", "adapter_config.json"])
    finally:
        if not was_quiet:
            utils.enable_progress_bars()


def _from_run(run: RunFolder) -> ModelFiles:
    plan = Plan.read(run)
    if plan is None or not run.output.is_dir():
        raise InputError(f"model: the run {run.name} has no result yet. Let it finish, or resume it.")
    check_model_unchanged(plan)
    is_adapter = (run.output / "adapter_config.json").is_file()
    base, adapter = (plan.base_dir(run), run.output) if is_adapter else (run.output, None)
    tokenizer = _with_config(run.output, base) if is_adapter else run.output
    return ModelFiles(plan.model_name, plan.model_commit, Path(plan.model_dir), base, adapter, tokenizer)


def _with_config(adapter: Path, base: Path) -> Path:
    """An adapter's tokenizer beside its base's config, which the adapter's own folder must not hold."""
    small = sorted({path for pattern in _SMALL_FILES for path in adapter.glob(pattern) if path.is_file()})
    files = [path for path in small if path.name not in ("adapter_config.json", "config.json")]
    files.append(base / "config.json")
    digest = hashlib.sha256(b"".join(hashlib.sha256(path.read_bytes()).digest() for path in files))
    target = private_folder("cache") / f"tokenizer-{digest.hexdigest()[:24]}"
    with FileLock(target.with_suffix(".lock")):
        if not target.is_dir():
            with whole_folder(target) as draft:
                for path in files:
                    shutil.copyfile(path, draft / path.name)
    return target


def fetch_weights(name: str, commit: str | None, folder: Path) -> Path:
    """The folder with the pretrained weights, which are downloaded if any is missing."""
    for pattern in _WEIGHTS:
        if commit and not weight_files(folder):
            folder = _download(name, commit, [*_SMALL_FILES, pattern])
    if not weight_files(folder):
        raise InputError(
            f"model: the weights of {name} are missing, in whole or in part. "
            "It needs model.safetensors or pytorch_model.bin, or every shard that their index names."
        )
    return folder


def _hub_answers(name: str) -> bool:
    """Behind a firewall that drops packets, snapshot_download would wait for ever."""
    from huggingface_hub import constants, errors, model_info

    try:
        model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.HfHubHTTPError:
        return True
    except Exception:  # whichever HTTP library this version of the client has
        return False
    return True


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=_NEVER,
                local_files_only=not _hub_answers(name),
            )
        )
    except errors.RevisionNotFoundError:
        raise InputError(f"revision: {name} has no branch, tag or commit {revision!r}.") from None
    except errors.GatedRepoError:
        raise InputError(
            f"model: {name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        # The client words a refusal as a connection problem; the status is in the cause.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if (status := getattr(response, "status_code", None)) in (401, 403, 404):
            raise InputError(
                f"model: {name} is not a folder here, and the hub does not offer it (HTTP {status}). Check "
                "the spelling. If it is private or gated, log in with `hf auth login` or set HF_TOKEN."
            ) from None
        raise InputError(
            f"model: {name} is not on this machine, and the hub cannot be reached. Check the connection "
            "and HF_HUB_OFFLINE, or download the model elsewhere and give its folder."
        ) from None
