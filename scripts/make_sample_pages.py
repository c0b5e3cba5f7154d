"""Write data/pages: invented invoices, letters and memos, with each word's box in pixels. It needs Pillow."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).resolve().parent.parent / "data" / "pages"
SIZE = (300, 400)
NAMES = ["Ada Stone", "Ben Okafor", "Chen Wei", "Dora Lind", "Emil Novak", "Farah Aziz"]
GOODS = ["paper", "toner", "chairs", "lamps", "cables", "folders", "coffee"]
# Unequal, as real collections are: that is what class weights are for.
SPLITS = {
    "train": {"invoice": 16, "letter": 10, "memo": 6},
    "eval": {"invoice": 3, "letter": 3, "memo": 3},
}

# Each line's left edge, top edge and text.
Lines = list[tuple[int, int, str]]


def invoice(rng: random.Random) -> Lines:
    prices = {good: rng.randrange(5, 200) for good in rng.sample(GOODS, rng.randrange(2, 6))}
    lines = [(190, 20, f"Invoice {rng.randrange(1000, 9999)}"), (20, 60, rng.choice(NAMES))]
    for index, (name, price) in enumerate([*prices.items(), ("Total", sum(prices.values()))]):
        lines += [(20, 120 + 25 * index, name), (230, 120 + 25 * index, f"{price}.00")]
    return lines


def letter(rng: random.Random) -> Lines:
    sender, receiver = rng.sample(NAMES, 2)
    return [
        (200, 30, f"{rng.randrange(1, 29)} March"),
        (20, 110, f"Dear {receiver},"),
        (20, 140, f"Thank you for the {rng.choice(GOODS)} that you sent us."),
        (20, 155, f"We would now like to order some {rng.choice(GOODS)}."),
        (160, 300, "Yours sincerely,"),
        (160, 330, sender),
    ]


def memo(rng: random.Random) -> Lines:
    sender, receiver = rng.sample(NAMES, 2)
    good = rng.choice(GOODS)
    head = [f"To: {receiver}", f"From: {sender}", f"Subject: {good}"]
    lines = [(20, 20 + 15 * index, text) for index, text in enumerate(head)]
    return [*lines, (20, 90, f"Please count the {good} in room {rng.randrange(1, 40)} by Friday.")]


def write_page(name: str, label: str, rng: random.Random) -> str:
    image = Image.new("1", SIZE, 1)
    draw, words, boxes = ImageDraw.Draw(image), [], []
    shift = rng.randrange(-10, 11)
    for left, top, text in {"invoice": invoice, "letter": letter, "memo": memo}[label](rng):
        for word in text.split():
            draw.text((left + shift, top + shift), word)
            words.append(word)
            boxes.append(draw.textbbox((left + shift, top + shift), word))
            left += round(draw.textlength(f"{word} "))
    image.save(FOLDER / name, optimize=True)
    return json.dumps({"image": name, "words": words, "boxes": boxes, "label": label}) + "\n"


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    rng = random.Random(0)
    for split, counts in SPLITS.items():
        labels = [label for label, count in counts.items() for _ in range(count)]
        rng.shuffle(labels)
        rows = [write_page(f"{split}-{index:02}.png", label, rng) for index, label in enumerate(labels)]
        (FOLDER / f"{split}.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    main()
