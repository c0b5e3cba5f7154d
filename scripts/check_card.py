"""Check that a model card's own lines give the model that was evaluated. Run it with scripts/cpu-python.

For each way in which a card loads its model in transformers, it runs the lines and compares the loss.
It also checks that a chat model, and its merge, get the prompts that training had, and stop.
"""

import argparse
import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from ci import served_chats
from lib import reference
from lib.recipe import Row, read_rows

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
TOLERANCE = 1e-4
CLASSIFY = ["train.task=classify"]
# Each case has a tiny model, its settings, and the number of ways that its card must show.
CASES = [
    ("llama", ["model.quant=none"], 1),
    ("llama", ["model.quant=int8"], 1),
    ("llama", ["model.quant=nf4"], 2),
    ("llama", ["model.quant=fp4", "model.double_quant=false"], 2),
    ("llama", ["model.quant=nf4", "lora.init_lora_weights=pissa"], 1),
    ("mistral3", ["model.quant=none"], 1),
    ("qwen3_5_moe", ["model.quant=none"], 1),
    ("mixtral", ["model.quant=nf4"], 1),
    ("bert", [*CLASSIFY, "model.quant=none"], 1),
    ("bert", [*CLASSIFY, "model.quant=nf4"], 1),
]


def run_peft(peft: Path, *arguments: object) -> str:
    done = subprocess.run([peft, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def make_llama(folder: Path) -> Path:
    """bitsandbytes' CPU kernels need widths that 64 divides, as real models have and the fixture has not."""
    config = hf.AutoConfig.from_pretrained(
        FIXTURES / "llama", hidden_size=64, intermediate_size=128, head_dim=16
    )
    config.initializer_range = 0.2
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(FIXTURES / "llama").save_pretrained(folder)
    return folder


def mean_loss(model: Any, rows: list[Row]) -> float:
    for module in model.modules():
        # In eval mode, bitsandbytes would compute in bf16 on CPUs that have it.
        module.support_avx512bf16_for_cpu = False
    total, count = 0.0, 0
    for row in rows:
        inputs = {name: torch.tensor([values]) for name, values in row.items() if name != "label"}
        if "label" in row:
            inputs["labels"] = torch.tensor([row["label"]])
        targets = 1 if "label" in row else sum(label != -100 for label in row["labels"][1:])
        total += targets * model(**inputs).loss.item()
        count += targets
    return total / count


def follow_the_card(peft: Path) -> list[dict[str, Any]]:
    """Run the section on transformers of the card in the current folder. Returns the names of each block."""
    section = Path("README.md").read_text().split("## transformers")[1].split("\n## ")[0]
    blocks = []
    for language, lines in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        if language == "sh":
            run_peft(peft, *shlex.split(lines)[1:])
            continue
        names: dict[str, Any] = {}
        exec(lines, names)
        blocks.append(names)
    return blocks


def as_flags(*settings: str) -> list[str]:
    return [word for setting in settings for word in ("--set", setting)]


def check(peft: Path, model: Path, settings: list[str], ways: int) -> bool:
    data = FIXTURES / ("classes.jsonl" if CLASSIFY[0] in settings else "rows.jsonl")
    common = [
        f"model.name_or_path={model}",
        f"data.train={data}",
        f"data.eval={data}",
        "train.output_dir=run",
    ]
    common += [
        "model.compute_dtype=f32",
        "model.device_map=cpu",
        "train.max_steps=4",
        "train.learning_rate=5e-3",
    ]
    flags = as_flags(*common, *settings)
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        Path("empty.toml").touch()
        run_peft(peft, "train", "--adapter", "empty.toml", *flags)
        want = json.loads(Path("run/summary.json").read_text())["eval_loss"]
        # The card names a local base by its folder's name.
        Path("run", model.name).symlink_to(model)
        with contextlib.chdir("run"):
            losses = [mean_loss(names["model"], read_rows(data)) for names in follow_the_card(peft)]
    errors = [abs(got - want) / want for got in losses]
    passes = len(errors) == ways and all(error <= TOLERANCE for error in errors)
    shown = ", ".join(f"{error:.1e}" for error in errors)
    print(f"{model.name} {' '.join(settings)}: off by {shown}{'' if passes else ': FAILED'}")
    return passes


def prompt_ids(tokenizer: Any, request: dict[str, Any]) -> list[int]:
    options = {"tools": request.get("tools"), **request.get("chat_template_kwargs", {})}
    encoded = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, **options)
    return list(encoded["input_ids"])


def write_chat_base(folder: Path) -> None:
    """Its files do not list the token with which its template ends a turn."""
    shutil.copytree(FIXTURES / "llama", folder)
    (folder / "chat_template.jinja").write_text(served_chats.template("<|im_start|>", "<|im_end|>"))
    for path in (folder / "config.json", folder / "generation_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": 1}))


def check_chats(peft: Path) -> bool:
    settings = [
        "model.name_or_path=chatty",
        "model.quant=none",
        "model.device_map=cpu",
        *served_chats.SETTINGS,
    ]
    recipe = ["--adapter", "empty.toml", *as_flags(*settings, "data.train=rows.jsonl", "data.train_on=last")]
    rows = [json.dumps(served_chats.answered(request)) for request in served_chats.REQUESTS]
    passes = True
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        write_chat_base(Path("chatty"))
        Path("empty.toml").touch()
        prompts = []
        for row in rows:
            Path("rows.jsonl").write_text(row)
            prompts.append(served_chats.prompt_of(run_peft(peft, "preview", *recipe, "--json")))
        Path("rows.jsonl").write_text("\n".join(rows[:2]))
        training = as_flags("train.output_dir=run", "train.max_steps=60", "train.learning_rate=5e-3")
        run_peft(peft, "train", *recipe, *training)
        run_peft(peft, "merge", "--from", "run", "--output", "merged", "--no-verify")
        Path("run/chatty").symlink_to(Path("chatty").resolve())
        with contextlib.chdir("run"):
            (card,) = follow_the_card(peft)
        merged = hf.AutoModelForCausalLM.from_pretrained("merged"), hf.AutoTokenizer.from_pretrained("merged")
        for name, (model, tokenizer) in {"card": (card["model"], card["tokenizer"]), "merge": merged}.items():
            is_same = [prompt_ids(tokenizer, request) for request in served_chats.REQUESTS] == prompts
            output = model.generate(input_ids=torch.tensor(prompts[:1]), max_new_tokens=8)
            answer = tokenizer.decode(output[0, len(prompts[0]) :])
            is_good = is_same and answer == "Z<|im_end|>"
            outcome = f"{'the' if is_same else 'other'} prompts of training, and the answer {answer!r}"
            print(f"chats, by the {name}: {outcome}{'' if is_good else ': FAILED'}")
            passes &= is_good
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peft", type=Path, default="target/release/peft")
    peft = parser.parse_args().peft.resolve()
    reference.use_nearest_codes()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as work, torch.no_grad():
        models = {name: FIXTURES / "families" / name for name, *_ in CASES}
        models["llama"] = make_llama(Path(work, "llama"))
        results = [check(peft, models[model], settings, ways) for model, settings, ways in CASES]
        results.append(check_chats(peft))
    sys.exit(0 if all(results) else f"{results.count(False)} of {len(results)} cases failed")


if __name__ == "__main__":
    main()
