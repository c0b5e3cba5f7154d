"""Check a run of adapters/lora.toml: the loss has more than halved, and new orders get the right JSON."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

HELD_OUT = Path(__file__).resolve().parents[2] / "data" / "sample-eval.jsonl"
ASKED, NEEDED = 4, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--peft", default="target/release/peft")
    args = parser.parse_args()

    first = json.loads((args.run / "metrics.jsonl").read_text().splitlines()[0])["loss"]
    last = json.loads((args.run / "summary.json").read_text())["eval_loss"]
    right = 0
    for line in HELD_OUT.read_text().splitlines()[:ASKED]:
        order, want = (message["content"] for message in json.loads(line)["messages"])
        command = [args.peft, "generate", "--from", str(args.run), "--prompt", order]
        right += subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip() == want
    print(f"first loss {first:.4f}, held-out loss {last:.4f}; {right} of {ASKED} held-out answers are exact")
    sys.exit(0 if last < first / 2 and right >= NEEDED else 1)


if __name__ == "__main__":
    main()
