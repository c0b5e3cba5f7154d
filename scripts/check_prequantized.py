"""Check that a model saved by transformers in 4 or 8 bits has the first loss of quantizing it here."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers as hf

from lib import reference

ROOT = Path(__file__).resolve().parent.parent
# Only double quantization may differ: bitsandbytes' coder misses the nearest code once in a thousand.
CASES = [("nf4", True, 1e-3), ("fp4", False, 1e-5), ("int8", True, 1e-5)]
ONE_STEP = (
    "max_steps=1 warmup_steps=0 per_device_train_batch_size=2 gradient_accumulation_steps=1 logging_steps=1"
)


def first_loss(peft: list[str], run: Path, settings: list[str]) -> float:
    settings = [*settings, f"train.output_dir={run}", *(f"train.{one}" for one in ONE_STEP.split())]
    command = [
        *peft,
        "train",
        "--adapter",
        "scripts/recipes/parity.toml",
        *(f"--set={one}" for one in settings),
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return float(json.loads((run / "metrics.jsonl").read_text().splitlines()[0])["loss"])


def check(peft: list[str], model: str, quant: str, double_quant: bool, tolerance: float) -> bool:
    with tempfile.TemporaryDirectory() as work:
        saved = Path(work) / "saved"
        # Saved before any forward pass, which on some CPUs repacks the weights.
        reference.load_base(model, quant, double_quant=double_quant, dtype=torch.bfloat16).save_pretrained(
            saved
        )
        hf.AutoTokenizer.from_pretrained(model).save_pretrained(saved)
        got = first_loss(peft, Path(work) / "got", [f"model.name_or_path={saved}"])
        here = [f"model.name_or_path={model}", f"model.quant={quant}", f"model.double_quant={double_quant}"]
        want = first_loss(peft, Path(work) / "want", here)
    error = abs(got - want) / want
    print(f"{quant}: saved {got:.6f}, quantized here {want:.6f}; off by {error:.1e} (limit {tolerance:.0e})")
    return error <= tolerance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peft", default="target/release/peft", help="from the repository's root")
    args = parser.parse_args()
    results = [check(shlex.split(args.peft), args.model, *case) for case in CASES]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
