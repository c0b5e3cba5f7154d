"""Time and peak memory of tokenizing one long chat and one large text, at one size and at ten times it."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from bench.runs import measure

MOST_MEGABYTES, MOST_SLOWDOWN = 200, 12.5


def chat(contents: list[str]) -> dict[str, Any]:
    turns = zip(cycle(["user", "assistant"]), contents)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def document(contents: list[str]) -> dict[str, Any]:
    return {"text": "".join(contents)}


def preview(args: argparse.Namespace, row: dict[str, Any], overlong: str) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "row.jsonl").write_text(json.dumps(row))
        recipe = {
            "model.name_or_path": args.model,
            "data.train": str(folder / "row.jsonl"),
            "data.overlong": overlong,
        }
        if args.template and "messages" in row:
            recipe["data.chat_template"] = str(args.template.resolve())
        (folder / "lora.toml").write_text("".join(f"{key} = {json.dumps(recipe[key])}\n" for key in recipe))
        command = [args.peft, "preview", "--adapter", str(folder / "lora.toml"), "--rows", "0"]
        environment = os.environ | {"PEFT_CACHE": str(folder / "cache")}
        return measure(command, env=environment, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="JSON Lines with `question`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peft", default="target/release/peft")
    parser.add_argument("--template", type=Path, help="a chat template to use instead of the model's")
    parser.add_argument("--message-bytes", type=int, default=4000)
    args = parser.parse_args()
    questions = " ".join(json.loads(line)["question"] for line in args.sample.read_text().splitlines())
    # No model takes such a chat whole, so it is cut once all of its answers are found.
    kinds: list[tuple[Callable[[list[str]], dict[str, Any]], str]] = [(chat, "truncate"), (document, "split")]
    passed = True
    for make_row, overlong in kinds:
        costs = []
        for messages in [100, 1000]:
            text = "".join(islice(cycle(questions), messages * args.message_bytes))
            starts = range(0, len(text), args.message_bytes)
            contents = [text[start : start + args.message_bytes] for start in starts]
            seconds, busy, peak = preview(args, make_row(contents), overlong)
            size = f"{make_row.__name__} of {len(text) / 1e6} MB"
            print(f"{size}: {seconds:.2f} s ({busy:.2f} s of processor), {peak:.0f} MB", flush=True)
            costs.append(busy)
            passed = passed and peak < MOST_MEGABYTES
        passed = passed and costs[1] / costs[0] < MOST_SLOWDOWN
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
