"""Check `peft import` on other trainers' example configs, and against the losses of TRL's own commands.

    python scripts/check_import.py examples --axolotl DIR --llama-factory DIR
    python scripts/check_import.py losses

DIR is a checkout of that project. `losses` needs TRL, as in requirements.txt.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parent.parent
Config = dict[str, Any]

LEAST_SHARE = 0.9
# The examples name models, and not their families. These are the names of the families in docs/models.md.
OUR_FAMILIES = re.compile(
    r"llama|smollm|mi[sx]tral|ministral|magistral|devstral|phi-?[34]|qwen[23]|gemma-[234]|lfm2|gpt-oss|gpt2"
    r"|cogito-v1|deepcoder|plano-orchestrator",
    re.IGNORECASE,
)
# These have such a name, but a `model_type` of their own.
OTHER_FAMILIES = re.compile(
    r"llama-4|vision|-vl-|pixtral|qwen3-next|gemma-3n|gemma-4-12b|lfm2-8b-a1b|mistral-small-4", re.IGNORECASE
)
OTHER_FORMATS = re.compile(r"gptq|awq|aqlm|nvfp4", re.IGNORECASE)
MEDIA = re.compile(r"llava|vision|audio|mllm")


def is_lora(config: Config) -> bool:
    v1_name = (config.get("peft_config") or {}).get("name")
    return bool({config.get("adapter"), config.get("finetuning_type"), v1_name} & {"lora", "qlora"})


def exclusion(config: Config) -> str | None:
    """Why a LoRA example is not one on text, for a family and a task that `peft` has."""
    model = str(config.get("base_model") or config.get("model_name_or_path") or config.get("model"))
    data = config.get("datasets") or config.get("dataset") or config.get("train_dataset")
    if not data and not config.get("pretraining_dataset"):
        return "it trains nothing"
    if not OUR_FAMILIES.search(model) or OTHER_FAMILIES.search(model):
        return "another family"
    if OTHER_FORMATS.search(model):
        return "weights in GPTQ, AWQ, AQLM or NVFP4, which `peft` does not load"
    if MEDIA.search(str(data)):
        return "images or sound"
    if config.get("rl") not in (None, "dpo", "orpo", "kto", "grpo") or config.get("stage") == "ppo":
        return "another task"
    return None


def refusal(peft: Path, checkout: Path, path: Path, config: Config) -> str | None:
    """The error of `peft import`, which runs the recipe's checks before it writes."""
    with tempfile.TemporaryDirectory() as work:
        command = [str(peft), "import", str(path), "--output", f"{work}/lora.toml"]
        done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            comments = " ".join(re.findall("#.*", Path(work, "lora.toml").read_text()))
            if missing := set(config) - set(re.findall(r"\w+", comments)):
                sys.exit(f"{path}: the recipe does not say what became of {sorted(missing)}")
    if done.returncode not in (0, 2):
        sys.exit(f"{path}: status {done.returncode}\n{done.stderr}")
    return done.stderr.strip() if done.returncode else None


def count_examples(peft: Path, trainer: str, checkout: Path) -> tuple[int, int]:
    """Returns how many examples import, and how many should."""
    paths = sorted(path.relative_to(checkout) for path in (checkout / "examples").rglob("*.y*ml"))
    excluded = defaultdict(list)
    refusals = []
    eligible = 0
    for path in paths:
        config = yaml.safe_load((checkout / path).read_text())
        # Every file must get a recipe or a refusal, also one that is not counted.
        refused = refusal(peft, checkout, path, config)
        if not isinstance(config, dict) or not is_lora(config):
            continue
        if reason := exclusion(config):
            excluded[reason].append(str(path))
            continue
        eligible += 1
        if refused:
            refusals.append(refused)
    lora = eligible + sum(map(len, excluded.values()))
    imported = eligible - len(refusals)
    print(f"{trainer}: {len(paths)} files, {lora} for LoRA, {eligible} counted, {imported} imported")
    for reason, names in excluded.items():
        print(f"  not counted, {len(names)}, {reason}: {' '.join(names)}")
    for refused in refusals:
        print("  " + refused.replace("\n", "\n  "))
    return imported, eligible


def check_examples(args: argparse.Namespace) -> bool:
    checkouts = {"Axolotl": args.axolotl, "LLaMA-Factory": args.llama_factory}
    counts = [count_examples(args.peft, trainer, checkout) for trainer, checkout in checkouts.items()]
    imported, eligible = map(sum, zip(*counts, strict=True))
    print(f"in all: {imported} of {eligible}, {imported / eligible:.1%} (at least {LEAST_SHARE:.0%})")
    return imported / eligible >= LEAST_SHARE


STEPS = 5
# The first update has the rate 0, so TRL's first checkpoint holds its random initial adapter.
COMMON: Config = {
    "use_peft": True,
    "lora_dropout": 0.0,
    "bf16": False,
    "use_cpu": True,
    "max_steps": STEPS,
    "warmup_steps": 1,
    "logging_steps": 1,
    "save_steps": 1,
    "per_device_train_batch_size": 2,
    "train_sampling_strategy": "sequential",
    "output_dir": "theirs",
}
# Each case is TRL's command, the layout of its rows, and further keys.
CASES: dict[str, tuple[str, str, Config]] = {
    "sft-completions": ("sft", "completions", {"learning_rate": "1e-3", "gradient_accumulation_steps": 2}),
    "sft-text": ("sft", "text", {"max_length": 12, "lora_target_modules": "all-linear"}),
    "sft-chats": ("sft", "chats", {"learning_rate": "1e-3", "lr_scheduler_type": "cosine"}),
    "dpo": ("dpo", "pairs", {"learning_rate": "1e-3"}),
    "kto": ("kto", "marked", {"learning_rate": "1e-3"}),
    # This needs a model whose config and tokenizer name one padding token, which the head skips.
    "reward": ("reward", "pairs", {"lora_task_type": "SEQ_CLS"}),
}
# Both sides compute in f32, and differ in the order of their sums.
TOLERANCE = 1e-4


def row(layout: str, number: int) -> Config:
    question = f"What is {number} plus {3 * number + 1}?"
    right = f" It is {4 * number + 1}." + " I added them." * (number % 3)
    wrong = f" It is {number}, I think."
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": right.strip()}]
    is_good = number % 3 > 0
    layouts: dict[str, Config] = {
        "completions": {"prompt": question, "completion": right},
        "text": {"text": question + right},
        "chats": {"messages": chat},
        "pairs": {"prompt": question, "chosen": right, "rejected": wrong},
        "marked": {"prompt": question, "completion": right if is_good else wrong, "label": is_good},
    }
    return layouts[layout]


def run(command: list[Any], folder: Path) -> None:
    environment = os.environ | {
        "HF_DATASETS_CACHE": str(folder / "cache"),
        "PEFT_CACHE": str(folder / "cache"),
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)


def check_case(args: argparse.Namespace, name: str, folder: Path) -> bool:
    command, layout, keys = CASES[name]
    # KTO always shuffles, so its rows are one batch of a good and a bad answer, whose order does not matter.
    numbers = range(2 if command == "kto" else 20)
    (folder / "rows").mkdir()
    (folder / "rows/train.jsonl").write_text("".join(json.dumps(row(layout, n)) + "\n" for n in numbers))
    config = {"model_name_or_path": args.model, "dataset_name": "rows", **COMMON, **keys}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))

    run([Path(sys.executable).with_name("trl"), command, "--config", "config.yaml"], folder)
    state = json.loads((folder / f"theirs/checkpoint-{STEPS}/trainer_state.json").read_text())
    want = [line["loss"] for line in state["log_history"] if "loss" in line]

    run([args.peft, "import", "config.yaml", "--task", command], folder)
    run(
        [args.peft, "train", "--set=lora.init_from=theirs/checkpoint-1", "--set=train.output_dir=ours"],
        folder,
    )
    lines = map(json.loads, (folder / "ours/metrics.jsonl").read_text().splitlines())
    got = [line["loss"] for line in lines if "loss" in line]

    errors = [abs(ours - theirs) / theirs for ours, theirs in zip(got, want, strict=True)]
    print(f"{name}: off by at most {max(errors):.1e} (limit {TOLERANCE:.0e})")
    for side, losses in (("TRL ", want), ("peft", got)):
        print(f"  {side}", *(f"{loss:.5f}" for loss in losses))
    return len(errors) == STEPS and all(error <= TOLERANCE for error in errors)


def check_losses(args: argparse.Namespace) -> bool:
    results = []
    for name in args.case or CASES:
        with tempfile.TemporaryDirectory() as work:
            results.append(check_case(args, name, Path(work)))
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--peft", type=lambda path: Path(path).resolve(), default=ROOT / "target/release/peft"
    )
    commands = parser.add_subparsers(required=True)
    examples = commands.add_parser("examples")
    examples.add_argument("--axolotl", type=Path, required=True)
    examples.add_argument("--llama-factory", type=Path, required=True)
    examples.set_defaults(check=check_examples)
    losses = commands.add_parser("losses")
    losses.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    losses.add_argument("--case", action="append", choices=CASES)
    losses.set_defaults(check=check_losses)
    args = parser.parse_args()
    if not args.check(args):
        sys.exit("FAILED")


if __name__ == "__main__":
    main()
