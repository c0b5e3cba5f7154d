"""Virtual environments for the checks that need packages of their own."""

import os
import subprocess
import sys
from pathlib import Path

from lib.gguf_programs import TOOLS


def enter_environment(name: str, packages: list[str]) -> Path:
    """Installs the packages, and starts this script again among them unless it is there already."""
    home = TOOLS / name
    if Path(sys.prefix).resolve() != home.resolve():
        python = str(home / "bin" / "python")
        if not (home / "bin" / "pip").exists():
            subprocess.run([sys.executable, "-m", "venv", str(home)], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *packages], check=True
        )
        os.execv(python, [python, *sys.argv])
    return home
