"""Time and peak memory of tokenizing 100 MB and 1 GB of JSON Lines, and of starting again from the cache."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import count, cycle
from pathlib import Path
from typing import Any

from bench.runs import measure

MOST_MEGABYTES, MOST_SLOWDOWN = 300, 1.25


def numbered(row: dict[str, Any], number: int) -> dict[str, Any]:
    if "input_ids" in row:
        digits = [int(digit) for digit in str(number)]
        return {"input_ids": digits + row["input_ids"], "labels": [-100] * len(digits) + row["labels"]}
    return row | {"question": f"{number}. {row['question']}"}


def write_rows(sample: Path, path: Path, megabytes: int) -> None:
    """The sample's rows over and over, each made different by its number."""
    rows = [json.loads(line) for line in sample.read_text().splitlines()]
    written = 0
    with path.open("w") as file:
        for number, row in zip(count(), cycle(rows)):
            written += file.write(json.dumps(numbered(row, number)) + "\n")
            if written >= megabytes * 1e6:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="JSON Lines with `question` and `answer`, or of tokens")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peft", default="target/release/peft")
    args = parser.parse_args()
    costs, peaks = [], []
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_rows(args.sample, folder / "rows.jsonl", megabytes)
            recipe = {"model.name_or_path": args.model, "data.train": str(folder / "rows.jsonl")}
            (folder / "lora.toml").write_text(
                "".join(f"{key} = {json.dumps(recipe[key])}\n" for key in recipe)
            )
            command = [args.peft, "preview", "--adapter", str(folder / "lora.toml")]
            environment = os.environ | {"PEFT_CACHE": str(folder / "cache")}
            (seconds, busy, peak), (again, later_busy, later_peak) = (
                measure(command, env=environment, stdout=subprocess.DEVNULL) for _ in range(2)
            )
        print(f"{megabytes} MB: {seconds:.0f} s ({busy:.0f} s of processor), {peak:.0f} MB")
        print(
            f"  from the cache: {again:.2f} s ({later_busy:.2f} s of processor), {later_peak:.0f} MB",
            flush=True,
        )
        costs.append(busy / megabytes)
        peaks += [peak, later_peak]
    print(f"a megabyte of the largest costs {costs[-1] / costs[0]:.2f}x that of the smallest")
    sys.exit(0 if max(peaks) < MOST_MEGABYTES and costs[-1] / costs[0] < MOST_SLOWDOWN else 1)


if __name__ == "__main__":
    main()
