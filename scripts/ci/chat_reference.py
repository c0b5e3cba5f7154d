"""What transformers renders for a chat, in the form that docs/chats.md says a template is given it."""

import json
import re
from copy import deepcopy
from dataclasses import replace
from typing import Any

from ci.chat_rows import REASONING, Chat, Json, Writer

THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
# "part" stands for a list of content whose first part has the type `thinking`.
REASONING_PLACES = [REASONING, "reasoning", "thinking", "thought", "part"]
THINKING = {"enable_thinking": True, "thinking": True}
QUESTION = {"role": "user", "content": "a"}


def split_reasoning(message: Json) -> tuple[str, str]:
    """The reasoning, from its key or from tags, and the rest of the content."""
    content = message["content"]
    if block := THINK_BLOCK.match(content):
        return block[1].strip(), content[block.end() :].strip()
    return message.get(REASONING, "").strip(), content.strip()


def plain_words(value: Any) -> list[str]:
    """The words in `value` that any way to quote or escape it leaves as they are."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [word for item in value for word in plain_words(item)]
    return re.findall("[A-Za-z0-9]+", value) if isinstance(value, str) else []


def texts_of(message: Json, with_reasoning: bool) -> list[str]:
    """What must be found wherever the message is rendered."""
    if message["role"] == "tool":
        return plain_words(re.sub(r"\\(u....|.)", " ", message["content"]))
    reasoning, content = split_reasoning(message)
    calls = plain_words([call["function"] for call in message.get("tool_calls", [])])
    return [text for text in [reasoning if with_reasoning else "", content, *calls] if text]


def tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def with_tools_as_text(chat: Chat) -> Chat:
    messages: list[Json] = []
    trained = []
    for at, message in enumerate(deepcopy(chat.messages)):
        if message["role"] == "tool":
            result = tagged("tool_response", message["content"])
            if chat.messages[at - 1]["role"] == "tool":
                result = f"{messages.pop()['content']}\n{result}"
            messages.append({"role": "user", "content": result})
            continue
        for call in message.pop("tool_calls", []):
            text = tagged("tool_call", json.dumps(call["function"], ensure_ascii=False))
            message["content"] += f"\n{text}" if message["content"] else text
        if at in chat.trained:
            trained.append(len(messages))
        messages.append(message)
    if chat.tools:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in chat.tools)
        messages[0]["content"] = f"{tagged('tools', listed)}\n\n{messages[0]['content']}"
    return Chat(messages, trained, None, chat.arguments)


def number_calls(messages: list[Json]) -> None:
    """Gives ids to the calls that have none, and to their results."""
    number = 0
    waiting: list[str] = []
    for message in messages:
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                number += 1
                call.setdefault("id", f"call{number:05}")
            waiting = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))


class Reference:
    """A tokenizer of transformers, and what its template has a place for."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        """Gives `tokenizer` the template `source`. One that needs tools becomes its `tool_use`."""
        self.tokenizer, self.source = tokenizer, source
        self.knows_tags = "think>" in source
        self.reasoning_place = REASONING
        default, tokenizer.chat_template = tokenizer.chat_template, source
        if default and self.render(Chat([QUESTION], []), 1, prompting=True) is None:
            tokenizer.chat_template = {"default": default, "tool_use": source}
        closing = self.find_reasoning_place()
        self.has_reasoning_place = closing is not None
        self.after_reasoning = closing or "</think>"
        self.moves_tags = self.has_reasoning_place and not self.parses_tags()

        writer = Writer(0)
        tool = writer.tool()
        call = writer.call([tool])
        calling = Chat([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], [], [tool])
        text = self.render(calling, 2, prompting=False) or ""
        self.has_tools = (
            tool["function"]["description"] in text and call["function"]["arguments"]["port"] in text
        )
        calling.messages.append({"role": "tool", "content": "r", "tool_call_id": call["id"]})
        with_ids = self.render(calling, 3, prompting=True)
        del call["id"], calling.messages[2]["tool_call_id"]
        self.needs_ids = self.render(calling, 3, prompting=True) in (None, with_ids)

    def find_reasoning_place(self) -> str | None:
        """Sets where reasoning is put, and returns what the template writes between it and the content."""
        answer = {"role": "assistant", "content": "zq2", REASONING: "zq1"}
        chat = Chat([QUESTION, answer], [], None, THINKING)
        for place in REASONING_PLACES:
            self.reasoning_place = place
            text = self.render(chat, 2, prompting=False) or ""
            found = re.search("zq1(.*)zq2", text, re.DOTALL)
            # A template that does not know such a part may print it with its keys.
            if found and not re.search(r"type\W+thinking", text):
                return found[1].strip()
        self.reasoning_place = REASONING
        return None

    def parses_tags(self) -> bool:
        """Whether reasoning reads the same from tags as from its own place, but for white space."""
        in_key = {"role": "assistant", "content": "zq2", REASONING: "zq1"}
        in_tags = {"role": "assistant", "content": "<think>zq1</think>zq2"}
        chats = [Chat([QUESTION, answer], [], None, THINKING) for answer in (in_key, in_tags)]
        return len({"".join((self.render(chat, 2, prompting=False) or "").split()) for chat in chats}) == 1

    def spelt(self, message: Json) -> Json:
        message = dict(message)
        if reasoning := message.pop(REASONING, None):
            if self.reasoning_place == "part":
                text = {"type": "text", "text": message["content"]}
                message["content"] = [{"type": "thinking", "thinking": reasoning}, text]
            else:
                message[self.reasoning_place] = reasoning
        return message

    def render(self, chat: Chat, count: int, prompting: bool) -> str | None:
        """The first `count` messages. Returns `None` if the template refuses them."""
        messages = [self.spelt(message) for message in chat.messages[:count]]
        options = {"tools": chat.tools, "add_generation_prompt": prompting, "tokenize": False}
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options, **chat.arguments))
        except Exception:  # A template may fail as any Python expression can.
            return None

    def prompt_ids(self, chat: Chat, index: int) -> list[int]:
        messages = [self.spelt(message) for message in chat.messages[:index]]
        options = {"tools": chat.tools, "add_generation_prompt": True}
        return list(self.tokenizer.apply_chat_template(messages, **options, **chat.arguments)["input_ids"])

    def fit(self, given: Chat) -> Chat:
        chat = replace(given, messages=deepcopy(given.messages))
        for message in chat.messages:
            has_block = message["role"] == "assistant" and THINK_BLOCK.match(message["content"])
            if has_block and self.moves_tags:
                message[REASONING], message["content"] = split_reasoning(message)
        if not self.has_tools:
            return with_tools_as_text(chat)
        if self.needs_ids:
            number_calls(chat.messages)
        return chat

    def obstacle(self, chat: Chat) -> str | None:
        """Why the chat cannot be trained as it was written, if there is a reason."""
        for name, value in chat.arguments.items():
            if value and name not in self.source:
                return "an argument is not read"
        if not chat.trained:
            return "it has no answer"
        has_key = any(REASONING in message for message in chat.messages)
        if has_key and not self.has_reasoning_place and not self.knows_tags:
            return "reasoning has no place"
        for index in chat.trained:
            if found := self.obstacle_to(chat, index):
                return found
        return None

    def obstacle_to(self, chat: Chat, index: int) -> str | None:
        prompt = self.render(chat, index, prompting=True)
        finished = self.render(chat, index + 1, prompting=False)
        if prompt is None or finished is None:
            return "the template fails"
        context = [
            text for message in chat.messages[:index] for text in texts_of(message, with_reasoning=False)
        ]
        context += [tool["function"]["name"] for tool in chat.tools or []]
        if not all(text in prompt for text in context):
            return "a prompt lacks something"
        answer = chat.messages[index]
        # A template that has only tags may strip them from history, and the model writes them all the same.
        with_reasoning = self.has_reasoning_place if REASONING in answer else not self.knows_tags
        if not all(text in finished for text in texts_of(answer, with_reasoning)):
            return "an answer lacks something"
        if split_reasoning(answer)[0] and prompt.rstrip().endswith(self.after_reasoning):
            return "the prompt turns reasoning off"
        return None
