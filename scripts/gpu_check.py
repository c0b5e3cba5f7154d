"""Check `peft` on a GPU within a time budget: its kernels, its results against the CPU's, and its speed.

It writes report.json and log.txt, and exits with 1 if a check failed. A missed aim is not a failure.
"""

import argparse
import json
import lzma
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpu import bench, features, parity
from gpu.rig import ROOT, Machine, Rig
from lib.recipe import Row


@dataclass(frozen=True)
class Round:
    """Stages that run side by side. A stage that measures has a round to itself."""

    share: int
    """Of the time that is left, against the shares of the later rounds."""
    stages: dict[str, Callable[[Rig], str | None]]
    """Each returns the text of its one check, or makes several with `Rig.check`."""


ROUNDS = [
    Round(
        180,
        {
            "doctor": parity.doctor,
            "weights": bench.weights,
            "sanitizer": parity.sanitizer,
            "parity": parity.parity,
            "maps": parity.maps,
            "repeats": parity.repeats,
            "qwen3": features.qwen3,
            "lengths": features.lengths,
            "dora": features.dora,
            "pairs": features.pairs,
            "classifiers": features.classifiers,
            "fused": features.fused,
            "heads": features.heads,
            "generate": features.generate,
        },
    ),
    Round(55, {"tinyllama": partial(bench.benchmark, "tinyllama")}),
    Round(55, {"qwen3-1.7b": partial(bench.benchmark, "qwen3-1.7b")}),
    Round(25, {"varying": bench.varying}),
    Round(110, {"llama-8b": partial(bench.benchmark, "llama-8b")}),
    Round(30, {"short-step": bench.short_step}),
    Round(85, {"limited": bench.limited}),
]
STAGES = [name for one in ROUNDS for name in one.stages]
# The models, the largest one's merged copy, and room to spare.
WORK_BYTES = 52 * 2**30


def set_up(rig: Rig, folder: Path) -> str:
    machine, binary = rig.machine, rig.args.peft.resolve()
    if binary.suffix == ".xz":
        packed, binary = binary, folder / "peft"
        binary.write_bytes(lzma.decompress(packed.read_bytes()))
        binary.chmod(0o755)
    machine.peft = str(binary)
    machine.peft_variables = {
        # The first runs must compile their kernels, and the later ones load them from this cache.
        "XDG_CACHE_HOME": str(folder / "cache"),
        # `peft` looks for NVIDIA's wheels beside the Python on PATH, and this one has PyTorch's.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
    }
    machine.log(f"peft runs with {machine.peft_variables}")
    return rig.peft("--version").strip()


def status_of(results: list[Row]) -> str:
    found = {result["status"] for result in results}
    if "failed" in found:
        return "failed"
    return "skipped" if "passed" not in found else "passed" if found == {"passed"} else "partly skipped"


def write_report(machine: Machine, seconds: dict[str, float], finished: bool) -> Row:
    stages = {}
    for name in ["setup", *STAGES]:
        checks = [result for result in machine.results if result["stage"] == name]
        stages[name] = {"status": status_of(checks), "seconds": seconds.get(name), "checks": checks}
    commit = ROOT / "commit"
    report = {
        "failed": not finished or status_of(machine.results) == "failed",
        "finished": finished,
        "commit": commit.read_text().strip() if commit.exists() else None,
        "device": machine.args.device,
        "tiny": machine.args.tiny,
        "settings": machine.args.set,
        "stages": stages,
        "aims": machine.aims,
        "figures": machine.figures,
    }
    (machine.args.out / "report.json").write_text(json.dumps(report, indent=1) + "\n")
    return report


def print_table(report: Row) -> None:
    print()
    for name, stage in report["stages"].items():
        took = "not run" if stage["seconds"] is None else f"{stage['seconds']:.0f} s"
        counts = Counter(check["status"] for check in stage["checks"])
        parts = [took, *(f"{count} {status}" for status, count in counts.items())]
        print(f"{name:12}{stage['status'].replace('failed', 'FAILED'):16}{', '.join(parts)}")
        for check in stage["checks"]:
            if check["status"] != "passed" or len(stage["checks"]) < 6:
                label = "" if check["check"] == name else f"{check['check']}: "
                print(f"    {check['status']:8}{label}{check['detail']}"[:200])
    if report["aims"]:
        print("\nAims" + (", which mean nothing with --tiny" if report["tiny"] else ", set for an H100"))
    for aim in report["aims"]:
        print(f"    {'met' if aim['met'] else 'MISSED':8}{aim['stage']}: {aim['aim']}: {aim['found']}")
    print("\nFAILED" if report["failed"] else "\nNothing failed")


def run_stages(machine: Machine, folder: Path, end: float) -> Row:
    seconds: dict[str, float] = {}

    def run(deadline: float, name: str, stage: Callable[[Rig], str | None]) -> bool:
        began, rig = time.monotonic(), Rig(machine, name, deadline)
        passed = rig.check(name, partial(stage, rig))
        seconds[name] = time.monotonic() - began
        return passed

    chosen = machine.args.stages or STAGES
    rounds = [Round(one.share, {k: v for k, v in one.stages.items() if k in chosen}) for one in ROUNDS]
    rounds = [one for one in rounds if one.stages]
    if not run(end, "setup", partial(set_up, folder=folder)):
        rounds = []
    for index, one in enumerate(rounds):
        write_report(machine, seconds, finished=False)
        now = time.monotonic()
        deadline = now + (end - now) * one.share / sum(later.share for later in rounds[index:])
        with ThreadPoolExecutor(machine.args.jobs) as pool:
            list(pool.map(partial(run, deadline), one.stages, one.stages.values()))
    return write_report(machine, seconds, finished=not machine.stopping.is_set())


def work_folder() -> Path | None:
    """Memory, where there is enough of it: a slow disk would use up the budget."""
    shared = Path("/dev/shm")
    return shared if os.access(shared, os.W_OK) and shutil.disk_usage(shared).free >= WORK_BYTES else None


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)}; by default, all")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--peft", type=Path, default=ROOT / "peft.xz", help="by default, the bundle's")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--budget", type=float, default=540, help="seconds, for all stages together")
    parser.add_argument("--jobs", type=int, default=max(1, min(6, len(os.sched_getaffinity(0)) // 3)))
    parser.add_argument("--work", type=Path, default=work_folder(), help="a folder with room for the models")
    parser.add_argument("--set", action="append", default=[], help="a setting for the stages that measure")
    parser.add_argument(
        "--tiny", action="store_true", help="a dry run: small models, and the peer on the CPU"
    )
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(STAGES)}")
    if not re.fullmatch(r"cuda:\d+", args.device) or args.jobs < 1:
        parser.error("--device must be cuda:N, and --jobs at least 1")
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "log.txt").write_text("")

    # The binary has a folder of its own, since /dev/shm often forbids running programs.
    with (
        tempfile.TemporaryDirectory(prefix="gpu-check-") as folder,
        tempfile.TemporaryDirectory(prefix="gpu-check-", dir=args.work, ignore_cleanup_errors=True) as work,
    ):
        machine = Machine(args, Path(work).resolve())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: machine.stopping.set())
        report = run_stages(machine, Path(folder), began + args.budget)
        print_table(report)
        print(
            f"After {time.monotonic() - began:.0f} s; see report.json and log.txt in {args.out}", flush=True
        )
    sys.exit(1 if report["failed"] else 0)


if __name__ == "__main__":
    main()
