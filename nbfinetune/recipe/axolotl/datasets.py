"""From the items of Axolotl's `datasets:` to our sources."""

from pathlib import Path
from typing import Any

_PLACE = {"path", "type", "split", "name", "revision", "data_files", "ds_type"}
# By the item's `type`: which of its keys names the column of each part, and that key's default.
_FIELDS: dict[tuple[str | None, str | None], dict[str, tuple[str, str | None]]] = {
    (None, None): {},  # already tokenised
    (None, "alpaca"): {},
    (None, "chat_template"): {"messages": ("field_messages", "messages"), "tools": ("field_tools", None)},
    (None, "completion"): {"text": ("field", "text")},
    ("prefer", "chat_template.default"): {
        "messages": ("field_messages", "messages"),
        "chosen": ("field_chosen", "chosen"),
        "rejected": ("field_rejected", "rejected"),
    },
    ("prefer", "chat_template.argilla_chat"): {
        "chosen": ("field_chosen", "chosen"),
        "rejected": ("field_rejected", "rejected"),
    },
}
# The spellings of a turn that the data layer reads unaided.
_TURN = {"role": ("role", "from"), "content": ("content", "value", "text")}
_ROLES = {
    "user": {"user", "human"},
    "assistant": {"assistant", "gpt", "model", "bot"},
    "system": {"system", "developer"},
    "tool": {"tool", "observation", "function"},
}
_ONLY: dict[str, tuple[Any, ...]] = {
    "message_field_role": _TURN["role"],
    "message_field_content": _TURN["content"],
    "roles_to_train": (["assistant"],),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "chat_template": ("tokenizer_default",),
}


def refusals(key: str, items: Any, task: str | None) -> list[str]:
    """`key` is datasets or test_datasets, and `task` is None unless the recipe has `rl`."""
    if not (
        isinstance(items, list)
        and items
        and all(isinstance(item, dict) and item.get("path") for item in items)
    ):
        return [f"{key}: must be a list of items that each have a `path` and a `type`."]
    return [f"{key}[{n}].{cause}" for n, item in enumerate(items) for cause in _refused(item, task)]


def _refused(item: dict[str, Any], task: str | None) -> list[str]:
    if not isinstance(kind := item.get("type"), str | None) or (task, kind) not in _FIELDS:
        known = ", ".join(name for own, name in _FIELDS if own == task and name)
        shown = kind if isinstance(kind, str) else "this kind"
        return [f"type: {shown} is not supported. Use {known}; or give nbfinetune's `data:` with `columns`."]
    found, fields = [], {field for field, _ in _FIELDS[task, kind].values()}
    for key, value in item.items():
        if not value or key in _PLACE or key in fields or value in _ONLY.get(key, ()):
            continue
        if key == "message_property_mappings" and isinstance(value, dict):
            is_known = all(theirs in _TURN.get(ours, (ours,)) for ours, theirs in value.items())
        elif key == "roles" and isinstance(value, dict):
            is_known = all(
                isinstance(v, list) and {*map(str, v)} <= _ROLES.get(k, set()) for k, v in value.items()
            )
        else:
            is_known = False
        if not is_known:
            found.append(f"{key}: not supported as it is. Remove it, or change the data to match.")
    if item.get("data_files") and not (
        item["path"] in ("json", "csv", "parquet") or Path(item["path"]).is_dir()
    ):
        found.append(
            "data_files: single files of a Hub dataset are not supported. Download them, and give their path."
        )
    return found


def sources(items: list[dict[str, Any]], task: str | None) -> list[dict[str, Any]]:
    found = []
    for item in items:
        fields = _FIELDS[task, item.get("type")]
        source: dict[str, Any] = {
            "columns": {
                part: name for part, (key, usual) in fields.items() if (name := item.get(key) or usual)
            }
        }
        if item.get("type") == "alpaca":  # its `input` is optional, so the format is left to be recognised
            source = {"ignore": ["text"]}
        source |= {
            ours: item[key]
            for key, ours in (("split", "split"), ("name", "config"), ("revision", "revision"))
            if item.get(key)
        }
        files = item.get("data_files") or []
        folder = Path(item["path"]) if Path(item["path"]).is_dir() else Path()
        paths = [str(folder / name) for name in ([files] if isinstance(files, str) else files)] or [
            item["path"]
        ]
        if source.get("split") == "train" and Path(paths[0]).is_file():
            del source["split"]  # to Axolotl, all of a file
        found += [{"source": path, **source} for path in paths]
    return found
