"""Write the sample data of GRPO, KTO and the encoders' tasks, from model-written templates."""

import itertools
import json
import random
from pathlib import Path
from typing import Any

DATA = Path(__file__).resolve().parents[1] / "data"
Row = dict[str, Any]

THINGS = """
an anchor, an apple, a balloon, a beaver, a bicycle, a bridge, a cactus, a camel, a candle, a canoe, a canyon,
a carrot, a castle, a cave, a clock, a cloud, a comet, a compass, a desert, a dolphin, a drum, an eagle,
an engine, a fern, a ferry, a flute, a forest, a fossil, a fountain, a glacier, a glove, a hammer, a harbor,
a hedgehog, a helmet, an island, a kettle, a kite, a ladder, a lake, a lantern, a lemon, a library,
a lighthouse, a magnet, a map, a meadow, a mirror, a mushroom, an oak, an orchard, an otter, an oven, an owl,
a pencil, a penguin, a piano, a planet, a pumpkin, a rainbow, a river, a saddle, a snail, a spoon, a swamp,
a telescope, a tent, a tractor, a tulip, a tunnel, an umbrella, a valley, a violin, a volcano, a walnut,
a waterfall, a whale, a windmill, a wolf, a zipper
"""

# The firms and their products are invented.
ENTITIES = {
    "LOC": "Lisbon, Oslo, Nairobi, Kyoto, Buenos Aires, New Delhi, Cape Town, Hanoi, Lima, San Diego",
    "ORG": "Fernhollow Roasters, Brewlark, Copper Wren Cafe, Tealbrook Dairy, Oakmint Foods, Beanwharf",
    "PRODUCT": "Steamfinch Pro, Grindlet, Pourlark Mini, Frothling 3, Dripwren, Kettlemoth Duo",
}
NEWS = [
    "ORG opens a second shop in LOC .",
    "The PRODUCT arrived from LOC this morning .",
    "We ordered a new PRODUCT from ORG .",
    "In LOC , ORG now sells the PRODUCT .",
    "Our beans travel from LOC to LOC by ship .",
    "Is the PRODUCT quieter than the PRODUCT ?",
    "ORG has hired ten bakers this year .",
    "Nobody in LOC could repair my PRODUCT .",
    "A van from ORG brought the milk late again .",
    "After a week in LOC , I miss the coffee at ORG .",
    "The PRODUCT won a prize at the fair , says ORG .",
    "Prices at ORG are lower than those of ORG .",
]

# Each topic has a bad, a middling and a good remark.
REMARKS = {
    "drinks": [
        ["The coffee was burnt.", "My tea was cold and weak.", "The latte tasted sour."],
        ["The coffee was ordinary.", "My tea was all right.", "The latte was passable."],
        ["The coffee was superb.", "My tea smelled wonderful.", "The latte was perfect."],
    ],
    "food": [
        ["The cake was stale.", "My sandwich was soggy.", "The soup was far too salty."],
        ["The cake was nothing special.", "My sandwich was okay.", "The soup was average."],
        ["The cake was delicious.", "My sandwich was fresh and tasty.", "I loved the soup."],
    ],
    "service": [
        ["The staff were rude.", "We waited for ages.", "The waiter forgot us."],
        ["The staff were polite enough.", "The wait was about normal.", "The waiter did the job."],
        ["The staff were lovely.", "We were served at once.", "The waiter was very helpful."],
    ],
    "price": [
        ["It costs far too much.", "The bill was a shock.", "The prices are absurd."],
        ["It costs what you would expect.", "The bill was no surprise.", "The prices are typical."],
        ["It is a real bargain.", "The bill was pleasantly small.", "The prices are excellent."],
    ],
    "room": [
        ["The tables were filthy.", "The room was deafening.", "The chairs hurt my back."],
        ["The tables were plain.", "The room was fairly busy.", "The chairs will do."],
        ["The tables were spotless.", "The room was calm and bright.", "The chairs are so comfortable."],
    ],
}


def listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def write(name: str, rows: list[Row]) -> None:
    (DATA / f"sample-{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(name: str) -> list[Row]:
    return [json.loads(line) for line in (DATA / f"sample-{name}.jsonl").read_text().splitlines()]


def sums(rng: random.Random) -> list[Row]:
    terms = rng.sample(list(itertools.product(range(1, 13), repeat=2)), 140)
    return [{"question": f"What is {a} plus {b}?", "answer": str(a + b)} for a, b in terms]


def prompts() -> list[Row]:
    requests = [f"Describe {thing} in one sentence." for thing in listed(THINGS)]
    return [{"prompt": [{"role": "user", "content": request}]} for request in requests]


def verdicts() -> list[Row]:
    """Each pair gives one of its two answers, so that half of the rows are good."""
    sides = itertools.cycle(["chosen", "rejected"])
    return [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair, side in zip(read("pairs"), sides, strict=False)
    ]


def tagged_sentence(rng: random.Random) -> str:
    names = {kind: rng.sample(listed(text), 2) for kind, text in ENTITIES.items()}
    lines = []
    for word in rng.choice(NEWS).split():
        if word in names:
            first, *others = names[word].pop().split()
            lines += [f"{first}\tB-{word}", *(f"{other}\tI-{word}" for other in others)]
        else:
            lines.append(f"{word}\tO")
    return "\n".join(lines) + "\n"


def reviews(rng: random.Random, count: int) -> list[tuple[str, float, list[str]]]:
    """Each review has its text, its stars from 1 to 5, and its topics."""
    drawn: dict[str, tuple[str, float, list[str]]] = {}
    while len(drawn) < count:
        topics = rng.sample(list(REMARKS), rng.randint(1, 3))
        moods = {topic: rng.randrange(3) for topic in topics}
        text = " ".join(rng.choice(REMARKS[topic][mood]) for topic, mood in moods.items())
        stars = round(1 + 2 * sum(moods.values()) / len(moods), 1)
        drawn[text] = (text, stars, sorted(topics))
    return list(drawn.values())


def matches() -> list[Row]:
    chats = [row["messages"] for row in read("train")]
    return [{"anchor": order["content"], "positive": ticket["content"]} for order, ticket in chats]


def main() -> None:
    rng = random.Random(0)
    write("sums", sums(rng))
    write("prompts", prompts())
    write("verdicts", verdicts())
    write("matches", matches())
    # No sentence is written twice, so no held-out one can be recalled from training.
    sentences = dict.fromkeys(tagged_sentence(rng) for _ in range(240))
    (DATA / "sample-entities.conll").write_text("\n".join(sentences))
    drawn = reviews(rng, 200)
    write("stars", [{"text": text, "label": stars} for text, stars, _ in drawn])
    moods = [(text, "pleased" if stars > 3 else "annoyed") for text, stars, _ in drawn if stars != 3]
    write("moods", [{"text": text, "label": mood} for text, mood in moods])
    write("topics", [{"text": text, "labels": topics} for text, _, topics in drawn])


if __name__ == "__main__":
    main()
