"""The entity F1 of transformers and PEFT on a set in CoNLL's format, at the default settings of `peft`.

As in `peft`, only a word's first token is labelled. The base and the optimizer's state are in f32.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from seqeval.metrics import f1_score, precision_score, recall_score

IGNORED = -100
# A sentence is a list of words, each with its tag.
Sentence = list[tuple[str, str]]


def read_conll(path: Path) -> list[Sentence]:
    sentences: list[Sentence] = [[]]
    for line in path.read_text(encoding="utf-8").split("\n"):
        if columns := line.split():
            sentences[-1].append((columns[0], columns[-1]))
        else:
            sentences.append([])
    return [sentence for sentence in sentences if sentence]


def encode(sentence: Sentence, tags: list[str], tokenizer: Any) -> dict[str, list[int]]:
    # A word of which the tokenizer keeps nothing must still be scored.
    words = [word if tokenizer.tokenize(word) else tokenizer.unk_token for word, _ in sentence]
    encoded = tokenizer(words, is_split_into_words=True)
    if len(encoded.input_ids) > tokenizer.model_max_length:
        sys.exit(f"a sentence has {len(encoded.input_ids)} tokens, and this script makes no windows")
    labels = [IGNORED] * len(encoded.input_ids)
    for index, (_, tag) in enumerate(sentence):
        labels[encoded.word_to_tokens(index).start] = tags.index(tag)
    return {"input_ids": encoded.input_ids, "labels": labels}


def entity_scores(prediction: Any, tags: list[str]) -> dict[str, float]:
    expected, predicted = [], []
    for logits, labels in zip(prediction.predictions, prediction.label_ids, strict=True):
        is_first = labels != IGNORED
        expected.append([tags[label] for label in labels[is_first]])
        predicted.append([tags[label] for label in logits[is_first].argmax(-1)])
    scores = {"f1": f1_score, "precision": precision_score, "recall": recall_score}
    return {name: score(expected, predicted) for name, score in scores.items()}


def arguments(output: str, epochs: float, seed: int) -> Any:
    return hf.TrainingArguments(
        output_dir=output,
        num_train_epochs=epochs,
        per_device_train_batch_size=16,
        learning_rate=5e-4,
        lr_scheduler_type="linear",
        warmup_steps=0,
        weight_decay=0.0,
        max_grad_norm=1.0,
        optim="adamw_torch",
        train_sampling_strategy="group_by_length",
        seed=seed,
        bf16=False,
        use_cpu=True,
        logging_steps=50,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a folder with train.conll and dev.conll, such as WNUT 2017's"
    )
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    splits = [read_conll(args.data / name) for name in ("train.conll", "dev.conll")]
    tags = sorted({tag for split in splits for sentence in split for _, tag in sentence})
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    train, dev = (Dataset.from_list([encode(each, tags, tokenizer) for each in split]) for split in splits)

    hf.set_seed(args.seed)
    base = hf.AutoModelForTokenClassification.from_pretrained(
        args.model, num_labels=len(tags), dtype="float32"
    )
    # PEFT's "all-linear" would also take this head, and then refuse to train it whole.
    layers = base.base_model.named_modules()
    targets = [name for name, layer in layers if isinstance(layer, torch.nn.Linear)]
    lora = LoraConfig(task_type="TOKEN_CLS", r=16, lora_alpha=32, target_modules=targets)
    with tempfile.TemporaryDirectory() as folder:
        trainer = hf.Trainer(
            get_peft_model(base, lora),
            args=arguments(folder, args.epochs, args.seed),
            data_collator=hf.DataCollatorForTokenClassification(tokenizer),
            train_dataset=train,
            compute_metrics=lambda prediction: entity_scores(prediction, tags),
        )
        began = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - began
        scores = trainer.evaluate(dev)
    print(
        f"entity F1 {scores['eval_f1']:.4f}, precision {scores['eval_precision']:.4f}, "
        f"recall {scores['eval_recall']:.4f}; {trainer.state.global_step} steps in {seconds:.0f} s"
    )


if __name__ == "__main__":
    main()
