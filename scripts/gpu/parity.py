"""The stages of the GPU check that ask whether the results are right."""

import json
import math
import os
import re
import shutil
from array import array
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpu.rig import FIXTURES, CheckError, CommandError, Rig, Run, UnavailableError, require, within

ADAPTER = "adapter_model.safetensors"
# Relative, against the CPU in f32: the loss, the gradient norm, and the adapter's change in the L2 norm.
LIMITS = {"f32": (1e-4, 1e-4, 1e-3), "f16": (1e-3, 5e-3, 2e-2), "bf16": (5e-3, 3e-2, 1e-1)}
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
DROPOUT = ["lora.lora_dropout=0.1", "model.dropout=0.1"]
PORTABLE = "model.kernels=portable"
PAGED = "the optimizer's state now lives in host memory"
MEASURES = f"{PAGED}|micro-batches are now split|activations now wait in host memory"
# cuBLAS's kernels, which racecheck would take long over.
LIBRARY_KERNELS = ["gemm", "gemv", "nvjet", "cutlass", "cublas", "xmma"]


def fixture(family: str) -> list[str]:
    return [f"model.name_or_path={FIXTURES / family}", f"data.train={FIXTURES / 'rows.jsonl'}", *TRAINING]


def model(rig: Rig, name: str) -> list[str]:
    """The fixtures have odd sizes. `small` has a real model's head size, and rows of several tiles."""
    if name != "small":
        return [*fixture(name), f"lora.init_from={FIXTURES / name}-start"]
    rows = rig.made_rows(name, [150, 9, 65, 130])
    batch = ["train.per_device_train_batch_size=2", "train.gradient_accumulation_steps=1"]
    return [*rig.made_model(name), *rows, *TRAINING, *batch]


def doctor(rig: Rig) -> str:
    try:
        output, succeeded = rig.peft("doctor", "--json"), True
    except CommandError as error:
        output, succeeded = error.output, False
        if "\n{" not in f"\n{output}":
            raise
    report = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    rig.machine.figures["doctor"] = report
    findings = [
        (f"{finding['operation']} ({device['name']}, {check['kernels']})", finding["passed"])
        for device in report["devices"]
        for check in device["checks"]
        for finding in check["operations"]
    ]
    faults = ", ".join(name for name, passed in findings if not passed)
    remedies = "; ".join(report["remedies"])
    require(
        succeeded and report["passed"] is True and not faults, faults or remedies or "it reports a failure"
    )
    # It also passes on a machine with no GPU.
    cards = [device["hardware"] for device in report["devices"] if device["name"] == rig.device]
    require(cards, f"{rig.device} is not listed: {remedies}")
    require(report["nccl_passed"], f"NCCL was not checked: {remedies}")
    return f"{len(findings)} operations and NCCL; {rig.device} is {cards[0]}"


def read_adapter(folder: Path) -> dict[str, list[float]]:
    data = (folder / ADAPTER).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            require(entry["dtype"] == "F32", f"{name} is stored as {entry['dtype']}")
            first, end = entry["data_offsets"]
            tensors[name] = array("f", data[start + first : start + end]).tolist()
    return tensors


def agree(got: Run, want: Run, start: Path, dtype: str) -> str:
    """Requires that two runs from the adapter in `start` are as close as `dtype` allows."""
    adapters = [read_adapter(folder) for folder in (got.out, want.out, start)]
    require(adapters[0].keys() == adapters[1].keys(), "the adapters have different tensors")
    ours, theirs, before = ([x for name in sorted(one) for x in one[name]] for one in adapters)
    update = math.dist(ours, theirs) / math.dist(theirs, before)
    gaps = {"loss": got.gap(want, "loss"), "grad_norm": got.gap(want, "grad_norm"), "update": update}
    return within(
        {name: (gap, limit) for (name, gap), limit in zip(gaps.items(), LIMITS[dtype], strict=True)}
    )


def against_cpu(rig: Rig, label: str, family: str, dtype: str, *more: str) -> str:
    name, settings = re.sub(r"\W+", "-", label), [*model(rig, family), *more]
    if dtype == "bf16":
        dtype = "auto"  # A card without bf16 takes f16, and the check is skipped below.
    on_cpu = ["model.device_map=cpu", "model.compute_dtype=f32", "model.kernels=fused"]
    want = rig.train(f"{name}-cpu", *settings, *on_cpu)
    got = rig.train(name, *settings, f"model.compute_dtype={dtype}")
    kernels = "portable forms" if PORTABLE in more else "CUDA kernels"
    if dtype == "auto":
        if f"{kernels} in f16" in got.log:
            raise UnavailableError(f"{rig.device} has no bf16")
        dtype = "bf16"
    require(f"{kernels} in {dtype}" in got.log, f"the run did not use {kernels} in {dtype}")
    start = dict(one.split("=", 1) for one in settings)["lora.init_from"]
    return agree(got, want, Path(start), dtype)


def maps(rig: Rig) -> None:
    """One layer on the card and one on the CPU, in a pipeline; and a replica on each of two cards."""
    card = f'"{rig.device}"'
    for label, (first, second) in {
        "card, then CPU": (card, '"cpu"'),
        "CPU, then card": ('"cpu"', card),
    }.items():
        table = f"model.device_map={{embed={first},layers.0={first},layers.1={second},head={second}}}"
        rig.check(label, partial(against_cpu, rig, label, "llama", "f32", table))

    def replicas() -> str:
        settings = [*model(rig, "llama"), "model.compute_dtype=f32"]
        halves = ["train.data_parallel=2", "train.gradient_accumulation_steps=1"]
        try:
            got = rig.train("replicas", *settings, *halves)
        except CommandError as error:
            if "but this machine has" in error.output:
                raise UnavailableError("there is no second card") from error
            raise
        require("through host memory" not in got.log, "NCCL was not used")
        want = rig.train("replicas-cpu", *settings, "model.device_map=cpu")
        return agree(got, want, FIXTURES / "llama-start", "f32")

    rig.check("two replicas, by NCCL", replicas)


def parity(rig: Rig) -> None:
    cases = {f"{dtype}, nf4": ["llama", dtype] for dtype in LIMITS}
    cases |= {f"f32, {quant}": ["llama", "f32", f"model.quant={quant}"] for quant in ("none", "fp4", "int8")}
    cases |= {
        "f32, dropout": ["llama", "f32", *DROPOUT],
        "bf16, window, dropout": ["mistral", "bf16", *DROPOUT],
        "f32, portable, dropout": ["mistral", "f32", PORTABLE, *DROPOUT],
        "bf16, portable": ["llama", "bf16", PORTABLE],
    }
    cases |= {f"{dtype}, wide heads": ["small", dtype] for dtype in LIMITS}
    rig.check_all({label: partial(against_cpu, rig, label, *case) for label, case in cases.items()})


def identical(got: Run, want: Run) -> str:
    for key in ("loss", "grad_norm"):
        require(got.gap(want, key) == 0, f"{key} differs by {got.gap(want, key):.1e}")
    for file in (ADAPTER, f"checkpoint-{len(want.lines)}/optimizer.safetensors"):
        require((got.out / file).read_bytes() == (want.out / file).read_bytes(), f"{file} differs")
    return "equal bytes"


def repeats(rig: Rig) -> None:
    # At this rank the optimizer's state is in 8 bits, and takes more memory than the idle buffers.
    settings = [*fixture("llama"), *DROPOUT, "lora.r=256", "train.save_steps=2"]

    def plain(dtype: str = "auto") -> Run:
        train = partial(rig.train, f"plain-{dtype}", *settings, f"model.compute_dtype={dtype}")
        return rig.once(f"repeats-{dtype}", train)

    def offloaded() -> str:
        run = rig.train("offloaded", *settings, "train.activation_offloading=true")
        require("has no effect" not in run.log, "nothing was offloaded")
        return identical(run, plain())

    def paged() -> str:
        """Bisects for a limit that pages the optimizer, and takes no further measure."""
        low, high = plain().peak_bytes * 3 // 4, plain().peak_bytes
        for attempt in range(6):
            limit = (low + high) // 2
            try:
                run = rig.train(f"paged-{attempt}", *settings, f'model.max_memory={{"{rig.device}"={limit}}}')
            except CommandError as error:
                if not re.search("out of memory|needs (about|more)|the weights take", error.output):
                    raise
                low = limit
                continue
            measures = len(re.findall(MEASURES, run.log))
            if measures == 1 and PAGED in run.log:
                require(run.peak_bytes <= limit, f"{run.peak_bytes} bytes were taken, of {limit}")
                return f"{identical(run, plain())} within {limit} bytes"
            low, high = (limit, high) if measures else (low, limit)
        raise CheckError("no limit was found that pages the optimizer alone")

    def resumed(dtype: str) -> str:
        name, want = f"resumed-{dtype}", plain(dtype)
        shutil.copytree(want.out, rig.work / name)
        shutil.rmtree(rig.work / name / "checkpoint-4")
        for file in (ADAPTER, "summary.json"):
            (rig.work / name / file).unlink()
        run = rig.train(name, *settings, f"model.compute_dtype={dtype}", flags=["--resume"])
        require(re.search("resuming .*checkpoint-2", run.log), "the run started afresh")
        return identical(run, want)

    bodies: dict[str, Callable[[], str]] = {
        "paged optimizer": paged,
        "second run": lambda: identical(rig.train("second", *settings), plain()),
        "offloaded activations": offloaded,
        "resumed": partial(resumed, "auto"),
        "resumed in f16": partial(resumed, "f16"),
    }
    rig.check_all(bodies)


def sanitized(rig: Rig, program: str, tool: str, family: str) -> str:
    # peft checks the status of its own calls; the libraries make some that are meant to fail.
    under = [program, "--tool", tool, "--error-exitcode=99", "--report-api-errors=no", "--print-limit=20"]
    if tool == "racecheck":
        under += [word for part in LIBRARY_KERNELS for word in ("--kernel-name-exclude", f"kns={part}")]
    settings = [*model(rig, family), "train.max_steps=1", *(DROPOUT if family != "small" else [])]
    clean = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}[tool]
    try:
        log = rig.train(f"{tool}-{family}", *settings, program=partial(rig.peft, under=under)).log
    except CommandError as error:
        if "Device not supported" in error.output:
            raise UnavailableError("compute-sanitizer does not support this device") from error
        raise
    require(clean in log, log.strip().splitlines()[-1])
    return clean


def sanitizer(rig: Rig) -> None:
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if not program:
        raise UnavailableError("compute-sanitizer is not installed")
    cases = [(tool, family) for family in ("mistral", "small") for tool in ("memcheck", "racecheck")]
    rig.check_all({", ".join(case): partial(sanitized, rig, program, *case) for case in cases})
