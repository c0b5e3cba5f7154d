"""Time and peak memory of merging a model that scripts/gpu_weights.py wrote. It needs no Python package."""

import argparse
import sys
import tempfile
from pathlib import Path

from bench.runs import measure

MOST_MEGABYTES = 1000
WAYS = [
    "--output merged --no-verify",
    "--output merged --no-verify --dtype f32",
    "--output model.gguf --no-verify --dtype q8_0",
    "--output merged",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="its folder, with the adapter in start/")
    parser.add_argument("--peft", type=Path, default="target/release/peft")
    args = parser.parse_args()
    model, holds = args.model.resolve(), True
    command = [str(args.peft.resolve()), "merge", "--from", str(model / "start")]
    command += ["--set", f"model.name_or_path={model}", "--set", "model.quant=nf4"]
    for way in WAYS:
        with tempfile.TemporaryDirectory(dir=model) as folder:
            seconds, busy, peak = measure(command + way.split(), cwd=folder)
        print(f"{way}: {seconds:.0f} s ({busy:.0f} s of processor), {peak:.0f} MB", flush=True)
        holds &= peak < MOST_MEGABYTES or "--no-verify" not in way
    sys.exit(0 if holds else f"a merge with --no-verify took over {MOST_MEGABYTES} MB")


if __name__ == "__main__":
    main()
