"""Check that TensorBoard's reader, an MLflow server and wandb's client give back the values of metrics.jsonl.

It installs the three into a virtual environment of its own. The server listens on loopback; wandb is offline.
"""

import argparse
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lib.servers import Server, free_port, serving
from lib.toolbox import enter_environment

PACKAGES = ["tensorboard==2.22.0", "mlflow==3.18.2", "wandb==0.32.0"]
FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
SECRET = "0123456789abcdef" * 2 + "notreal0"
QUIET = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
RECIPE = f"""
[model]
name_or_path = {json.dumps(str(FIXTURES / "llama"))}
device_map = "cpu"
[lora]
r = 4
[data]
train = {json.dumps(str(FIXTURES / "rows.jsonl"))}
eval = {json.dumps(str(FIXTURES / "rows.jsonl"))}
[train]
report_to = "all"
learning_rate = 5e-3
lr_scheduler_type = "constant"
max_steps = 6
eval_steps = 2
save_steps = 2
"""
RENAMED = {"tokens": "num_input_tokens_seen", "seconds": "train_runtime"}
# A step that is made twice has two times, and MLflow and wandb keep the first.
TIMES = ("train/train_runtime", "train/train_tokens_per_second")

# A name, a step and a value.
Points = list[tuple[str, int, float]]


@dataclass
class Shown:
    points: Points
    status: str
    rank: object


def logged(run: Path) -> Points:
    points = []
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        step = line.pop("step")
        if "tokens" in line:
            line["train_tokens_per_second"] = line["tokens"] / line["seconds"]
        for key, value in line.items():
            name = f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{RENAMED.get(key, key)}"
            points.append((name, step, value))
    return points


def last_step(run: str) -> int:
    return max(step for _, step, _ in logged(Path(run)))


def in_tensorboard(run: Path) -> Shown:
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata
    from tensorboard.util.tensor_util import make_ndarray

    (folder,) = (run / "tensorboard").iterdir()
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    points = [
        (tag, event.step, make_ndarray(event.tensor_proto).item())
        for tag in events.PluginTagToContent("scalars")
        for event in events.Tensors(tag)
    ]
    start = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    rank = metadata.parse_session_start_info_plugin_data(start).hparams["lora.r"].number_value
    return Shown(points, make_ndarray(events.Tensors("status")[-1].tensor_proto).item().decode(), rank)


def mlflow_client() -> Any:
    from mlflow import MlflowClient

    return MlflowClient()


def experiment_id() -> str:
    return str(mlflow_client().get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"]).experiment_id)


def in_mlflow(run: Path) -> Shown:
    client = mlflow_client()
    (found,) = client.search_runs([experiment_id()], f"attributes.run_name = '{run.name}'")
    histories = [client.get_metric_history(found.info.run_id, name) for name in found.data.metrics]
    points = [(metric.key, metric.step, metric.value) for history in histories for metric in history]
    status = {"FINISHED": "finished", "KILLED": "stopped"}.get(found.info.status, found.info.status.lower())
    return Shown(points, status, int(found.data.params["lora.r"]))


def wandb_records(file: Path) -> Iterator[Any]:
    """After a header, LevelDB's log: blocks of 32 KiB, with the parts of the client's messages."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, message = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 < 7:
            at += -at % 32768
        _, length, kind = struct.unpack_from("<IHB", data, at)
        message += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield Record.FromString(message)
            message = b""


def offline_records(run: Path) -> list[Any]:
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    return [record for file in files for record in wandb_records(file)]


def exit_codes(run: Path) -> list[int]:
    return [record.exit.exit_code for record in offline_records(run) if record.HasField("exit")]


def in_wandb(run: Path) -> Shown:
    def fields(items: Any) -> dict[str, Any]:
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    records = offline_records(run)
    (_,) = {record.run.run_id for record in records if record.HasField("run")}
    rows = [fields(record.history.item) for record in records if record.HasField("history")]
    points = [
        (name, row["train/global_step"], value)
        for row in rows
        for name, value in row.items()
        if "/" in name and name != "train/global_step"
    ]
    config = {key: value for record in records for key, value in fields(record.config.update).items()}
    return Shown(
        points, {0: "finished", 1: "failed", 255: "stopped"}[exit_codes(run)[-1]], config["lora"]["r"]
    )


def train(peft: str, run: str, *settings: str, status: int = 0) -> None:
    """For the status 130 it presses Ctrl-C, and for -9 it kills, once wandb's client has had some steps."""
    command = [peft, "train", "--adapter", "lora.toml", "--resume", "--set", f"train.output_dir={run}"]
    command += [word for setting in settings for word in ("--set", setting)]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, process_group=0
    ) as child:
        log, interruption = "", {130: signal.SIGINT, -9: signal.SIGKILL}.get(status)
        for line in child.stderr or []:
            log += line
            if interruption and any(
                "train/loss" in note.read_text() for note in Path(run).glob("wandb/*.json")
            ):
                os.killpg(child.pid, interruption)
                interruption = None
    warned = any(f"warning: {name}" in log for name in ("tensorboard", "mlflow", "wandb"))
    if child.returncode != status or warned or SECRET in log:
        sys.exit(f"{run} ended with {child.returncode}:\n{log}")


def compare(case: str, run: Path, status: str, repeats: bool = False) -> bool:
    passed = True
    for name, read in [("tensorboard", in_tensorboard), ("mlflow", in_mlflow), ("wandb", in_wandb)]:
        shown, want = read(run), logged(run)
        got = shown.points
        if name == "tensorboard":
            want = [(key, step, struct.unpack("f", struct.pack("f", value))[0]) for key, step, value in want]
        elif repeats:
            got, want = ([(k, s, 0.0 if k in TIMES else v) for k, s, v in points] for points in (got, want))
        is_right = bool(want) and sorted(got) == sorted(want) and (shown.status, shown.rank) == (status, 4)
        verdict = "ok" if is_right else f"WRONG: rank {shown.rank}, {sorted(set(got) ^ set(want))[:4]}"
        print(
            f"{case:24}{name:13}{len(got):4} of {len(want):4} values, {shown.status:9} {verdict}", flush=True
        )
        passed &= is_right
    return passed


def check(peft: str) -> bool:
    train(peft, "plain")
    results = [compare("a whole run", Path("plain"), "finished")]
    shutil.rmtree("plain/checkpoint-6")
    train(peft, "plain", "train.max_steps=8")
    results.append(compare("two steps made again", Path("plain"), "finished", repeats=True))

    train(peft, "stopped", "train.max_steps=100000", "train.save_steps=20", status=130)
    results.append(compare("stopped by Ctrl-C", Path("stopped"), "stopped"))
    train(peft, "stopped", f"train.max_steps={last_step('stopped') + 3}")
    results.append(compare("resumed", Path("stopped"), "finished"))

    train(peft, "killed", "train.max_steps=100000", "train.save_steps=5", status=-9)
    train(peft, "killed", f"train.max_steps={last_step('killed') // 2 * 2 + 4}")
    results.append(compare("killed and resumed", Path("killed"), "finished", repeats=True))
    results.append(exit_codes(Path("killed")) == [1, 0])
    print(f"wandb's exit codes of those two: {exit_codes(Path('killed'))}")

    train(peft, "failed", "train.learning_rate=1e30", "train.max_grad_norm=0", status=1)
    results.append(compare("diverged", Path("failed"), "failed"))

    pairs = [f"data.{key}={FIXTURES / 'pairs.jsonl'}" for key in ("train", "eval")] + ["train.task=dpo"]
    train(peft, "late", *pairs, "train.report_to=none")
    # As `mlflow run` does it. A second run of this name would fail the comparison.
    os.environ["MLFLOW_RUN_ID"] = mlflow_client().create_run(experiment_id(), run_name="late").info.run_id
    train(peft, "late", *pairs)
    results.append(compare("DPO, sent afterwards", Path("late"), "finished"))

    leaks = [file for file in Path().rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
    print(f"files with the key or the token: {leaks or 'none'}")
    return all(results) and not leaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peft", type=Path, default="target/release/peft", metavar="BINARY")
    peft = str(parser.parse_args().peft.resolve())
    environment = enter_environment("trackers", PACKAGES)

    for name in [
        name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_", "TENSORBOARD_", "PEFT_"))
    ]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("lora.toml").write_text(RECIPE)
        port = free_port()
        os.environ |= QUIET | {"PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        os.environ |= {f"WANDB_{kind}_DIR": scratch for kind in ("CACHE", "CONFIG", "DATA")}
        command = ["mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
        command += ["--backend-store-uri", "sqlite:///mlflow.db"]
        health = "/api/2.0/mlflow/experiments/get?experiment_id=0"
        with serving(
            command, Server(port), health, Path("mlflow.log"), MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"
        ):
            os.environ |= {
                "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}",
                "MLFLOW_EXPERIMENT_NAME": "café & co",
                "MLFLOW_TRACKING_TOKEN": SECRET,
                "WANDB_API_KEY": SECRET,
                "PEFT_CACHE": scratch,
                # Python's first start after installing is slow.
                "PEFT_TRACKER_WAIT": "120",
            }
            passed = check(peft)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
