"""Compares `peft preview` with transformers' `apply_chat_template`, for each given Jinja file.

The model's tokenizer gets each template's own markers as special tokens, so that no other model is needed.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer

Row = dict[str, Any]
FUNCTION = {"name": "order", "description": "Orders tea", "parameters": {"type": "object", "properties": {}}}
CALL = {"type": "function", "function": {"name": "order", "arguments": {"cups": 2, "kind": "thé"}}}


def rows(with_tools: bool) -> list[Row]:
    """Each turn of the assistant has an `!`, or the tool's name; no other turn has an `!`."""
    texts = ["Is it hot?", "Yes, très!", "And {{ now }}?\n", "No!\n\n- It cooled", "Why?", "Time!"]
    turns = [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(texts)]
    system = {"role": "system", "content": "Be brief."}
    calling = [
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "Done?"},
    ]
    tools = {
        "messages": [turns[0], *calling, turns[1]],
        "tools": [{"type": "function", "function": FUNCTION}],
    }
    chats: list[Row] = [{"messages": messages} for messages in (turns[:2], turns, [system, *turns])]
    return chats + [tools] * with_tools


def faults(template: Path, model: str, peft: str, folder: Path) -> list[str]:
    source = template.read_text()
    tokenizer = AutoTokenizer.from_pretrained(model, chat_template=source)
    markers = sorted(set(re.findall(r"<\|\w+\|>|<(?:start|end)_of_turn>", source)))
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.save_pretrained(folder)
    AutoConfig.from_pretrained(model, vocab_size=len(tokenizer)).save_pretrained(folder)
    (folder / "lora.toml").write_text('model.name_or_path = "."\ndata.train = "row.json"\n')
    found = []
    for row in rows("tool_calls" in source):
        (folder / "row.json").write_text(json.dumps(row))
        command = [peft, "preview", "--adapter", "lora.toml", "--json"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        try:
            want = tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"))["input_ids"]
        except TemplateError:
            found += [] if done.returncode == 2 else ["it takes a chat that transformers refuses"]
            continue
        got = json.loads(done.stdout or "{}")
        if got.get("input_ids") != want:
            found.append(f"other tokens for {row}: {done.stderr}")
            continue
        runs = [
            list(run) for is_trained, run in groupby(got["labels"], lambda label: label >= 0) if is_trained
        ]
        answers = [turn["content"] or "order" for turn in row["messages"] if turn["role"] == "assistant"]
        texts = [tokenizer.decode(run) for run in runs]
        are_answers = len(texts) == len(answers) and all(map(str.__contains__, texts, answers))
        do_end = all(run[-1] in tokenizer.added_tokens_decoder for run in runs)
        if not are_answers or not do_end or any("?" in text or "assistant" in text for text in texts):
            found.append(f"it trains {texts}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peft", type=Path, default="target/release/peft")
    args = parser.parse_args()
    holds = True
    for template in args.templates:
        with tempfile.TemporaryDirectory() as folder:
            found = faults(template, args.model, str(args.peft.resolve()), Path(folder))
        print(f"{template.name}: {'; '.join(found) or 'the same tokens, and only the answers trained'}")
        holds &= not found
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
