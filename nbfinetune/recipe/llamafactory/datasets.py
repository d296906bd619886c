"""From the names in `dataset:` to our sources, through dataset_info.json."""

import difflib
from pathlib import Path
from typing import Any

from nbfinetune.errors import InputError
from nbfinetune.recipe.deepspeed import read_json_file

_PARTS = {
    "query": "input",
    "response": "completion",
    "kto_tag": "label",
    "images": "image",
    **{part: part for part in ("prompt", "history", "messages", "system", "tools", "chosen", "rejected")},
}
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
_KEYS = {
    *("file_name", "hf_hub_url", "ms_hub_url", "om_hub_url", "subset", "split"),
    *("formatting", "ranking", "columns", "tags"),
}
# The spellings of a turn that the data layer reads unaided.
_TAGS = {
    "role_tag": ("from", "role"),
    "content_tag": ("value", "content", "text"),
    "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant", "model", "bot"),
    "system_tag": ("system", "developer"),
    "observation_tag": ("observation", "tool", "function"),
    "function_tag": ("function_call",),
}


def sources(key: str, names: Any, folder: str, stage: str) -> list[dict[str, Any]]:
    """`key` is dataset or eval_dataset, and `names` its value."""
    names = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise InputError(f"{key}: must be names from dataset_info.json, such as identity,alpaca_en_demo.")
    path = Path(folder).expanduser() / "dataset_info.json"
    try:
        info = {name: {"hf_hub_url": name} for name in names} if folder == "ONLINE" else read_json_file(path)
    except ValueError as error:
        raise InputError(f"dataset_dir: {error}. Set it to the folder with dataset_info.json.") from None
    found = []
    for name in names:
        if not (isinstance(info, dict) and isinstance(info.get(name), dict)):
            close = difflib.get_close_matches(name, info if isinstance(info, dict) else [], 1)
            hint = f"Did you mean {close[0]}?" if close else "Add it there."
            raise InputError(f"{key}: {path} does not define {name!r}. {hint}")
        try:
            found.append(_source(info[name], path.parent, stage))
        except ValueError as error:
            raise InputError(f"{key}: {name} in {path}: {error}.") from None
    return found


def _source(entry: dict[str, Any], folder: Path, stage: str) -> dict[str, Any]:
    if unknown := sorted(entry.keys() - _KEYS):
        raise ValueError(f"`{unknown[0]}` is not supported. Remove it")
    if not all(isinstance(entry.get(key, {}), dict) for key in ("columns", "tags")):
        raise ValueError("`columns` and `tags` must be objects")
    for tag, value in entry.get("tags", {}).items():
        if value not in _TAGS.get(tag, ()):
            raise ValueError(f"tags.{tag}: {value!r} is not supported. Write turns as `role` and `content`")
    if bool(entry.get("ranking")) != (stage == "dpo"):
        raise ValueError("`ranking: true` and `stage: dpo` go together. Change the stage, or the dataset")
    if not (
        place := entry.get("hf_hub_url") or (entry.get("file_name") and folder / str(entry["file_name"]))
    ):
        raise ValueError("it has neither a file_name nor an hf_hub_url. Download it, and give its file_name")
    source = {"source": str(place), "columns": _columns(entry, stage)}
    if entry.get("hf_hub_url") or entry.get("split", "train") != "train":
        source["split"] = entry.get("split", "train")
    return source | ({"config": entry["subset"]} if entry.get("subset") else {})


def _columns(entry: dict[str, Any], stage: str) -> dict[str, str]:
    formatting = entry.get("formatting", "alpaca")
    if formatting not in ("alpaca", "sharegpt", "openai"):
        raise ValueError(f"`formatting: {formatting}` is not supported. Use alpaca, sharegpt or openai")
    # An entry with `columns` uses only those that it names.
    named = entry.get("columns") or (_ALPACA if formatting == "alpaca" else {"messages": "conversations"})
    named = {part: column for part, column in named.items() if column}
    if unknown := sorted(named.keys() - _PARTS.keys()):
        raise ValueError(
            f"columns.{unknown[0]} is not supported: only text and images are trained on. Use another dataset"
        )
    if ("kto_tag" in named) != (stage == "kto"):
        raise ValueError("`columns.kto_tag` and `stage: kto` go together. Change the stage, or the dataset")
    if stage != "pt":
        return {_PARTS[part]: column for part, column in named.items()}
    if "prompt" not in named or named.keys() & {"query", "history"}:
        raise ValueError('`stage: pt` needs one column of text. Name it: "columns": {"prompt": "text"}')
    return {"text": named["prompt"]}
