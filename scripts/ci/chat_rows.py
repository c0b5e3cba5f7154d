"""Chat rows: seeded random ones, and a reader of their spellings that owes nothing to `peft`'s."""

import json
import random
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

Json = dict[str, Any]
REASONING = "reasoning_content"
ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
FILLERS = ["is it hot?", "très bien!", "a {{ b }}", "one\n\n1. two", "茶 🍵", "x < 3 & y", "12  345"]


@dataclass
class Chat:
    """Messages as transformers takes them, with reasoning under `REASONING`."""

    messages: list[Json]
    trained: list[int]
    tools: list[Json] | None = None
    arguments: Json = field(default_factory=dict)


class Writer:
    """Each text starts with a word that no other has."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.numbers = count(1000)

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def word(self) -> str:
        return f"zq{next(self.numbers)}x"

    def text(self) -> str:
        return f"{self.word()} {self.random.choice(FILLERS)}"

    def tool(self) -> Json:
        properties = {"port": {"type": "string", "description": "Where"}}
        properties["days"] = {"type": "integer", "description": "How long"}
        parameters = {"type": "object", "properties": properties, "required": ["port"]}
        function = {"name": self.word(), "description": self.word(), "parameters": parameters}
        return {"type": "function", "function": function}

    def call(self, tools: list[Json]) -> Json:
        name = self.random.choice(tools)["function"]["name"]
        function = {"name": name, "arguments": {"port": self.word(), "days": 2}}
        return {"id": f"id{next(self.numbers):07}", "type": "function", "function": function}

    def answer(self, content: str, reasoning: str) -> Json:
        """`reasoning` is "key", "tags" or "none"."""
        message = {"role": "assistant", "content": content}
        if reasoning == "key" and self.chance(0.8):
            message[REASONING] = self.text()
        if reasoning == "tags" and self.chance(0.8):
            message["content"] = f"<think>\n{self.text()}\n</think>\n\n{content}"
        return message

    def reply(self, tools: list[Json], reasoning: str) -> list[Json]:
        """An answer, perhaps after calls and their results."""
        messages = []
        while tools and self.chance(0.55):
            calls = [self.call(tools) for _ in range(1 + self.chance(0.3))]
            content = self.text() if self.chance(0.2) else ""
            messages.append(self.answer(content, reasoning) | {"tool_calls": calls})
            messages += [{"role": "tool", "content": self.word(), "tool_call_id": one["id"]} for one in calls]
        return [*messages, self.answer(self.text(), reasoning)]

    def row(self, is_pair: bool) -> Json:
        reasoning = self.random.choice(["none", "none", "key", "tags"])
        tools = [self.tool() for _ in range(self.random.choice([0, 0, 0, 1, 2]))]
        row: Json = {"tools": tools} if tools else {}
        if self.chance(0.25):
            arguments = [{"enable_thinking": False}, {"enable_thinking": True}, {"reasoning_effort": "low"}]
            row["chat_template_kwargs"] = self.random.choice(arguments)
        messages: list[Json] = [{"role": "system", "content": self.text()}] if self.chance(0.35) else []
        for _ in range(self.random.randrange(3)):
            messages += [{"role": "user", "content": self.text()}, *self.reply(tools, reasoning)]
            if not is_pair and self.chance(0.25):
                messages[-1]["weight"] = 0
        messages.append({"role": "user", "content": self.text()})
        if is_pair:
            sides = {side: self.reply(tools, reasoning) for side in ("chosen", "rejected")}
            return {"prompt": messages} | sides | row
        return {"messages": messages + self.reply(tools, reasoning)} | row


def random_rows(seed: int, chats: int) -> list[Json]:
    """Chats, and a third as many pairs."""
    writer = Writer(seed)
    return [writer.row(is_pair=at >= chats) for at in range(chats + chats // 3)]


def file_rows(path: Path) -> list[Json]:
    text = path.read_text()
    if text.lstrip().startswith("["):
        return list(json.loads(text))
    return [json.loads(line) for line in text.split("\n") if line.strip()]


def parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def read_call(call: Json) -> Json:
    function = call.get("function", call)
    named = {"id": call["id"]} if "id" in call else {}
    function = {"name": function["name"], "arguments": parsed(function["arguments"])}
    return named | {"type": "function", "function": function}


def read_message(given: Json) -> Json:
    role = given.get("role") or given["from"]
    content = given.get("content", given.get("value")) or ""
    reasoning = given.get(REASONING) or given.get("thinking") or ""
    calls = list(given.get("tool_calls") or [])
    if role == "function_call":
        listed = parsed(content)
        calls += listed if isinstance(listed, list) else [listed]
        content = ""
    if isinstance(content, list):
        parts = [(part["type"], part.get("text", part.get("value"))) for part in content]
        content = "".join(text for kind, text in parts if kind == "text")
        reasoning += "".join(text for kind, text in parts if kind == "reasoning")
        calls += [parsed(text) for kind, text in parts if kind == "tool_call"]
    message = {"role": ROLES.get(role, role), "content": content}
    more = {REASONING: reasoning, "tool_calls": [read_call(call) for call in calls]}
    more |= {key: given.get(key) for key in ("tool_call_id", "name")}
    return message | {key: value for key, value in more.items() if value}


def is_trained(given: Json) -> bool:
    marks = [given.get(key, 1) for key in ("weight", "loss", "loss_weight")]
    return read_message(given)["role"] == "assistant" and all(marks)


def read_chat(row: Json, context: list[Json], own: list[Json]) -> Chat:
    if row.get("system"):
        context = [{"role": "system", "content": row["system"]}, *context]
    listed = parsed(row.get("tools") or [])
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed]
    return Chat(
        messages=[read_message(message) for message in context + own],
        trained=[len(context) + at for at, message in enumerate(own) if is_trained(message)],
        tools=tools or None,
        arguments=row.get("chat_template_kwargs", {}),
    )


def read_row(row: Json) -> dict[str, Chat]:
    """A pair's chats by their sides, or one chat under "". A row that is no chat has none."""
    messages = row.get("messages") or row.get("conversations") or row.get("prompt")
    if not isinstance(messages, list):
        return {}
    if "chosen" not in row:
        return {"": read_chat(row, [], messages)}
    sides = {side: row[side] for side in ("chosen", "rejected")}
    return {
        side: read_chat(row, messages, own if isinstance(own, list) else [own]) for side, own in sides.items()
    }
