"""Speed on one one-thread CPU device, beside a pipeline of two and two MPI ranks. Needs `--features mpi`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PIPELINE_GAIN, RANKS_GAIN = 1.5, 1.8
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]


def tokens_per_second(command: list[str], threads: int, settings: list[str]) -> float:
    """The first step pays for warming up, and is left out."""
    with tempfile.TemporaryDirectory() as out:
        settings = [*settings, "train.shuffle=false", "train.save_strategy=no", f"train.output_dir={out}"]
        flags = [word for setting in settings for word in ("--set", setting)]
        environment = os.environ | {"RAYON_NUM_THREADS": str(threads)}
        done = subprocess.run([*command, *flags], env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        first, *_, last = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    return float((last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--peft", default="target/release/peft")
    parser.add_argument("--layers", default="0-17,18-29", help="those of the pipeline's two devices")
    args = parser.parse_args()
    train = [args.peft, "train", "--adapter", args.recipe]
    early, late = args.layers.split(",")
    two_devices = f'{{embed="cpu:0", layers.{early}="cpu:0", layers.{late}="cpu:1", head="cpu:1"}}'

    def run(command: list[str], threads: int, micro_batches: int, device_map: str) -> float:
        shape = ["train.max_steps=4", "train.per_device_train_batch_size=2"]
        shape += [f"train.gradient_accumulation_steps={micro_batches}", f"model.device_map={device_map}"]
        return tokens_per_second(command, threads, [*shape, *args.set])

    # A process's threads are shared out among its devices, and among the ranks on its processors.
    alone = run(train, 1, 8, "cpu")
    print(f"one device {alone:7.1f} tokens/s")
    holds = True
    for name, rate, want in [
        ("a pipeline", run(train, 2, 8, two_devices), PIPELINE_GAIN),
        ("two ranks", run([*MPIRUN, *train], 2, 4, "cpu"), RANKS_GAIN),
    ]:
        print(f"{name:10} {rate:7.1f} tokens/s, {rate / alone:.2f}x (want {want})")
        holds &= rate / alone >= want
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
