"""Check `peft push`, and the tests' mock of the Hub, against Python's libraries.

The real `huggingface_hub` uploads to the mock, which shows that the mock speaks its protocol. Then PEFT and
transformers load what `peft push` has sent. A test starts the mock, and this script in a scratch folder:

    cargo test --test cli push::python -- --ignored --nocapture
"""

import argparse
import json
import os
import subprocess
from pathlib import Path
from urllib.parse import urlparse

import torch
from huggingface_hub import HfApi, hf_hub_download
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 1e-4
SYSTEM = "Be brief."


def require(holds: bool, claim: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {claim}")
    print(f"ok: {claim}")


def upload_base() -> None:
    api = HfApi()
    api.create_repo("me/base", private=True)
    api.upload_folder(repo_id="me/base", folder_path="llama")
    require(api.model_info("me/base").private is True, "huggingface_hub has made a private repository")
    for path in sorted(Path("llama").iterdir()):
        downloaded = Path(hf_hub_download("me/base", path.name))
        require(
            downloaded.read_bytes() == path.read_bytes(), f"its upload of {path.name} comes back the same"
        )


def train_and_push(peft: str) -> None:
    turns = [("system", SYSTEM), ("user", "Tea?"), ("assistant", "Yes.")]
    row = {"messages": [{"role": role, "content": content} for role, content in turns]}
    Path("rows.jsonl").write_text(json.dumps(row))
    for line in [
        "train --adapter lora.toml --set model.name_or_path=me/base --set model.quant=none",
        "merge --from run --output merged --dtype f32",
        "push --from run me/adapter",
        "push --from merged me/merged --public",
    ]:
        subprocess.run([peft, *line.split()], check=True)


def load_pushed() -> None:
    tokenizer = AutoTokenizer.from_pretrained("me/adapter")
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Tea?"}], tokenize=False)
    require(SYSTEM in prompt, "the pushed template has the run's system message")
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        adapted = AutoPeftModelForCausalLM.from_pretrained("me/adapter", dtype="float32")(ids).logits
        merged = AutoModelForCausalLM.from_pretrained("me/merged", dtype="float32")(ids).logits
        base = AutoModelForCausalLM.from_pretrained("me/base", dtype="float32")(ids).logits
    error = float((adapted - merged).abs().max())
    effect = float((adapted - base).abs().max())
    require(
        error <= TOLERANCE, f"the logits of the pushed adapter and the pushed merge differ by {error:.1e}"
    )
    require(effect > 100 * TOLERANCE, f"those of the base differ by {effect:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peft", help="the binary")
    arguments = parser.parse_args()
    if urlparse(os.environ.get("HF_ENDPOINT", "")).hostname != "127.0.0.1":
        raise SystemExit("this uploads, so HF_ENDPOINT must be the mock on 127.0.0.1")
    upload_base()
    train_and_push(arguments.peft)
    load_pushed()


if __name__ == "__main__":
    main()
