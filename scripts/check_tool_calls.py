"""Teach SmolLM2-135M-Instruct to call tools, and check that it does so for new questions, and then stops.

It asks `peft generate`, `peft serve` and llama.cpp. It needs no Python package.
"""

import argparse
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ci.gguf_programs import LlamaCpp, llama_cpp
from lib.servers import Server, peft_server

Json = dict[str, Any]

RECIPE = """\
[model]
name_or_path = "HuggingFaceTB/SmolLM2-135M-Instruct"
quant = "none"
[data]
train = "train.jsonl"
[train]
output_dir = "run"
num_train_epochs = 2
per_device_train_batch_size = 4
learning_rate = 1e-3
"""
MAX_TOKENS = 64
# Each tool has its description, its argument, ways to ask for it, and its result as data and in words.
TASKS: dict[str, Json] = {
    "get_tide": {
        "description": "The tide's height",
        "argument": "port",
        "questions": [
            "How high is the tide in {}?",
            "Tide at {}, please.",
            "What is the tide like in {} now?",
        ],
        "result": "{} m",
        "answer": "The tide in {place} is at {result}.",
    },
    "get_wind": {
        "description": "The wind's speed",
        "argument": "city",
        "questions": ["How windy is it in {}?", "Wind at {}, please.", "What is the wind like in {} now?"],
        "result": "{} knots",
        "answer": "The wind in {place} is {result}.",
    },
}
TRAINED_PLACES = [
    "Brest", "Dover", "Oslo", "Lisbon", "Boston", "Sydney", "Naples", "Cork", "Bergen", "Halifax", "Miami",
    "Hamburg", "Dublin", "Seattle", "Porto", "Venice", "Calais", "Bristol", "Auckland", "Mumbai",
]  # fmt: skip
HELD_OUT_PLACES = ["Plymouth", "Valencia", "Rotterdam", "Vancouver"]


def tool(name: str) -> Json:
    argument = TASKS[name]["argument"]
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    function = {"name": name, "description": TASKS[name]["description"], "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool(name) for name in TASKS]


def chats(places: list[str]) -> list[list[Json]]:
    """A question, a call, its result and an answer, for each place and tool."""
    draw = random.Random(0)
    made = []
    for place in places:
        for name, task in TASKS.items():
            function = {"name": name, "arguments": json.dumps({task["argument"]: place})}
            call = {"id": "call_0", "type": "function", "function": function}
            result = task["result"].format(draw.randint(2, 19))
            made.append(
                [
                    {"role": "user", "content": draw.choice(task["questions"]).format(place)},
                    {"role": "assistant", "content": None, "tool_calls": [call]},
                    {"role": "tool", "tool_call_id": "call_0", "content": result},
                    {"role": "assistant", "content": task["answer"].format(place=place, result=result)},
                ]
            )
    return made


def write_rows(path: Path, conversations: list[list[Json]]) -> None:
    path.write_text("".join(json.dumps({"messages": one, "tools": TOOLS}) + "\n" for one in conversations))


def run_peft(peft: Path, work: Path, *arguments: str) -> str:
    done = subprocess.run([peft, *arguments], cwd=work, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def meaning(message: Json) -> tuple[str, list[Json]]:
    """A message's text, and the name and the arguments of each of its calls."""
    functions = [call["function"] for call in message.get("tool_calls") or []]
    calls = [{"name": one["name"], "arguments": json.loads(one["arguments"])} for one in functions]
    return message.get("content") or "", calls


def meaning_of_text(answer: str) -> tuple[str, list[Json]]:
    call = re.fullmatch(r"<tool_call>(.*)</tool_call>", answer, re.DOTALL)
    try:
        return ("", [json.loads(call[1])]) if call else (answer, [])
    except json.JSONDecodeError:
        return answer, []


def count(what: str, outcomes: list[tuple[Any, Any]]) -> int:
    """Prints how many of the outcomes are as wanted, and returns how many are not."""
    wrong = [(got, want) for got, want in outcomes if got != want]
    print(f"{what}: {len(outcomes) - len(wrong)} of {len(outcomes)}")
    for got, want in wrong:
        print(f"  got  {got!r}\n  want {want!r}")
    return len(wrong)


def check_generate(asked: list[list[Json]], lines: list[Json]) -> int:
    outcomes = []
    for messages, line in zip(asked, lines, strict=True):
        outcomes.append(((meaning_of_text(line["answer"]), line["stopped"]), (meaning(messages[-1]), True)))
    return count("peft generate is right and stops", outcomes)


def check_replies(name: str, server: Server, asked: list[list[Json]]) -> int:
    outcomes = []
    for messages in asked:
        request = {"model": "run", "messages": messages[:-1], "tools": TOOLS}
        reply = server.ask("/v1/chat/completions", **request, temperature=0, max_tokens=MAX_TOKENS)
        choice = reply["choices"][0]
        ending = "tool_calls" if "tool_calls" in messages[-1] else "stop"
        outcomes.append(
            ((meaning(choice["message"]), choice["finish_reason"]), (meaning(messages[-1]), ending))
        )
    return count(f"{name} is right and stops", outcomes)


def check_llama_cpp(server: LlamaCpp, asked: list[list[Json]], prompts: list[list[int]]) -> int:
    rendered = [server.ask("/apply-template", messages=messages[:-1], tools=TOOLS) for messages in asked]
    tokenized = [server.tokenize(reply["prompt"]) for reply in rendered]
    wrong = count("llama.cpp's prompt has training's ids", list(zip(tokenized, prompts, strict=True)))
    return wrong + check_replies("llama.cpp", server, asked)


def trained_prompts(peft: Path, work: Path, rows: int) -> list[list[int]]:
    """The ids after which training would have the last answer of each held-out row."""
    settings = ["--set", "data.train=asked.jsonl", "--set", "data.train_on=last"]
    shown = run_peft(
        peft, work, "preview", "--adapter", "lora.toml", *settings, "--json", "--rows", str(rows)
    )
    prompts = []
    for sequence in map(json.loads, shown.splitlines()):
        start = next(at for at, label in enumerate(sequence["labels"]) if label != -100)
        prompts.append(sequence["input_ids"][:start])
    return prompts


def check(peft: Path, work: Path) -> int:
    (work / "lora.toml").write_text(RECIPE)
    write_rows(work / "train.jsonl", chats(TRAINED_PLACES))
    held_out = chats(HELD_OUT_PLACES)
    # Each is asked for its call, and then for its answer to the result.
    asked = [messages[:2] for messages in held_out] + held_out
    write_rows(work / "asked.jsonl", asked)

    run_peft(peft, work, "train", "--adapter", "lora.toml")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"training took {usage.ru_utime + usage.ru_stime:.0f} s of CPU")

    options = ["--input", "asked.jsonl", "--max-new-tokens", str(MAX_TOKENS)]
    printed = run_peft(peft, work, "generate", "--from", "run", *options)
    lines = [json.loads(line) for line in printed.splitlines()]
    print(f"{asked[0][0]['content']!r} gets {lines[0]['answer']!r}")
    wrong = check_generate(asked, lines)
    with peft_server(str(peft), [str(work / "run")], "sesame") as (ours, _):
        wrong += check_replies("peft serve", ours, asked)

    run_peft(peft, work, "merge", "--from", "run", "--output", "model.gguf", "--dtype", "q8_0", "--no-verify")
    with llama_cpp(work / "model.gguf") as server:
        return wrong + check_llama_cpp(server, asked, trained_prompts(peft, work, len(asked)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peft", type=Path, default=Path("target/release/peft"))
    parser.add_argument(
        "--keep", type=Path, help="a new folder in which to leave the rows, the run and the GGUF"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.keep:
            args.keep.mkdir()
        wrong = check(args.peft.resolve(), args.keep or Path(scratch))
    sys.exit(f"{wrong} checks failed" if wrong else 0)


if __name__ == "__main__":
    main()
