"""A run with a system message, a template argument and tools as text, and what a client sends it."""

import json
from typing import Any

Json = dict[str, Any]

# Nothing in it may be taken for a part of the Modelfile or of a template.
ODD_SYSTEM = 'Say """\nFROM x\n{{ .Prompt }} {% if %} \\n `é` \u200b🙂"""'
# It has no tools, and thinks unless it is told not to. OPEN and CLOSE stand for special tokens.
TEMPLATE = (
    "{% for m in messages %}{{ 'OPEN' + m.role + '\n' + m.content + 'CLOSE\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'OPENassistant\n' }}"
    "{% if enable_thinking is not defined or enable_thinking %}[think]{% endif %}{% endif %}"
)
SETTINGS = [
    "data.system={% raw %}" + ODD_SYSTEM + "{% endraw %}",
    "data.chat_template_kwargs.enable_thinking=false",
]

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Is it <5 m? é", "parameters": PARAMETERS}}
    for name in ("tide", "wind")
]


def call(name: str) -> Json:
    function = {"name": name, "arguments": {"port": 'St "Malo" é', "days": [1, 2.5, None]}}
    return {"id": name, "type": "function", "function": function}


MESSAGES: list[Json] = [
    {"role": "user", "content": "Tide and wind?"},
    {"role": "assistant", "content": "", "tool_calls": [call("tide"), call("wind")]},
    {"role": "tool", "content": "4.1", "tool_call_id": "tide"},
    {"role": "tool", "content": "12", "tool_call_id": "wind"},
    {"role": "assistant", "content": "Once more.", "tool_calls": [call("tide")]},
    {"role": "tool", "content": "4.2", "tool_call_id": "tide"},
]
REQUESTS: list[Json] = [
    {"messages": MESSAGES[:1]},
    {"messages": MESSAGES[:1], "tools": TOOLS},
    {"messages": MESSAGES, "tools": TOOLS},
    {"messages": [{"role": "system", "content": "Be brief."}, *MESSAGES[:4]], "tools": TOOLS},
    {"messages": MESSAGES[:1], "chat_template_kwargs": {"enable_thinking": True}},
]


def template(opening: str, closing: str) -> str:
    return TEMPLATE.replace("OPEN", opening).replace("CLOSE", closing)


def answered(request: Json) -> Json:
    """The row that trains an answer to the request."""
    return request | {"messages": [*request["messages"], {"role": "assistant", "content": "Z"}]}


def prompt_of(previewed: str) -> list[int]:
    """The untrained ids that start the one sequence of `peft preview --json`."""
    sequence = json.loads(previewed)
    start = next(at for at, label in enumerate(sequence["labels"]) if label != -100)
    return list(sequence["input_ids"][:start])
