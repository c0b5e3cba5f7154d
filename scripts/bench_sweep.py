"""A pruned sweep of 12 trials, beside the same trials run one by one: its time, and its winner's loss.

python scripts/bench_sweep.py scripts/recipes/gsm8k.toml gsm8k/test.jsonl
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

RANKS, RATES = [4, 8, 16, 32], [1e-4, 3e-4, 1e-3]
# Grouped by length, so short a run would see only the longest rows, in falling order.
SIZE = ["train.max_steps=24", "train.per_device_train_batch_size=2", "train.group_by_length=false"]
MOST_TIME, MOST_EXCESS = 0.45, 0.01


def seconds_of(command: list[str], settings: list[str]) -> float:
    flags = [word for setting in settings for word in ("--set", setting)]
    began = time.perf_counter()
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("held_out", type=Path, help="JSON Lines; its first rows are the evaluation set")
    parser.add_argument("--eval-rows", type=int, default=12)
    parser.add_argument("--set", action="append", default=[], help=f"after {' and '.join(SIZE)}")
    parser.add_argument("--peft", default="target/release/peft")
    args = parser.parse_args()
    train, sweep = ([args.peft, command, "--adapter", args.recipe] for command in ("train", "sweep"))
    sweep += ["--ranks", ",".join(map(str, RANKS)), "--alpha", "ratio", "--prune"]
    sweep += ["--grid", f"train.learning_rate={','.join(map(str, RATES))}"]

    with tempfile.TemporaryDirectory() as scratch:
        out, rows = Path(scratch, "run"), Path(scratch, "eval.jsonl")
        rows.write_bytes(b"".join(args.held_out.read_bytes().splitlines(keepends=True)[: args.eval_rows]))
        settings = [*SIZE, *args.set, f"data.eval={rows}"]
        settings += ["train.metric_for_best_model=loss", "train.data_parallel=1"]
        settings += [f"train.output_dir={out}", "train.overwrite_output_dir=true"]
        # Not timed: it fills the caches for both sides, and tells the recipe's ratio of alpha to the rank.
        seconds_of(train, [*settings, "train.max_steps=1"])
        lora = tomllib.loads((out / "recipe.toml").read_text())["lora"]

        losses: dict[tuple[int, float], float] = {}
        one_by_one = 0.0
        for rank in RANKS:
            for rate in RATES:
                own = [f"lora.r={rank}", f"lora.lora_alpha={lora['lora_alpha'] / lora['r'] * rank}"]
                seconds = seconds_of(train, [*settings, *own, f"train.learning_rate={rate}"])
                losses[rank, rate] = json.loads((out / "summary.json").read_text())["eval_loss"]
                one_by_one += seconds
                print(f"rank {rank:2}, rate {rate:.0e}: eval_loss {losses[rank, rate]:.4f}, {seconds:.1f} s")
                sys.stdout.flush()
        out = Path(scratch, "sweep")
        pruned = seconds_of(sweep, [*settings, f"train.output_dir={out}"])
        trials = json.loads((out / "results.json").read_text())["trials"]

    best = min(losses, key=lambda trial: losses[trial])
    winner, loss = tuple(trials[0]["values"].values()), trials[0]["metrics"]["eval_loss"]
    ratio, excess = pruned / one_by_one, loss / losses[best] - 1
    print(f"one by one   {one_by_one:7.1f} s, best eval_loss {losses[best]:.4f} at {best}")
    print(f"pruned sweep {pruned:7.1f} s, best eval_loss {loss:.4f} at {winner}")
    print(f"the sweep's steps by trial: {[trial['steps'] for trial in trials]}")
    print(f"{ratio:.1%} of the time (want at most {MOST_TIME:.0%})")
    print(f"{excess:.2%} above the best loss (want at most {MOST_EXCESS:.0%})")
    sys.exit(0 if ratio <= MOST_TIME and excess <= MOST_EXCESS else 1)


if __name__ == "__main__":
    main()
