"""Ollama's Modelfile. Ollama's templates are Go's, so one is derived from what the model's own writes."""

import json
import re
from typing import Any

from nbfinetune.data.template.tokenizer import frame
from nbfinetune.model.result import Result
from nbfinetune.model.scoring import tokenizer_of
from nbfinetune.progress import progress

_MARK = "NBFINETUNEMARK"


def modelfile(result: Result, gguf_name: str) -> str:
    tokenizer = tokenizer_of(result)
    lines = [f"FROM ./{gguf_name}"]
    if template := go_template(tokenizer) if result.chats else "{{ .Prompt }}":
        lines.append(f'TEMPLATE """{template}"""')
    else:
        progress("The chat template has no Go form that we can derive. Check the one that Ollama picks.")
    lines += [f"PARAMETER stop {_quoted(tokenizer.decode([stop]))}" for stop in result.stops]
    # Greedy, as in the notebook. Ollama would otherwise sample, and punish repeats.
    return "\n".join([*lines, "PARAMETER temperature 0", "PARAMETER repeat_penalty 1", ""])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _between(tokenizer: Any, *roles: str) -> list[str] | None:
    """What the template writes before, between and after the turns."""
    messages = [{"role": role, "content": f"{_MARK}{number}"} for number, role in enumerate(roles)]
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception:  # a template may refuse a role in any way that it likes
        return None
    if frame(tokenizer)[0] == [tokenizer.bos_token_id]:
        text = text.removeprefix(tokenizer.bos_token)  # Ollama adds it
    pieces = re.split(rf"{_MARK}\d", text)
    return pieces if len(pieces) == len(roles) + 1 else None


def go_template(tokenizer: Any) -> str | None:
    """For a system prompt, and then user and assistant in turn. It has no tools."""
    if not (turns := _between(tokenizer, "user", "assistant", "user")):
        return None
    opening, to_answer, after_answer, prompt = (f"{{{{ {_quoted(piece)} }}}}" for piece in turns)
    if system := _between(tokenizer, "system", "user"):
        before, after = (f"{{{{ {_quoted(piece)} }}}}" for piece in system[:2])
    else:
        before, after = opening, '{{ "\\n\\n" }}'  # as in training, it opens the user's turn
    return (
        f"{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{opening}{{{{ end }}}}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        f"{to_answer}{{{{ .Content }}}}{after_answer}{{{{ end }}}}{{{{ end }}}}{prompt}"
    )
