"""Write a model folder with random weights: a tiny one of a family, or a full-size one from a config.json."""

import argparse
from typing import Any

import torch
import transformers as hf

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODER: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 320,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TINY = {"llama": DECODER | {"rope_parameters": LLAMA3_ROPE}, "mistral": DECODER | {"sliding_window": 24}}


def tiny(family: str) -> Any:
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **TINY[family]))
    for weight in model.parameters():  # Large enough that a wrong norm, bias or RoPE shows in the loss.
        weight.data += 0.08 * torch.randn_like(weight)
    return model


def full_size(config_file: str) -> Any:
    config = hf.AutoConfig.from_pretrained(config_file)
    config.vocab_size = max(config.vocab_size, DECODER["vocab_size"])  # It must hold the borrowed tokenizer.
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", help=f"{', '.join(TINY)}, or a config.json")
    parser.add_argument("out")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    model = tiny(args.what) if args.what in TINY else full_size(args.what)
    model.save_pretrained(args.out, max_shard_size="2GB")
    hf.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(args.out)


if __name__ == "__main__":
    main()
