"""Carries a change that was made to one copy of a recipe's keys over to another."""

from typing import Any

from nbfinetune.secrets import MASK, masked

_ABSENT: Any = object()


def with_edits(now: Any, before: Any, edited: Any) -> Any:
    """`now`, changed wherever `edited` differs from `before`."""
    if edited == before:
        return now
    sections: list[Any] = [{} if value is _ABSENT else value for value in (now, before, edited)]
    if not all(type(section) is dict for section in sections):
        return edited
    merged = {key: with_edits(*(s.get(key, _ABSENT) for s in sections)) for key in sections[2] | sections[0]}
    kept = {key: value for key, value in merged.items() if value is not _ABSENT}
    return kept if kept or edited is not _ABSENT else _ABSENT


def without_secrets(keys: dict[str, Any]) -> dict[str, Any]:
    """As a notebook may save them. Of a sweep that is not yet valid, any part could be a secret."""
    sweep = keys.get("sweep")
    unreadable = type(sweep) is not dict and "compute" in str(sweep)
    return masked(keys, in_cell=True) | ({"sweep": MASK} if unreadable else {})


def with_secrets(keys: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    """The reverse, for keys that were made from `whole` and may have been edited since."""
    return with_edits(whole, without_secrets(whole), keys)
