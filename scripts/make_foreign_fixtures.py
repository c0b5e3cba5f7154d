"""Write models that transformers saved quantized, adapters as other trainers leave them, and their losses."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import reference
from fixture_chats import Json
from make_fixtures import EXPECTED, FIXTURES, require, write_json

TEXT = "Is the tea hot?<tool>Yes, it is.</tool> And the lemonade?"
NF4: Json = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
# A list of skipped modules replaces the usual one, so that this head is quantized.
SKIPPING: Json = {"llm_int8_skip_modules": ["model.layers.0.mlp"], "bnb_4bit_quant_storage": "bfloat16"}
MODELS: dict[str, tuple[str, Json]] = {
    "nf4": ("llama", NF4),
    "int8": ("llama", {"load_in_8bit": True}),
    "fp4-skipping": ("mistral", {"load_in_4bit": True} | SKIPPING),
    "gpt2": ("families/gpt2", NF4),
    "bert": ("families/bert", NF4),
}
PATTERN = (
    r"(?:.*?(?:vision|text).*?q_proj.*?)|(?:\bmodel\.layers\.[\d]{1,}(?!.*\.up_)\.(?:mlp|attn)\.\w+_proj)"
)
NARROWED: Json = {
    "target_modules": ["q_proj", "v_proj", "query_key_value", "model.layers.0.mlp.up_proj"],
    "layers_to_transform": 1,
    "layers_pattern": "layers",
    "exclude_modules": ["self_attn.v_proj"],
    "use_dora": True,
}
# The base, the rows of its tables, and the adapter's options.
ADAPTERS: dict[str, tuple[str, int, Json]] = {
    "pattern": ("llama", 320, {"target_modules": PATTERN, "exclude_modules": r".*\.0\..*gate_proj"}),
    "narrowed": ("llama", 320, NARROWED),
    "grown": ("mistral", 324, {"target_modules": ["q_proj"]}),
    "grown-saved": ("llama", 322, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    "shrunk": ("llama", 318, {"target_modules": ["q_proj", "lm_head"]}),
}


def text_loss(model: Any, tokenizer_folder: Path) -> float:
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(tokenizer_folder)
    ids = torch.tensor([[*tokenizer(TEXT).input_ids, tokenizer.eos_token_id]])
    return float(model.eval()(input_ids=ids, labels=ids).loss)


def class_loss(model: Any) -> float:
    def loss(row: Json) -> float:
        return float(
            model.eval()(**{key.replace("label", "labels"): torch.tensor([row[key]]) for key in row}).loss
        )

    rows = [json.loads(line) for line in (FIXTURES / "classes.jsonl").read_text().splitlines()]
    return sum(map(loss, rows)) / len(rows)


def write_model(name: str, family: str, settings: Json) -> float:
    folder, is_encoder = FIXTURES / "prequantized" / name, name == "bert"
    kind: Any = hf.AutoModelForSequenceClassification if is_encoder else hf.AutoModelForCausalLM
    options: Json = {"attn_implementation": "eager"} | ({"num_labels": 3} if is_encoder else {})
    config = hf.BitsAndBytesConfig(**settings)
    with tempfile.TemporaryDirectory() as original:
        # Only a head that is in the files gets quantized.
        kind.from_pretrained(FIXTURES / family, **options).save_pretrained(original)
        model = kind.from_pretrained(original, quantization_config=config, device_map="cpu", **options)
        plain = kind.from_pretrained(original, dtype=torch.float32, **options)
    model.save_pretrained(folder, max_shard_size="50KB" if name == "fp4-skipping" else "1GB")
    (folder / "generation_config.json").unlink(missing_ok=True)

    for path, weight in reference.expanded(model).items():
        module = plain.get_submodule(path)
        module.weight.data = weight if isinstance(module, torch.nn.Linear) else weight.T
    if is_encoder:
        return class_loss(plain)
    return text_loss(PeftModel.from_pretrained(plain, FIXTURES / f"{family}-start"), FIXTURES / family)


def load_resized(family: str, rows: int, dtype: torch.dtype) -> Any:
    base = reference.load_base(str(FIXTURES / family), dtype=dtype, attn_implementation="eager")
    base.resize_token_embeddings(rows, mean_resizing=False)
    return base


def as_a_trainers_pickle(folder: Path) -> None:
    """With the names of a living model's `state_dict`."""
    path = folder / "adapter_model.safetensors"
    names = {
        ".lora_A.": ".lora_A.default.",
        ".lora_B.": ".lora_B.default.",
        "_vector": "_vector.default.weight",
    }
    tensors = {
        name.replace(old, names[old]): one
        for name, one in load_file(path).items()
        for old in names
        if old in name
    }
    torch.save(tensors, folder / "adapter_model.bin")
    path.unlink()


def write_adapter(name: str, family: str, rows: int, options: Json) -> float:
    folder = FIXTURES / "foreign" / name
    dtype = torch.bfloat16 if family == "llama" else torch.float16
    base = load_resized(family, rows, dtype)
    for table in (base.get_input_embeddings(), base.lm_head):
        table.weight[320:].normal_(std=float(table.weight.float().std()))
    model = get_peft_model(base, LoraConfig(r=2, lora_alpha=4, **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder, save_embedding_layers=rows != 320)
    (folder / "README.md").unlink()
    path = folder / "adapter_model.safetensors"
    save_file({key: one.to(dtype) for key, one in load_file(path).items()}, path, {"format": "pt"})
    config = folder / "adapter_config.json"
    write_json(config, json.loads(config.read_text()) | options | {"base_model_name_or_path": family})
    if rows > 320:
        tokenizer: Any = hf.AutoTokenizer.from_pretrained(FIXTURES / family)
        tokenizer.add_tokens(["<tool>", "</tool>"], special_tokens=True)
        tokenizer.save_pretrained(folder)

    loaded = PeftModel.from_pretrained(load_resized(family, rows, torch.float32), folder)
    loss = text_loss(loaded, folder if rows > 320 else FIXTURES / family)
    with loaded.disable_adapter():
        require(
            abs(text_loss(loaded, folder if rows > 320 else FIXTURES / family) - loss) > 1e-3,
            f"{name} is idle",
        )
    if name == "narrowed":
        as_a_trainers_pickle(folder)
    return loss


def main() -> None:
    torch.manual_seed(0)
    reference.use_nearest_codes()
    for name in ("prequantized", "foreign"):
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
    with torch.no_grad():
        models = {name: write_model(name, *case) for name, case in MODELS.items()}
        adapters = {name: write_adapter(name, *case) for name, case in ADAPTERS.items()}
    write_json(EXPECTED / "foreign.json", {"text": TEXT, "prequantized": models, "foreign": adapters})


if __name__ == "__main__":
    main()
