"""Small chat templates, each with one trait of real ones, and conversations to render with them.

Every template marks its trained text with generation tags, so that transformers can say where that text is.
All but the last case are stored without the tags, as most real templates come.
"""

import re
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    name: str
    tagged: str
    messages: list[Json]
    tools: list[Json] | None = None
    keep_tags: bool = False

    @property
    def template(self) -> str:
        return self.tagged if self.keep_tags else re.sub(r" *\{%- (end)?generation %\}\n", "", self.tagged)


def rounds(*texts: str) -> list[Json]:
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


MODEL_TEMPLATE = r"""{{ bos_token }}
{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
"""

PROMPT = r"""{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
"""

DEFAULT_SYSTEM = r"""{%- if messages[0]['role'] != 'system' %}
    {{- '<|im_start|>system\nYou are a barista.<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\n' }}
    {%- if message['role'] == 'assistant' %}
        {%- generation %}
        {{- message['content'] + '<|im_end|>' }}
        {%- endgeneration %}
    {%- else %}
        {{- message['content'] + '<|im_end|>' }}
    {%- endif %}
    {{- '\n' }}
{%- endfor %}
"""

INST = r"""{{- bos_token }}
{%- for message in messages %}
    {%- if (message['role'] == 'user') != (loop.index0 % 2 == 0) %}
        {{- raise_exception('Roles must take turns, starting with the user') }}
    {%- elif message['role'] == 'user' %}
        {{- '[INST] ' + message['content'] | trim + ' [/INST]' }}
    {%- else %}
        {%- generation %}
        {{- ' ' + message['content'] | trim + eos_token }}
        {%- endgeneration %}
    {%- endif %}
{%- endfor %}
"""

THINK = r"""{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.role == 'assistant' %}
        {%- set parts = message.content.split('</think>') %}
        {%- set thought = parts[0].split('<think>')[-1].strip('\n') if parts | length > 1 else '' %}
        {%- generation %}
        {%- if loop.last %}
            {{- '<think>\n' + thought + '\n</think>\n\n' }}
        {%- endif %}
        {{- parts[-1].lstrip('\n') + '<|im_end|>' }}
        {%- endgeneration %}
    {%- else %}
        {{- message.content + '<|im_end|>' }}
    {%- endif %}
    {{- '\n' }}
{%- endfor %}
"""

EOS_UNLESS_PROMPTING = r"""{%- for message in messages %}
    {%- if message['role'] == 'assistant' %}
        {{- '<|assistant|>\n' }}
        {%- generation %}
        {{- message['content'] + '<|im_end|>' }}
        {%- endgeneration %}
        {{- '\n' }}
    {%- else %}
        {{- '<|' + message['role'] + '|>\n' + message['content'] + '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{{- '<|assistant|>\n' if add_generation_prompt else eos_token }}
"""

TOOL_CALLS = r"""{%- if tools %}
    {{- '<|im_start|>system\nTools:' }}
    {%- for tool in tools %}
        {{- '\n' }}{{ tool | tojson(indent=2) }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.role == 'assistant' %}
        {%- generation %}
        {{- message.content }}
        {%- if message.tool_calls is defined %}
            {%- for call in message.tool_calls %}
                {{- '<call>' }}{{ call.function | tojson }}{{ '</call>' }}
            {%- endfor %}
        {%- endif %}
        {{- '<|im_end|>' }}
        {%- endgeneration %}
    {%- else %}
        {{- message.content + '<|im_end|>' }}
    {%- endif %}
    {{- '\n' }}
{%- endfor %}
"""

# Its first lines lean on trim_blocks and lstrip_blocks instead of `-`.
PYTHONISMS = r"""{% set state = namespace(round=0, system=none) %}
{% if messages[0].role.startswith('sys') %}
    {% set state.system = messages[0].content.strip().rstrip('.') %}
    {% set messages = messages[1:] %}
{% endif %}
{{ bos_token }}{{ state.system }} ({{ state.system is not none }}, {{ none }})
{% for message in messages[::-1][::-1] %}
    {%- if not message.content %}
        {%- continue %}
    {%- elif message.role == 'user' %}
        {%- set state.round = state.round + 1 %}
        {{- '<|im_start|>' ~ message.role.upper() ~ ' ' ~ state.round ~ '\n' }}
        {{- message.content.replace('?', '!').split() | join(' ') }}{{ '<|im_end|>\n' }}
    {%- else %}
        {{- '<|im_start|>assistant\n' }}
        {%- generation %}
        {{- message.content.strip() + '<|im_end|>' }}
        {%- endgeneration %}
        {{- '\n' }}
    {%- endif %}
{%- endfor %}
"""

PLAIN = rounds("Is the tea hot?", "Yes, it is.", "And the lemonade?", "No, that is cold.")
PADDED = rounds(" Is the  tea hot?\n", "  Yes, it is. ", "And the lemonade? ", "\nNo, that is cold.\n")
THOUGHTFUL = rounds(
    "Two teas at 3 each?",
    "<think>\n2 * 3\n</think>\n\nThat is 6.",
    "And one more?",
    "<think>\n6 + 3\n</think>\n\nThat is 9.",
)
# Keys out of order, and characters that an HTML-safe or ASCII-only `tojson` would escape.
ORDER_TOOL: Json = {
    "type": "function",
    "function": {
        "name": "order",
        "description": "Order <one> café's drink & pay",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}
ORDER_ARGUMENTS: Json = {"item": 'crème "抹茶"', "shots": [1, 2.5], "hot": True, "note": None}
ORDERING: list[Json] = [
    {"role": "user", "content": "Un thé, s'il vous plaît ☕"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "order", "arguments": ORDER_ARGUMENTS}}],
    },
    {"role": "tool", "content": "prêt"},
    {"role": "assistant", "content": "Voilà, c'est prêt."},
    *rounds("Merci !", "Bonne journée."),
]

CHATS = [
    Chat("default-system", DEFAULT_SYSTEM + PROMPT, PLAIN),
    Chat("inst", INST, PADDED),
    Chat("think-last-turn", THINK + PROMPT, THOUGHTFUL),
    Chat("think-empty", THINK + PROMPT, PLAIN),
    Chat("eos-unless-prompting", EOS_UNLESS_PROMPTING, PLAIN),
    Chat("tools", TOOL_CALLS + PROMPT, ORDERING, [ORDER_TOOL]),
    Chat(
        "generation-tags",
        PYTHONISMS + PROMPT,
        [{"role": "system", "content": " Be brief. "}, *PADDED],
        keep_tags=True,
    ),
]
