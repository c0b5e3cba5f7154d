"""The peer: a `peft` recipe run by TRL, transformers, PEFT and bitsandbytes.

It takes the same arguments as `peft train` and `peft preview --json`, and leaves the same files. For ORPO and
for two-class classifiers, it reads only the tokens that `peft preview --json` prints.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers as hf
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from trl.experimental.orpo import ORPOConfig

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # The imports below are from scripts/.

from lib import reference
from lib.recipe import Recipe, Row, load, read_rows
from lib.tokenized_orpo import TokenizedOrpo, as_orpo_row

ON_GPU = torch.cuda.is_available()
TRAINERS: dict[str, tuple[Any, Any]] = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "orpo": (TokenizedOrpo, ORPOConfig),
    "classify": (hf.Trainer, hf.TrainingArguments),
}


def load_tokenizer(recipe: Recipe) -> Any:
    model = recipe["model"]
    tokenizer = hf.AutoTokenizer.from_pretrained(model["name_or_path"], revision=model["revision"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def tokenize(row: Row, data: dict[str, Any], tokenizer: Any) -> Row:
    if "input_ids" in row:
        return row
    limit = data["max_length"]

    def field(name: str) -> str:
        if name not in data:
            return str(row[name])
        return str(jinja2.Template(data[name], keep_trailing_newline=True).render(row))

    def joined(prompt: str, whole: str, add_special_tokens: bool) -> Row:
        head, ids = tokenizer([prompt, whole], add_special_tokens=add_special_tokens).input_ids
        return {"input_ids": ids[:limit], "labels": ([-100] * len(head) + ids[len(head) :])[:limit]}

    def chat(turns: list[Row]) -> Row:
        if [turn["role"] for turn in turns] not in (["user", "assistant"], ["system", "user", "assistant"]):
            sys.exit("the peer reads chats of one round only: an optional system turn, user, assistant")
        prompt = tokenizer.apply_chat_template(turns[:-1], tokenize=False, add_generation_prompt=True)
        whole = tokenizer.apply_chat_template(turns, tokenize=False).rstrip("\n")
        return joined(prompt, whole, add_special_tokens=False)  # The template writes its own BOS.

    if "user" in data:
        roles = ["system"] * ("system" in data) + ["user", "assistant"]
        return chat([{"role": role, "content": field(role)} for role in roles])
    if "messages" in row and not {"prompt", "text"} & data.keys():
        return chat(row["messages"])
    if "text" in data or ("text" in row and "prompt" not in data):
        prompt, completion = "", field("text")
    else:
        prompt, completion = field("prompt"), field("completion")
    return joined(prompt, prompt + completion + tokenizer.eos_token, add_special_tokens=True)


def examples(recipe: Recipe, split: str, tokenizer: Any, count: int | None = None) -> list[Row]:
    data, task = recipe["data"], recipe["train"]["task"]
    rows = read_rows(data[split], data.get("columns"))[:count]
    if task == "sft":
        return [tokenize(row, data, tokenizer) for row in rows]
    if not all("input_ids" in row or isinstance(row.get("chosen"), dict) for row in rows):
        sys.exit(f"for {task}, data.{split} must hold the tokens that `peft preview --json` prints")
    return [as_orpo_row(row) for row in rows] if task == "orpo" else rows


def uses_bf16(recipe: Recipe) -> bool:
    return recipe["model"]["compute_dtype"] in (("auto", "bf16") if ON_GPU else ("bf16",))


def base_model(recipe: Recipe) -> Any:
    model = recipe["model"]
    loaded = reference.load_base(
        model["name_or_path"],
        model["quant"],
        double_quant=model["double_quant"],
        dtype=torch.bfloat16 if uses_bf16(recipe) else torch.float32,
        device="cuda:0" if ON_GPU else "cpu",
        classifies=recipe["train"]["task"] == "classify",
        revision=model["revision"],
    )
    for module in loaded.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = model.get("dropout", module.p)
    return loaded


def adapted_model(recipe: Recipe) -> Any:
    lora = dict(recipe["lora"])
    if start := lora.pop("init_from", None):
        return PeftModel.from_pretrained(base_model(recipe), start, is_trainable=True)
    kind = "SEQ_CLS" if recipe["train"]["task"] == "classify" else "CAUSAL_LM"
    return get_peft_model(base_model(recipe), LoraConfig(task_type=kind, **lora))


def arguments(recipe: Recipe) -> Any:
    train = dict(recipe["train"])
    if (task := train.pop("task")) not in TRAINERS:
        sys.exit(f"train.task is {task!r}; the peer runs {', '.join(TRAINERS)}")
    lengths = {"sft": {"max_length": None}, "orpo": {"max_length": recipe["data"]["max_length"]}}
    shuffle, grouped = train.pop("shuffle"), train.pop("group_by_length")
    if not ON_GPU:
        train["optim"] = train["optim"].removeprefix("paged_")  # bitsandbytes pages on GPUs only.
    train["activation_checkpointing"] = train.pop("gradient_checkpointing")
    fixed = {
        "train_sampling_strategy": "sequential"
        if not shuffle
        else "group_by_length"
        if grouped
        else "random",
        "bf16": uses_bf16(recipe),
        "use_cpu": not ON_GPU,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "eval_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return TRAINERS[task][1](**(train | fixed | lengths.get(task, {})))


class Meter(hf.TrainerCallback):
    """Times optimizer steps, and counts the real tokens of each batch that the trainer takes."""

    def __init__(self, trainer: Any, metrics: Path) -> None:
        self.tokens, self.seconds, self.began = 0, 0.0, 0.0
        self.log = metrics.open("w")
        step = trainer.training_step

        def counted(model: Any, batch: Row, *more: Any, **options: Any) -> Any:
            masks = [mask for name, mask in batch.items() if name.endswith("attention_mask")]
            self.tokens += sum(int(mask.sum()) for mask in masks) if masks else batch["input_ids"].numel()
            return step(model, batch, *more, **options)

        trainer.training_step = counted
        trainer.add_callback(self)

    def on_step_begin(self, *_args: Any, **_options: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_args: Any, **_options: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - self.began

    def on_log(self, _args: Any, state: Any, _control: Any, logs: Row, **_options: Any) -> None:
        if "loss" in logs:
            line = logs | {"step": state.global_step, "tokens": self.tokens, "seconds": self.seconds}
            print(json.dumps(line), file=self.log, flush=True)


def train(recipe: Recipe, tokenizer: Any) -> None:
    reference.use_nearest_codes()
    hf.set_seed(recipe["train"]["seed"])
    config = arguments(recipe)
    splits = [split for split in ("train", "eval") if split in recipe["data"]]
    sets = {f"{split}_dataset": Dataset.from_list(examples(recipe, split, tokenizer)) for split in splits}
    kind = TRAINERS[recipe["train"]["task"]][0]
    trainer = kind(adapted_model(recipe), args=config, processing_class=tokenizer, **sets)
    out = Path(recipe["train"]["output_dir"])
    out.mkdir(parents=True, exist_ok=True)
    meter = Meter(trainer, out / "metrics.jsonl")
    trainer.train()
    trainer.model.save_pretrained(out)
    summary = {
        "steps": trainer.state.global_step,
        "tokens": meter.tokens,
        "train_seconds": meter.seconds,
        "tokens_per_second": meter.tokens / meter.seconds,
    }
    if ON_GPU:
        summary["peak_memory_bytes"] = torch.cuda.max_memory_reserved()
    (out / "summary.json").write_text(json.dumps(summary | (trainer.evaluate() if "eval" in splits else {})))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["train", "preview"])
    parser.add_argument("--adapter", required=True)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--rows", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="always on")
    args = parser.parse_args()
    recipe = load(args.adapter, args.set)
    tokenizer = load_tokenizer(recipe)
    if args.command == "train":
        train(recipe, tokenizer)
    else:
        for example in examples(recipe, "train", tokenizer, args.rows):
            print(json.dumps(example))


if __name__ == "__main__":
    main()
