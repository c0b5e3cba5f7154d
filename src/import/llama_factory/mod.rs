//! LLaMA-Factory's configs, with the defaults of its release 0.9.

mod datasets;
mod tables;
mod v1;

use self::datasets::Stage;
use super::draft::Draft;
use super::keys::{Keys, number_of};
use super::{chat_formats, model, training_arguments};
use crate::config::Task;

pub fn translate(keys: &mut Keys, draft: &mut Draft) {
    if keys.has("train_dataset") {
        v1::translate(keys, draft);
        return;
    }
    let is_text = stage(keys, draft);
    base(keys, draft);
    adapter(keys, draft);
    let mut stage = Stage { task: draft.task, is_text, usual_system: String::new() };
    if !is_text {
        stage.usual_system = template(keys, draft);
        trained_tokens(keys, draft);
    } else if keys.take("template").is_some() {
        keys.differs(
            "template",
            "a text ends with the model's EOS here, and not with the template's end token",
        );
    }
    datasets::translate(keys, draft, &stage);
    draft.hold_out(keys, "val_size");
    draft.copy_all(keys, tables::TRAINING);
    packing(keys, draft, is_text);
    training(keys, draft);
    keys.refuse_unsupported("", tables::UNSUPPORTED);
    keys.list_differences("", tables::DIFFERENCES);
    keys.list_without_effect("", tables::WITHOUT_EFFECT);
    training_arguments::list_the_rest(keys);
}

/// Returns whether the stage trains on plain text.
fn stage(keys: &mut Keys, draft: &mut Draft) -> bool {
    if keys.flag("do_train") != Some(true) {
        keys.refuse("do_train", "is not true, so this config trains nothing");
    }
    keys.no_effect("do_train", "`peft train` always trains");
    let stages =
        [("sft", Task::Sft), ("pt", Task::Sft), ("dpo", Task::Dpo), ("kto", Task::Kto), ("rm", Task::Reward)];
    let task = keys.choice("stage", &stages).unwrap_or(Task::Sft);
    draft.set_task(task, "stage");
    if task == Task::Dpo {
        draft.copy(keys, "pref_beta", "train.beta", "0.1");
        if keys.peek("pref_loss").is_some_and(|loss| loss == "orpo") {
            let reason = "is `orpo`, which leaves the prompt out of the loss there, and not here; use `sigmoid`, or \
                          that and then `train.task = \"orpo\"` in the recipe";
            keys.refuse("pref_loss", reason);
        }
        keys.choice("pref_loss", &[("sigmoid", ())]);
        keys.no_effect("pref_loss", "it is the loss of `dpo` here");
    }
    if task == Task::Kto {
        draft.copy_all(keys, tables::KTO);
        keys.differs("stage", training_arguments::KTO_ESTIMATE);
    }
    keys.peek("stage").is_some_and(|stage| stage == "pt")
}

fn base(keys: &mut Keys, draft: &mut Draft) {
    model::set_name(keys, draft, "model_name_or_path", "model.name_or_path");
    if let Some(revision) = keys.text("model_revision") {
        draft.set("model.revision", revision, "model_revision");
    }
    let key = "quantization_bit";
    let quant = keys.choice(key, &[("4", "nf4"), ("8", "int8")]).unwrap_or("none");
    draft.set("model.quant", quant, key);
    if quant != "none" {
        keys.choice("quantization_method", &[("bnb", ()), ("bitsandbytes", ())]);
        keys.no_effect("quantization_method", "`peft` quantizes as bitsandbytes does");
    }
    if quant == "nf4" {
        if let Some(quant) = keys.choice("quantization_type", &[("nf4", "nf4"), ("fp4", "fp4")]) {
            draft.set("model.quant", quant, "quantization_type");
        }
        draft.copy(keys, "double_quantization", "model.double_quant", "true");
    }
    training_arguments::precision(keys, draft);
}

fn adapter(keys: &mut Keys, draft: &mut Draft) {
    keys.choice("finetuning_type", &[("lora", ())]);
    keys.no_effect("finetuning_type", "`peft` always trains an adapter");
    let key = "adapter_name_or_path";
    let earlier = keys.names(key).len();
    if earlier > 1 || (earlier == 1 && keys.is_on("create_new_adapter")) {
        keys.refuse(key, "has an adapter to merge into the base first; do that with `peft merge`");
    }
    if model::continue_adapter(keys, draft, key) {
        let others = ["lora_alpha", "lora_dropout", "lora_target", "additional_target", "pissa_init"];
        for key in tables::ADAPTER.iter().map(|(key, ..)| *key).chain(others) {
            keys.no_effect(key, model::OWN_SETTINGS);
        }
        return;
    }
    draft.copy_all(keys, tables::ADAPTER);
    let rank = keys.peek("lora_rank").and_then(number_of).unwrap_or(8.0);
    draft.copy(keys, "lora_alpha", "lora.lora_alpha", &(2.0 * rank).to_string());
    model::copy_dropout(keys, draft, "lora_dropout", 0.0, matches!(draft.task, Task::Dpo | Task::Kto));
    model::copy_named_targets(keys, draft, "lora_target");
    let whole = keys.names("additional_target");
    if !whole.is_empty() {
        draft.set("lora.modules_to_save", whole, "additional_target");
    }
    if keys.is_on("pissa_init") {
        draft.set("lora.init_lora_weights", "pissa", "pissa_init");
        keys.no_effect("pissa_iter", "PiSSA's SVD has its own number of iterations here");
        keys.no_effect("pissa_convert", "a PiSSA adapter is always saved for the untouched base");
    }
}

/// Returns the system message of a chat that has none.
fn template(keys: &mut Keys, draft: &mut Draft) -> String {
    let key = "template";
    let name = keys.text(key);
    let row = tables::TEMPLATES.iter().find(|(known, ..)| Some(*known) == name.as_deref());
    if let Some(name) = &name {
        let remedy = "remove the key to train with the model's own template";
        chat_formats::apply(keys, draft, key, name, row.map(|(_, named, _)| *named), remedy);
    }
    let thinks = name.is_some_and(|name| tables::THINKING_TEMPLATES.contains(&name.as_str()));
    if thinks {
        if keys.has("enable_thinking") && keys.peek("enable_thinking").is_none() {
            keys.refuse(
                "enable_thinking",
                "is empty, which is a mode that `peft` does not have; give true or false",
            );
        }
        let is_enabled = keys.flag("enable_thinking").unwrap_or(true);
        if !is_enabled {
            keys.differs(
                "enable_thinking",
                "reasoning is not taken out of the rows here, so a row that has some stops the run",
            );
        }
        let arguments = toml::Table::from_iter([("enable_thinking".to_owned(), is_enabled.into())]);
        draft.set("data.chat_template_kwargs", arguments, "enable_thinking");
    }
    // An empty `default_system` turns the template's off.
    if let Some(system) = keys.exact_text("default_system") {
        return system;
    }
    row.map(|(_, _, system)| (*system).to_owned()).unwrap_or_default()
}

fn trained_tokens(keys: &mut Keys, draft: &mut Draft) {
    if draft.task == Task::Kto {
        draft.set("data.train_on", "last", "stage");
    }
    if draft.task != Task::Sft {
        return;
    }
    if keys.is_on("train_on_prompt") {
        draft.set("data.train_on", "all", "train_on_prompt");
    } else {
        let train_on = if keys.flag("mask_history") == Some(true) { "last" } else { "assistant" };
        draft.set("data.train_on", train_on, "mask_history");
    }
}

fn packing(keys: &mut Keys, draft: &mut Draft, is_text: bool) {
    let is_neat = keys.is_on("neat_packing");
    let is_asked = keys.flag("packing").unwrap_or(is_text) || is_neat;
    // The stages with pairs or marks never pack.
    let packs = is_asked && draft.task == Task::Sft;
    draft.set("train.packing", packs, if is_neat { "neat_packing" } else { "packing" });
    if packs && !is_neat {
        keys.differs("packing", "the rows of a pack do not attend to each other here");
    }
    draft.set("data.overlong", if packs && is_text { "split" } else { "truncate" }, "cutoff_len");
    if !is_text {
        keys.differs(
            "cutoff_len",
            "a longer row loses its end here; there, its prompt and its answer share the cut",
        );
    }
}

fn training(keys: &mut Keys, draft: &mut Draft) {
    model::set_output(keys, draft, "trainer_output");
    if keys.is_on("disable_shuffling") {
        draft.set("train.shuffle", false, "disable_shuffling");
    }
    let is_disabled = keys.flag("disable_gradient_checkpointing") == Some(true);
    draft.set("train.gradient_checkpointing", !is_disabled, "disable_gradient_checkpointing");
    training_arguments::translate(keys, draft);
    if draft.has_eval() {
        draft.copy(keys, "early_stopping_steps", "train.early_stopping_patience", "");
    }
}
