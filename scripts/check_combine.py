"""Check `peft combine` against PEFT: the sum's updates, its logits, and the error of a cut to a lower rank.

PEFT loads each adapter and each result on a tiny model, and merges it in f64. Run it with scripts/cpu-python.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from peft import PeftModel

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
TOLERANCE = 1e-5
# The error is printed as a percentage with two decimals.
PRINTED_TOLERANCE = 0.51e-4
RANK = 3
TABLES = {"lora.target_modules": ["embed_tokens", "lm_head", "v_proj"]}
SAVED = {"lora.modules_to_save": ["embed_tokens", "lm_head"]}
STACKS = {"lora.target_parameters": ["gate_up_proj", "down_proj"]}
CLASSIFY = {"train.task": "classify", "data.train": str(FIXTURES / "classes.jsonl")}

Weights = dict[str, torch.Tensor]


@dataclass
class Case:
    """Each term is a weight with one of PEFT's adapters, or with the settings of one that `peft` trains."""

    name: str
    model: str
    terms: list[tuple[float, str | dict[str, Any]]]


CASES = [
    Case(
        "rsLoRA, patterns", "llama", [(-0.5, "variants/rslora"), (2, "foreign/pattern"), (1, {"lora.r": 6})]
    ),
    Case(
        "PiSSA, LoftQ",
        "llama",
        [
            (0.7, {"lora.init_lora_weights": "pissa"}),
            (0.6, {"lora.init_lora_weights": "loftq", "model.quant": "nf4"}),
        ],
    ),
    Case("tables", "mistral", [(1.5, TABLES), (-1, TABLES | {"train.seed": 1}), (1, "mistral-start")]),
    Case("whole tables", "mistral", [(-2, SAVED), (0.5, SAVED | {"train.seed": 1}), (1, "mistral-start")]),
    Case("transposed", "families/gpt2", [(0.4, "families/gpt2-start"), (-1, {})]),
    Case("mixtral", "families/mixtral", [(0.3, "families/mixtral-start"), (-2, {"lora.r": 3})]),
    Case("qwen3_moe", "families/qwen3_moe", [(0.3, "families/qwen3_moe-start"), (2, {"lora.r": 3})]),
    Case("gpt_oss", "families/gpt_oss", [(0.3, "families/gpt_oss-start"), (-2, STACKS)]),
    Case("classifier", "families/bert", [(0.25, CLASSIFY), (0.75, CLASSIFY | {"train.seed": 1})]),
]


def run(peft: Path, work: Path, *words: str) -> str:
    done = subprocess.run([str(peft), *words], cwd=work, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def train(peft: Path, case: Case, settings: dict[str, Any], folder: Path) -> Path:
    usual = {
        "model.name_or_path": str(FIXTURES / case.model),
        "model.quant": "none",
        "model.device_map": "cpu",
        "lora.r": 4,
        "data.train": str(FIXTURES / "rows.jsonl"),
        "train.max_steps": 3,
        "train.learning_rate": 5e-3,
        "train.output_dir": str(folder),
    }
    recipe = folder.with_suffix(".toml")
    recipe.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in (usual | settings).items()))
    run(peft, folder.parent, "train", "--adapter", str(recipe))
    return folder


def load(case: Case, labels: Path, adapter: Path | None = None) -> Any:
    # A classifier's new head is the same in every call.
    torch.manual_seed(0)
    path = FIXTURES / case.model
    if labels.exists():
        count = len(json.loads(labels.read_text()))
        model = hf.AutoModelForSequenceClassification.from_pretrained(path, num_labels=count)
    else:
        model = hf.AutoModelForCausalLM.from_pretrained(path, experts_implementation="eager")
    model = model.double().eval()
    return (
        PeftModel.from_pretrained(model, adapter, autocast_adapter_dtype=False).eval() if adapter else model
    )


def updates(model: Any, start: Weights) -> Weights:
    return {name: value - start[name] for name, value in model.merge_and_unload().state_dict().items()}


def relative(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got - want).norm() / want.norm())


def flat(weights: Weights, names: list[str]) -> torch.Tensor:
    return torch.cat([weights[name].flatten() for name in names])


def check(peft: Path, case: Case, work: Path) -> bool:
    folders = [
        FIXTURES / term if isinstance(term, str) else train(peft, case, term, work / str(number))
        for number, (_, term) in enumerate(case.terms)
    ]
    weights = [weight for weight, _ in case.terms]
    command = ["combine", "--from", *map(str, folders), "--weights", ",".join(map(str, weights))]
    command += ["--set", f"model.name_or_path={FIXTURES / case.model}"]
    run(peft, work, *command, "--output", "sum")
    printed = run(peft, work, *command, "--output", "cut", "--rank", str(RANK))

    labels = work / "sum/labels.json"
    twin = load(case, labels)
    start = {name: value.clone() for name, value in twin.state_dict().items()}
    terms = [updates(load(case, labels, folder), start) for folder in folders]
    want = {
        name: torch.stack([w * one[name] for w, one in zip(weights, terms, strict=True)]).sum(0)
        for name in start
    }
    twin.load_state_dict({name: start[name] + want[name] for name in start})

    combined = load(case, labels, work / "sum")
    tokens = torch.arange(5, 45).unsqueeze(0)
    with torch.no_grad():
        logits = relative(combined(input_ids=tokens).logits, twin(input_ids=tokens).logits)
    got = updates(combined, start)
    changed = [name for name in want if want[name].any() or got[name].any()]
    update = float(torch.tensor([relative(got[name], want[name]) for name in changed]).max())

    whole = json.loads((work / "cut/adapter_config.json").read_text())["modules_to_save"] or []
    adapted = [name for name in changed if not set(name.split(".")) & set(whole)]
    values = [torch.linalg.svdvals(want[name]).square() for name in adapted]
    lost = torch.stack([squares[..., RANK:].sum() for squares in values])
    total = torch.stack([squares.sum() for squares in values])
    best = [float((lost.sum() / total.sum()).sqrt()), float((lost / total).max().sqrt())]
    cut = relative(flat(updates(load(case, labels, work / "cut"), start), adapted), flat(want, adapted))
    reported = [float(number) / 100 for number in re.findall(r"([\d.]+)%", printed)]

    passed = all(error <= TOLERANCE for error in [update, logits, abs(cut - best[0])])
    passed &= all(abs(a - b) <= PRINTED_TOLERANCE for a, b in zip(reported, best, strict=True))
    print(
        f"{case.name:17} update {update:.1e}  logits {logits:.1e}  cut {cut:.6f}, best {best[0]:.6f},",
        f"printed {reported[0]:.4f}  worst module {best[1]:.6f}, printed {reported[1]:.4f} ",
        "ok" if passed else "FAILED",
        flush=True,
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peft", type=Path, default="target/release/peft", metavar="BINARY")
    args = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    passed = True
    for case in CASES:
        with tempfile.TemporaryDirectory() as work:
            passed &= check(args.peft.resolve(), case, Path(work))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
