//! The configs of TRL's commands, with the defaults of its release 1.20.

mod datasets;
mod tables;

use std::path::Path;

use super::draft::Draft;
use super::keys::Keys;
use super::sources::locate;
use super::{grpo, model, training_arguments};
use crate::config::Task;
use crate::error::{Error, Result, quoted};

/// `command` is the one that the file is for, if the user has named it.
pub fn translate(
    keys: &mut Keys,
    draft: &mut Draft,
    command: Option<&str>,
    rewards: &[String],
) -> Result<()> {
    let (task, learning_rate, from) = find_task(keys, &draft.file, command)?;
    draft.set_task(task, from);
    base(keys, draft);
    adapter(keys, draft);
    datasets::translate(keys, draft);
    task_keys(keys, draft, rewards);
    length_limit(keys, draft);

    model::set_output(keys, draft, "trainer_output");
    draft.copy(keys, "learning_rate", "train.learning_rate", learning_rate);
    draft.copy_all(keys, tables::TRAINING);
    let key = keys.first_given(&["gradient_checkpointing", "activation_checkpointing"]);
    draft.copy(keys, key, "train.gradient_checkpointing", "true");
    let key = keys.first_given(&["num_processes", "nproc_per_node"]);
    draft.copy(keys, key, "train.data_parallel", "");
    training_arguments::translate(keys, draft);

    keys.open("model_init_kwargs");
    keys.refuse_unsupported("", tables::UNSUPPORTED);
    keys.list_differences("", tables::DIFFERENCES);
    keys.list_without_effect("", tables::WITHOUT_EFFECT);
    training_arguments::list_the_rest(keys);
    Ok(())
}

/// The task, its default learning rate, and what tells them: the flag, or a key that only one command has.
fn find_task(keys: &Keys, file: &Path, command: Option<&str>) -> Result<(Task, &'static str, &'static str)> {
    let mut fitting = Vec::new();
    for (name, task, learning_rate, own_keys) in tables::COMMANDS {
        let sign = match command {
            Some(command) => (command == name).then_some("--task"),
            None => own_keys.split_whitespace().find(|key| keys.has(key)),
        };
        if let Some(sign) = sign {
            fitting.push((task, learning_rate, sign));
        }
    }
    if let [only] = fitting[..] {
        return Ok(only);
    }
    let cause = format!("{} is a config of TRL, but its keys do not say for which command", file.display());
    let commands = quoted(tables::COMMANDS.map(|(name, ..)| name));
    Err(Error::input(cause, format!("add `--task` with the word that follows `trl`: {commands}")))
}

fn base(keys: &mut Keys, draft: &mut Draft) {
    model::set_name(keys, draft, "model_name_or_path", "model.name_or_path");
    if let Some(revision) = keys.text("model_revision") {
        draft.set("model.revision", revision, "model_revision");
    }
    let has_8_bits = keys.is_on("load_in_8bit");
    if keys.is_on("load_in_4bit") {
        match keys.choice("bnb_4bit_quant_type", &[("nf4", "nf4"), ("fp4", "fp4")]) {
            Some(quant) => draft.set("model.quant", quant, "bnb_4bit_quant_type"),
            None => draft.set("model.quant", "nf4", "load_in_4bit"),
        }
        draft.copy(keys, "use_bnb_nested_quant", "model.double_quant", "false");
        if has_8_bits {
            keys.refuse("load_in_8bit", "is set beside `load_in_4bit`; keep one of them");
        }
    } else {
        draft.set("model.quant", if has_8_bits { "int8" } else { "none" }, "load_in_8bit");
    }

    training_arguments::precision(keys, draft);
    let key = keys.first_given(&["dtype", "torch_dtype"]);
    let types = [("float32", "f32"), ("bfloat16", "auto"), ("float16", "f16"), ("auto", "auto")];
    let weights = keys.choice(key, &types).unwrap_or("f32");
    let is_mixed = keys.flag("bf16") != Some(false) || keys.flag("fp16") == Some(true);
    if is_mixed {
        keys.no_effect(key, "mixed precision decides the type that is computed in");
    } else {
        draft.set("model.compute_dtype", weights, if keys.has(key) { key } else { "bf16" });
    }
}

fn adapter(keys: &mut Keys, draft: &mut Draft) {
    if keys.flag("use_peft") == Some(true) {
        keys.no_effect("use_peft", "`peft` always trains an adapter");
    } else {
        keys.refuse(
            "use_peft",
            "is not true, so all weights are trained, and `peft` trains adapters; set `use_peft: true`",
        );
    }
    draft.copy_all(keys, tables::ADAPTER);
    let key = "lora_target_modules";
    model::copy_targets(keys, draft, key);
    // TRL makes a list of a bare name.
    let is_name =
        |text: &&str| text.chars().all(|character| character.is_alphanumeric() || "_.".contains(character));
    if let Some(name) = draft.get("lora.target_modules").and_then(toml::Value::as_str).filter(is_name) {
        draft.set("lora.target_modules", vec![name.to_owned()], key);
    }
    let only_target = match draft.get("lora.target_modules") {
        Some(toml::Value::Array(names)) if names.len() == 1 => names[0].as_str().map(str::to_owned),
        _ => None,
    };
    // TRL takes a list of one for a regular expression.
    if let Some(pattern) = only_target.filter(|name| name.contains(['*', '(', '[', '|'])) {
        draft.set("lora.target_modules", pattern, key);
    }
    if keys.peek(key).is_none() && draft.get("lora.target_parameters").is_some() {
        draft.set("lora.target_modules", Vec::<String>::new(), key);
    }
    let mut whole = keys.names("lora_modules_to_save");
    // A reward model's head is always trained.
    whole.retain(|name| name != "score");
    if whole.is_empty() {
        keys.no_effect("lora_modules_to_save", "a new head is always trained");
    } else {
        draft.set("lora.modules_to_save", whole, "lora_modules_to_save");
    }
    let is_usually_off = matches!(draft.task, Task::Dpo | Task::Kto | Task::Reward);
    let is_off = keys.flag("disable_dropout").unwrap_or(is_usually_off);
    model::copy_dropout(keys, draft, "lora_dropout", 0.05, is_off);
    if is_off && draft.task.has_dropout() {
        draft.set("model.dropout", 0.0, "disable_dropout");
    } else {
        keys.no_effect("disable_dropout", "the task says this");
    }
}

fn task_keys(keys: &mut Keys, draft: &mut Draft, rewards: &[String]) {
    match draft.task {
        Task::Sft => {
            datasets::trained_tokens(keys, draft);
            draft.copy(keys, "packing", "train.packing", "false");
            keys.choice("loss_type", &[("nll", ()), ("chunked_nll", ())]);
            keys.no_effect("loss_type", "it is the loss of `sft` here");
            if keys.is_on("shuffle_dataset") {
                draft.set("train.shuffle", true, "shuffle_dataset");
            }
        }
        Task::Dpo => {
            draft.copy(keys, "beta", "train.beta", "0.1");
            keys.refuse_unsupported(
                "",
                &[("must be `sigmoid`, the loss of `dpo` here", "loss_type=sigmoid")],
            );
        }
        Task::Kto => {
            draft.copy_all(keys, tables::KTO);
            // TRL shuffles the rows itself, before its sequential sampler sees them.
            draft.set("train.shuffle", true, "TRL's own shuffle");
            keys.differs(
                "train_sampling_strategy",
                "the rows are shuffled for each epoch, and not only once",
            );
            keys.refuse_unsupported("", &[("must be `kto`, the loss of `kto` here", "loss_type=kto")]);
            if keys.count("gradient_accumulation_steps") > Some(1) {
                keys.differs("gradient_accumulation_steps", training_arguments::KTO_ESTIMATE);
            }
        }
        Task::Grpo => {
            draft.copy(keys, "beta", "train.beta", "0.0");
            grpo::translate(keys, draft, "", rewards);
            draft.copy(keys, "shuffle_dataset", "train.shuffle", "true");
        }
        Task::Distill => {
            model::set_name(keys, draft, "teacher_model_name_or_path", "train.teacher");
            draft.copy(keys, "teacher_model_revision", "train.teacher_revision", "");
            draft.set("train.teacher_quant", "none", "teacher_model_init_kwargs");
            draft.set("train.lmbda", 1.0, "the student's own answers");
            draft.copy(keys, "beta", "train.beta", "1.0");
            grpo::sampling(keys, draft, "");
            draft.copy(keys, "shuffle_dataset", "train.shuffle", "true");
        }
        _ => {
            draft.copy(keys, "center_rewards_coefficient", "train.center_rewards_coefficient", "");
            keys.take("pad_token");
            keys.differs("pad_token", tables::SCORED_TOKEN);
        }
    }
    let key = "chat_template_path";
    if let Some(given) = keys.text(key) {
        match locate(keys, draft, key, &given).filter(|path| Path::new(path).is_file()) {
            Some(path) => draft.set("data.chat_template", path, key),
            None => keys.refuse(key, "is not a file here; save that model's template, and give its path"),
        }
    }
}

fn length_limit(keys: &mut Keys, draft: &mut Draft) {
    // Releases before 1.0 have this key, and keep the prompt's end as `peft` does.
    draft.copy(keys, "max_prompt_length", "data.max_prompt_length", "");
    if matches!(draft.task, Task::Grpo | Task::Distill) {
        return;
    }
    let key = keys.first_given(&["max_length", "max_seq_length"]);
    if keys.has(key) && keys.take(key).is_none() {
        return;
    }
    draft.copy(keys, key, "data.max_length", "1024");
    draft.set("data.overlong", if draft.task == Task::Reward { "drop" } else { "truncate" }, key);
    if draft.get("train.packing") == Some(&true.into()) {
        let key = "packing_strategy";
        let strategies = [("bfd", "truncate"), ("bfd_split", "auto"), ("wrapped", "auto")];
        let overlong = keys.choice(key, &strategies).unwrap_or("truncate");
        draft.set("data.overlong", overlong, key);
        if overlong == "auto" {
            keys.differs(
                key,
                "only plain text is split, a longer chat is cut, and rows never attend to each other",
            );
        }
    }
}
