"""Loads a model's tokenizer, and gives it the chat template that training and every export will use."""

import json
import re
from pathlib import Path
from typing import Any

from nbfinetune.data.rows import Notes
from nbfinetune.errors import InputError
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.freeze import TEMPLATE_NAMES
from nbfinetune.runs.files import read_json

_TEMPLATES = Path(__file__).parent / "templates"
_OURS = ("messages", "tools", "add_generation_prompt")


def load_tokenizer(recipe: Recipe, model_dir: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=recipe.trust_remote_code)
    except (OSError, ValueError, TypeError, ImportError, KeyError) as error:
        raise InputError(f"The tokenizer of {recipe.model} did not load: {error}") from None
    if not tokenizer("Some words", add_special_tokens=False)["input_ids"] or len(tokenizer) < 16:
        raise InputError(f"{recipe.model} has no tokenizer files. Save its tokenizer into the same folder.")
    # A model that sees may have its template only in its processor's file.
    tokenizer.chat_template = tokenizer.chat_template or (
        read_json(model_dir / "chat_template.json") or {}
    ).get("chat_template")
    tokenizer.given_size = len(tokenizer)  # for `own_tokens`
    _add_special_tokens(recipe, tokenizer)
    known = range(vocabulary_size(model_dir, tokenizer))
    if tokenizer.pad_token_id not in known and not recipe.special_tokens.pad_token:
        # Harmless: the loss mask comes from where a token stands, never from which token it is.
        usable = (tokenizer.eos_token_id, tokenizer.unk_token_id, 0)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(next(n for n in usable if n in known))
    return tokenizer


def _add_special_tokens(recipe: Recipe, tokenizer: Any) -> None:
    """Decoding hides what is marked as special. That suits a template's tokens, and not an answer's tags."""
    from tokenizers import AddedToken

    roles = recipe.special_tokens.model_dump(exclude_none=True)
    if listed := roles.pop("additional_special_tokens"):
        template, known = str(_template_text(recipe, tokenizer)), tokenizer.get_added_vocab()
        tokenizer.add_tokens(
            [
                AddedToken(text, special=text in template, normalized=False)
                for text in listed
                if text not in known
            ]
        )
    if roles:
        tokenizer.add_special_tokens(roles)


def own_tokens(recipe: Recipe, tokenizer: Any) -> list[int]:
    """The ids of the recipe's special tokens: all that it lists, and those with a role that are new."""
    roles = recipe.special_tokens.model_dump(exclude_none=True)
    listed = tokenizer.convert_tokens_to_ids(roles.pop("additional_special_tokens"))
    return sorted(
        {
            *listed,
            *(n for n in tokenizer.convert_tokens_to_ids([*roles.values()]) if n >= tokenizer.given_size),
        }
    )


def vocabulary_size(model_dir: Path, tokenizer: Any) -> int:
    config = read_json(model_dir / "config.json") or {}
    return (config.get("text_config") or {}).get("vocab_size") or config.get("vocab_size") or len(tokenizer)


def known_stops(model_dir: Path, tokenizer: Any) -> set[str]:
    """The tokens at which the model already stops."""
    ids = (read_json(model_dir / "generation_config.json") or {}).get("eos_token_id")
    ids = [tokenizer.eos_token_id, *(ids if isinstance(ids, list) else [ids])]
    return {token.content for number, token in tokenizer.added_tokens_decoder.items() if number in ids}


def frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer itself puts before and after a text."""
    bare, framed = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    start = next((n for n in range(len(framed)) if framed[n : n + len(bare)] == bare), 0)
    return framed[:start], framed[start + len(bare) :]


def _template_text(recipe: Recipe, tokenizer: Any) -> Any:
    if not (name := recipe.chat_template):
        return tokenizer.chat_template
    try:
        return (_TEMPLATES / f"{name}.jinja" if name in TEMPLATE_NAMES else Path(name)).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"chat_template: cannot read {name}: {error}.") from None


def _fitted(text: str, tokenizer: Any, notes: Notes) -> str:
    """One of our own templates, with this tokenizer's BOS and EOS."""
    if tokenizer.eos_token is None:
        raise InputError("This tokenizer has no EOS token to end an answer with. Is it a text generator's?")
    opening = "bos_token" if frame(tokenizer)[0] == [tokenizer.bos_token_id] else '""'
    text = text.replace("{{- opening }}", f"{{{{- {opening} }}}}")
    if "<|im_end|>" in text and "<|im_end|>" not in tokenizer.get_added_vocab():
        notes.say(f"The tokenizer lacks <|im_end|>, so turns end with its own {tokenizer.eos_token}.")
        text = text.replace('"<|im_end|>\\n"', 'eos_token + "\\n"')
    return text


def _with_defaults(template: str, variables: dict[str, Any]) -> str:
    """Writes the variables into the template, so that whoever serves the model need not know of them."""
    lines = []
    for name, value in variables.items():
        if name in _OURS or not (name.isidentifier() and re.search(rf"\b{name}\b", template)):
            raise InputError(
                f"chat_template_kwargs: the template has no variable `{name}` to set. Remove it."
            )
        literal = json.dumps(value) if isinstance(value, bool) else repr(value)
        lines.append(f"{{%- if {name} is not defined %}}{{%- set {name} = {literal} %}}{{%- endif %}}\n")
    return "".join(lines) + template


def set_template(tokenizer: Any, recipe: Recipe, notes: Notes) -> None:
    template = _template_text(recipe, tokenizer)
    if recipe.chat_template in TEMPLATE_NAMES:
        template = _fitted(template, tokenizer, notes)
    variables = recipe.chat_template_kwargs
    if isinstance(template, dict):  # one for plain turns and one for tools; Transformers picks
        template = {name: _with_defaults(text, variables) for name, text in template.items()}
    elif template:
        template = _with_defaults(template, variables)
    tokenizer.chat_template = template
