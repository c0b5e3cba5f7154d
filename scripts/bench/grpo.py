"""The time of a whole GRPO step on the CPU, sampling included, against TRL's `GRPOTrainer` with PEFT.

A step has 4 prompts with 8 answers each, of at most 64 tokens. The first step is left out, since it warms up.
TRL keeps all of its activations, and counts at the faster of f32 and bf16.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as hf
import trl
from datasets import Dataset
from peft import LoraConfig

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # The imports below are from scripts/.

from bench.runs import train
from lib.recipe import Row, read_rows

PROMPTS, ANSWERS, NEW_TOKENS = 4, 8, 64
LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": "all-linear"}
TRAIN = {
    "per_device_train_batch_size": ANSWERS,
    "gradient_accumulation_steps": PROMPTS,
    "num_generations": ANSWERS,
    # At so low a rate, both sides sample from nearly the same model throughout.
    "learning_rate": 1e-6,
    "beta": 0.0,
    "logging_steps": 1,
    "save_strategy": "no",
}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
HEROES = ["a dragon", "a robot", "an otter", "a lighthouse keeper"]
DEEDS = ["learns to bake bread", "crosses a desert", "finds an old map", "builds a boat", "opens a library"]
# The number of characters differs within every group, so that no backward pass can be skipped.
GRADER = """\
import json, sys
for line in sys.stdin:
    print(json.dumps({"characters": len(json.loads(line)["completion"])}), flush=True)
"""


def characters(completions: list[list[Row]], **_columns: Any) -> list[float]:
    return [float(len(completion[0]["content"])) for completion in completions]


@dataclass
class Timing:
    """The means of the steps after the first."""

    seconds: float
    answer_tokens: float

    @classmethod
    def of(cls, steps: list[Row]) -> "Timing":
        if any(step.get("frac_reward_zero_std") for step in steps[1:]):
            sys.exit("a group's rewards were all equal, so the two sides may not do the same work")
        seconds = (steps[-1]["seconds"] - steps[0]["seconds"]) / (len(steps) - 1)
        return cls(seconds, statistics.mean(step["completions/mean_length"] for step in steps[1:]))

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s a step, with answers of {self.answer_tokens:.1f} tokens"


class Clock(hf.TrainerCallback):
    """Records each step's metrics with the seconds since the start, and ends a run that passes its limit."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.began = time.perf_counter()
        self.steps: list[Row] = []

    def elapsed(self) -> float:
        return time.perf_counter() - self.began

    def check_limit(self, *_args: Any) -> None:
        if self.elapsed() > self.limit:
            raise TimeoutError

    def on_log(self, _args: Any, _state: Any, _control: Any, logs: Row, **_options: Any) -> None:
        if "loss" in logs:
            self.steps.append(logs | {"seconds": self.elapsed()})


@dataclass
class Bench:
    model: str
    steps: int
    threads: int
    work: Path

    def rows(self) -> list[Row]:
        plots = itertools.cycle(itertools.product(DEEDS, HEROES))
        chosen = itertools.islice(plots, self.steps * PROMPTS)
        requests = [f"Write a very long story about {hero} who {deed}." for deed, hero in chosen]
        return [{"prompt": [{"role": "user", "content": request}]} for request in requests]

    def ours(self, peft: str, settings: list[str]) -> Timing:
        data, recipe, out = self.work / "prompts.jsonl", self.work / "grpo.toml", self.work / "run"
        data.write_text("".join(json.dumps(row) + "\n" for row in self.rows()))
        sections: dict[str, Row] = {
            "model": {"name_or_path": self.model, "device_map": "cpu"},
            "lora": LORA,
            "data": {"train": str(data), "max_completion_length": NEW_TOKENS},
            "train": TRAIN | {"task": "grpo", "max_steps": self.steps, "shuffle": False},
            "score": {"command": [sys.executable, "-c", GRADER]},
        }
        lines = [
            f"{section}.{key} = {json.dumps(value)}\n"
            for section, keys in sections.items()
            for key, value in keys.items()
        ]
        recipe.write_text("".join(lines))
        train(peft, recipe, out, settings, self.threads)
        return Timing.of([line for line in read_rows(out / "metrics.jsonl") if "loss" in line])

    def trl_steps(self, dtype: str, limit: float) -> list[Row]:
        config = trl.GRPOConfig(
            **TRAIN,
            output_dir=str(self.work / "trl"),
            max_steps=self.steps,
            max_completion_length=NEW_TOKENS,
            shuffle_dataset=False,
            activation_checkpointing=False,
            bf16=dtype == "bf16",
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.GRPOTrainer(
            hf.AutoModelForCausalLM.from_pretrained(self.model, dtype=DTYPES[dtype]),
            reward_funcs=characters,
            args=config,
            train_dataset=Dataset.from_list(self.rows()),
            peft_config=LoraConfig(task_type="CAUSAL_LM", **LORA),
        )
        trainer.remove_callback(hf.PrinterCallback)
        clock = Clock(limit)
        trainer.add_callback(clock)
        # A CPU without bf16 instructions takes minutes for a step, so the limit is checked at each pass.
        trainer.model.get_input_embeddings().register_forward_pre_hook(clock.check_limit)
        trainer.train()
        assert not trainer.model.is_activation_checkpointing
        return clock.steps

    def theirs(self, dtypes: list[str]) -> Timing:
        torch.set_num_threads(self.threads)
        timings, limit = [], math.inf
        for dtype in dtypes:
            try:
                steps = self.trl_steps(dtype, limit)
            except TimeoutError:
                print(f"TRL in {dtype}: slower, and stopped", flush=True)
                continue
            limit = steps[-1]["seconds"]
            timings.append(Timing.of(steps))
            print(f"TRL in {dtype}: {timings[-1]}", flush=True)
        return min(timings, key=lambda timing: timing.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peft", default="target/release/peft")
    parser.add_argument("--steps", type=int, default=4, help="including the first")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES), help="TRL's, to try")
    parser.add_argument("--set", action="append", default=[], help="a key of our recipe alone")
    parser.add_argument("--only", choices=["peft", "trl"], help="time one side")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be 2 or more, since the first step is left out")

    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.model, args.steps, args.threads, Path(folder))
        if args.only != "trl":
            ours = bench.ours(args.peft, args.set)
            print(f"peft: {ours}", flush=True)
        if args.only != "peft":
            theirs = bench.theirs(args.dtypes)
    if not args.only:
        print(f"peft is {theirs.seconds / ours.seconds:.2f}x as fast")


if __name__ == "__main__":
    main()
