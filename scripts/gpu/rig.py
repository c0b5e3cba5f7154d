"""What the stages of the GPU check work with: commands under a deadline, training runs, and results."""

import argparse
import json
import math
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, cast

from lib.recipe import Row, read_rows

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS, FIXTURES = ROOT / "scripts", ROOT / "tests/fixtures"
T = TypeVar("T")


class CheckError(Exception):
    """The check in hand has failed."""


class CommandError(CheckError):
    def __init__(self, status: int, output: str) -> None:
        lines = output.strip().splitlines() or [""]
        cause = next((line for line in lines if line.startswith("error: ")), lines[-1])
        super().__init__(f"exit status {status}: {cause}")
        self.output = output


class UnavailableError(Exception):
    """The check in hand cannot be made on this machine, and is skipped."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)


def shape_file(shape: str) -> Path:
    return SCRIPTS / "shapes" / f"{shape}.json"


def worst_gap(pairs: Iterable[tuple[float, float]]) -> float:
    """The largest relative gap. Python's max can drop a NaN; this keeps it."""
    gaps = [abs(got - want) / abs(want) for got, want in pairs]
    return math.nan if any(map(math.isnan, gaps)) else max(gaps)


def within(gaps: Mapping[str, tuple[float, float]]) -> str:
    """Requires that each gap keeps to its limit, and describes them."""
    text = ", ".join(f"{name} {gap:.1e} (limit {limit:.0e})" for name, (gap, limit) in gaps.items())
    require(all(gap <= limit for gap, limit in gaps.values()), text)
    return text


@dataclass(frozen=True)
class Run:
    out: Path
    log: str
    lines: list[Row]
    summary: Row

    @property
    def peak_bytes(self) -> int:
        return int(sum(self.summary["peak_bytes_by_device"].values()))

    def gap(self, other: "Run", key: str, steps: int | None = None) -> float:
        return worst_gap([(a[key], b[key]) for a, b in zip(self.lines, other.lines, strict=True)][:steps])


@dataclass
class Machine:
    """What all stages share."""

    args: argparse.Namespace
    work: Path
    peft: str = ""
    peft_variables: dict[str, str] = field(default_factory=dict)
    results: list[Row] = field(default_factory=list)
    aims: list[Row] = field(default_factory=list)
    figures: dict[str, Row] = field(default_factory=dict)
    made: dict[str, Future[Any]] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    stopping: threading.Event = field(default_factory=threading.Event)

    def log(self, text: str) -> None:
        with self.lock, (self.args.out / "log.txt").open("a") as file:
            print(text, file=file)


class Rig:
    """One stage's view of the machine."""

    def __init__(self, machine: Machine, stage: str, deadline: float) -> None:
        self.machine, self.stage, self.deadline = machine, stage, deadline
        self.args, self.work = machine.args, machine.work / stage
        self.device: str = machine.args.device
        self.work.mkdir()

    def check(self, name: str, body: Callable[[], str | None]) -> bool:
        """Records what `body` returns as a pass, or what it raises. With None, it has no line of its own."""
        try:
            status, detail = "passed", body()
        except UnavailableError as reason:
            status, detail = "skipped", str(reason)
        except CheckError as reason:
            status, detail = "failed", str(reason)
        except Exception as error:  # The other checks must still get their turn.
            self.machine.log(traceback.format_exc())
            status, detail = "failed", repr(error)
        if detail is not None:
            self.note(name, status, detail)
        return status == "passed"

    def note(self, name: str, status: str, detail: str) -> None:
        self.machine.results.append({"stage": self.stage, "check": name, "status": status, "detail": detail})
        line = f"{status:8}{self.stage}: {name}: {detail}"
        self.machine.log(line)
        print(line[:200] + "\n", end="", file=sys.stderr, flush=True)

    def check_all(self, bodies: Mapping[str, Callable[[], str]]) -> None:
        with ThreadPoolExecutor(self.args.jobs) as pool:
            list(pool.map(self.check, bodies, bodies.values()))

    def aim(self, text: str, met: bool, found: str) -> None:
        self.machine.aims.append({"stage": self.stage, "aim": text, "met": met, "found": found})

    def once(self, key: str, make: Callable[[], T]) -> T:
        """What `make` returns, made once for all threads and stages. After a failure, it is tried again."""
        mine: Future[T] = Future()
        shared = self.machine.made.setdefault(key, mine)
        if shared is mine:
            try:
                mine.set_result(make())
            except Exception as error:
                del self.machine.made[key]
                mine.set_exception(error)
        return cast(T, shared.result())

    def is_late(self) -> bool:
        return time.monotonic() >= self.deadline or self.machine.stopping.is_set()

    def call(self, command: Sequence[object], variables: Mapping[str, str] | None = None) -> str:
        """The output of a command that succeeds in time. It goes to the log whatever happens."""
        words, began = list(map(str, command)), time.monotonic()
        require(not self.is_late(), "not started: out of time")
        # Variables such as PEFT_TRAIN__SEED would change the recipes.
        inherited = {k: v for k, v in os.environ.items() if not (k.startswith("PEFT_") and "__" in k)}
        with tempfile.TemporaryFile(dir=self.work) as file:
            child = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                cwd=self.work,
                env=inherited
                | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", **(variables or {})},
                process_group=0,
            )
            while (status := child.poll()) is None and not self.is_late():
                time.sleep(0.05)
            if status is None:
                os.killpg(child.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):  # A hung GPU can hold even a killed process.
                    child.wait(3)
            file.seek(0)
            output = file.read().decode(errors="replace")
        seconds = time.monotonic() - began
        shown = output if len(output) < 200_000 else f"{output[:150_000]}\n[cut]\n{output[-50_000:]}"
        self.machine.log(
            f"\n== {self.stage}, {seconds:.1f} s, status {status}\n$ {shlex.join(words)}\n{shown}"
        )
        if status is None:
            raise CheckError(f"out of time: stopped after {seconds:.0f} s")
        if status:
            raise CommandError(status, output)
        return output

    def peft(self, *words: object, under: Sequence[str] = ()) -> str:
        output = self.call([*under, self.machine.peft, *words], self.machine.peft_variables)
        for line in output.splitlines():
            require("fails its check" not in line, line)
        return output

    def train(
        self,
        name: str,
        *settings: str,
        flags: Sequence[str] = (),
        program: Callable[..., str] | None = None,
    ) -> Run:
        """A run in the folder `name`, on the GPU unless `settings` say otherwise. Later settings win."""
        out, recipe = self.work / name, self.work / f"{name}.toml"
        recipe.write_text("")
        defaults = (f"model.device_map={self.device}", "train.shuffle=false", f"train.output_dir={out}")
        # The peer and the CPU's twin of a run must get the same base, whatever their memory.
        chosen = dict(one.split("=", 1) for one in (*defaults, "model.quant=nf4", *settings))
        sets = [word for key, value in chosen.items() for word in ("--set", f"{key}={value}")]
        log = (program or self.peft)("train", "--adapter", recipe, *sets, *flags)
        lines = [line for line in read_rows(out / "metrics.jsonl") if "loss" in line]
        run = Run(out, log, lines, json.loads((out / "summary.json").read_text()))
        self.machine.log(f"{self.stage}/{name}: {json.dumps(lines)}")

        steps = int(chosen["train.max_steps"])
        require(len(lines) == steps, f"{name} logged {len(lines)} steps of {steps}")
        values = [line[key] for line in lines for key in ("loss", "grad_norm")]
        is_sound = all(value is not None and 0 < value < math.inf for value in values)
        require(is_sound, f"{name} has a loss or a gradient norm that is zero or not finite")
        if chosen["model.device_map"] == self.device:
            require(run.summary["peak_bytes_by_device"].get(self.device), f"{name} left {self.device} unused")
        return run

    def made_model(self, shape: str) -> list[str]:
        """The settings for random weights in one of `scripts/shapes`, and for their initial adapter."""
        if not find_spec("torch"):
            raise UnavailableError(f"{sys.executable} has no PyTorch; set PYTHON to one that has")
        file, folder = shape_file(shape), self.machine.work / f"model-{shape}"
        self.once(
            folder.name, lambda: self.call([sys.executable, "-B", SCRIPTS / "gpu_weights.py", file, folder])
        )
        return [f"model.name_or_path={folder}", f"lora.init_from={folder / 'start'}"]

    def made_rows(self, config: Path, lengths: Sequence[int]) -> list[str]:
        """The settings for rows of random tokens from the vocabulary of `config`, all of them trained."""
        vocabulary = range(json.loads(config.read_text())["vocab_size"])
        source = random.Random(0)
        with tempfile.NamedTemporaryFile("w", dir=self.work, suffix=".jsonl", delete=False) as file:
            for length in lengths:
                ids = source.choices(vocabulary, k=length)
                print(json.dumps({"input_ids": ids, "labels": ids}), file=file)
        return [f"data.train={file.name}", f"data.max_length={max(lengths)}"]
