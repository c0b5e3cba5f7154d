//! The model and its adapter, where the trainers agree.

use std::path::Path;

use serde_json::Value;

use super::draft::Draft;
use super::keys::Keys;
use super::sources::locate;
use crate::config::Task;
use crate::files::{MODEL_CONFIG, read_json};

pub const ATTENTION: [&str; 4] = ["q_proj", "k_proj", "v_proj", "o_proj"];
pub const OWN_SETTINGS: &str = "the adapter that the run starts from has its own settings";

/// Sets a key to a Hub id, or to a folder as it is reached from the current one.
pub fn set_name(keys: &mut Keys, draft: &mut Draft, theirs: &str, ours: &'static str) {
    let Some(name) = keys.text(theirs) else {
        keys.refuse(theirs, "is missing");
        return;
    };
    if name.contains("://") {
        keys.refuse(theirs, "is a URL; download it, and give its folder");
    }
    let folder = locate(keys, draft, theirs, &name);
    draft.set(ours, folder.unwrap_or(name), theirs);
}

/// The model's name and, for a folder, its `model_type`: in lower case, with only letters and digits.
///
/// Importing uses no network, so this is all that is known of the model's family.
pub fn family_words(draft: &Draft) -> String {
    let name = draft.get("model.name_or_path").and_then(toml::Value::as_str).unwrap_or_default();
    let config: Value = read_json(&Path::new(name).join(MODEL_CONFIG)).unwrap_or_default();
    let words = format!("{name} {}", config["model_type"].as_str().unwrap_or_default());
    words.to_lowercase().replace(|character: char| character != ' ' && !character.is_alphanumeric(), "")
}

/// Whether `all-linear` would adapt the model's experts, as it does in Mixtral and in Qwen3-30B-A3B.
fn has_linear_experts(draft: &Draft) -> bool {
    let names = fancy_regex::Regex::new(r"mixtral|qwen3moe|qwen3(coder)?(30ba3b|235ba22b|480ba35b)");
    names.is_ok_and(|names| names.is_match(&family_words(draft)).unwrap_or(false))
}

/// Targets the modules that PyTorch counts as linear layers, which experts are not.
pub fn target_linear_layers(keys: &mut Keys, draft: &mut Draft, from: &str) {
    if has_linear_experts(draft) {
        draft.set("lora.target_modules", ATTENTION.to_vec(), from);
        keys.differs(from, "only attention is adapted, as with transformers 5; with 4, the experts were too");
    } else {
        draft.set("lora.target_modules", "all-linear", from);
    }
}

/// Copies LLaMA-Factory's targets: names, or `all`, which is the default.
pub fn copy_named_targets(keys: &mut Keys, draft: &mut Draft, key: &str) {
    let targets = keys.names(key);
    if targets.is_empty() || targets == ["all"] {
        target_linear_layers(keys, draft, key);
    } else {
        draft.set("lora.target_modules", targets, key);
    }
}

/// Copies PEFT's `target_modules`, which has defaults of its own.
pub fn copy_targets(keys: &mut Keys, draft: &mut Draft, key: &str) {
    let is_gpt2 = family_words(draft).contains("gpt2");
    let default = if is_gpt2 { r#"["c_attn"]"# } else { r#"["q_proj", "v_proj"]"# };
    draft.copy(keys, key, "lora.target_modules", default);
}

/// Copies the adapter's dropout, unless the other trainer turns it off for this task.
pub fn copy_dropout(keys: &mut Keys, draft: &mut Draft, key: &str, default: f64, is_off_there: bool) {
    let rate = keys.number(key).unwrap_or(default);
    if is_off_there {
        keys.no_effect(key, "this task turns dropout off, there as here");
    } else if rate != 0.0 && !draft.task.has_dropout() {
        keys.differs(key, format!("is {rate} there, and this task has no dropout here"));
    } else if rate != 0.0 && draft.get("lora.target_parameters").is_some() {
        keys.refuse(key, "is above 0, but experts and routers take no dropout; set it to 0");
    } else {
        draft.set("lora.lora_dropout", rate, key);
    }
}

/// Goes on training the adapter that `key` names. Returns whether there is one.
pub fn continue_adapter(keys: &mut Keys, draft: &mut Draft, key: &str) -> bool {
    if keys.take(key).is_none() {
        return false;
    }
    if matches!(draft.task, Task::Dpo | Task::Kto | Task::Grpo) {
        let reason =
            "would be part of the reference model here, and is not there; merge it into the base first";
        keys.refuse(key, reason);
    }
    set_name(keys, draft, key, "lora.init_from");
    true
}

/// Sets the run's folder, which may not be the one where the other trainer has left its results.
pub fn set_output(keys: &mut Keys, draft: &mut Draft, default: &str) {
    let key = "output_dir";
    let mut folder = keys.text(key).unwrap_or_else(|| default.to_owned());
    if std::fs::read_dir(&folder).is_ok_and(|mut entries| entries.next().is_some()) {
        let taken = folder.trim_end_matches(['/', '\\']).to_owned();
        folder = if Path::new(&taken).file_name().is_some() {
            format!("{taken}-peft")
        } else {
            format!("{taken}/peft")
        };
        keys.differs(key, format!("{taken} holds files already, so the run goes to {folder}"));
    }
    draft.set("train.output_dir", folder, key);
}
