"""Read the keys of a recipe that the scripts need. Where `peft` would choose a default, they take QLoRA's."""

import csv
import json
import tomllib
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Recipe = dict[str, dict[str, Any]]

DEFAULTS: Recipe = {
    "model": {"revision": "main", "quant": "nf4", "double_quant": True, "compute_dtype": "auto"},
    "lora": {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": "all-linear"},
    "data": {"max_length": 1024},
    "train": {
        "task": "sft",
        "output_dir": "runs/lora",
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 1,
        "num_train_epochs": 1,
        "learning_rate": 2e-4,
        "optim": "paged_adamw_8bit",
        "gradient_checkpointing": True,
        "group_by_length": True,
        "shuffle": True,
        "logging_steps": 1,
        "seed": 42,
    },
}


def load(path: str | Path, overrides: list[str]) -> Recipe:
    given = tomllib.loads(Path(path).read_text(encoding="utf-8"))
    recipe = {name: values | given.get(name, {}) for name, values in DEFAULTS.items()}
    for override in overrides:
        key, text = override.split("=", 1)
        section, name = key.split(".", 1)
        try:
            recipe[section][name] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            recipe[section][name] = text
    return recipe


def read_rows(path: str | Path, columns: list[str] | None = None) -> list[Row]:
    path = Path(path)
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".json":
            return list(json.load(file))
        if path.suffix == ".tsv":
            return list(csv.DictReader(file, columns, delimiter="\t", quoting=csv.QUOTE_NONE))
        if path.suffix == ".csv":
            return list(csv.DictReader(file, columns))
        return [json.loads(line) for line in file if line.strip()]
