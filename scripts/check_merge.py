"""Check `peft merge`: in transformers, the merged model must give the logits of PEFT's adapted one."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from peft import PeftModel

import recipe
import reference

TEXT = "Can I get two large lattes to go? The quick brown fox jumps over 13 lazy dogs."
TOLERANCE = 1e-4  # Relative to the largest logit.


def gap(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got - want).abs().max() / want.abs().max())  # NaN stays NaN.


def check(peft: list[str], run: Path, model: dict[str, Any], base: str, quant: str) -> bool:
    with tempfile.TemporaryDirectory() as work:
        merged = str(Path(work) / "merged")
        command = [*peft, "merge", "--from", str(run), "--output", merged, "--dtype", "f32", "--base", base]
        subprocess.run(command, check=True)
        ids = hf.AutoTokenizer.from_pretrained(merged)(TEXT, return_tensors="pt").input_ids
        got = reference.load_base(merged)(ids).logits

    loaded = reference.load_base(
        model["name_or_path"], quant, double_quant=model["double_quant"], revision=model["revision"]
    )
    plain = loaded(ids).logits
    want = PeftModel.from_pretrained(loaded, run)(input_ids=ids).logits
    error, effect = gap(got, want), gap(plain, want)
    print(
        f"--base {base}: off PEFT by {error:.1e} (limit {TOLERANCE:.0e}); the adapter's effect {effect:.1e}"
    )
    # The bare base must fail this comparison, or passing it would prove nothing.
    if effect <= 2 * TOLERANCE:
        print("the adapter changes too little to check the merge: train it for longer", file=sys.stderr)
    return error <= TOLERANCE and effect > 2 * TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path, help="a folder that `peft train` wrote")
    parser.add_argument("--peft", default="target/release/peft")
    args = parser.parse_args()
    if not (args.run_dir / "recipe.toml").is_file():
        parser.error(f"{args.run_dir} has no recipe.toml")
    model = recipe.load(args.run_dir / "recipe.toml", [])["model"]
    bases = {"original": "none"}
    if model["quant"] in ("nf4", "fp4"):
        bases["dequantized"] = model["quant"]
    reference.use_nearest_codes()
    with torch.no_grad():
        results = [check(shlex.split(args.peft), args.run_dir, model, *base) for base in bases.items()]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
