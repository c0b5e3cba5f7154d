"""Write the sample data set: cafe orders in plain English, each answered by one line of JSON."""

import itertools
import json
import random
from pathlib import Path

DATA = Path(__file__).resolve().parent.parent / "data"
TRAIN_ROWS, EVAL_ROWS = 160, 12

ITEMS = ["latte", "cappuccino", "americano", "mocha", "flat white", "hot chocolate", "green tea", "lemonade"]
SIZES = ["small", "medium", "large"]
QUANTITIES = {1: ["a", "one"], 2: ["two", "2"], 3: ["three", "3"], 4: ["four", "4"]}
# By `to_go`: words that end the order, and sentences that stand beside it.
PHRASES = {
    True: ["to go", "to take away", "for takeout", "for the road"],
    False: ["for here", "to drink here", "to stay", "to have at the table"],
}
REMARKS = {
    True: ["It's to go.", "I'm taking it with me.", "Takeaway, please.", "I can't stay."],
    False: ["It's for here.", "I'll sit by the window.", "Dining in today.", "I'm staying in."],
}
TEMPLATES = [
    "Can I get {drinks} {phrase}?",
    "I'd like {drinks} {phrase}, please.",
    "{drinks} {phrase}, thanks.",
    "Hi! Could I have {drinks} {phrase}?",
    "Good morning, {drinks} {phrase}, please.",
    "Let's do {drinks} {phrase}.",
    "Just {drinks} {phrase}.",
    "I'll have {drinks}. {remark}",
    "Could you make me {drinks}? {remark}",
    "Hey, I need {drinks}. {remark}",
    "{remark} May I have {drinks}?",
    "{drinks} would be great. {remark}",
]


def row(rng: random.Random, item: str, size: str, quantity: int, to_go: bool) -> str:
    drinks = f"{rng.choice(QUANTITIES[quantity])} {size} {item}{'s' if quantity > 1 else ''}"
    text = rng.choice(TEMPLATES).format(
        drinks=drinks, phrase=rng.choice(PHRASES[to_go]), remark=rng.choice(REMARKS[to_go])
    )
    answer = {"item": item, "size": size, "quantity": quantity, "to_go": to_go}
    messages = [
        {"role": "user", "content": text[0].upper() + text[1:]},
        {"role": "assistant", "content": json.dumps(answer)},
    ]
    return json.dumps({"messages": messages}) + "\n"


def write_other_layouts(rows: list[str]) -> None:
    """The same orders as the other recipes take them."""
    chats = [[message["content"] for message in json.loads(one)["messages"]] for one in rows]
    tasks = [
        {"context": "Write the order as JSON.", "input": order, "output": answer} for order, answer in chats
    ]
    (DATA / "sample-tasks.json").write_text("[\n" + ",\n".join(map(json.dumps, tasks)) + "\n]\n")
    texts = [{"text": f"Guest: {order}\nTicket: {answer}"} for order, answer in chats]
    (DATA / "sample-texts.jsonl").write_text("".join(json.dumps(text) + "\n" for text in texts))
    pairs = []
    for order, answer in chats:
        wrong = json.loads(answer)
        wrong["to_go"] = not wrong["to_go"]
        turns = {
            "prompt": ("user", order),
            "chosen": ("assistant", answer),
            "rejected": ("assistant", json.dumps(wrong)),
        }
        pairs.append({key: [{"role": role, "content": text}] for key, (role, text) in turns.items()})
    (DATA / "sample-pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def main() -> None:
    rng = random.Random(0)
    # No order is drawn twice, so no evaluation answer can be recalled from training.
    orders = list(itertools.product(ITEMS, SIZES, QUANTITIES, [True, False]))
    rows = [row(rng, *order) for order in rng.sample(orders, TRAIN_ROWS + EVAL_ROWS)]
    (DATA / "sample-train.jsonl").write_text("".join(rows[:TRAIN_ROWS]))
    (DATA / "sample-eval.jsonl").write_text("".join(rows[TRAIN_ROWS:]))
    write_other_layouts(rows[:TRAIN_ROWS])


if __name__ == "__main__":
    main()
