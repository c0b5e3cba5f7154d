"""The stages of the GPU check for families, tasks and adapters that use operations of their own."""

import json

from gpu.compare import check_cases, fixture, wide_heads
from gpu.rig import FIXTURES, Rig, require


def qwen3(rig: Rig) -> None:
    """Qwen3 has a norm on each head's queries and keys, and its head is its embedding."""
    check_cases(rig, {"tiny": fixture("families/qwen3")})
    check_cases(rig, {"wide heads": wide_heads(rig, "small-qwen3")})


def lengths(rig: Rig) -> None:
    """Every micro-batch has another size, and rows end on both sides of the edges of attention's tiles."""
    steps = [[2, 17, 3], [129, 64, 31], [15, 16, 33], [63, 128, 65]]
    rows = rig.made_rows(FIXTURES / "llama/config.json", [length for step in steps for length in step])
    settings = [*rows, "train.gradient_accumulation_steps=1"]
    cases = {
        "full attention": [*fixture("llama"), *settings],
        "window": [*fixture("mistral"), *settings],
    }
    check_cases(rig, cases)


def dora(rig: Rig) -> None:
    cases = {
        "dropout": [*fixture("llama", "variants/dora"), "lora.lora_dropout=0.1"],
        "gpt2 and its head": [*fixture("families/gpt2", "variants/dora-gpt2"), "model.quant=none"],
    }
    check_cases(rig, cases)


def pairs(rig: Rig) -> None:
    """Both answers of a pair attend to one copy of their prompt."""
    settings = fixture("llama", rows="pairs.jsonl")
    check_cases(rig, {task: [*settings, f"train.task={task}"] for task in ("orpo", "dpo")})


def classifiers(rig: Rig) -> None:
    task = ["train.task=classify", "train.class_weights=[0.5,2,1]"]
    # This loss has a term for each row, not each token. A step takes all rows, so that rounding averages out.
    task.append("train.per_device_train_batch_size=7")
    encoder = fixture("families/bert", "families/bert-classify-start", "classes.jsonl")
    decoder = fixture("llama", "families/llama-classify-start", "classes.jsonl")
    check_cases(rig, {"bert": [*encoder, *task], "llama, L1": [*decoder, *task, "train.l1_coef=1e-3"]})


def fused(rig: Rig) -> None:
    """Phi-3 has one layer for q, k and v, and one for gate and up. GPT-2 has one for q, k and v."""
    check_cases(rig, {family: fixture(f"families/{family}") for family in ("phi3", "gpt2")})


def heads(rig: Rig) -> None:
    """The embedding and the head are trained."""
    cases = {
        "through adapters": fixture("families/gemma2", "variants/tables"),
        "whole": fixture("families/qwen3", "variants/saved"),
    }
    check_cases(rig, cases)


def generate(rig: Rig) -> str:
    """Greedy tokens through the KV cache, in f32, where no near tie flips."""
    prompts = rig.work / "prompts.jsonl"
    prompts.write_text(json.dumps({"prompt": "Two teas to go, please."}) + "\n")

    def tokens(family: str, device: str) -> list[int]:
        settings = ["--set", f"model.device_map={device}", "--set", "model.compute_dtype=f32"]
        options = ["--input", prompts, "--max-new-tokens", "12"]
        output = rig.peft("generate", "--from", FIXTURES / family, *options, *settings)
        reply = next(line for line in output.splitlines() if line.startswith("{"))
        return list(json.loads(reply)["tokens"])

    count = 0
    for family in ("llama", "mistral"):
        got, want = tokens(family, rig.device), tokens(family, "cpu")
        require(len(want) > 1, f"{family} stops before it uses the cache")
        require(got == want, f"{family} gives {got}, and on the CPU {want}")
        count += len(want)
    return f"{count} equal tokens"
