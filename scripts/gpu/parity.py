"""The stages of the GPU check that ask whether the results are right."""

import json
import os
import re
import shutil
from collections.abc import Callable
from functools import partial

from gpu.compare import ADAPTER, LIMITS, PORTABLE, TRAINING, against_cpu, agree, fixture, wide_heads
from gpu.rig import FIXTURES, CheckError, CommandError, Rig, Run, UnavailableError, require

DROPOUT = ["lora.lora_dropout=0.1", "model.dropout=0.1"]
PAGED = "the optimizer's state now lives in host memory"
REMEDIES = f"{PAGED}|micro-batches are now split|activations now wait in host memory"
# cuBLAS's kernels, which racecheck would take long over.
LIBRARY_KERNELS = ["gemm", "gemv", "nvjet", "cutlass", "cublas", "xmma"]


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
    gpus = [device["hardware"] for device in report["devices"] if device["name"] == rig.device]
    require(gpus, f"{rig.device} is not listed: {remedies}")
    require(report["nccl_passed"], f"NCCL was not checked: {remedies}")
    return f"{len(findings)} operations and NCCL; {rig.device} is {gpus[0]}"


def maps(rig: Rig) -> None:
    """One layer on the GPU and one on the CPU, in a pipeline; and a replica on each of two GPUs."""
    gpu, cpu = f'"{rig.device}"', '"cpu"'
    for label, (first, second) in {"GPU, then CPU": (gpu, cpu), "CPU, then GPU": (cpu, gpu)}.items():
        table = f"model.device_map={{embed={first},layers.0={first},layers.1={second},head={second}}}"
        rig.check(label, partial(against_cpu, rig, label, "f32", [*fixture("llama"), table]))

    def replicas() -> str:
        settings = [*fixture("llama"), "model.compute_dtype=f32"]
        halves = ["train.data_parallel=2", "train.gradient_accumulation_steps=1"]
        try:
            got = rig.train("replicas", *settings, *halves)
        except CommandError as error:
            if "but the last GPU is" in error.output:
                raise UnavailableError("there is no second GPU") from error
            raise
        require("through host memory" not in got.log, "NCCL was not used")
        want = rig.train("replicas-cpu", *settings, "model.device_map=cpu")
        return agree(got, want, FIXTURES / "llama-start", "f32")

    rig.check("two replicas, by NCCL", replicas)


def parity(rig: Rig) -> None:
    llama, mistral = fixture("llama"), fixture("mistral")
    cases = [(dtype, "nf4", llama) for dtype in LIMITS]
    cases += [("f32", quant, [*llama, f"model.quant={quant}"]) for quant in ("none", "fp4", "int8")]
    cases += [
        ("f32", "dropout", [*llama, *DROPOUT]),
        ("bf16", "window, dropout", [*mistral, *DROPOUT]),
        ("f32", "portable, dropout", [*mistral, PORTABLE, *DROPOUT]),
        ("bf16", "portable", [*llama, PORTABLE]),
    ]

    def wide(label: str, dtype: str) -> str:
        return against_cpu(rig, label, dtype, wide_heads(rig, "small"))

    checks: dict[str, Callable[[], str]] = {}
    for dtype, name, settings in cases:
        label = f"{dtype}, {name}"
        checks[label] = partial(against_cpu, rig, label, dtype, settings)
    for dtype in LIMITS:
        label = f"{dtype}, wide heads"
        checks[label] = partial(wide, label, dtype)
    rig.check_all(checks)


def identical(got: Run, want: Run) -> str:
    for key in ("loss", "grad_norm"):
        require(got.gap(want, key) == 0, f"{key} differs by {got.gap(want, key):.1e}")
    for file in (ADAPTER, f"checkpoint-{len(want.lines)}/optimizer.safetensors"):
        require((got.out / file).read_bytes() == (want.out / file).read_bytes(), f"{file} differs")
    return "equal bytes"


def repeats(rig: Rig) -> None:
    # At this rank the optimizer's state is in 8 bits, and takes more memory than the idle buffers.
    inputs = [f"model.name_or_path={FIXTURES / 'llama'}", f"data.train={FIXTURES / 'rows.jsonl'}"]
    settings = [*inputs, *TRAINING, *DROPOUT, "lora.r=256", "train.save_steps=2"]

    def plain(dtype: str = "auto") -> Run:
        train = partial(rig.train, f"plain-{dtype}", *settings, f"model.compute_dtype={dtype}")
        return rig.once(f"repeats-{dtype}", train)

    def offloaded() -> str:
        run = rig.train("offloaded", *settings, "train.activation_offloading=true")
        require("has no effect" not in run.log, "nothing was offloaded")
        return identical(run, plain())

    def paged() -> str:
        """Bisects for a limit that pages the optimizer, and needs no further remedy."""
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
            remedies = len(re.findall(REMEDIES, run.log))
            if remedies == 1 and PAGED in run.log:
                require(run.peak_bytes <= limit, f"{run.peak_bytes} bytes were taken, of {limit}")
                return f"{identical(run, plain())} within {limit} bytes"
            low, high = (limit, high) if remedies else (low, limit)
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
    settings = wide_heads(rig, family) if family == "small" else [*fixture(family), *DROPOUT]
    settings.append("train.max_steps=1")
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
