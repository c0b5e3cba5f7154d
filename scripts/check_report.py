"""Open reports in headless Chromium, wide and narrow: no console message, no request, nothing off the page.

It checks the given pages, those of a tiny sweep whose texts are full of markup, and one that compares
its trials.
It needs `chromium` on PATH, and installs Playwright into a virtual environment of its own.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from lib.toolbox import enter_environment, install_environment

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
PACKAGES = ["playwright==1.66.1"]
VIEWS = {
    "wide": (1280, "light"),
    "narrow": (390, "light"),
    "dark": (1280, "dark"),
    "narrow-dark": (390, "dark"),
}
MARKUP = '</pre><img src="absent.png"><script>console.error(1)</script>'
RECIPE = f"""
[model]
name_or_path = {json.dumps(str(FIXTURES / "llama"))}
device_map = "cpu"
[data]
train = "rows.jsonl"
hold_out_by = "row"
completion = "{{{{ text }}}}"
[train]
output_dir = "markup"
max_steps = 9
[sweep]
ranks = [2, 4]
prune = true
grid.train.learning_rate = [5e-3, 1e30]
grid.data.prompt = ['{{{{ text }}}}', '{MARKUP}']
"""
FAULTS = """() => {
    const all = selector => [...document.querySelectorAll(selector)];
    const page = document.documentElement;
    const hasArea = chart => chart.getBoundingClientRect().height > 50 && chart.getBBox().width > 0;
    return Object.entries({
        "the page is wider than the window": page.scrollWidth > page.clientWidth,
        "text has become markup": all("script, img").length > 0,
        "a chart is missing or empty": !all("svg").length || !all("svg").every(hasArea),
    }).filter(([, holds]) => holds).map(([fault]) => fault);
}"""


def faults_of(browser: Any, file: Path, view: str, screenshot: Path | None = None) -> list[str]:
    (width, scheme), address, faults = VIEWS[view], file.resolve().as_uri(), []
    page = browser.new_page(viewport={"width": width, "height": 900}, color_scheme=scheme, offline=True)
    page.on("console", lambda message: faults.append(f"console: {message.text}"))
    page.on("pageerror", lambda error: faults.append(f"error: {error}"))
    page.on("request", lambda request: faults.append(f"request: {request.url}"))
    page.goto(address)
    if screenshot:
        page.screenshot(path=screenshot, full_page=True)
    page.evaluate("document.querySelectorAll('details').forEach(folded => folded.open = true)")
    faults.extend(page.evaluate(FAULTS))
    page.close()
    faults.remove(f"request: {address}")
    return faults


def check_the_check(browser: Any, scratch: Path) -> None:
    bad = scratch / "bad.html"
    bad.write_text(f'{MARKUP}<script>absent()</script><p style="width: 2000px">wide</p>')
    found = {fault.split()[0] for fault in faults_of(browser, bad, "wide")}
    if found != {"console:", "error:", "request:", "the", "text", "a"}:
        sys.exit(f"of a page with every fault, only these were found: {found}")


def run(peft: Path, scratch: Path, *words: str) -> None:
    env = {name: value for name, value in os.environ.items() if not name.startswith("PEFT_")}
    env["PEFT_CACHE"] = str(scratch / "cache")
    done = subprocess.run([str(peft.resolve()), *words], cwd=scratch, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def pages_of_tiny_sweep(peft: Path, scratch: Path) -> list[Path]:
    (scratch / "lora.toml").write_text(RECIPE)
    (scratch / "rows.jsonl").write_text(
        "".join(json.dumps({"text": f"{n} {MARKUP}"}) + "\n" for n in range(20))
    )
    run(peft, scratch, "sweep", "--adapter", "lora.toml")
    sweep = scratch / "markup"
    trials = json.loads((sweep / "results.json").read_text())["trials"]
    run(peft, scratch, "report", *(str(sweep / one["name"]) for one in trials))
    one_of_each_status = {one["status"]: sweep / one["name"] for one in trials}
    return [sweep, *one_of_each_status.values(), scratch / "comparison.html"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, help="pages, or folders that have a report.html")
    parser.add_argument("--peft", type=Path, default="target/release/peft", metavar="BINARY")
    parser.add_argument("--screenshots", type=Path, metavar="DIR")
    parser.add_argument("--install", action="store_true", help="install Playwright, and check nothing")
    args = parser.parse_args()
    if args.install:
        install_environment("browser", PACKAGES)
        return
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH; Debian's package has that name")
    enter_environment("browser", PACKAGES)
    from playwright.sync_api import sync_playwright

    passed = True
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )
        check_the_check(browser, Path(scratch))
        for path in [*args.pages, *pages_of_tiny_sweep(args.peft, Path(scratch))]:
            page = path / "report.html" if path.is_dir() else path
            for view in VIEWS:
                screenshot = args.screenshots and args.screenshots / f"{path.name}-{view}.png"
                faults = faults_of(browser, page, view, screenshot)
                print(f"{path.name:40.40} {view:11} {'; '.join(faults) or 'ok'}", flush=True)
                passed &= not faults
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
