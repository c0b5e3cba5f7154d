"""Write the LayoutLMv2 fixtures, or with --full DIR the same for a model of the published size.

It needs detectron2 and Pillow besides transformers and PEFT; tests/fixtures/README.md says how to get them.
"""

import argparse
import json
import random
import shutil
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from transformers.models.layoutlmv2.image_processing_pil_layoutlmv2 import LayoutLMv2ImageProcessorPil
from transformers.models.layoutlmv2.modeling_layoutlmv2 import relative_position_bucket

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
WORDS = ["invoice", "total", "date", "dear", "sir", "memo", "to", "from", "page", "sum", "tax", "note"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##s", "##d", ":"]
CLASSES = 3
# Larger than the backbone's input, smaller, and one of each; with the number of words.
PAGES = [("RGB", (310, 431), 9), ("L", (90, 120), 40), ("P", (500, 150), 3), ("RGBA", (224, 224), 17)]

TINY: Json = {
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "coordinate_size": 6,
    "shape_size": 4,
    "max_position_embeddings": 512,
}
NARROW: Json = hf.LayoutLMv2Config.get_default_detectron2_config() | {
    "MODEL.RESNETS.DEPTH": 50,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 4,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.RESNETS.NUM_GROUPS": 2,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
    "MODEL.FPN.OUT_CHANNELS": 8,
}
PUBLISHED: Json = {"has_visual_segment_embedding": True}
MODELS: dict[str, Json] = {
    "layoutlmv2": TINY
    | PUBLISHED
    | {"image_feature_pool_shape": [7, 7, 8], "detectron2_config_args": NARROW},
    # LayoutXLM's switches, a plain ResNet, and a grid that does not divide the feature map.
    "layoutlmv2-plain": TINY
    | {
        "fast_qkv": False,
        "has_relative_attention_bias": False,
        "has_spatial_attention_bias": False,
        "image_feature_pool_shape": [3, 5, 8],
        "detectron2_config_args": NARROW
        | {"MODEL.RESNETS.NUM_GROUPS": 1, "MODEL.RESNETS.STRIDE_IN_1X1": True},
    },
}


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_tensors(path: Path, tensors: Tensors) -> None:
    for key, tensor in tensors.items():
        if not (tensor.isfinite().all() and tensor.any()):
            raise RuntimeError(f"{path}: {key} is zero or not finite")
    save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, path)


def write_pages(folder: Path) -> list[Json]:
    rng = random.Random(0)
    rows: list[Json] = []
    for index, (mode, (width, height), count) in enumerate(PAGES):
        image = Image.new("RGBA", (width, height), "white")
        boxes = []
        for _ in range(count):
            left, top = rng.randrange(800), rng.randrange(900)
            boxes.append([left, top, left + rng.randrange(200), top + rng.randrange(100)])
            corners = [edge * side // 1000 for edge, side in zip(boxes[-1], [width, height] * 2, strict=True)]
            ImageDraw.Draw(image).ellipse(corners, tuple(rng.randrange(256) for _ in range(4)))
        image.convert(mode).save(folder / f"{index}.png", optimize=True)
        words = [rng.choice(WORDS) + rng.choice(["", "", "s", ":"]) for _ in range(count)]
        rows.append({"image": f"{index}.png", "words": words, "boxes": boxes, "label": index % CLASSES})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def encode(folder: Path, rows: list[Json]) -> Tensors:
    tokenizer = hf.LayoutLMv2Tokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)})
    words, boxes = ([row[key] for row in rows] for key in ("words", "boxes"))
    images = [Image.open(folder / row["image"]).convert("RGB") for row in rows]
    pixels = LayoutLMv2ImageProcessorPil(apply_ocr=False)(images, return_tensors="pt").pixel_values
    labels = torch.tensor([row["label"] for row in rows])
    return {
        **tokenizer(words, boxes=boxes, padding=True, return_tensors="pt"),
        "image": pixels,
        "labels": labels,
    }


def randomize(model: Any, spread: float) -> None:
    """Large enough that a wrong norm, bias or table shows, and such that the backbone keeps its signal."""
    for name, tensor in model.state_dict().items():
        if ".backbone." not in name:
            tensor += (1.0 if "rel_pos" in name else spread) * torch.randn_like(tensor)
        elif tensor.dim() == 4:
            tensor.normal_(std=(1.5 / tensor[0].numel()) ** 0.5)
        elif name.endswith(("norm.weight", "running_var")):
            tensor.uniform_(0.7, 1.3).mul_(0.3 if name.endswith("conv3.norm.weight") else 1.0)
        else:
            tensor.normal_(std=0.1)
        tensor.copy_(tensor.half())


def write_model(folder: Path, model: Any) -> None:
    """As it is published: without a classifier."""
    folder.mkdir()
    tensors = {name: tensor.half() for name, tensor in model.state_dict().items() if "classifier" not in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {key: value for key, value in model.config.to_diff_dict().items() if "label" not in key}
    write_json(folder / "config.json", config)
    tokenizer = tokenizers.BertWordPieceTokenizer({token: index for index, token in enumerate(VOCABULARY)})
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LayoutLMv2Tokenizer"})


def write_start(folder: Path, base: Any, name: str) -> Any:
    attention = ["qkv_linear"] if base.config.fast_qkv else ["query", "key", "value"]
    targets = [*attention, "intermediate.dense", "output.dense"]
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=8, target_modules=targets))
    for key, weight in model.named_parameters():
        if "lora_B" in key:  # At zero, B would hide A's gradient.
            weight.data.normal_(std=0.05)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    saved = json.loads((folder / "adapter_config.json").read_text())
    saved["base_model_name_or_path"] = f"tests/fixtures/{name}"
    saved["target_modules"].sort()  # PEFT writes a set, in any order.
    write_json(folder / "adapter_config.json", saved)
    return model


def write_case(root: Path, name: str, settings: Json, batch: Tensors) -> None:
    torch.manual_seed(0)
    config = hf.LayoutLMv2Config(vocab_size=len(VOCABULARY), num_labels=CLASSES, **settings)
    base = hf.LayoutLMv2ForSequenceClassification(config)
    randomize(base, config.hidden_size**-0.5)
    write_model(root / name, base)
    features = base.layoutlmv2.visual(batch["image"])
    model = write_start(root / f"{name}-start", base, name).eval()
    output = model(**batch)
    output.loss.backward()
    gradients = {key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None}
    saved = get_peft_model_state_dict(model, gradients, save_embedding_layers=False)
    results = {"features": features, "logits": output.logits, "loss": output.loss}
    write_tensors(root / "expected" / f"{name}.safetensors", results | saved)


def write_inputs(root: Path, batch: Tensors) -> None:
    offsets = torch.arange(-1000, 1001)
    buckets = {
        f"buckets.{count}": relative_position_bucket(offsets, True, count, reach).to(torch.uint8)
        for count, reach in [(32, 128), (64, 256)]
    }
    for index, pixels in enumerate(batch["image"]):
        rgb = pixels.flip(0).permute(1, 2, 0).to(torch.uint8)
        Image.fromarray(rgb.numpy()).save(root / "pages" / f"{index}-resized.png", optimize=True)
    write_tensors(root / "expected" / "pages.safetensors", buckets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", type=Path, metavar="DIR")
    full = parser.parse_args().full
    root, models = (full, {"layoutlmv2": PUBLISHED}) if full else (FIXTURES, MODELS)
    for name in ["pages", *models, *(f"{name}-start" for name in models)]:
        shutil.rmtree(root / name, ignore_errors=True)
    for name in ["pages", "expected"]:
        (root / name).mkdir(parents=True, exist_ok=True)
    batch = encode(root / "pages", write_pages(root / "pages"))
    write_inputs(root, batch)
    for name, settings in models.items():
        write_case(root, name, settings, batch)


if __name__ == "__main__":
    main()
