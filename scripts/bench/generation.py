"""Generation against llama.cpp: int8 with an adapter against Q8_0, and NF4 with an adapter against Q4_K_M.

The two take turns, and each figure is the median of the rounds. The times include the prompts, and
leave out loading.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from bench import llama_cpp
from bench.runs import run, run_logged, train
from ci.gguf_programs import quantize

STORY = "Write a very long story about a dragon who learns to bake bread."
RIVALS = {"int8": "Q8_0", "nf4": "Q4_K_M"}


@dataclass
class Case:
    name: str
    questions: list[str]
    new_tokens: int
    # The least ratio of speeds that int8 must reach.
    target: float


@dataclass
class Bench:
    peft: str
    rival: Path
    threads: int
    rounds: int
    work: Path

    def ours(self, case: Case, quant: str) -> tuple[float, int]:
        """Tokens a second, and the mean length of the prompts."""
        rows = self.work / "asked.jsonl"
        rows.write_text("".join(json.dumps({"question": question}) + "\n" for question in case.questions))
        command = [self.peft, "generate", "--from", str(self.work / "run"), "--input", str(rows)]
        command += ["--max-new-tokens", str(case.new_tokens)]
        printed, log = run_logged(command, [f"model.quant={quant}"], self.threads)
        tokens, seconds = re.findall(r"generated (\d+) tokens in ([\d.]+) s", log)[0]
        lengths = [json.loads(line)["prompt_tokens"] for line in printed.splitlines()]
        return int(tokens) / float(seconds), round(statistics.mean(lengths))

    def compare(self, case: Case, quant: str) -> tuple[float, float]:
        """Our tokens a second, and llama.cpp's."""
        rows = len(case.questions)
        model = self.work / f"{RIVALS[quant]}.gguf"
        ours, theirs = [], []
        for _ in range(self.rounds):
            speed, prompt_tokens = self.ours(case, quant)
            seconds = llama_cpp.seconds(self.rival, model, self.threads, rows, prompt_tokens, case.new_tokens)
            ours.append(speed)
            theirs.append(rows * case.new_tokens / seconds)
        return statistics.median(ours), statistics.median(theirs)

    def bandwidth(self) -> float:
        program = self.work / "read_memory"
        source = Path(__file__).with_name("read_memory.c")
        subprocess.run(["cc", "-O3", "-march=native", "-fopenmp", source, "-o", program], check=True)
        return float(
            subprocess.check_output([program], env=os.environ | {"OMP_NUM_THREADS": str(self.threads)})
        )

    def prepare(self, model: str) -> Path:
        """Trains an adapter for one step, and merges it for llama.cpp. Returns the recipe."""
        recipe = self.work / "lora.toml"
        rows = self.work / "rows.jsonl"
        rows.write_text(json.dumps({"question": "Hi", "answer": "Hello"}) + "\n")
        recipe.write_text(f"model.name_or_path = {json.dumps(model)}\ndata.train = {json.dumps(str(rows))}\n")
        train(self.peft, recipe, self.work / "run", ["model.quant=int8", "train.learning_rate=1e-6"])
        merged = self.work / "Q8_0.gguf"
        options = [
            "--from",
            str(self.work / "run"),
            "--output",
            str(merged),
            "--dtype",
            "q8_0",
            "--no-verify",
        ]
        run([self.peft, "merge", *options], [])
        quantize(merged, self.work / "Q4_K_M.gguf", "Q4_K_M", "--allow-requantize")
        return recipe

    def bytes_a_token(self, recipe: Path, quant: str) -> int:
        """The weights that each token reads: the base's and the adapter's."""
        plan = json.loads(
            run([self.peft, "plan", "--adapter", str(recipe), "--json"], [f"model.quant={quant}"])
        )
        adapter = self.work / "run" / "adapter_model.safetensors"
        return int(plan["devices"][0]["weights"]) + adapter.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peft", default="target/release/peft")
    parser.add_argument("--llama-batched-bench", type=Path, help="by default, it is built from source")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["PEFT_MODEL__DEVICE_MAP"] = "cpu"
    questions = [json.loads(line)["question"] for line in args.gsm8k.read_text().splitlines()[:16]]
    cases = [Case("one stream", [STORY], 256, 0.8), Case("16 questions", questions, 64, 1.5)]

    holds = True
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(
            args.peft, args.llama_batched_bench or llama_cpp.build(), args.threads, args.rounds, Path(folder)
        )
        recipe = bench.prepare(args.model)
        for quant, rival in RIVALS.items():
            for case in cases:
                ours, theirs = bench.compare(case, quant)
                line = f"{case.name}: {quant} {ours:.1f} tokens/s, {rival} {theirs:.1f}: {ours / theirs:.2f}x"
                if len(case.questions) == 1:
                    bandwidth = bench.bandwidth()
                    share = ours * bench.bytes_a_token(recipe, quant) / bandwidth
                    line += f"; {share:.0%} of the memory's {bandwidth / 1e9:.1f} GB/s"
                print(line, flush=True)
                holds &= quant != "int8" or ours / theirs >= case.target
    sys.exit(0 if holds else "int8 misses a target")


if __name__ == "__main__":
    main()
