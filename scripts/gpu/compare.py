"""Trains one recipe on the GPU and on the CPU in f32, and compares the two runs."""

import json
import math
import re
from array import array
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from gpu.rig import FIXTURES, Rig, Run, UnavailableError, require, shape_file, within

ADAPTER = "adapter_model.safetensors"
# The largest relative errors. That of the update is in the L2 norm of the adapter's change.
LIMITS = {
    "f32": {"loss": 1e-4, "grad_norm": 1e-4, "update": 1e-3},
    "f16": {"loss": 1e-3, "grad_norm": 5e-3, "update": 2e-2},
    "bf16": {"loss": 5e-3, "grad_norm": 3e-2, "update": 1e-1},
}
# Every part of the optimizer is in play. With a tiny epsilon, the rounding of gradients near zero would
# decide the sign of whole updates.
TRAINING = [
    "train.per_device_train_batch_size=3",
    "train.gradient_accumulation_steps=2",
    "train.max_steps=4",
    "train.learning_rate=2e-3",
    "train.adam_epsilon=1e-3",
    "train.weight_decay=0.1",
    "train.max_grad_norm=0.3",
]
PORTABLE = "model.kernels=portable"


def fixture(model: str, adapter: str | None = None, rows: str = "rows.jsonl") -> list[str]:
    """The settings for a tiny model of tests/fixtures, by default with its own initial adapter."""
    return [
        f"model.name_or_path={FIXTURES / model}",
        f"lora.init_from={FIXTURES / (adapter or f'{model}-start')}",
        f"data.train={FIXTURES / rows}",
        *TRAINING,
    ]


def wide_heads(rig: Rig, shape: str) -> list[str]:
    """The fixtures have odd sizes. This model has a real one's head size, and rows of several tiles."""
    rows = rig.made_rows(shape_file(shape), [150, 9, 65, 130])
    batch = ["train.per_device_train_batch_size=2", "train.gradient_accumulation_steps=1"]
    return [*rig.made_model(shape), *rows, *TRAINING, *batch]


def read_adapter(folder: Path) -> dict[str, list[float]]:
    data = (folder / ADAPTER).read_bytes()
    header_end = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:header_end]).items():
        if name != "__metadata__":
            require(entry["dtype"] == "F32", f"{name} is stored as {entry['dtype']}")
            first, end = entry["data_offsets"]
            tensors[name] = array("f", data[header_end + first : header_end + end]).tolist()
    return tensors


def agree(got: Run, want: Run, initial: Path, dtype: str) -> str:
    """Requires that two runs from the adapter in `initial` are as close as `dtype` allows."""
    adapters = [read_adapter(folder) for folder in (got.out, want.out, initial)]
    require(adapters[0].keys() == adapters[1].keys(), "the adapters have different tensors")
    names = sorted(adapters[0])
    ours, theirs, before = ([x for name in names for x in adapter[name]] for adapter in adapters)
    errors = {
        "loss": got.gap(want, "loss"),
        "grad_norm": got.gap(want, "grad_norm"),
        "update": math.dist(ours, theirs) / math.dist(theirs, before),
    }
    return within({name: (error, LIMITS[dtype][name]) for name, error in errors.items()})


def against_cpu(rig: Rig, label: str, dtype: str, settings: list[str]) -> str:
    name = re.sub(r"\W+", "-", label)
    on_cpu = ["model.device_map=cpu", "model.compute_dtype=f32", "model.kernels=fused"]
    want = rig.train(f"{name}-cpu", *settings, *on_cpu)
    # With `auto`, a GPU without bf16 takes f16 instead of refusing the run.
    got = rig.train(name, *settings, f"model.compute_dtype={'auto' if dtype == 'bf16' else dtype}")
    kernels = "portable forms" if PORTABLE in settings else "CUDA kernels"
    if dtype == "bf16" and f"{kernels} in f16" in got.log:
        raise UnavailableError(f"{rig.device} has no bf16")
    require(f"{kernels} in {dtype}" in got.log, f"the run did not use {kernels} in {dtype}")
    initial = dict(setting.split("=", 1) for setting in settings)["lora.init_from"]
    return agree(got, want, Path(initial), dtype)


def check_cases(rig: Rig, cases: Mapping[str, list[str]]) -> None:
    """Compares each recipe in f32, which shows a wrong result, and in bf16, which has other kernels."""
    checks = {}
    for name, settings in cases.items():
        for dtype in ("f32", "bf16"):
            label = f"{dtype}, {name}"
            checks[label] = partial(against_cpu, rig, label, dtype, settings)
    rig.check_all(checks)
