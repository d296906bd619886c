"""Small chat templates, each with an oddity that published templates have."""

MARKERS = ["<|open|>", "<|shut|>", "<|done|>", "<|call|>", "<|ask|>", "<|reply|>"]
BOS, EOS = "<|bos|>", "<|eos|>"

_PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
_EACH = "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|shut|>\n{% endfor %}"
_ALTERNATE = (
    "{% for m in messages if m.role != 'system' %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Take turns') }}{% endif %}{% endfor %}"
)
_TOOLS = "{% for tool in tools or [] %}<|open|>tool list\n{{ tool | tojson }}<|shut|>\n{% endfor %}"


def _with_calls(call, tools=_TOOLS):
    return (
        tools + "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content or '' }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}<|shut|>\n{% endfor %}" + _PROMPT
    )


TEMPLATES = {
    "simple": _EACH + _PROMPT,
    "dated": "{{ bos_token }}It is {{ strftime_now('%Y') }}. "
    + _EACH.replace("content", "content | trim")
    + _PROMPT,
    "default_system": "{% if messages[0].role != 'system' %}<|open|>system\nBe kind.<|shut|>\n{% endif %}"
    + _EACH
    + _PROMPT,
    "no_system": "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}"
    + _ALTERNATE
    + _EACH
    + _PROMPT,
    "forgets_system": _EACH.replace("in messages", "in messages if m.role != 'system'") + _PROMPT,
    "eos_at_the_end": _EACH
    + "{% if add_generation_prompt %}<|open|>assistant\n{% else %}{{ eos_token }}{% endif %}",
    "no_generation_prompt": _EACH,
    "brackets": "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}<|ask|>{{ m.content }}<|reply|>{% endif %}{% endfor %}",
    "two_endings": "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}"
    "{{ '<|done|>' if loop.last and m.role == 'assistant' else '<|shut|>' }}{% endfor %}" + _PROMPT,
    "thinks_last": "{% for m in messages %}<|open|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content or '' }}</think>{% endif %}{{ m.content }}<|shut|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
    "cuts_thoughts": _EACH.replace("m.content", "m.content.split('</think>') | last")
    + "{% if add_generation_prompt %}<|open|>assistant\n<think>{% endif %}",
    "no_ending": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}",
    "object_arguments": _with_calls("{{ c.function.name }}({{ c.function.arguments | tojson }})"),
    "text_arguments": _with_calls("{{ c.function.name + '(' + c.function.arguments + ')' }}"),
    "fussy_tools": _with_calls(
        "{% if c.id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
        "{{ c.function.name }}({{ c.function.arguments | tojson }})",
        "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}",
    ),
    "first_call_only": _with_calls(
        "{% if loop.first %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endif %}"
    ),
    "no_tool_list": _with_calls("{{ c.function.name }}({{ c.function.arguments | tojson }})", ""),
    "names_the_result": _TOOLS
    + "{% for m in messages %}<|open|>{{ m.name or m.role }}\n{% if m.tool_calls %}"
    "{{ m.tool_calls[0].function | tojson }}<|call|>{% else %}{{ m.content }}<|shut|>{% endif %}{% endfor %}"
    + _PROMPT,
}
