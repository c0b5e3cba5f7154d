//! The configs of LLaMA-Factory's v1, which has other keys and defaults, and lists its data sets in a YAML file.

use std::path::Path;

use toml::Table;

use crate::config::Task;
use crate::import::draft::{Copies, Draft};
use crate::import::keys::{Keys, Reasons};
use crate::import::sources::{self, DatasetKeys, NOT_FOUND, layout, locate};
use crate::import::training_arguments::{self, DEVICES, LOGS, OTHER_LOSS, OTHER_OPTIMIZER, SPEED};
use crate::import::{model, yaml};

const COPIES: Copies = &[
    ("peft_config.r", "lora.r", "8"),
    ("peft_config.lora_alpha", "lora.lora_alpha", "16"),
    ("peft_config.use_rslora", "lora.use_rslora", "false"),
    ("peft_config.use_dora", "lora.use_dora", "false"),
    ("peft_config.modules_to_save", "lora.modules_to_save", ""),
    ("cutoff_len", "data.max_length", "2048"),
    ("micro_batch_size", "train.per_device_train_batch_size", "1"),
    ("learning_rate", "train.learning_rate", "1e-4"),
    ("num_train_epochs", "train.num_train_epochs", "3"),
    ("max_steps", "train.max_steps", ""),
    ("max_grad_norm", "train.max_grad_norm", "1.0"),
    ("enable_activation_checkpointing", "train.gradient_checkpointing", "true"),
    ("seed", "train.seed", "42"),
    ("logging_steps", "train.logging_steps", "1"),
    ("save_steps", "train.save_steps", ""),
    ("save_total_limit", "train.save_total_limit", ""),
];

const WITHOUT_EFFECT: Reasons = &[
    (SPEED, "kernel_config flash_attn batching_workers quant_config.compute_dtype"),
    (DEVICES, "dist_config dist_timeout dp_size cp_size cp_mode mp_replicate_size mp_shard_size init_config"),
    (LOGS, "sample_backend max_new_tokens save_epochs save_ckpt_as_hf eval_dataset"),
    ("it belongs to another task, or to a feature that is off", "pref_beta simpo_gamma quant_config.*"),
];

const UNSUPPORTED: Reasons = &[
    (OTHER_OPTIMIZER, "optim_config lr_scheduler_config"),
    (OTHER_LOSS, "pref_loss=sigmoid pref_ftx dpo_label_smoothing ld_alpha"),
    ("fills batches in another way; remove it, and consider `train.packing`", "batching_strategy=normal"),
    (
        "names an adapter; remove it, and then set `lora.init_from` in the recipe",
        "peft_config.adapter_name_or_path",
    ),
];

pub fn translate(keys: &mut Keys, draft: &mut Draft) {
    model::set_name(keys, draft, "model", "model.name_or_path");
    quantization(keys, draft);
    let has_bf16 = keys.flag("bf16").unwrap_or(true);
    draft.set("model.compute_dtype", if has_bf16 { "auto" } else { "f32" }, "bf16");
    datasets(keys, draft);
    adapter(keys, draft);
    if let Some(template) = keys.text("custom_chat_template") {
        draft.chat_template = Some((template, "custom_chat_template".to_owned()));
    } else if model::family_words(draft).contains("qwen3") {
        keys.differs(
            "model",
            "an answer without reasoning is trained with its empty block, which is in the prompt there",
        );
    }
    model::set_output(keys, draft, "outputs/lora");
    draft.copy_all(keys, COPIES);
    draft.set("data.overlong", "truncate", "cutoff_len");
    // These are PyTorch's defaults for AdamW.
    draft.set("train.optim", "adamw_torch", "optim_config");
    draft.set("train.weight_decay", 0.01, "optim_config");
    draft.set("train.lr_scheduler_type", "constant", "lr_scheduler_config");
    draft.set("train.group_by_length", false, "batching_strategy");
    draft.set("train.router_aux_loss_coef", 0.0, "model_config");
    batch_size(keys, draft);
    keys.refuse_unsupported("", UNSUPPORTED);
    keys.list_without_effect("", WITHOUT_EFFECT);
    training_arguments::list_the_rest(keys);
}

fn quantization(keys: &mut Keys, draft: &mut Draft) {
    if !keys.open("quant_config") {
        draft.set("model.quant", "none", "quant_config");
        return;
    }
    let usual = keys.choice("quant_config.name", &[("bnb", "nf4"), ("auto", "none")]).unwrap_or("nf4");
    let mut quant =
        keys.choice("quant_config.quantization_bit", &[("4", "nf4"), ("8", "int8")]).unwrap_or(usual);
    if quant == "nf4" {
        quant =
            keys.choice("quant_config.quantization_type", &[("nf4", "nf4"), ("fp4", "fp4")]).unwrap_or(quant);
        draft.copy(keys, "quant_config.double_quantization", "model.double_quant", "true");
    }
    draft.set("model.quant", quant, "quant_config");
}

fn adapter(keys: &mut Keys, draft: &mut Draft) {
    if !keys.open("peft_config") {
        keys.refuse("peft_config", "is missing, so all weights are trained, and `peft` trains adapters");
    }
    keys.choice("peft_config.name", &[("lora", ())]);
    keys.no_effect("peft_config.name", "`peft` always trains an adapter");
    model::copy_named_targets(keys, draft, "peft_config.target_modules");
    model::copy_dropout(keys, draft, "peft_config.lora_dropout", 0.05, false);
}

fn batch_size(keys: &mut Keys, draft: &mut Draft) {
    let key = "global_batch_size";
    let Some(rows) = keys.count(key) else { return };
    let micro_rows = keys.count("micro_batch_size").unwrap_or(1);
    if rows.checked_rem(micro_rows) == Some(0) {
        draft.set("train.gradient_accumulation_steps", rows / micro_rows, key);
        draft.set("train.data_parallel", 1, key);
    } else {
        keys.refuse(key, "must be a multiple of `micro_batch_size`");
    }
}

/// The task is a word of the command line there. The data sets and `model_class` imply it.
fn datasets(keys: &mut Keys, draft: &mut Draft) {
    let mut has_pairs = false;
    for entry in read_list(keys, draft) {
        let converters = [("alpaca", "alpaca"), ("sharegpt", "sharegpt"), ("pair", "pair")];
        let key = format!("{entry}.converter");
        if keys.peek(&key).is_none() {
            keys.refuse(&key, "is missing, and `peft` does not read v1's own form of messages");
        }
        let mut table = match keys.choice(&key, &converters) {
            Some("alpaca") => layout([
                ("user", "{{ instruction }}{{ input or \"\" }}".to_owned()),
                ("assistant", "{{ output }}".to_owned()),
            ]),
            Some("sharegpt") => {
                keys.differs(&key, "a chat is one row here, and not a row for each of its answers");
                layout([("messages", "conversations".to_owned())])
            }
            _ => {
                has_pairs = true;
                Table::new()
            }
        };
        if let Some(count) = sources::drawn_rows(keys, &format!("{entry}.size")) {
            table.insert("max_rows".to_owned(), count.into());
        }
        if let Some(weight) = keys.number(&format!("{entry}.weight")) {
            table.insert("weight".to_owned(), weight.into());
        }
        keys.list_without_effect(
            &format!("{entry}."),
            &[("`peft` finds and reads rows in its own way", "source streaming")],
        );
        let sources = sources::read(keys, draft, &DatasetKeys::under(&entry), "train", &table);
        draft.train.extend(sources);
    }
    if keys.choice("model_class", &[("llm", false), ("cls", true)]) == Some(true) {
        draft.set_task(Task::Reward, "model_class");
        return;
    }
    keys.no_effect("model_class", "the task says this");
    draft.set_task(if has_pairs { Task::Dpo } else { Task::Sft }, "train_dataset");
    if has_pairs {
        draft.copy(keys, "pref_beta", "train.beta", "0.1");
    }
}

/// Adds the entries of the file that `train_dataset` names to `keys`, and returns their paths.
fn read_list(keys: &mut Keys, draft: &Draft) -> Vec<String> {
    let key = "train_dataset";
    let Some(given) = keys.text(key).filter(|given| given.ends_with(".yaml")) else {
        keys.refuse(key, "must be a `.yaml` file that gives each data set a `path` and a `converter`");
        return Vec::new();
    };
    let Some(path) = locate(keys, draft, key, &given) else {
        keys.refuse(key, format!("is {given}, which {NOT_FOUND}"));
        return Vec::new();
    };
    let entries = yaml::read(Path::new(&path)).unwrap_or_else(|error| {
        keys.refuse(key, format!("leads to {}", error.cause()));
        Vec::new()
    });
    keys.add(Path::new(&path), "train_dataset.", &entries);
    entries.iter().map(|entry| format!("{key}.{}", entry.name)).filter(|entry| keys.open(entry)).collect()
}
