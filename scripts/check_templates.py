"""Holds `peft preview --json` to transformers, under each given chat template, on random chats and on files.

Each trained run of tokens must follow exactly the ids of `apply_chat_template` over the messages before it,
hold what the user wrote, and end in one end token. Nothing else may be trained or lost, and a row may be
refused only for a reason that shows in what transformers renders.

The model's tokenizer gets each template's own markers as special tokens, so that no other model is needed.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, takewhile
from operator import eq
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from ci.chat_reference import Reference, texts_of
from ci.chat_rows import Chat, Json, file_rows, random_rows, read_row

MARKER = re.compile(
    r"<\|[^\s<>|'{]+\|?>|<\w+\|>|<\uff5c[^\s<>\uff5c']+\uff5c>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]"
)
HEADING = re.compile(r"^── rows\.jsonl:(\d+)", re.MULTILINE)
# Each text of a random chat has such a word of its own.
WORD = re.compile(r"zq\d+x")
# Rows that differ only in these columns can share a file.
OPTIONAL_COLUMNS = {"id", "system", "tools", "chat_template_kwargs"}


@dataclass
class Run:
    """Trained tokens, and all that come before them in their sequence."""

    prompt: list[int]
    tokens: list[int]


def runs_of(sequence: Json) -> Iterator[Run]:
    ids, labels = sequence["input_ids"], sequence["labels"]
    start = 0
    for is_trained, group in groupby(labels, lambda label: label >= 0):
        end = start + len(list(group))
        if is_trained:
            yield Run(ids[:start], ids[start:end])
        start = end


class Checker:
    """One template, in a folder of its own."""

    def __init__(self, peft: Path, folder: Path, model: str, template: Path) -> None:
        self.peft, self.folder = peft, folder
        source = template.read_text()
        tokenizer = AutoTokenizer.from_pretrained(model)
        tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
        tokenizer.add_tokens(sorted(set(MARKER.findall(source))), special_tokens=True)
        tokenizer.model_max_length = 1 << 20
        self.reference = Reference(tokenizer, source)
        tokenizer.save_pretrained(folder)
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": tokenizer.model_max_length}
        AutoConfig.from_pretrained(model, eos_token_id=tokenizer.eos_token_id, **sizes).save_pretrained(
            folder
        )
        self.tokenizer = tokenizer
        self.added = set(tokenizer.added_tokens_decoder)
        self.counts: Counter[str] = Counter()
        self.faults: list[tuple[str, Json]] = []

    def run_peft(
        self, rows: list[Json], *options: str, skips_bad_rows: bool = True
    ) -> subprocess.CompletedProcess[str]:
        (self.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (self.folder / "lora.toml").write_text(
            f'model.name_or_path = "."\ntrain.task = "{"dpo" if "chosen" in rows[0] else "sft"}"\n'
            f'data = {{ train = "rows.jsonl", skip_bad_rows = {json.dumps(skips_bad_rows)} }}\n'
        )
        command = [str(self.peft), "preview", "--adapter", "lora.toml", "--rows", str(len(rows)), *options]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def check(self, rows: list[Json]) -> None:
        done = self.run_peft(rows, "--json")
        if done.returncode not in (0, 2):
            self.faults.append((f"peft fails: {done.stderr[-500:]}", rows[0]))
            return
        sequences: dict[tuple[int, str], list[Json]] = defaultdict(list)
        # The plain preview has the same sequences in the same order, each under its row's number.
        numbers = map(int, HEADING.findall(self.run_peft(rows).stdout))
        for line in map(json.loads, done.stdout.splitlines()):
            sides = {side: line[side] for side in ("chosen", "rejected") if side in line}
            for side, sequence in (sides or {"": line}).items():
                sequences[next(numbers), side].append(sequence)
        ends = {run.tokens[-1] for own in sequences.values() for one in own for run in runs_of(one)}
        ends.add(self.tokenizer.eos_token_id)

        for number, row in enumerate(rows, 1):
            chats = {side: self.reference.fit(chat) for side, chat in read_row(row).items()}
            if any(sequences[number, side] for side in chats):
                self.counts["trained"] += 1
                found = [
                    fault
                    for side, chat in chats.items()
                    for fault in self.faults_of(chat, sequences[number, side], ends)
                ]
                if row.get("label") is False:
                    found.append("a row that is marked as bad is trained")
            else:
                self.counts["refused"] += 1
                is_justified = "label" in row or any(map(self.reference.obstacle, chats.values()))
                found = [] if is_justified else ["it is refused, though transformers renders all of it"]
            self.faults += [(fault, row) for fault in found[:1]]

    def faults_of(self, chat: Chat, sequences: list[Json], ends: set[int]) -> Iterator[str]:
        for sequence in sequences:
            labelled = zip(sequence["input_ids"], sequence["labels"], strict=True)
            if any(label not in (-100, token) for token, label in labelled):
                yield "a label is not its token"
        runs = [run for sequence in sequences for run in runs_of(sequence)]
        for index in chat.trained:
            if self.reference.render(chat, index, prompting=True) is None:
                yield "it is trained, though the template refuses a prompt"
                return
            prompt = self.reference.prompt_ids(chat, index)
            place = f"message {index + 1}"
            own = [run for run in runs if run.prompt == prompt]
            if len(own) != 1:
                difference = self.difference(prompt, runs)
                yield f"an answer is not trained once after its prompt: {place}, {difference}"
                return
            if fault := self.fault_of_answer(chat, index, own[0], ends):
                yield f"{fault}: {place}, {self.text(prompt)[-60:]!r} then {self.text(own[0].tokens)!r}"
            self.counts["answers"] += 1
        if len(runs) != len(chat.trained):
            yield "more than the answers is trained"

        shown = "".join(self.text(sequence["input_ids"]) for sequence in sequences)
        before_last = chat.messages[: max(chat.trained, default=0)]
        texts = [text for message in before_last for text in texts_of(message, with_reasoning=False)]
        texts += [tool["function"]["name"] for tool in chat.tools or []]
        yield from (f"a text is lost: {text!r}" for text in texts if text not in shown)

    def fault_of_answer(self, chat: Chat, index: int, run: Run, ends: set[int]) -> str | None:
        prompt, answer = self.text(run.prompt), self.text(run.tokens[:-1])
        if run.tokens[-1] not in self.added or ends & set(run.tokens[:-1]):
            return "an answer has not one end token"
        written = texts_of(chat.messages[index], with_reasoning=True)
        if not all(text in answer for text in written):
            return "an answer lacks what was written"
        if set(WORD.findall(answer)) - set(WORD.findall(" ".join(written))):
            return "an answer holds another message's text"
        opened = prompt.rstrip().endswith("<think>") + answer.count("<think>")
        if opened and opened != answer.count("</think>"):
            return "an answer does not close its reasoning once"
        # Where the template goes on from the prompt with all that was written, that is the answer.
        finished = self.reference.render(chat, index + 1, prompting=False) or ""
        own = finished[len(prompt) :]
        is_whole = finished.startswith(prompt) and all(text in own for text in written)
        if is_whole and not prompt.rstrip().endswith("<think>") and not own.startswith(answer):
            return "an answer is not the template's"
        return None

    def difference(self, prompt: list[int], runs: list[Run]) -> str:
        """Shows where the most similar of training's prompts leaves `prompt`."""

        def shared(ids: list[int]) -> int:
            return sum(1 for _ in takewhile(bool, map(eq, ids, prompt)))

        nearest = max((run.prompt for run in runs), key=shared, default=[])
        start = max(0, shared(nearest) - 8)
        got, want = (self.text(ids[start : start + 32]) for ids in (nearest, prompt))
        return f"{got!r} for {want!r}"

    def text(self, ids: list[int]) -> str:
        return str(self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def report(self, name: str) -> None:
        """Prints the shortest row for each kind of fault."""
        counts = self.counts
        print(
            f"{name}: {counts['answers']} answers of {counts['trained']} rows trained, "
            f"{counts['refused']} rows refused, {len(self.faults)} faults",
            flush=True,
        )
        kinds: dict[str, list[tuple[str, Json]]] = defaultdict(list)
        for fault, row in self.faults:
            kinds[fault.split(":")[0]].append((fault, row))
        for found in kinds.values():
            fault, row = min(found, key=lambda one: len(json.dumps(one[1])))
            print(f"  {len(found)} times, {fault}\n    {json.dumps(row, ensure_ascii=False)}")
            if fault.startswith("it is refused"):
                print(f"    {self.run_peft([row], skips_bad_rows=False).stderr.strip()}")


def files_in(paths: list[Path], *patterns: str) -> list[Path]:
    def expanded(path: Path) -> list[Path]:
        return (
            sorted(file for pattern in patterns for file in path.glob(pattern)) if path.is_dir() else [path]
        )

    return [file for path in paths for file in expanded(path)]


def batches(args: argparse.Namespace) -> list[list[Json]]:
    """The chats among all rows, in groups that one file can hold."""
    rows = random_rows(args.seed, args.chats)
    for path in files_in(args.data, "*.json", "*.jsonl"):
        own = file_rows(path)
        rows += own[:: max(1, len(own) // args.rows)][: args.rows]
    groups: dict[frozenset[str], list[Json]] = defaultdict(list)
    for row in filter(read_row, rows):
        groups[frozenset(row) - OPTIONAL_COLUMNS].append(row)
    return list(groups.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("templates", type=Path, nargs="+", help="Jinja files, or folders of them")
    parser.add_argument("--data", type=Path, nargs="*", default=[], help="JSON or JSONL files, or folders")
    parser.add_argument("--rows", type=int, default=20, help="how many rows to take from each file")
    parser.add_argument("--chats", type=int, default=60, help="how many random chats to make")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use"
    )
    parser.add_argument("--peft", type=Path, default="target/release/peft")
    args = parser.parse_args()
    templates = files_in(args.templates, "*.jinja")
    groups = batches(args)
    if not templates or not groups:
        parser.error("there is no template, or no chat")
    failed = 0
    for template in templates:
        with tempfile.TemporaryDirectory() as folder:
            checker = Checker(args.peft.resolve(), Path(folder), args.model, template)
            for rows in groups:
                checker.check(rows)
            checker.report(template.name)
        failed += bool(checker.faults) or not checker.counts["answers"]
    sys.exit(f"{failed} of {len(templates)} templates have faults, or train nothing" if failed else 0)


if __name__ == "__main__":
    main()
