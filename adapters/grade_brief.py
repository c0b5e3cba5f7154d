"""The reward of grpo-brief.toml: whether an answer is one finished sentence of 5 to 20 words."""

import json
import re
import sys

for line in sys.stdin:
    answer = json.loads(line)["completion"].strip()
    is_sentence = re.fullmatch(r"[^.!?\n]+\.", answer) is not None
    # Without a least length, the model could earn the reward with one word.
    print(json.dumps({"is_brief": is_sentence and 5 <= len(answer.split()) <= 20}), flush=True)
