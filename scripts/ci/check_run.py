"""Check a run of adapters/lora.toml: the loss has more than halved, and new orders get the right JSON."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

HELD_OUT = Path(__file__).resolve().parents[2] / "data" / "sample-eval.jsonl"
ASKED, NEEDED = 4, 3


def answers(peft: str, run: Path, prompts: list[str]) -> list[str]:
    """One command answers all prompts, so that the model is loaded once."""
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder) / "prompts.jsonl"
        rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        command = [peft, "generate", "--from", str(run), "--input", str(rows)]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line)["answer"].strip() for line in printed.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--peft", default="target/release/peft")
    args = parser.parse_args()

    first = json.loads((args.run / "metrics.jsonl").read_text().splitlines()[0])["loss"]
    last = json.loads((args.run / "summary.json").read_text())["eval_loss"]
    chats = [json.loads(line)["messages"] for line in HELD_OUT.read_text().splitlines()[:ASKED]]
    got = answers(args.peft, args.run, [order["content"] for order, _ in chats])
    want = [ticket["content"] for _, ticket in chats]
    right = sum(one == other for one, other in zip(got, want, strict=True))
    print(f"first loss {first:.4f}, held-out loss {last:.4f}; {right} of {ASKED} held-out answers are exact")
    sys.exit(0 if last < first / 2 and right >= NEEDED else 1)


if __name__ == "__main__":
    main()
