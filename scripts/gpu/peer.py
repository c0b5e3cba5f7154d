"""The GPU check's peer: transformers and PEFT in a plain loop, which needs neither TRL nor datasets.

It takes the same arguments as `peft train`, and leaves metrics.jsonl and summary.json. The rows must be
tokenized and of one length, the learning rate constant, and `lora.init_from` set.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # The imports below are from scripts/.

from lib.recipe import Recipe, load, read_rows


def adapted_model(recipe: Recipe, device: Any, dtype: Any) -> Any:
    base, options = recipe["model"], {}
    if base["quant"] != "none":
        options["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_8bit=base["quant"] == "int8",
            load_in_4bit=base["quant"] != "int8",
            bnb_4bit_quant_type="fp4" if base["quant"] == "fp4" else "nf4",
            bnb_4bit_use_double_quant=base["double_quant"],
            bnb_4bit_compute_dtype=dtype,
        )
    model = hf.AutoModelForCausalLM.from_pretrained(
        base["name_or_path"], dtype=dtype, device_map=str(device), attn_implementation="sdpa", **options
    )
    if recipe["train"]["gradient_checkpointing"]:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return peft.PeftModel.from_pretrained(model, recipe["lora"]["init_from"], is_trainable=True).train()


def train(recipe: Recipe) -> None:
    settings, device = recipe["train"], torch.device(recipe["model"]["device_map"])
    on_gpu = device.type == "cuda"
    dtype = torch.float32
    if on_gpu:
        torch.cuda.set_device(device)
        dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    model = adapted_model(recipe, device, dtype)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, settings["learning_rate"], weight_decay=0.0, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    rows = torch.tensor([[row["input_ids"], row["labels"]] for row in read_rows(recipe["data"]["train"])])
    size, parts = settings["per_device_train_batch_size"], settings["gradient_accumulation_steps"]
    if on_gpu:  # What loading left behind does not count against the peer.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    out = Path(settings["output_dir"])
    out.mkdir(parents=True, exist_ok=True)
    lines, tokens, seconds = [], 0, 0.0
    for step, taken in enumerate(rows.split(size * parts)[: settings["max_steps"]], 1):
        began, losses = time.perf_counter(), []
        for batch in taken.to(device).split(size):
            ids, labels = (part.contiguous() for part in batch.unbind(1))
            with torch.autocast(device.type, dtype, enabled=on_gpu):
                loss = model(input_ids=ids, labels=labels, use_cache=False).loss / parts
            scaler.scale(loss).backward()
            losses.append(loss.detach())
            tokens += ids.numel()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(weights, settings.get("max_grad_norm", 1.0))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        line = {"step": step, "loss": float(sum(losses)), "grad_norm": float(norm), "tokens": tokens}
        seconds += time.perf_counter() - began  # Reading the values waited for the device.
        lines.append(json.dumps(line | {"seconds": seconds}) + "\n")
        print(lines[-1], end="", flush=True)
    (out / "metrics.jsonl").write_text("".join(lines))

    summary = {
        "peak_bytes_by_device": {
            str(device): torch.cuda.max_memory_reserved() if on_gpu else resident_peak()
        },
        "peak_allocated_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
        "dtype": str(dtype).removeprefix("torch."),
        "versions": {package.__name__: package.__version__ for package in (torch, hf, peft)},
    }
    (out / "summary.json").write_text(json.dumps(summary))


def resident_peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["train"])
    parser.add_argument("--adapter", required=True)
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()
    train(load(args.adapter, args.set))


if __name__ == "__main__":
    main()
