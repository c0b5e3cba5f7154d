"""Hands a run to wandb's client. A line of JSON opens it, others bring rows, and the last ends it."""

# ruff: noqa: E402
from __future__ import annotations

import sys

# The current folder may hold a `json.py`, or a folder `wandb` of logs.
sys.path[:] = [entry for entry in sys.path if entry]

import json
import os
import shlex
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

STEP = "train/global_step"
# wandb's own code for a run that Ctrl-C has ended is 255.
EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}
ORPHAN_SECONDS = 60


class Session:
    def __init__(self, wandb: Any, opening: dict[str, Any]) -> None:
        config: dict[str, dict[str, Any]] = {}
        for key, value in opening.pop("config").items():
            section, name = key.split(".", 1)
            config.setdefault(section, {})[name] = value
        settings = wandb.Settings(console="off", silent=True, save_code=False)
        self.run = run = wandb.init(**opening, resume="allow", settings=settings)
        run.config.update(config, allow_val_change=True)
        run.define_metric(STEP)
        run.define_metric("*", step_metric=STEP, step_sync=True)
        run.summary["status"] = "running"
        # The latest of each value that wandb has. Offline, there is no server to ask.
        self.held: dict[str, Any] = dict(run.summary) if run.resumed else {}
        self.note = Path(run.dir).parents[1] / f"peft-{run.id}.json" if run.offline else None
        if self.note and self.note.exists():
            self.held = json.loads(self.note.read_text())["latest"]

    def notice(self) -> str | None:
        if self.held or self.run.disabled:
            return None
        if self.note:
            folders = f"{shlex.quote(str(self.note.parent))}/offline-run-*-{shlex.quote(self.run.id)}"
            return f"offline; upload the run with `wandb sync {folders}`"
        return f"see the run at {self.run.url}"

    def write(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            step, values, last = row["step"], row["values"], self.held.get(STEP, 0)
            # An evaluation comes after its step's other values, and a kill may have come between them.
            owed = any(name.startswith("eval/") and self.held.get(name) != values[name] for name in values)
            if step > last or (step == last and owed):
                self.run.log({**values, STEP: step})
                self.held.update({**values, STEP: step})
        if self.note:
            partial = self.note.with_suffix(".partial")
            partial.write_text(json.dumps({"format_version": 1, "latest": self.held}))
            partial.replace(self.note)

    def close(self, ending: str) -> None:
        self.run.summary["status"] = ending
        self.run.finish(exit_code=EXIT_CODES[ending])


def main() -> None:
    answers = os.dup(1)
    os.dup2(2, 1)

    def answer(**fields: str | None) -> None:
        with suppress(BrokenPipeError):
            os.write(answers, f"{json.dumps(fields)}\n".encode())

    try:
        import wandb
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "wandb"
        return answer(fault="absent" if is_absent else "lasting", cause=f"cannot import it: {error}")
    try:
        session = Session(wandb, json.loads(sys.stdin.buffer.readline()))
        answer(notice=session.notice())
        for request in (json.loads(line) for line in sys.stdin.buffer if line.endswith(b"\n")):
            if "ending" in request:
                session.close(request["ending"])
                # All is on the disk or sent after this, so the process may be ended.
                wandb.teardown()
                return answer()
            session.write(request["rows"])
            answer()
    except Exception as error:
        # Its subclasses, such as that for a wrong key, do not pass.
        answer(fault="passing" if type(error).__name__ == "CommError" else "lasting", cause=str(error))
    else:
        # The trainer was killed, so nothing would end a client that hangs.
        watchdog = threading.Timer(ORPHAN_SECONDS, os._exit, [1])
        watchdog.daemon = True
        watchdog.start()
        session.close("failed")


main()
