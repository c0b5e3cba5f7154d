"""Check `peft merge`: in transformers, a merged model must give the logits of PEFT's `merge_and_unload`.

It takes tiny models of every family and adapter variant, or else one run. Run it with scripts/cpu-python.
"""

import argparse
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch
import transformers as hf
from peft import PeftModel

from lib import recipe, reference

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
TEXT = "Can I get two large lattes to go? <tool>The quick brown fox</tool> jumps over 13 lazy dogs."
TOLERANCE = 1e-4

CLASSIFY = {"train.task": "classify", "data.train": str(FIXTURES / "classes.jsonl")}
PAGES = CLASSIFY | {"data.train": str(FIXTURES / "pages/rows.jsonl"), "data.box_units": "normalized"}
TABLES = {"lora.target_modules": ["embed_tokens", "lm_head", "v_proj"]}
SAVED = {"lora.modules_to_save": ["embed_tokens", "lm_head"]}
ADDED = {"model.additional_tokens": ["<tool>", "</tool>"]}
PATTERNS = {"lora.rank_pattern": {"v_proj": 2}, "lora.alpha_pattern": {"down_proj": 3}}
DECODERS = ["llama", "mistral", "phi3", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt2"]
OTHER_LAYERS = ["smollm3", "lfm2", "lfm3", "qwen3_5_text", "gemma4_text", "gemma3", "mistral3"]
ENCODERS = ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert"]
# `load_base` rounds as bitsandbytes does, which leaves experts out and takes other towers in.
UNQUANTIZED: dict[str, Any] = {"model.quant": "none"}
STACKS = {"lora.target_parameters": ["gate_up_proj", "down_proj"]}


@dataclass
class Case:
    """An adapter that `peft` trains with these settings, unless `foreign` names one of PEFT's."""

    family: str
    variant: str = "lora"
    settings: dict[str, Any] = field(default_factory=dict)
    foreign: str = ""
    rows: int = 0  # Of the base's tables, if they were resized.

    @property
    def model(self) -> Path:
        return next(path for folder in ("", "families") if (path := FIXTURES / folder / self.family).is_dir())


CASES = [
    *(Case(family) for family in DECODERS),
    *(Case(family, settings=UNQUANTIZED) for family in [*OTHER_LAYERS, "qwen3_moe", "mixtral"]),
    *(Case(family, "experts", UNQUANTIZED | STACKS) for family in ("gpt_oss", "qwen3_5_moe", "gemma4")),
    *(Case(family, "classify", UNQUANTIZED | CLASSIFY) for family in ("gemma3", "qwen3_5_text", "qwen3_moe")),
    *(Case(family, "classify", CLASSIFY) for family in DECODERS + ENCODERS),
    *(Case(family, "pages", PAGES) for family in ("layoutlmv2", "layoutlmv2-plain")),
    *(Case("llama", quant, {"model.quant": quant}) for quant in ("fp4", "int8")),
    *(Case("llama", task, {"train.task": task, "data.train": str(FIXTURES / "pairs.jsonl")})
      for task in ("orpo", "dpo")),
    Case("llama", "rslora-patterns", {"lora.use_rslora": True} | PATTERNS),
    *(Case(family, "dora", {"lora.use_dora": True}) for family in ("llama", "gpt2")),
    *(Case(family, init, {"lora.init_lora_weights": init})
      for family in ("llama", "gpt2") for init in ("pissa", "loftq")),
    *(Case(family, "tables", TABLES) for family in ("llama", "mistral", "gemma2")),
    *(Case(family, "saved", SAVED) for family in ("qwen3", "gemma3_text")),
    Case("llama", "added-saved", ADDED | SAVED, rows=322),
    Case("mistral", "added-tables", ADDED | TABLES, rows=322),
    Case("bert", "pooler", CLASSIFY | {"lora.target_modules": ["word_embeddings", "value"],
                                       "lora.modules_to_save": ["pooler"]}),
    *(Case(family, f"foreign-{name}", foreign=name, rows=rows) for name, family, rows in [
        ("pattern", "llama", 0), ("grown", "mistral", 324), ("grown-saved", "llama", 322),
        ("shrunk", "llama", 318)]),
]  # fmt: skip


def run_peft(peft: Path, *arguments: Any) -> None:
    done = subprocess.run([peft, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise OSError(done.stderr)


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {item}" for key, item in value.items()) + "}"
    return json.dumps(value)


def train(peft: Path, case: Case, run: Path) -> None:
    settings = {"model.name_or_path": str(case.model), "data.train": str(FIXTURES / "rows.jsonl")}
    settings["model.quant"] = "nf4"
    steps = {"lora.r": 4, "train.max_steps": 2, "train.learning_rate": 1e-2, "train.output_dir": str(run)}
    lines = [f"{key} = {toml(value)}\n" for key, value in (settings | steps | case.settings).items()]
    run.with_suffix(".toml").write_text("".join(lines))
    run_peft(peft, "train", "--adapter", run.with_suffix(".toml"))


def inputs(merged: Path, config: Any) -> dict[str, torch.Tensor]:
    if config.model_type == "layoutlmv2":
        corners = torch.randint(500, (1, 12, 2))
        boxes, image = torch.cat([corners, corners + 90], -1), 255 * torch.rand(1, 3, 224, 224)
        ids = torch.randint(config.vocab_size, (1, 12))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "bbox": boxes, "image": image}
    ids = hf.AutoTokenizer.from_pretrained(merged)(TEXT, return_tensors="pt").input_ids
    return {"input_ids": ids[ids < config.get_text_config().vocab_size][None]}


def rounded(matrix: torch.Tensor, quant: str, double_quant: bool) -> torch.Tensor:
    if quant == "int8":
        codes, scales, _ = bnb.functional.int8_vectorwise_quant(matrix.half().contiguous())
        return bnb.functional.int8_vectorwise_dequant(codes, scales)
    packed = bnb.functional.quantize_4bit(
        matrix.flatten(), quant_type=quant, compress_statistics=double_quant
    )
    return bnb.functional.dequantize_4bit(*packed).reshape(matrix.shape)


def load_base(kind: Any, model: dict[str, Any], quant: str, rows: int, **options: Any) -> Any:
    """In f32, with the blocks' matrices rounded as bitsandbytes does: PEFT would quantize the merged ones."""
    base = kind.from_pretrained(model["name_or_path"], revision=model["revision"], **options)
    for path, module in base.named_modules():
        if (
            quant != "none"
            and isinstance(module, torch.nn.Linear | hf.Conv1D)
            and re.search(r"\.\d+\.", path)
        ):
            matrix = module.weight.T if isinstance(module, hf.Conv1D) else module.weight
            matrix.copy_(rounded(matrix, quant, model["double_quant"]))
    if rows:
        base.resize_token_embeddings(rows, mean_resizing=False)
    if head := base.get_output_embeddings():  # Or PEFT would merge each table's adapter into both.
        head.weight = torch.nn.Parameter(head.weight.clone())
        base.config.tie_word_embeddings = False
    return base


def compare(merged: Path, run: Path, model: dict[str, Any], quant: str, rows: int) -> list[float]:
    """The merged model's largest error, the bare base's, and the largest logit. NaN stays NaN."""
    config = hf.AutoConfig.from_pretrained(merged)
    kind, batch = getattr(hf, config.architectures[0]), inputs(merged, config)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    loaded, report = kind.from_pretrained(merged, output_loading_info=True, **options)
    if any(report.values()):
        raise OSError(f"transformers reports {report}")
    base = load_base(kind, model, quant, rows, num_labels=config.num_labels, **options)
    got, bare = loaded(**batch).logits, base(**batch).logits
    want = PeftModel.from_pretrained(base, run).merge_and_unload().eval()(**batch).logits
    return [float(values.abs().max()) for values in (got - want, bare - want, want)]


def check(peft: Path, name: str, run: Path, case: Case | None = None) -> bool:
    """A real model's logits are large, so its error is taken as a share of the largest."""
    if case and case.foreign:
        model = {"name_or_path": str(case.model), "revision": "main", "quant": "none"}
    else:
        model = recipe.load(run / "recipe.toml", [])["model"]
    bases = {"original": "none"}
    # PEFT has no way to quantize a base from which the initial adapter was subtracted.
    if model["quant"] != "none" and not (run / "adapter_start.json").exists():
        bases["dequantized"] = model["quant"]
    holds = True
    for base, quant in bases.items():
        with tempfile.TemporaryDirectory() as work:
            merged = Path(work) / "merged"
            override = ["--set", f"model.name_or_path={case.model}"] if case else []
            run_peft(
                peft, "merge", "--from", run, "--output", merged, "--dtype=f32", "--base", base, *override
            )
            error, effect, largest = compare(merged, run, model, quant, case.rows if case else 0)
        unit = 1.0 if case else largest
        # The bare base must fail this comparison, or passing it would prove nothing.
        is_good = error <= TOLERANCE * unit and effect > 10 * TOLERANCE * unit
        figures = f"off PEFT by {error / unit:.1e}, the adapter's effect {effect / unit:.1e}"
        print(f"{name}, --base {base}: {figures}: {'ok' if is_good else 'FAILED'}", flush=True)
        holds &= is_good
    return holds


def check_case(peft: Path, name: str, case: Case) -> bool:
    if case.variant == "pages" and not importlib.util.find_spec("detectron2"):
        print(f"{name}: FAILED: detectron2 is missing; scripts/cpu-python has it")
        return False
    try:
        if case.foreign:
            return check(peft, name, FIXTURES / "foreign" / case.foreign, case)
        with tempfile.TemporaryDirectory() as work:
            train(peft, case, Path(work) / "run")
            return check(peft, name, Path(work) / "run", case)
    except OSError as error:
        print(f"{name}: FAILED: {error}")
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path, nargs="?", help="a folder that `peft train` wrote")
    parser.add_argument("--only", default="", help="only the tiny cases whose names have this text")
    parser.add_argument("--peft", type=Path, default="target/release/peft")
    args = parser.parse_args()
    named = {f"{case.family} {case.variant}": case for case in CASES}
    cases = {name: case for name, case in named.items() if args.only in name}
    if args.run_dir and not (args.run_dir / "recipe.toml").is_file():
        parser.error(f"{args.run_dir} has no recipe.toml")
    if not cases:
        parser.error(f"no case has {args.only!r} in its name")
    reference.use_nearest_codes()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.no_grad():
        if args.run_dir:
            results = [check(args.peft, str(args.run_dir), args.run_dir)]
        else:
            results = [check_case(args.peft, name, case) for name, case in cases.items()]
    sys.exit(0 if all(results) else f"{results.count(False)} of {len(results)} cases failed")


if __name__ == "__main__":
    main()
