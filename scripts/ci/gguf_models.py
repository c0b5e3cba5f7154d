"""Tiny random models of every decoder family, with every kind of tokenizer, made without PyTorch."""

import json
import math
import random
from array import array
from collections import Counter
from itertools import pairwise
from pathlib import Path

from ci.gguf_shapes import Json, shapes_of

# What the tokenizers learn their merges from, and are then tested on.
MIXED_TEXT = (
    "I'LL pay 1234567.89 for the naïve café's 2024 HelloWorld menu, won't you?  Привет, мир! "
    "你好，世界。こんにちは مرحبا नमस्ते 🙂🚀\n\n\tif (x_1 >= 10) {return a/b;}\r\n   the end"  # noqa: RUF001
)
SPECIALS = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|open|>", "<|close|>"]
SPACE = "▁"
SPARE_ROWS = 5
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
CONTRACTIONS = ENDING + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
PATTERNS = {
    "llama3": CONTRACTIONS + r"|\p{N}{1,3}" + REST,
    "llama3-early": CONTRACTIONS + r"|\p{N}{1,3}" + REST,
    "qwen": CONTRACTIONS + r"|\p{N}" + REST,
    "qwen35": CONTRACTIONS.replace(r"\p{L}+", r"[\p{L}\p{M}]+")
    + r"|\p{N}"
    + REST.replace(r"\p{L}", r"\p{L}\p{M}"),
    "gpt4o": rf"{LEAD}{UPPER}*{LOWER}+{ENDING}?|{LEAD}{UPPER}+{LOWER}*{ENDING}?|\p{{N}}{{1,3}}"
    + REST.replace(r"n]*", r"n/]*"),
    "tekken": rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}" + REST.replace(r"n]*", r"n/]*"),
}
TURNS = "{% for m in messages %}"
TEMPLATES = {
    "default-system": "{% if messages[0].role != 'system' %}<|open|>system\nYou are \"Max\".<|close|>\n"
    + "{% endif %}"
    + TURNS
    + "{{ '<|open|>' + m.role + '\n' + m.content + '<|close|>\n' }}{% endfor %}"
    + "{{ '<|open|>assistant\n' if add_generation_prompt else '' }}",
    "trimming": "{{ bos_token }}"
    + TURNS
    + "{{ '<|open|>' + m.role + '\n\n' + m.content | trim + '<|close|>' }}{% endfor %}"
    + "{{ '<|open|>assistant\n\n' if add_generation_prompt else '' }}",
    "plain": TURNS
    + "{{ '[' + m.role + ']\n' + m.content + eos_token + '\n' }}{% endfor %}"
    + "{{ '[assistant]\n' if add_generation_prompt else '' }}",
}


def learn(words: list[list[str]], count: int) -> list[tuple[str, str]]:
    """Merges, most frequent first, that each make a new token."""
    merges: dict[str, tuple[str, str]] = {}
    while len(merges) < count:
        pair = Counter(pair for word in words for pair in pairwise(word)).most_common(1)[0][0]
        merges.setdefault("".join(pair), pair)
        for word in words:
            for at in reversed(range(len(word) - 1)):
                if tuple(word[at : at + 2]) == pair:
                    word[at : at + 2] = ["".join(pair)]
    return list(merges.values())


def chunks(symbols: list[str]) -> list[list[str]]:
    """They cut across words and digits, so that a wrong pre-tokenizer gives other ids."""
    return [symbols[at : at + size] for size in (3, 4, 5) for at in range(0, len(symbols), size)]


def byte_level(kind: str) -> tuple[Json, list[str], set[str]]:
    """The tokenizer's settings, its tokens, and those of them that are printable ASCII."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    symbol = {byte: chr(byte) for byte in shown} | {byte: chr(256 + at) for at, byte in enumerate(hidden)}
    merges = learn(chunks([symbol[byte] for byte in MIXED_TEXT.encode()]), 200)
    # No merge makes the last, so only `ignore_merges` finds it.
    tokens = list(dict.fromkeys([*symbol.values(), *map("".join, merges), symbol[32] + "return", "return"]))
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    level["use_regex"] = kind not in PATTERNS
    steps: list[Json] = [{"type": "Digits", "individual_digits": True}] if kind == "smollm" else []
    if kind in PATTERNS:
        steps = [
            {"type": "Split", "pattern": {"Regex": PATTERNS[kind]}, "behavior": "Isolated", "invert": False}
        ]
    settings = {
        "normalizer": {"type": "NFC"} if kind.startswith("qwen") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, level]},
        "decoder": level,
        "model": {"merges": merges, "ignore_merges": kind in ("llama3", "tekken")},
    }
    printable = {symbol[byte] for byte in range(32, 127)}
    return settings, tokens, {token for token in tokens if set(token) <= printable}


def sentencepiece(kind: str) -> tuple[Json, list[str], set[str]]:
    """As transformers converts such a model: each way to make a token of two is a merge."""
    symbols = [one for one in MIXED_TEXT.replace(" ", SPACE) if one == SPACE or " " < one < "\u0500"]
    pieces = [*map("".join, learn(chunks(symbols), 120)), *sorted(set(symbols))]
    splits = [(piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece))]
    merges = [pair for pair in splits if set(pair) <= set(pieces)]
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    prepend = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE}, replace]}
    at_spaces = {
        "type": "Split",
        "pattern": {"String": " "},
        "behavior": "MergedWithPrevious",
        "invert": False,
    }
    first = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
    stages = {"gemma": (replace, at_spaces), "metaspace": (None, first)}.get(kind, (prepend, None))
    restore = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
    settings = {
        "normalizer": stages[0],
        "pre_tokenizer": stages[1],
        "decoder": {"type": "Sequence", "decoders": [restore, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"merges": merges, "byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True},
    }
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    return settings, tokens, set(pieces)


def write_tokenizer(folder: Path, kind: str) -> list[bool]:
    """Returns for each token whether it is whole, printable text."""
    make = sentencepiece if kind in ("legacy", "metaspace", "gemma", "phi3") else byte_level
    settings, tokens, printable = make(kind)
    tokens = SPECIALS + tokens
    settings["model"] |= {"type": "BPE", "vocab": {token: at for at, token in enumerate(tokens)}}
    flags = {"special": True, "single_word": False, "lstrip": False, "normalized": False}
    strips = {"</s>", "<|open|>", "<|close|>"} if kind == "phi3" else set()
    settings["added_tokens"] = [
        {"id": at, "content": token, "rstrip": token in strips, **flags} for at, token in enumerate(SPECIALS)
    ]
    if kind not in ("gpt2", "smollm", "qwen", "qwen35", "gpt4o"):
        row = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        bos = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
        processor = {"type": "TemplateProcessing", "single": row, "pair": row, "special_tokens": bos}
        settings["post_processor"] = processor
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return [token in printable for token in tokens]


def write_weights(folder: Path, config: Json, printable: list[bool]) -> None:
    """Large enough that a wrong norm, bias or RoPE changes the answer."""
    family, draw = config["model_type"], random.Random(0).random
    header: Json = {}
    data = array("f")
    for name, shape in shapes_of(config).items():
        is_table = shape[0] == config["vocab_size"] and "per_layer" not in name
        has_offset = family.startswith(("gemma2", "gemma3", "qwen3_5")) and "linear_attn" not in name
        is_norm = len(shape) == 1 and name.endswith(("weight", "scale", "scalar")) and not has_offset
        span = 0.8 if len(shape) == 1 else (1 if is_table else 5) / math.sqrt(shape[-1])
        values = [is_norm + span * (draw() - 0.5) for _ in range(math.prod(shape))]
        if is_table:  # Only printable tokens win, so that answers can be compared as text too.
            wins = printable + [False] * SPARE_ROWS
            values = [value if wins[at // shape[1]] else value / 10 for at, value in enumerate(values)]
        offsets = [4 * len(data), 4 * (len(data) + len(values))]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data.extend(values)
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data.tobytes())


def write_model(folder: Path, family: str, tokenizer: str, template: str | None, more: Json) -> None:
    folder.mkdir(parents=True)
    printable = write_tokenizer(folder, tokenizer)
    config: Json = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    config |= {"tie_word_embeddings": False, "rope_theta": 300.0, "rms_norm_eps": 1e-4}
    if family == "gpt2":
        config = {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "n_positions": 512}
    config |= {"model_type": family, "vocab_size": len(printable) + SPARE_ROWS, **more}
    if config.get("hidden_size_per_layer_input"):
        config["vocab_size_per_layer_input"] = config["vocab_size"]
    (folder / "config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(TEMPLATES[template])
    write_weights(folder, config, printable)
