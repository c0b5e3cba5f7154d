"""TRL's ORPO trainer, for pairs that are tokens already."""

from typing import Any

from trl.experimental.orpo import ORPOTrainer

from lib.recipe import Row


def as_orpo_row(pair: Row) -> Row:
    """TRL wants its three columns of text, even where nothing reads them."""
    blank = dict.fromkeys(("prompt", "chosen", "rejected"), "")
    return blank | {f"{name}_side": side for name, side in pair.items()}


class TokenizedOrpo(ORPOTrainer):
    def tokenize_row(self, feature: Row, model: Any = None) -> Row:
        sides = {name: feature[f"{name}_side"] for name in ("chosen", "rejected")}
        masks = {f"{name}_attention_mask": [1] * len(side["labels"]) for name, side in sides.items()}
        return masks | {f"{name}_{key}": side[key] for name, side in sides.items() for key in side}
