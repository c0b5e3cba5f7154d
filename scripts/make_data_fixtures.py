"""Write the fixtures of the readers: PyTorch's files, a WordPiece vocabulary, and transformers' tokens."""

import collections
import io
import json
import pickle
import string
import tempfile
import types
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.models.layoutlmv2.image_processing_pil_layoutlmv2 import normalize_box
from trl.data_utils import extract_prompt

Json = dict[str, Any]

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
WORDS = "the tea is hot Tea cafe café total due order ##s ##ing 茶 , . ! ?"
LETTERS = string.ascii_letters + string.digits
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *dict.fromkeys([*WORDS.split(), *LETTERS, *(f"##{letter}" for letter in LETTERS)]),
]
TEXTS = [
    ("The Tea is hot, café orders!", None),
    ("茶茶 [MASK] <drink> \u2603 ordering\u200b", None),
    ("", None),
    ("The tea is hot. The tea is due.", "Is the cafe hot?"),
    ("Tea?", "The total order is due, the tea is hot."),
]
SETTINGS: list[Json] = [
    {},
    {"do_lower_case": False},
    {"strip_accents": False, "tokenize_chinese_chars": False},
]
PAGE_SIZE = (75, 110)
PAGE_WORDS = ["Total", "", "orders:", "42", "due"]
PAGE_BOXES = [[3, 4, 21, 11], [22, 4, 22, 11], [24, 33, 57, 40], [58, 77, 66, 99], [0, 100, 75, 110]]
PAIRS = [
    ("The tea is hot.", "The tea is cold."),
    ("Two lattes", "Two large lattes"),
    ("Yes, it is.", "No, that is cold."),
]


class Python2Pickler(pickle._Pickler):
    """Writes strings and ordered dictionaries as Python 2 did."""

    dispatch: ClassVar[Any] = dict(pickle._Pickler.dispatch)

    def save_short_string(self: Any, text: str) -> None:
        self.write(pickle.SHORT_BINSTRING + bytes([len(text)]) + text.encode())

    dispatch[str] = save_short_string

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, collections.OrderedDict):
            return type(value), ([list(item) for item in value.items()],), vars(value) or None
        return NotImplemented


def dump_as_python2(value: object, file: io.BytesIO, protocol: int) -> None:
    Python2Pickler(file, protocol).dump(value)


def write_pickles() -> None:
    torch.manual_seed(0)
    matrix = torch.randn(5, 4)
    state: Any = collections.OrderedDict(
        matrix=matrix,
        tied=matrix,
        lower_rows=matrix[2:],
        transposed=torch.randn(3, 6).T,
        permuted=torch.randn(2, 3, 4).half().permute(2, 0, 1),
        parameter=torch.nn.Parameter(torch.randn(7).bfloat16()),
        scalar=torch.tensor(2.5),
        ids=torch.arange(4).expand(1, -1),
        mask=torch.ones(3, dtype=torch.bool),
    )
    state._metadata = collections.OrderedDict({"": {"version": 1}})
    folder = FIXTURES / "pickled"
    folder.mkdir(exist_ok=True)
    python2: Any = types.SimpleNamespace(__name__="pickle", Pickler=Python2Pickler, dump=dump_as_python2)
    torch.save(state, folder / "zip.bin")
    torch.save(state, folder / "legacy.bin", _use_new_zipfile_serialization=False)
    torch.save(state, folder / "python2.bin", pickle_module=python2, _use_new_zipfile_serialization=False)
    # What PyTorch reads back from the oldest form is what all three must give.
    read = torch.load(folder / "python2.bin", weights_only=False)
    dense = {name: tensor.detach().contiguous().clone() for name, tensor in read.items()}
    save_file(dense, FIXTURES / "expected" / "pickled.safetensors")


def write_shards() -> None:
    """The tiny Llama's weights, a shard in each format."""
    tensors, folder = load_file(FIXTURES / "llama" / "model.safetensors"), FIXTURES / "pickled" / "llama"
    folder.mkdir(exist_ok=True)
    places = {name: f"pytorch_model-0000{1 + at % 2}-of-00002.bin" for at, name in enumerate(sorted(tensors))}
    for is_zip, shard in enumerate(sorted(set(places.values()))):
        held = {name: tensors[name].clone() for name in tensors if places[name] == shard}
        torch.save(held, folder / shard, _use_new_zipfile_serialization=bool(is_zip))
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}) + "\n")


def from_vocabulary(family: str, settings: Json) -> tuple[Json, Any]:
    """The files of a model that has no tokenizer.json, and the tokenizer that transformers makes of them."""
    files = {
        "config.json": json.dumps({"model_type": family}),
        "tokenizer_config.json": json.dumps(settings),
        "added_tokens.json": json.dumps({"<drink>": len(VOCABULARY)}),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (files | {"vocab.txt": "\n".join(VOCABULARY) + "\n"}).items():
            (Path(folder) / name).write_text(text)
        return files, hf.AutoTokenizer.from_pretrained(folder)


def text_cases() -> list[Json]:
    cases = []
    for settings in SETTINGS:
        files, tokenizer = from_vocabulary("bert", settings)
        for limit in (64, 10):
            rows = [
                {"text": text, "text_pair": pair}
                | dict(tokenizer(text, pair, truncation=True, max_length=limit))
                for text, pair in TEXTS
            ]
            cases.append({"files": files, "limit": limit, "rows": rows})
    return cases


def page_cases() -> list[Json]:
    files, tokenizer = from_vocabulary("layoutlmv2", {})
    Image.new("L", PAGE_SIZE, 255).save(FIXTURES / "wordpiece" / "page.png")
    boxes = [normalize_box(box, *PAGE_SIZE) for box in PAGE_BOXES]
    page = {"files": files, "words": PAGE_WORDS, "pixels": PAGE_BOXES, "normalized": boxes}
    return [
        page | {"limit": limit} | dict(tokenizer(PAGE_WORDS, boxes=boxes, truncation=True, max_length=limit))
        for limit in (64, 6)
    ]


def pair_cases() -> list[Json]:
    rows: list[Any] = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in PAIRS]
    return [{"row": row, "split": extract_prompt(row)} for row in rows]


def main() -> None:
    write_pickles()
    write_shards()
    (FIXTURES / "wordpiece").mkdir(exist_ok=True)
    (FIXTURES / "wordpiece" / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    cases = {"texts": text_cases(), "pages": page_cases(), "pairs": pair_cases()}
    (FIXTURES / "expected" / "task-rows.json").write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    main()
