"""Programs that a check runs as servers on a loopback port."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

START_SECONDS = 120
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Server:
    def __init__(self, port: int, key: str | None = None) -> None:
        self.address = f"127.0.0.1:{port}"
        self.headers = {"Content-Type": "application/json"}
        if key:
            self.headers["Authorization"] = f"Bearer {key}"

    def ask(self, path: str, **body: Any) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://{self.address}{path}", data, self.headers)
        try:
            with DIRECT.open(request, timeout=600) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise OSError(f"{path}: {error.read().decode(errors='replace')}") from error


@contextmanager
def serving(command: list[str], server: Server, health: str, log: Path, **env: str) -> Iterator[int]:
    """Gives the id of the server's process."""
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | env)
    try:
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                server.ask(health)
                break
            except OSError:
                if process.poll() is not None or time.monotonic() > deadline:
                    tail = log.read_text(errors="replace")[-2000:]
                    raise OSError(f"{command[0]} did not start:\n{tail}") from None
                time.sleep(0.05)
        yield process.pid
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def peft_server(peft: str, folders: list[str], key: str) -> Iterator[tuple[Server, int]]:
    """Gives `peft serve`, and the id of its process."""
    port = free_port()
    server = Server(port, key)
    command = [peft, "serve", "--port", str(port), "--from", *folders]
    with (
        tempfile.NamedTemporaryFile() as log,
        serving(command, server, "/v1/models", Path(log.name), PEFT_API_KEY=key) as pid,
    ):
        yield server, pid
