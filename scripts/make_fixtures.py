"""Write tests/fixtures: two tiny models, and what PyTorch, transformers, PEFT and bitsandbytes compute."""

import copy
import itertools
import json
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import tokenizers
import torch
import transformers as hf
from bitsandbytes.backends.cpu import ops as bnb_cpu
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import reference
from fixture_chats import CHATS, MODEL_TEMPLATE, Chat, Json

Tensors = dict[str, torch.Tensor]

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
EXPECTED = FIXTURES / "expected"
SPECIALS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
VOCAB = 320
CORPUS = """The user orders a drink, and the assistant answers. Is the tea hot? Yes, it is. And the lemonade?
No, that is cold. Can I get two large lattes to go, please? I would like one small mocha for here, thanks.
The system says that the assistant is a barista. The user thinks that three medium teas are the thing to get.
{"item": "latte", "size": "large", "quantity": 2, "to_go": true}
{"item": "mocha", "size": "small", "quantity": 1, "to_go": false}"""

SHAPE: Json = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 2048,
}
# At 32 positions, some frequencies are kept, some blended and some divided.
LLAMA3: Json = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES: dict[str, Json] = {
    "llama": {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5000.0} | LLAMA3,
    },
    "mistral": {
        "tie_word_embeddings": False,
        "sliding_window": 6,
        "rms_norm_eps": 1e-3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
    },
}
SEEDS = {"llama": 7, "mistral": 1}  # Many seeds fail the checks in `greedy`.
QUANTS = {"llama": ["none", "nf4", "fp4", "int8"], "mistral": ["none", "nf4"]}
LENGTHS = [20, 33, 17, 5, 70, 9, 41, 26, 64, 12, 7, 55, 31, 16]
PROMPT_LENGTHS = [13, 18, 12, 2, 23, 1, 30, 5, 9, 11, 3, 17, 8, 4]
BATCH, ACCUMULATION, STEPS = 3, 2, 10


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise RuntimeError(fault)


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_cases(path: Path, cases: list[Json]) -> None:
    lines = ",\n".join(json.dumps(case, ensure_ascii=False, allow_nan=False) for case in cases)
    path.write_text(f"[\n{lines}\n]\n", encoding="utf-8")


def write_tensors(name: str, tensors: Tensors) -> None:
    for key, tensor in tensors.items():
        require(bool(tensor.isfinite().all() and tensor.any()), f"{name}: {key} is zero or not finite")
    save_file({key: t.contiguous() for key, t in tensors.items()}, EXPECTED / f"{name}.safetensors")


def train_tokenizer() -> tokenizers.Tokenizer:
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=SPECIALS, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", 0)]
    )
    require(tokenizer.get_vocab_size() == VOCAB, "the corpus is too short to fill the vocabulary")
    return tokenizer


def write_model(family: str, tokenizer: tokenizers.Tokenizer) -> None:
    folder = FIXTURES / family
    config = hf.AutoConfig.for_model(family, bos_token_id=0, eos_token_id=1, **SHAPE, **FAMILIES[family])
    model = hf.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # Large enough that a wrong norm, bias or rotation shows.
        weight.data += 0.15 * torch.randn_like(weight)
    model.generation_config = hf.GenerationConfig(bos_token_id=0, eos_token_id=[1, 3])
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "model_max_length": 2048,
    }
    if family == "llama":
        model.to(torch.bfloat16).save_pretrained(folder)
        (folder / "chat_template.jinja").write_text(MODEL_TEMPLATE)
    else:
        model.to(torch.float16).save_pretrained(folder, max_shard_size="100KB")
        settings["chat_template"] = MODEL_TEMPLATE
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", settings)


def write_start(family: str) -> None:
    folder = FIXTURES / f"{family}-start"
    config = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules="all-linear")
    model = get_peft_model(reference.load_base(str(FIXTURES / family)), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # At zero, B would hide A's gradient.
            weight.data.normal_(std=0.05)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    saved = json.loads((folder / "adapter_config.json").read_text())
    saved["base_model_name_or_path"] = f"tests/fixtures/{family}"
    saved["target_modules"].sort()  # PEFT writes a set, in any order.
    write_json(folder / "adapter_config.json", saved)


def write_rows() -> list[Json]:
    rng = random.Random(0)
    rows: list[Json] = []
    for length, prompt in zip(LENGTHS, PROMPT_LENGTHS, strict=True):
        ids = [0, *(rng.randrange(len(SPECIALS), VOCAB) for _ in range(length - 2)), 1]
        if len(rows) in (1, 2):
            ids[:12] = rows[0]["input_ids"][:12]
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    (FIXTURES / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def collate(rows: list[Json]) -> Tensors:
    def padded(lists: list[list[int]], fill: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(one) for one in lists], True, fill)

    return {
        "input_ids": padded([row["input_ids"] for row in rows], 1),
        "labels": padded([row["labels"] for row in rows], -100),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
    }


def through_int8(weight: torch.Tensor) -> torch.Tensor:
    packed = bnb.nn.Int8Params(weight.clone(), requires_grad=False).to("cpu")
    return bnb.functional.int8_vectorwise_dequant(packed.data, packed.SCB)


def start_model(family: str, quant: str) -> Any:
    # bitsandbytes' int8 layers also quantize activations; only their weights are wanted.
    loaded_as = "none" if quant == "int8" else quant
    base = reference.load_base(str(FIXTURES / family), loaded_as, attn_implementation="eager")
    if quant == "int8":
        for module in base.model.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.data = through_int8(module.weight.data)
    return PeftModel.from_pretrained(base, FIXTURES / f"{family}-start", is_trainable=True)


def greedy(model: Any, ids: torch.Tensor) -> torch.Tensor:
    for _ in range(12):
        best = model(input_ids=ids).logits[0, -1].topk(2)
        require(bool(best.values[0] - best.values[1] > 1e-3), "rounding could change a greedy token")
        ids = torch.cat([ids, best.indices[None, :1]], dim=1)
    require(len(ids[0, -12:].unique()) >= 6, "the greedy tokens repeat too much to prove anything")
    return ids[0, -12:]


def train(model: Any, rows: list[Json]) -> Tensors:
    with tempfile.TemporaryDirectory() as work:
        arguments = hf.TrainingArguments(
            output_dir=work,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATION,
            max_steps=STEPS,
            learning_rate=5e-3,
            lr_scheduler_type="cosine",
            warmup_steps=2,
            weight_decay=1.0,
            max_grad_norm=0.3,
            optim="adamw_torch",
            train_sampling_strategy="sequential",
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = hf.Trainer(model, arguments, data_collator=collate, train_dataset=rows)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    logs = [line for line in trainer.state.log_history if "loss" in line]
    keys = {"losses": "loss", "grad_norms": "grad_norm", "learning_rates": "learning_rate"}
    curves = {name: torch.tensor([line[key] for line in logs]) for name, key in keys.items()}
    return curves | {f"trained.{key}": value for key, value in get_peft_model_state_dict(model).items()}


def write_model_results(family: str, quant: str, rows: list[Json]) -> None:
    model, first = start_model(family, quant), torch.tensor([rows[0]["input_ids"]])
    with torch.no_grad():
        results = {"logits": model(input_ids=first).logits[0], "greedy": greedy(model, first)}

    loss = model(**collate(rows[: BATCH * ACCUMULATION])).loss
    loss.backward()
    grads = {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.requires_grad}
    results |= {f"grad.{key}": grad for key, grad in get_peft_model_state_dict(model, grads).items()}
    model.zero_grad()

    results |= train(model, rows)
    norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
    first_step = torch.stack([results["losses"][0], results["grad_norms"][0]])
    require(
        torch.allclose(first_step, torch.stack([loss, norm]), rtol=1e-5),
        "the Trainer's first step is not the token mean over its rows",
    )
    write_tensors(f"{family}-{quant}", results)


def write_quant() -> None:
    # Odd sizes: blocks cross rows, the last block and byte are partial, and there are two nested blocks.
    values = 0.05 * torch.randn(131, 133)
    values.view(-1)[torch.randperm(values.numel())[:24]] *= 40
    values.view(-1)[5 * 64 : 6 * 64] = 0
    values[77] = 0
    values = values.bfloat16().float()
    results = {
        "input": values,
        "int8": through_int8(values),
        "signed_map": bnb.functional.create_dynamic_map(signed=True),
        "unsigned_map": bnb.functional.create_dynamic_map(signed=False),
    }
    for kind, double in itertools.product(["nf4", "fp4"], [False, True]):
        packed = bnb.functional.quantize_4bit(
            values, blocksize=64, compress_statistics=double, quant_type=kind
        )
        results[f"{kind}_double" if double else kind] = bnb.functional.dequantize_4bit(*packed)
    write_tensors("quant", results)


def use_nearest_optimizer_codes() -> None:
    """The CPU optimizer calls the approximate coder directly, past `reference.use_nearest_codes`."""

    def encode(
        values: torch.Tensor, code: torch.Tensor, absmax: torch.Tensor, codes: torch.Tensor, blocksize: int
    ) -> None:
        nearest, state = bnb.functional.quantize_blockwise(values, code=code, blocksize=blocksize)
        codes.copy_(nearest)
        absmax.copy_(state.absmax)

    require(hasattr(bnb_cpu, "_quant_blockwise_fp32_direct"), "bitsandbytes' CPU optimizer has changed")
    bnb_cpu._quant_blockwise_fp32_direct = encode


def write_adamw() -> None:
    start = 0.1 * torch.randn(4200)
    # Mostly between blocks: a wide spread inside one rounds v to zero, and the steps then explode.
    decades = 4 * torch.rand(17).repeat_interleave(256)[:4200] + 1.5 * torch.rand(4200)
    grads = torch.randn(6, 4200) * 10**-decades
    results = {"start": start, "grads": grads}
    states = {"m_codes": "state1", "v_codes": "state2", "m_absmax": "absmax1", "v_absmax": "absmax2"}
    for name, kind, kept in [("bnb8", bnb.optim.AdamW8bit, states), ("torch", torch.optim.AdamW, {})]:
        weight = torch.nn.Parameter(start.clone())
        optimizer = kind([weight], lr=1e-2, weight_decay=0.1)
        steps = []
        for grad in grads:
            weight.grad = grad.clone()
            optimizer.step()
            state = {ours: optimizer.state[weight][theirs].clone() for ours, theirs in kept.items()}
            steps.append(state | {"params": weight.detach().clone()})
        results |= {f"{name}.{key}": torch.stack([step[key] for step in steps]) for key in steps[0]}
    write_tensors("adamw", results)


def schedule(name: str) -> list[float]:
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = hf.get_scheduler(name, optimizer, num_warmup_steps=3, num_training_steps=STEPS)
    factors = []
    for _ in range(STEPS):
        factors.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return factors


def rope_cases() -> list[Json]:
    theta = {"rope_theta": 5000.0}
    spellings: list[Json] = [
        {},
        theta | {"rope_scaling": None},
        {"rope_parameters": {"rope_type": "default"} | theta},
    ]
    for kind, scaling in [("linear", {"factor": 4.0}), ("llama3", LLAMA3)]:
        spellings += [theta | {"rope_scaling": {key: kind} | scaling} for key in ("rope_type", "type")]
        spellings.append({"rope_parameters": {"rope_type": kind} | theta | scaling})
    cases = []
    for spelling in spellings:
        config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SHAPE, **spelling}
        rotary = LlamaRotaryEmbedding(hf.LlamaConfig.from_dict(copy.deepcopy(config)))
        cases.append({"config": config, "inv_freq": rotary.inv_freq.tolist()})
    return cases


def chat_case(chat: Chat, tokenizer: Any) -> Json:
    def render(template: str, **options: bool) -> Any:
        return tokenizer.apply_chat_template(chat.messages, chat.tools, chat_template=template, **options)

    ids = render(chat.template, return_dict=False)
    tagged = render(chat.tagged, return_dict=True, return_assistant_tokens_mask=True)
    require(tagged["input_ids"] == ids, f"{chat.name}: the generation tags change the text")
    runs = itertools.groupby(zip(ids, tagged["assistant_masks"], strict=True), key=lambda pair: pair[1])
    trained = [tokenizer.decode([token for token, _ in run]) for marked, run in runs if marked]
    turns = sum(message["role"] == "assistant" for message in chat.messages)
    require(len(trained) == turns, f"{chat.name}: {len(trained)} trained spans for {turns} turns")
    return {
        "name": chat.name,
        "template": chat.template,
        "messages": chat.messages,
        "tools": chat.tools,
        "text": render(chat.template, tokenize=False),
        "input_ids": ids,
        "trained": trained,
    }


def main() -> None:
    torch.set_num_threads(1)  # One order of summation.
    reference.use_nearest_codes()
    use_nearest_optimizer_codes()
    for name in [*FAMILIES, *(f"{family}-start" for family in FAMILIES), EXPECTED.name]:
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
    EXPECTED.mkdir(parents=True)

    tokenizer, rows = train_tokenizer(), write_rows()
    for family, seed in SEEDS.items():
        torch.manual_seed(seed)
        write_model(family, tokenizer)
        write_start(family)
        for quant in QUANTS[family]:
            write_model_results(family, quant, rows)
    for write in (write_quant, write_adamw):
        torch.manual_seed(0)
        write()
    names = ["linear", "cosine", "constant", "constant_with_warmup"]
    write_json(EXPECTED / "schedules.json", {name: schedule(name) for name in names})
    write_cases(EXPECTED / "rope.json", rope_cases())
    loaded = hf.AutoTokenizer.from_pretrained(FIXTURES / "llama")
    write_cases(EXPECTED / "chats.json", [chat_case(chat, loaded) for chat in CHATS])


if __name__ == "__main__":
    main()
