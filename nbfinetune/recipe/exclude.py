"""How a recipe names rows: `FILE:LINE`, or `FILE:LINE#HASH` as in the `id` column of `run.rows`."""

import re
from collections.abc import Mapping
from typing import Any

ROW_ID = re.compile(r"(?:(?P<file>.+):)?(?P<line>\d+)(?:#(?P<hash>[0-9a-f]{12}))?", re.DOTALL)
_LISTED = re.compile(r"(\s*\d+|.+?:\d+(?:#\w+)?|.+)(?:,|$)", re.DOTALL)  # a file's name may have a comma


def row_ids(given: Any) -> list[str]:
    """From a DataFrame, one of its rows or columns, a list, or one text with commas."""
    if isinstance(given, str):
        given = [part.strip() for part in _LISTED.findall(given.strip())]
    elif hasattr(given, "itertuples"):
        given = given.to_dict("records")
    elif hasattr(given, "to_dict") and "line" in given:
        given = [given.to_dict()]
    elif hasattr(given, "tolist"):
        given = given.tolist()
    items = given if isinstance(given, list | tuple | set | range) else [] if given is None else [given]
    return list(dict.fromkeys(map(_row_id, items)))


def _row_id(item: Any) -> str:
    if isinstance(item, Mapping) and "line" in item:
        is_ours = "#" in str(item.get("id")) and ROW_ID.fullmatch(str(item["id"]))
        item = item["id"] if is_ours else f"{item['file']}:{item['line']}" if "file" in item else item["line"]
    if not ROW_ID.fullmatch(text := str(item)):
        raise ValueError(
            f"{text[:60]!r} does not name a row. Give rows of run.suspects(), or FILE:LINE as in a.jsonl:12"
        )
    return text
