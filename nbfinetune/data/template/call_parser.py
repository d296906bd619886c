"""Makes sure that the tool calls which a model writes can be read back."""

import re
from typing import Any

from nbfinetune.data.formats.messages import Call, Turn
from nbfinetune.data.template.marks import mark
from nbfinetune.data.template.probe import TemplateProbe
from nbfinetune.errors import InputError


def add_call_parser(probe: TemplateProbe, tools: list[dict[str, Any]]) -> None:
    """Gives the tokenizer TRL's `response_template` for its chat template, if it has none of its own.

    JSON between tags, as `chatml` and Qwen 3 write it, needs none: inference/turns.py reads that.
    """
    if getattr(probe.tokenizer, "response_template", None):
        return
    turns = [Turn("user", mark(0)), Turn("assistant", "", calls=[Call("look_up", {"key": mark(1)})])]
    written = probe.render([turns], tools)[0].rpartition(mark(0))[2]
    if re.search(r'<tool_call>\s*\{"name": "look_up", "arguments": \{', written):
        return
    from trl.chat_template_utils import add_response_schema

    try:
        add_response_schema(probe.tokenizer)
    except ValueError:
        raise InputError(
            "tools: there is no parser for the tool calls of this model's chat template. "
            "Add `chat_template: chatml`, or give its tokenizer a `response_template`."
        ) from None
