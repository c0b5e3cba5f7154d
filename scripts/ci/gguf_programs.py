"""llama.cpp and Ollama, each as a server of our own on a loopback port."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lib.servers import Server, free_port, serving
from lib.toolbox import program


class LlamaCpp(Server):
    def tokenize(self, text: str) -> list[int]:
        return list(self.ask("/tokenize", content=text, add_special=True)["tokens"])

    def render(self, messages: list[dict[str, str]]) -> str:
        return str(self.ask("/apply-template", messages=messages)["prompt"])

    def answer(self, prompt: list[int], limit: int, **more: Any) -> tuple[list[int], bool]:
        """The greedy tokens short of a stop token, and whether one came."""
        options = {"temperature": 0, "return_tokens": True, "cache_prompt": False}
        reply = self.ask("/completion", prompt=prompt, n_predict=limit, **options, **more)
        stopped = reply["stop_type"] == "eos"
        return reply["tokens"][: -1 if stopped else None], stopped


@contextmanager
def llama_cpp(model: Path, *options: str) -> Iterator[LlamaCpp]:
    port = free_port()
    command = [program("llama-server", "llama.cpp"), "-m", str(model), "--host", "127.0.0.1"]
    command += ["--port", str(port), "-c", "512", "-np", "1", "-t", "1", "--jinja", "--no-warmup"]
    # Keys and values in f16 would flip close calls.
    command += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--offline", *options]
    server = LlamaCpp(port)
    with serving(command, server, "/health", model.with_suffix(".log")):
        yield server


def quantize(source: Path, output: Path, kind: str, *options: str) -> None:
    command = [program("llama-quantize", "llama.cpp"), *options, str(source), str(output), kind]
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        raise OSError(f"llama-quantize: {done.stderr.decode(errors='replace')[-300:]}")


class Ollama(Server):
    def create(self, modelfile: Path) -> None:
        command = [program("ollama", "ollama"), "create", "checked", "-f", str(modelfile)]
        done = subprocess.run(command, env=os.environ | {"OLLAMA_HOST": self.address}, capture_output=True)
        if done.returncode:
            raise OSError(f"ollama create: {done.stderr.decode(errors='replace')[-300:]}")

    def chat(self, messages: list[dict[str, str]], limit: int) -> Any:
        options = {"temperature": 0, "num_predict": limit, "num_thread": 1}
        return self.ask("/api/chat", model="checked", messages=messages, stream=False, options=options)


@contextmanager
def ollama(work: Path) -> Iterator[Ollama]:
    """Its keys and its models stay in `work`."""
    server, home = Ollama(free_port()), work / "ollama"
    home.mkdir()
    env = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": server.address}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
    with serving([program("ollama", "ollama"), "serve"], server, "/api/version", home / "log", **env):
        yield server
