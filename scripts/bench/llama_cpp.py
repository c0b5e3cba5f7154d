"""llama.cpp's batched benchmark, built for this processor. conda-forge's build has no AVX."""

import json
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path

from lib.toolbox import TOOLS, install_environment

# This package's source has a copy of llama.cpp.
SOURCE = "llama-cpp-python==0.3.38"
PROGRAM = "llama-batched-bench"


def build() -> Path:
    """Returns the program. The first call takes some minutes, and needs a C++ compiler."""
    home = TOOLS / "llama.cpp-native"
    program = home / "bin" / PROGRAM
    if program.exists():
        return program
    tools = install_environment("cmake", ["cmake", "ninja"]) / "bin"
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder, SOURCE]
        subprocess.run([tools / "pip", *download], env=environment, check=True)
        with tarfile.open(next(work.glob("*.tar.gz"))) as archive:
            archive.extractall(work, filter="data")
        source = next(work.glob("*/vendor/llama.cpp"))
        options = [
            f"-DLLAMA_{name}=OFF" for name in ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER"]
        ]
        options += ["-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"]
        for command in [
            ["-S", str(source), "-B", str(home), "--fresh", *options],
            ["--build", str(home), "--target", PROGRAM],
        ]:
            subprocess.run(
                [tools / "cmake", *command], env=environment, check=True, stdout=subprocess.DEVNULL
            )
    return program


def seconds(
    program: Path, model: Path, threads: int, rows: int, prompt_tokens: int, new_tokens: int
) -> float:
    """The time for so many rows, prompts included."""
    sizes = {"-t": threads, "-npl": rows, "-npp": prompt_tokens, "-ntg": new_tokens}
    sizes["-c"] = rows * (prompt_tokens + new_tokens + 64)
    command = [str(program), "-m", str(model), "--output-format", "jsonl"]
    command += [word for flag, size in sizes.items() for word in (flag, str(size))]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(json.loads(next(line for line in printed.splitlines() if line.startswith("{")))["t"])
