"""Writes which files Python's `datasets` gives each split of some made-up data sets."""

import json
import tempfile
from pathlib import Path
from typing import Any

from datasets import load_dataset_builder

OUTPUT = Path(__file__).parent.parent / "tests/fixtures/expected/splits.json"

BY_NAMES = [
    "rows.jsonl more/rows.jsonl .hidden/rows.jsonl __cache__/rows.jsonl dataset_infos.json notes.md",
    "train.jsonl test.jsonl valid.jsonl other.jsonl",
    "my_train_1.csv my_train_0.csv dev2.csv contest.csv pretrained.csv my-eval.csv Test.csv",
    "data/training/a.jsonl data/training/test.jsonl data/val-2/a.jsonl x_testing/deep/a.jsonl train.jsonl",
    "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl "
    "data/test_sft-00000-of-00001-ab12.jsonl dev.jsonl",
    "data/train-0-of-2.jsonl data/test-0-of-1.jsonl",
    "train_test.jsonl validation.jsonl",
    "train.jsonl.gz evaluation.jsonl.gz",
]
FILES = "a/test-0.jsonl a/train-0.jsonl a/train-1.jsonl b/deep/train.jsonl b/dev.jsonl extra.jsonl"
CARDS: list[list[dict[str, Any]]] = [
    [{"config_name": "one", "data_files": "*.jsonl"}],
    [{"config_name": "one", "data_files": ["extra.jsonl", "a/train-*"]}],
    [{"config_name": "one", "data_files": "**/train*.jsonl"}, {"config_name": "two", "data_files": "b/**"}],
    [{"config_name": "a", "data_dir": "a"}, {"config_name": "b", "data_dir": "b", "default": True}],
    [{"config_name": "a", "data_dir": "a", "data_files": [{"split": "first", "path": "**/*-0.jsonl"}]}],
    [
        {
            "config_name": "default",
            "data_files": [
                {"split": "train", "path": "a/train-[01].jsonl"},
                {"split": "held_out", "path": ["b/dev.jsonl", "a/test-*"]},
            ],
        }
    ],
]


def case(names: str, configs: list[dict[str, Any]] | None) -> dict[str, Any]:
    card = {"configs": configs} if configs else None
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve() / "set"
        for name in names.split():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text("{}")
        # JSON is YAML.
        (root / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n" if card else "")
        expected = {}
        for name in [config["config_name"] for config in configs or [{"config_name": "default"}]]:
            builder = load_dataset_builder(str(root), name if card else None, cache_dir=f"{folder}/cache")
            expected[name] = {
                str(split): [str(Path(file).relative_to(root)) for file in files]
                for split, files in builder.config.data_files.items()
            }
    return {"files": sorted([*names.split(), "README.md"]), "card": card, "expected": expected}


if __name__ == "__main__":
    cases = [case(names, None) for names in BY_NAMES] + [case(FILES, configs) for configs in CARDS]
    OUTPUT.write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
