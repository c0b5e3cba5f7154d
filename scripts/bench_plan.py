"""`peft plan` beside the runs that it plans: each model at two lengths, with checkpointing on and off."""

import argparse
import json
import sys
import tempfile
from itertools import product
from pathlib import Path

from bench.runs import random_recipe, run, train

MEMORY_ERROR, TIME_ERROR = 0.10, 0.25
LENGTHS_AND_ROWS = [(128, 2), (1024, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--peft", default="target/release/peft")
    args = parser.parse_args()
    holds = True
    for model, (length, rows), checkpoints in product(args.models, LENGTHS_AND_ROWS, ["true", "false"]):
        with tempfile.TemporaryDirectory() as scratch:
            recipe = random_recipe(Path(scratch), model, length, rows, args.steps)
            settings = [f"train.gradient_checkpointing={checkpoints}"]
            plan = json.loads(run([args.peft, "plan", "--adapter", str(recipe), "--json"], settings))
            summary = train(args.peft, recipe, Path(scratch, "run"), settings)
        memory, time = (plan[key] / summary[key] - 1 for key in ("peak_memory_bytes", "train_seconds"))
        print(
            f"{Path(model).name:22} {rows} x {length:4}, checkpointing {checkpoints:5}:"
            f" {summary['peak_memory_bytes'] / 2**20:6.0f} MiB, planned {memory:+6.1%};"
            f" {summary['train_seconds']:6.1f} s, planned {time:+6.1%}",
            flush=True,
        )
        holds &= abs(memory) <= MEMORY_ERROR and abs(time) <= TIME_ERROR
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
