"""Write an adapter of each variant for the tiny models, and what PEFT computes with it."""

import json
import shutil
from typing import Any

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer

import reference
from fixture_chats import Json
from make_fixtures import FIXTURES, Tensors, collate, write_json, write_tensors

ADAPTERS = FIXTURES / "variants"
SOME = ["k_proj", "v_proj", "down_proj"]
# The first pattern that matches wins, so the order is not the alphabet's.
PATTERNS: Json = {
    "rank_pattern": {r"layers\.1\..*v_proj": 5, ".*v_proj": 3},
    "alpha_pattern": {"down_proj": 1.5},
}
CASES: dict[str, tuple[str, str, Json]] = {
    "rslora": ("llama", "none", {"target_modules": SOME, "use_rslora": True} | PATTERNS),
    "dora": ("llama", "nf4", {"target_modules": SOME, "use_dora": True}),
    "dora-gpt2": ("families/gpt2", "none", {"target_modules": ["c_proj", "lm_head"], "use_dora": True}),
    "tables": ("families/gemma2", "none", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved": (
        "families/qwen3",
        "none",
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ),
    "bert": (
        "families/bert",
        "none",
        {"target_modules": ["word_embeddings", "value"], "modules_to_save": ["pooler"]},
    ),
}
# More trained tokens than the head takes at a time.
ROWS = 9


def read_rows(name: str) -> list[Json]:
    return [json.loads(line) for line in (FIXTURES / name).read_text().splitlines()][:ROWS]


def trained(model: Any) -> Tensors:
    """Under their names in the adapter's file."""

    def stored(name: str) -> str:
        return (
            name.replace(".modules_to_save", "")
            .replace("vector.default.weight", "vector")
            .replace(".default", "")
        )

    return {stored(name): weight for name, weight in model.named_parameters() if weight.requires_grad}


def adapt(family: str, quant: str, options: Json) -> Any:
    if family.endswith("bert"):
        kind, task = hf.AutoModelForSequenceClassification, "SEQ_CLS"
        base = kind.from_pretrained(
            FIXTURES / family, num_labels=3, dtype=torch.float32, attn_implementation="eager"
        )
    else:
        base, task = reference.load_base(str(FIXTURES / family), attn_implementation="eager"), "CAUSAL_LM"
        base.lm_head.weight = torch.nn.Parameter(
            base.lm_head.weight.clone()
        )  # Or merging would change both tables.
    for module in base.base_model.modules():
        if quant == "nf4" and isinstance(module, torch.nn.Linear):
            module.weight.data = reference.through_nf4(module.weight.data)
    return get_peft_model(base, LoraConfig(task_type=task, r=2, lora_alpha=4, **options)).eval()


def save(model: Any, name: str, options: Json) -> None:
    model.save_pretrained(ADAPTERS / name, save_embedding_layers=False)
    (ADAPTERS / name / "README.md").unlink()
    path = ADAPTERS / name / "adapter_config.json"
    # PEFT writes its targets in any order, and sorts the patterns.
    write_json(path, json.loads(path.read_text()) | options | {"base_model_name_or_path": None})


def logits_and_loss(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if model.active_peft_config.task_type == "CAUSAL_LM":
        rows = read_rows("rows.jsonl")
        return model(input_ids=torch.tensor([rows[0]["input_ids"]])).logits[0, -1], model(
            **collate(rows)
        ).loss
    rows = read_rows("classes.jsonl")
    inputs = [{key: torch.tensor([row[key]]) for key in ("input_ids", "token_type_ids")} for row in rows]
    logits = torch.cat([model(**one).logits for one in inputs])
    return logits[0], torch.nn.functional.cross_entropy(logits, torch.tensor([row["label"] for row in rows]))


def loraplus_step(model: Any) -> Tensors:
    optimizer = create_loraplus_optimizer(
        model, torch.optim.AdamW, lr=5e-3, loraplus_lr_ratio=4, loraplus_weight_decay=1.0, eps=1e-3
    )
    optimizer.step()
    return {f"loraplus.{key}": weight.detach() for key, weight in trained(model).items()}


def write_case(name: str, family: str, quant: str, options: Json) -> None:
    model = adapt(family, quant, options)
    found = {
        f"new.{key}": weight.detach().clone() for key, weight in trained(model).items() if "magnitude" in key
    }
    for weight in trained(model).values():  # At zero, one matrix would hide the other's gradient.
        weight.data += 0.1 * torch.randn_like(weight)
    save(model, name, options)
    logits, loss = logits_and_loss(model)
    loss.backward()
    found |= {"logits": logits.detach(), "loss": loss.detach()[None]}
    found |= {f"grad.{key}": weight.grad for key, weight in trained(model).items()}
    if quant == "none":
        adapted = [path for path in model.base_model.targeted_module_names if ".0." not in path]
        merged = model.merge_and_unload().state_dict()
        found |= {f"merged.{path}.weight": merged[f"{path}.weight"].clone() for path in adapted}
    else:
        found |= loraplus_step(model)
    write_tensors(f"variant-{name}", found)


def write_starts() -> None:
    """What each start adds to one layer. PEFT's LoftQ ignores the scale, so that one follows the paper."""
    options: Json = {"target_modules": ["down_proj"], "init_lora_weights": "pissa"}
    pissa = adapt("llama", "none", options).base_model.model.model.layers[1].mlp.down_proj
    weight = reference.load_base(str(FIXTURES / "llama")).model.layers[1].mlp.down_proj.weight.data
    left, values, right = torch.linalg.svd(weight - reference.through_nf4(weight), full_matrices=False)
    starts = {
        "pissa": pissa.get_delta_weight("default").detach(),
        "loftq": left[:, :2] * values[:2] @ right[:2],
    }
    write_tensors("variant-starts", starts | {"pissa.a": pissa.lora_A["default"].weight.detach().abs()})


def main() -> None:
    reference.use_nearest_codes()
    shutil.rmtree(ADAPTERS, ignore_errors=True)
    for name, case in CASES.items():
        torch.manual_seed(0)
        write_case(name, *case)
    write_starts()


if __name__ == "__main__":
    main()
