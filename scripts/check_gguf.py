"""Check GGUF files in llama.cpp and Ollama: the token ids of training, and `peft generate`'s greedy answers.

It needs no Python package. Programs that are not on PATH come from conda-forge, through micromamba.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from ci import served_chats
from ci.gguf_cases import REAL, STACKS, TINY, Case
from ci.gguf_models import MIXED_TEXT, write_model
from ci.gguf_programs import LlamaCpp, Ollama, llama_cpp, ollama, quantize
from ci.gguf_shapes import Json
from lib.toolbox import program

DATA = Path(__file__).resolve().parent.parent / "data"
ORDER = "Hello, three large mochas to go."


def chat(*contents: str, system: str | None = None) -> list[dict[str, str]]:
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


CHATS = [
    chat(ORDER),
    chat("One small tea, here. \n", " Coming up.", ORDER, system="You take orders in a café."),
]


class Checker:
    """One case, in a folder of its own."""

    def __init__(self, peft: str, work: Path, case: Case) -> None:
        self.program, self.work, self.case = peft, work, case
        self.is_real = "/" in case.family
        self.limit = 48 if self.is_real else 16
        self.failures: list[str] = []

    def peft(self, *arguments: str) -> str:
        done = subprocess.run([self.program, *arguments], cwd=self.work, capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"peft {arguments[0]}: {done.stderr[-1000:]}")
        return done.stdout

    def expect(self, what: str, got: Any, want: Any) -> None:
        if got != want:
            self.failures.append(f"{what}:\n    got  {got!r}\n    want {want!r}")

    def rows(self, name: str, rows: list[Json]) -> str:
        (self.work / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return name

    def with_recipe(self, command: str, settings: list[str], *options: str) -> str:
        sets = [word for setting in settings for word in ("--set", setting)]
        return self.peft(command, "--adapter", "./lora.toml", *sets, *options)

    def train(self) -> None:
        """`run` has the adapter. `bare` has one that is still zero, and so merges into the base model."""
        case, settings = self.case, ["train.max_steps=12", "train.learning_rate=2e-3"]
        if self.is_real:
            model, rows = case.family, str(DATA / f"sample-{'train' if case.is_chat else 'texts'}.jsonl")
        else:
            model, settings = "model", ["train.max_steps=2", "train.learning_rate=1e-2"]
            write_model(self.work / model, case.family, case.tokenizer, case.template, case.config)
            row = (
                {"messages": chat(ORDER, "the end", system=case.system)} if case.is_chat else {"text": ORDER}
            )
            if case.has_tools:
                template = served_chats.template("<|open|>", "<|close|>")
                (self.work / model / "chat_template.jinja").write_text(template)
                row = served_chats.answered(served_chats.REQUESTS[2])
            rows = self.rows("rows.jsonl", [row])
        (self.work / "lora.toml").write_text(
            f'[model]\nname_or_path = "{model}"\nquant = "none"\ncompute_dtype = "f32"\ndevice_map = "cpu"\n'
            f"[lora]\nr = 4\n[data]\ntrain = {json.dumps(rows)}\n[train]\nper_device_train_batch_size = 2\n"
        )
        self.with_recipe("train", [*settings, *case.settings, "train.output_dir=run"])
        if case.exports:
            self.with_recipe("train", ["train.max_steps=1", "train.warmup_steps=1", "train.output_dir=bare"])

    def training_ids(self, row: Json) -> list[int]:
        settings = [*self.case.settings, f"data.train={self.rows('shown.jsonl', [row])}"]
        return list(json.loads(self.with_recipe("preview", settings, "--json"))["input_ids"])

    def questions(self, run: str = "run") -> list[Json]:
        """What `peft generate` says to each, with the `ids` that training would begin it with."""
        case = self.case
        rows: list[Json] = [{"messages": messages} for messages in CHATS]
        if not case.is_chat:
            rows = [{"prompt": f"Guest: {ORDER}\nTicket:"}]
        options = ["--input", self.rows("asked.jsonl", rows), "--max-new-tokens", str(self.limit)]
        replies = [json.loads(line) for line in self.peft("generate", "--from", run, *options).splitlines()]
        for row, reply in zip(rows, replies, strict=True):
            reply["asked"] = reply["whole"] = row.get("messages") or chat(row["prompt"])
            if case.system and reply["asked"][0]["role"] != "system":
                reply["whole"] = chat(system=case.system) + reply["asked"]
            answered = {"messages": [*reply["whole"], {"role": "assistant", "content": "Z"}]}
            ids = self.training_ids(answered if case.is_chat else {"text": row["prompt"]})
            reply["ids"] = ids[: reply["prompt_tokens"]]
        return replies

    def merge(self, run: str, name: str, dtype: str, *options: str) -> Path:
        output = self.work / name / "model.gguf"
        printed = self.peft("merge", "--from", run, "--output", str(output), "--dtype", dtype, *options)
        if self.is_real and not options:
            print(f"  {dtype}: {output.stat().st_size / 1e6:.0f} MB; {printed.splitlines()[-1]}")
        return output

    def answers(self, server: LlamaCpp, questions: list[Json], **more: Any) -> list[tuple[list[int], bool]]:
        return [server.answer(question["ids"], self.limit, **more) for question in questions]

    def check_tokens(self, server: LlamaCpp, questions: list[Json]) -> None:
        for question in questions:
            self.expect("a prompt's ids", server.tokenize(server.render(question["asked"])), question["ids"])
        # Inside a message, since a chat's file leaves BOS and the first space to its template.
        if self.case.is_chat:
            got = server.tokenize(server.render(chat(MIXED_TEXT)))
            want = self.training_ids({"messages": chat(MIXED_TEXT, "Z", system=self.case.system)})[: len(got)]
        else:
            got, want = server.tokenize(MIXED_TEXT), self.training_ids({"text": MIXED_TEXT})[:-1]
        self.expect("the ids of a mixed-script text", got, want)

    def check_requests(self, server: LlamaCpp) -> None:
        for request in served_chats.REQUESTS:
            rows = self.rows("shown.jsonl", [served_chats.answered(request)])
            settings = [*self.case.settings, f"data.train={rows}", "data.train_on=last"]
            want = served_chats.prompt_of(self.with_recipe("preview", settings, "--json"))
            if arguments := request.get("chat_template_kwargs"):
                request = request | {"chat_template_kwargs": arguments | {"override_thinking": True}}
            prompt = server.ask("/apply-template", **request)["prompt"]
            self.expect(f"the ids of {prompt!r}", server.tokenize(prompt), want)

    def check_llama_cpp(self, questions: list[Json]) -> None:
        case, want = self.case, [(question["tokens"], question["stopped"]) for question in questions]
        if self.is_real:
            self.expect("peft generate stops", [stopped for _, stopped in want], [True] * len(want))
        with llama_cpp(self.merge("run", "merged", case.dtypes[0])) as server:
            self.check_tokens(server, questions)
            if case.has_tools:
                self.check_requests(server)
            self.expect("the merged model's answers", self.answers(server, questions), want)
        for dtype in case.dtypes[1:]:
            with llama_cpp(self.merge("run", dtype, dtype)) as server:
                # Rounding may change a later token, but a wrong layout leaves nothing.
                got = [tokens[:3] for tokens, _ in self.answers(server, questions)]
                self.expect(f"the first tokens in {dtype}", got, [tokens[:3] for tokens, _ in want])
        if case.exports:
            bare = self.merge("bare", "base", case.dtypes[0], "--no-verify")
            self.peft("export", "--from", "run", "--output", "base/adapter.gguf", "--format", "gguf")
            with llama_cpp(bare, "--lora", str(bare.with_name("adapter.gguf"))) as server:
                self.expect("the answers with --lora", self.answers(server, questions), want)
                without = self.answers(server, questions, lora=[{"id": 0, "scale": 0}])
                self.expect("the adapter matters", without != want, True)

    def check_training_on_file(self) -> None:
        """Trains on a file of llama.cpp's quantizer. llama.cpp rounds its activations for such a file, so it
        answers on the same weights, which it has expanded to f32 again."""
        stored, expanded = self.work / "stored.gguf", self.work / "expanded.gguf"
        tables = ["--token-embedding-type", "f32", "--output-tensor-type", "f32"]
        quantize(self.work / "base" / "model.gguf", stored, "q4_0", *tables)
        quantize(stored, expanded, "f32", "--allow-requantize")
        settings = ["model.name_or_path=stored.gguf", *(one for one in self.case.settings if one == STACKS)]
        on_file = Checker(self.program, self.work, replace(self.case, settings=settings))
        steps = ["train.max_steps=2", "train.learning_rate=1e-2", "train.output_dir=on-file"]
        on_file.with_recipe("train", [*settings, *steps])
        self.peft("export", "--from", "on-file", "--output", "on-file.gguf", "--format", "gguf")
        questions = on_file.questions("on-file")
        with llama_cpp(expanded, "--lora", str(self.work / "on-file.gguf")) as server:
            on_file.check_tokens(server, questions)
            want = [(question["tokens"], question["stopped"]) for question in questions]
            on_file.expect("the answers", self.answers(server, questions), want)
        self.failures += [f"after training on the file, {failure}" for failure in on_file.failures]

    def check_ollama(self, server: Ollama, modelfile: Path, questions: list[Json]) -> None:
        """Its keys and values are f16, so a case must have no near tie between two tokens."""
        server.create(modelfile)
        for question in questions:
            reply = server.chat(question["asked"], self.limit)
            got = reply["prompt_eval_count"], reply["message"]["content"].strip(), reply["done_reason"]
            ending = "stop" if question["stopped"] else "length"
            want = question["prompt_tokens"], question["answer"].strip(), ending
            self.expect(f"Ollama, from {modelfile.name}", got, want)

    def run(self, server: Ollama | None) -> None:
        self.train()
        questions = self.questions()
        self.check_llama_cpp(questions)
        if self.case.exports and not self.is_real:
            self.check_training_on_file()
        if server and self.case.in_ollama:
            self.check_ollama(server, self.work / "merged" / "Modelfile", questions)
        if server and self.is_real:
            base = self.work / "base"
            (base / "model.gguf").rename(base / "base.gguf")
            self.check_ollama(server, base / "adapter.Modelfile", questions)
            print(f"  {questions[-1]['prompt_tokens']} tokens of prompt, and {questions[-1]['answer']!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peft", type=Path, default=Path("target/release/peft"))
    parser.add_argument("--quick", action="store_true", help="only the tiny models, and only llama.cpp")
    parser.add_argument("--only", default="", help="only the cases whose names have this text")
    parser.add_argument("--install", action="store_true", help="install the programs, and check nothing")
    args = parser.parse_args()
    if args.install:
        program("llama-server", "llama.cpp")
        if not args.quick:
            program("ollama", "ollama")
        return
    cases = [case for case in TINY + ([] if args.quick else REAL) if args.only in case.name]
    if not cases:
        parser.error(f"no case has {args.only!r} in its name")
    failed = 0
    with tempfile.TemporaryDirectory() as work, nullcontext() if args.quick else ollama(Path(work)) as server:
        for case in cases:
            checker = Checker(str(args.peft.resolve()), Path(work) / case.name, case)
            checker.work.mkdir()
            try:
                checker.run(server)
            except OSError as error:
                checker.failures.append(str(error))
            print(
                f"{case.name}: {'FAILED' if checker.failures else 'ok'}",
                *checker.failures,
                sep="\n  ",
                flush=True,
            )
            failed += bool(checker.failures)
    sys.exit(f"{failed} of {len(cases)} cases failed" if failed else 0)


if __name__ == "__main__":
    main()
