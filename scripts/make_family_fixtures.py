"""Write a tiny model of each further family, and what transformers, PEFT and TRL compute for each task."""

import json
import random
import shutil
import tempfile
from typing import Any

import torch
import transformers as hf
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from sklearn import metrics
from trl.experimental.orpo import ORPOConfig

import reference
from fixture_chats import Json
from make_fixtures import EXPECTED, FIXTURES, VOCAB, Tensors, collate, write_cases, write_json, write_tensors
from tokenized_orpo import TokenizedOrpo, as_orpo_row

MODELS = FIXTURES / "families"
IDS: Json = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
USUAL: Json = IDS | {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER: Json = USUAL | {"num_key_value_heads": 2, "max_position_embeddings": 128}
GEMMA: Json = DECODER | {"head_dim": 12, "sliding_window": 6, "query_pre_attn_scalar": 10}
ENCODER: Json = USUAL | {"max_position_embeddings": 80}
# The first row has 20 tokens, so generating from it crosses LongRoPE's border.
LONG_ROPE: Json = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0, 1.1, 1.3, 1.6],
    "long_factor": [1.5, 2.0, 4.0, 8.0],
}
DECODERS: dict[str, Json] = {
    "phi3": DECODER
    | {"sliding_window": 9, "original_max_position_embeddings": 24, "rope_parameters": LONG_ROPE},
    "qwen2": DECODER | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": DECODER | {"head_dim": 12, "tie_word_embeddings": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": IDS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 40, "n_positions": 80},
}
ENCODERS: dict[str, Json] = {
    "bert": ENCODER,
    "roberta": ENCODER | {"type_vocab_size": 1},
    "xlm-roberta": ENCODER | {"type_vocab_size": 1},
    "distilbert": IDS
    | {"dim": 32, "hidden_dim": 40, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 80},
}
ROWS, LABELS, CLASS_WEIGHTS, L1 = 6, 3, [0.5, 2.0, 1.0], 1e-3


def write_model(family: str) -> None:
    kind = hf.AutoModelForMaskedLM if family in ENCODERS else hf.AutoModelForCausalLM
    kind = hf.AutoModelForPreTraining if family == "bert" else kind  # It has the pooler.
    model = kind.from_config(hf.AutoConfig.for_model(family, **(DECODERS | ENCODERS)[family]))
    for weight in model.parameters():  # Large enough that a wrong norm, bias or rotation shows.
        weight.data += 0.15 * torch.randn_like(weight)
    model.to(torch.bfloat16).save_pretrained(MODELS / family)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "llama" / name, MODELS / family)


def write_start(name: str, model: Any, task: str) -> Any:
    adapted = get_peft_model(
        model, LoraConfig(task_type=task, r=2, lora_alpha=4, target_modules="all-linear")
    )
    for key, weight in adapted.named_parameters():
        if weight.requires_grad and "lora_A" not in key:  # At zero, B would hide A's gradient.
            weight.data.normal_(std=0.1)
    folder = MODELS / f"{name}-start"
    adapted.save_pretrained(folder)
    (folder / "README.md").unlink()
    saved = json.loads((folder / "adapter_config.json").read_text())
    saved["target_modules"].sort()  # PEFT writes a set, in any order.
    write_json(folder / "adapter_config.json", saved | {"base_model_name_or_path": None})
    return adapted.eval()


def gradients(model: Any) -> Tensors:
    trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    return {
        f"grad.{name.replace('.modules_to_save', '').replace('.default', '')}": w.grad for name, w in trained
    }


def write_language_model(family: str, rows: list[Json]) -> None:
    base = reference.load_base(str(MODELS / family), attn_implementation="eager")
    for module in base.modules():
        if isinstance(module, hf.Conv1D):  # GPT-2 is tested in NF4: its matrices are transposed for that.
            module.weight.data = reference.through_nf4(module.weight.data.T).T.contiguous()
    model = write_start(family, base, "CAUSAL_LM")
    # A row at a time: LongRoPE goes by the batch's longest row.
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    losses = [
        model(**collate([row])).loss * count / sum(counts) for row, count in zip(rows, counts, strict=True)
    ]
    torch.stack(losses).sum().backward()
    ids = torch.tensor([rows[0]["input_ids"]])
    found = {"loss": torch.stack(losses).sum().detach()[None], **gradients(model)}
    steps = []
    for _ in range(8):
        steps.append(model(input_ids=ids).logits[0, -1].detach())
        ids = torch.cat([ids, steps[-1].argmax()[None, None]], dim=1)
    write_tensors(family, found | {"next_logits": torch.stack(steps)})


def write_classifier(family: str, rows: list[Json]) -> None:
    folder = FIXTURES / family if family == "llama" else MODELS / family
    kind = hf.AutoModelForSequenceClassification
    base = kind.from_pretrained(folder, num_labels=LABELS, dtype=torch.float32, attn_implementation="eager")
    model = write_start(f"{family}-classify", base, "SEQ_CLS")
    inputs = [{key: torch.tensor([row[key]]) for key in ("input_ids", "token_type_ids")} for row in rows]
    logits = torch.cat(
        [model(**(one if family == "bert" else {"input_ids": one["input_ids"]})).logits for one in inputs]
    )
    labels = torch.tensor([row["label"] for row in rows])
    loss = torch.nn.functional.cross_entropy(logits, labels, torch.tensor(CLASS_WEIGHTS))
    penalized = [w for name, w in model.named_parameters() if w.requires_grad and not name.endswith("bias")]
    loss = loss + L1 * sum(weight.abs().sum() for weight in penalized)
    loss.backward()
    write_tensors(
        f"{family}-classify", {"loss": loss.detach()[None], "logits": logits.detach(), **gradients(model)}
    )


class TokenizedDpo(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *_args: Any, **_options: Any) -> Any:
        return dataset


def write_preference(task: str, pairs: list[Json]) -> None:
    """Five steps of three pairs. DPO's reference is the starting adapter, of which TRL keeps a copy."""
    base = reference.load_base(str(FIXTURES / "llama"), attn_implementation="eager")
    model = PeftModel.from_pretrained(base, FIXTURES / "llama-start", is_trainable=True)
    tokenizer = hf.AutoTokenizer.from_pretrained(FIXTURES / "llama", pad_token="</s>")
    with tempfile.TemporaryDirectory() as work:
        options: Json = {
            "output_dir": work,
            "per_device_train_batch_size": 3,
            "max_steps": 5,
            "learning_rate": 2e-3,
            "beta": 0.3,
            "optim": "adamw_torch",
            "train_sampling_strategy": "sequential",
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "use_cpu": True,
            "bf16": False,
        }
        if task == "orpo":
            kind, config = TokenizedOrpo, ORPOConfig(max_length=512, **options)
            rows = [as_orpo_row(pair) for pair in pairs]
        else:
            kind, config, rows = TokenizedDpo, trl.DPOConfig(max_length=None, **options), []
            for pair in pairs:
                start = pair["chosen"]["labels"].count(-100)
                answers = {f"{name}_ids": side["input_ids"][start:] for name, side in pair.items()}
                rows.append(answers | {"prompt_ids": pair["chosen"]["input_ids"][:start]})
        trainer = kind(model, args=config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
        trainer.train()
    write_cases(EXPECTED / f"{task}.json", [line for line in trainer.state.log_history if "loss" in line])


def write_rows(name: str, rows: list[Json]) -> list[Json]:
    (FIXTURES / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def make_pair(rng: random.Random, shared: int) -> Json:
    """The two answers start with `shared` equal tokens."""

    def tokens(count: int) -> list[int]:
        return [rng.randrange(4, VOCAB) for _ in range(count)]

    prompt, start = [0, *tokens(rng.randrange(1, 14))], tokens(shared)
    answers = {name: [*start, *tokens(rng.randrange(9)), 1] for name in ("chosen", "rejected")}
    return {
        name: {"input_ids": prompt + ids, "labels": [-100] * len(prompt) + ids}
        for name, ids in answers.items()
    }


def write_confusions(rng: random.Random) -> None:
    cases = []
    for labels, seen, guessed in [(2, 2, 2), (3, 3, 3), (4, 3, 2), (2, 2, 1)]:
        truth = [rng.randrange(seen) for _ in range(40)]
        guess = [label % guessed if rng.random() < 0.6 else rng.randrange(guessed) for label in truth]
        cases.append(
            {
                "matrix": metrics.confusion_matrix(truth, guess, labels=range(labels)).tolist(),
                "accuracy": metrics.accuracy_score(truth, guess),
                "f1": metrics.f1_score(truth, guess, average="macro"),
                "matthews_correlation": metrics.matthews_corrcoef(truth, guess),
            }
        )
    write_cases(EXPECTED / "confusions.json", cases)


def main() -> None:
    reference.use_nearest_codes()
    torch.manual_seed(0)
    rng = random.Random(0)
    shutil.rmtree(MODELS, ignore_errors=True)
    rows = [json.loads(line) for line in (FIXTURES / "rows.jsonl").read_text().splitlines()]
    for family in DECODERS | ENCODERS:
        write_model(family)
    for family in DECODERS:
        write_language_model(family, rows[:ROWS])
    classes = [
        {
            "input_ids": ids,
            "token_type_ids": [int(at > len(ids) // 2) for at in range(len(ids))],
            "label": i % LABELS,
        }
        for i, ids in enumerate(row["input_ids"] for row in rows)
    ]
    write_rows("classes.jsonl", classes)
    for family in [*ENCODERS, "llama"]:
        write_classifier(family, classes[:ROWS])
    pairs = write_rows("pairs.jsonl", [make_pair(rng, shared) for shared in (0, 2, 0, 5, 1, 0)])
    for task in ("orpo", "dpo"):
        write_preference(task, pairs)
    write_confusions(rng)


if __name__ == "__main__":
    main()
