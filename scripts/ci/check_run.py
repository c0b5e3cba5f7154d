"""Check a run of adapters/lora.toml: the loss has more than halved, and new orders get the right JSON."""

import argparse
import json
import sys
from pathlib import Path

# The share of the held-out orders that must be exactly right.
NEEDED = 0.75


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    args = parser.parse_args()

    first = json.loads((args.run / "metrics.jsonl").read_text().splitlines()[0])["loss"]
    last = json.loads((args.run / "summary.json").read_text())["eval_loss"]
    exact = json.loads((args.run / "scores.json").read_text())["scores"][0]
    print(f"first loss {first:.4f}, held-out loss {last:.4f}")
    print(f"exactly right: {exact['base']:.2f} before, {exact['adapter']:.2f} after")
    sys.exit(0 if last < first / 2 and exact["base"] < NEEDED <= exact["adapter"] else 1)


if __name__ == "__main__":
    main()
