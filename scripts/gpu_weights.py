"""Write a Llama or Qwen3 model with random weights, a shard at a time, and an adapter for it in `start/`."""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

TOKENIZER = Path(__file__).parent.parent / "tests/fixtures/llama"
RANK = 16
COMMON = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normal(rows: int, cols: int, spread: float, dtype: Any = torch.bfloat16) -> Any:
    return torch.empty(rows, cols, dtype=dtype, device=DEVICE).normal_(std=spread).cpu()


def linear_layers(config: dict[str, Any], index: int) -> dict[str, tuple[int, int]]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (
        config[f"num_{heads}_heads"] * config["head_dim"] for heads in ("attention", "key_value")
    )
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    return {f"model.layers.{index}.{name}": shape for name, shape in shapes.items()}


def shards(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each block adds little to the embedding, or a deep random model would magnify rounding errors."""
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]

    def norms(size: int, *names: str) -> dict[str, Any]:
        return {f"{name}.weight": torch.ones(size, dtype=torch.bfloat16) for name in names}

    yield {"model.embed_tokens.weight": normal(vocabulary, hidden, 1.0)}
    for index in range(config["num_hidden_layers"]):
        layers, block = linear_layers(config, index).items(), f"model.layers.{index}"
        weights = {f"{path}.weight": normal(rows, cols, (2 * cols) ** -0.5) for path, (rows, cols) in layers}
        weights |= norms(hidden, f"{block}.input_layernorm", f"{block}.post_attention_layernorm")
        if config["model_type"] == "qwen3":
            weights |= norms(config["head_dim"], f"{block}.self_attn.q_norm", f"{block}.self_attn.k_norm")
        yield weights
    if config["tie_word_embeddings"]:
        # With a norm of ones, each token would predict itself with a logit far above all others.
        yield {"model.norm.weight": normal(1, hidden, hidden**-0.5).flatten()}
    else:
        yield {"lm_head.weight": normal(vocabulary, hidden, hidden**-0.5)} | norms(hidden, "model.norm")


def write_model(config: dict[str, Any], out: Path) -> None:
    files: dict[str, str] = {}
    count, size = config["num_hidden_layers"] + 2, 0
    for number, shard in enumerate(shards(config), 1):
        name = f"model-{number:05}-of-{count:05}.safetensors"
        save_file(shard, out / name, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, name)
        size += sum(tensor.nbytes for tensor in shard.values())
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (out / "model.safetensors.index.json").write_text(json.dumps(index))
    (out / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOKENIZER / name, out / name)


def write_adapter(config: dict[str, Any], out: Path) -> None:
    tensors = {}
    for index in range(config["num_hidden_layers"]):
        for path, (rows, cols) in linear_layers(config, index).items():
            # At zero, B would hide A's gradient.
            for name, shape, spread in (("A", (RANK, cols), (3 * cols) ** -0.5), ("B", (rows, RANK), 0.01)):
                tensors[f"base_model.model.{path}.lora_{name}.weight"] = normal(*shape, spread, torch.float32)
    save_file(tensors, out / "adapter_model.safetensors", metadata={"format": "pt"})
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": RANK,
        "lora_alpha": 2 * RANK,
        "lora_dropout": 0.0,
        "target_modules": [path.rpartition(".")[2] for path in linear_layers(config, 0)],
    }
    (out / "adapter_config.json").write_text(json.dumps(settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a file of scripts/shapes")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    config = COMMON | json.loads(args.shape.read_text())
    (args.out / "start").mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    write_model(config, args.out)
    write_adapter(config, args.out / "start")


if __name__ == "__main__":
    main()
