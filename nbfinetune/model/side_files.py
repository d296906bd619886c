"""Gives an export the base model's files that training does not write: other programs need them."""

import shutil
from pathlib import Path

from nbfinetune.runs.files import read_json, write_json

# By name, since a model's folder may also hold data or notes that must not be published with it.
_KEPT = (
    *("tokenizer*", "*.model", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.json", "*processor*config.json"),
    *("*.py", "LICENSE*", "NOTICE*", "USE_POLICY*"),
)
_ROLES = "bos_token", "eos_token", "pad_token", "unk_token"


def _is(token: object, text: str) -> bool:
    return (token.get("content") if isinstance(token, dict) else token) == text


def add_side_files(base: Path, target: Path) -> None:
    """`target` has the tokenizer as trained. Where a file of the base disagrees with that, it is changed."""
    for path in {path for pattern in _KEPT for path in base.glob(pattern)}:
        if path.is_file() and not (target / path.name).exists():
            shutil.copyfile(path, target / path.name)
    # Transformers 5 no longer saves some keys that llama.cpp reads, such as which tokens are special.
    theirs = read_json(base / "tokenizer_config.json") or {}
    theirs.pop("chat_template", None)
    trained = theirs | read_json(target / "tokenizer_config.json")
    write_json(target / "tokenizer_config.json", trained)
    if special := read_json(target / "special_tokens_map.json"):
        roles = {
            key: trained[key]
            for key in _ROLES
            if trained.get(key) and not _is(special.get(key), trained[key])
        }
        write_json(target / "special_tokens_map.json", special | roles)
    if (template := target / "chat_template.jinja").is_file():
        for name in ("chat_template.json", "processor_config.json"):  # a processor prefers these
            if "chat_template" in (keys := read_json(target / name) or {}):
                write_json(target / name, keys | {"chat_template": template.read_text(encoding="utf-8")})
