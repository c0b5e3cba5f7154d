"""Checks that a run's folder, its merge and its GGUF give training's ids, in transformers and in llama.cpp.

It trains a step with each decoder's tokenizer of `tests/fixtures/expected/tokenizers.json`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ci.gguf_programs import llama_cpp

Json = dict[str, Any]
FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
EXPECTED: Json = json.loads((FIXTURES / "expected/tokenizers.json").read_text())
# Its encoders cannot chat.
DECODERS = [name for name, case in EXPECTED["cases"].items() if "bert" not in case["model"]]
IN_LLAMA_CPP = [
    "only-in-the-config",
    "older-files",
    "tinyllama",
    "llama-legacy",
    "mistral",
    "phi3",
    "gemma2",
    "smollm",
]
QUESTION = [
    {"role": "user", "content": "the <think>\n\n12  <extra>"},
    {"role": "assistant", "content": "the"},
    {"role": "user", "content": "é"},
]


def write_job(work: Path, case: Json) -> None:
    base = work / "base"
    shutil.copytree(FIXTURES / case["model"], base)
    (base / "tokenizer.json").write_text(json.dumps(EXPECTED["kinds"][case["kind"]]))
    (base / "chat_template.jinja").write_text(EXPECTED["template"])
    for name, contents in case["files"].items():
        (base / name).write_text(json.dumps(contents))
    answer = {"role": "assistant", "content": "tea"}
    (work / "chat.jsonl").write_text(json.dumps({"messages": [*QUESTION, answer]}))
    (work / "lora.toml").write_text(
        'model = { name_or_path = "base", quant = "none", device_map = "cpu" }\n'
        'data = { train = "chat.jsonl", train_on = "last" }\n'
        'train = { output_dir = "run", max_steps = 1 }\n'
    )


def faults(program: Path, work: Path, name: str) -> list[str]:
    def peft(*arguments: str) -> str:
        done = subprocess.run([program, *arguments], cwd=work, capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"peft {arguments[0]}: {done.stderr[-1000:]}")
        return done.stdout

    case = EXPECTED["cases"][name]
    write_job(work, case)
    peft("train", "--adapter", "lora.toml")
    peft("merge", "--from", "run", "--output", "merged", "--no-verify")
    row = json.loads(peft("preview", "--adapter", "lora.toml", "--json"))
    prompt_len = next(at for at, label in enumerate(row["labels"]) if label >= 0)
    prompt = row["input_ids"][:prompt_len]

    found = []
    for folder in ("base", "run", "merged"):
        tokenizer = AutoTokenizer.from_pretrained(work / folder)
        if [tokenizer.encode(text) for text in EXPECTED["texts"]] != case["ids"]:
            found.append(f"other ids from {folder}/")
        if tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"] != prompt:
            found.append(f"another prompt from {folder}/")
    if name in IN_LLAMA_CPP:
        peft("merge", "--from", "run", "--output", "model.gguf", "--no-verify")
        with llama_cpp(work / "model.gguf") as server:
            served = server.tokenize(server.render(QUESTION))
        if served != prompt:
            found.append(f"llama.cpp's prompt is {served}, and training's {prompt}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peft", type=Path, default=Path("target/release/peft"))
    parser.add_argument("--only", default="", help="only the cases whose names have this text")
    args = parser.parse_args()
    names = [name for name in DECODERS if args.only in name]
    if not names:
        parser.error(f"no case has {args.only!r} in its name")
    failed = 0
    for name in names:
        with tempfile.TemporaryDirectory() as work:
            try:
                found = faults(args.peft.resolve(), Path(work), name)
            except OSError as error:
                found = [str(error)]
        print(f"{name}: {'; '.join(found) or 'ok'}", flush=True)
        failed += bool(found)
    sys.exit(f"{failed} of {len(names)} cases failed" if failed else 0)


if __name__ == "__main__":
    main()
