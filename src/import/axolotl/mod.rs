//! Axolotl's configs, with the defaults of its release 0.18.

mod datasets;
mod prompts;
mod tables;
mod training;

use super::draft::Draft;
use super::keys::{Keys, flag_of};
use super::training_arguments::{self, SPEED};
use super::{grpo, model};
use crate::config::Task;

pub fn translate(keys: &mut Keys, draft: &mut Draft, rewards: &[String]) {
    task(keys, draft, rewards);
    base(keys, draft);
    adapter(keys, draft);
    tokens(keys, draft);
    datasets::translate(keys, draft);
    training::translate(keys, draft);
    plugins(keys);
    keys.refuse_unsupported("", tables::UNSUPPORTED);
    keys.list_differences("", tables::DIFFERENCES);
    keys.list_without_effect("", tables::WITHOUT_EFFECT);
    training_arguments::list_the_rest(keys);
}

fn task(keys: &mut Keys, draft: &mut Draft, rewards: &[String]) {
    let tasks = [("dpo", Task::Dpo), ("orpo", Task::Orpo), ("kto", Task::Kto), ("grpo", Task::Grpo)];
    let task = keys.choice("rl", &tasks).unwrap_or(Task::Sft);
    if keys.is_on("reward_model") {
        draft.set_task(Task::Reward, "reward_model");
        draft.copy(keys, "center_rewards_coefficient", "train.center_rewards_coefficient", "");
    } else {
        draft.set_task(task, "rl");
    }
    keys.open("trl");
    if task != Task::Sft {
        let key = keys.first_given(&["trl.beta", "rl_beta", "dpo_beta", "orpo_alpha"]);
        draft.copy(keys, key, "train.beta", if task == Task::Grpo { "0.0" } else { "0.1" });
    }
    if task == Task::Kto {
        draft.copy_all(keys, tables::KTO);
        keys.differs("rl", training_arguments::KTO_ESTIMATE);
    }
    if task == Task::Grpo {
        grpo::translate(keys, draft, "trl.", rewards);
        // Axolotl has an earlier TRL, in which this is off.
        draft.copy(keys, "trl.use_bias_correction_kl", "train.use_bias_correction_kl", "false");
        if keys.peek("trl.max_completion_length").is_none() {
            keys.differs("trl.max_completion_length", "a sampled answer has at most 512 tokens here");
        }
    }
}

fn base(keys: &mut Keys, draft: &mut Draft) {
    model::set_name(keys, draft, "base_model", "model.name_or_path");
    for key in ["base_model_config", "tokenizer_config"] {
        if keys.peek(key) == keys.peek("base_model") {
            keys.no_effect(key, "it is the base model's");
        }
    }
    let key = keys.first_given(&["revision_of_model", "model_revision"]);
    if let Some(revision) = keys.text(key) {
        draft.set("model.revision", revision, key);
    }
    quantization(keys, draft);
    precision(keys, draft);

    // The routers' loss counts only where the model is asked for their logits.
    keys.open("model_config");
    let key = "model_config.output_router_logits";
    if keys.flag(key) == Some(true) {
        draft.copy(keys, "model_config.router_aux_loss_coef", "train.router_aux_loss_coef", "");
        keys.no_effect(key, "the routers' loss is on by default here");
    } else {
        draft.set("train.router_aux_loss_coef", 0.0, key);
        keys.no_effect("model_config.router_aux_loss_coef", "the routers' loss is off");
    }
}

fn quantization(keys: &mut Keys, draft: &mut Draft) {
    let is_qlora = keys.peek("adapter").is_some_and(|adapter| adapter == "qlora");
    let has_4_bits = keys.is_on("load_in_4bit");
    let has_8_bits = keys.is_on("load_in_8bit");
    keys.open("peft");
    keys.open("peft.loftq_config");
    let loftq_key = "peft.loftq_config.loftq_bits";
    if keys.choice(loftq_key, &[("4", ())]).is_some() {
        draft.set("lora.init_lora_weights", "loftq", loftq_key);
        draft.set("model.quant", "nf4", loftq_key);
        draft.set("model.double_quant", false, loftq_key);
        keys.differs(loftq_key, "unlike PEFT's, the initialization takes the adapter's scale into account");
    } else if has_4_bits {
        keys.open("bnb_config_kwargs");
        let type_key = "bnb_config_kwargs.bnb_4bit_quant_type";
        match keys.choice(type_key, &[("nf4", "nf4"), ("fp4", "fp4")]) {
            Some(quant) => draft.set("model.quant", quant, type_key),
            None => draft.set("model.quant", "nf4", "load_in_4bit"),
        }
        draft.copy(keys, "bnb_config_kwargs.bnb_4bit_use_double_quant", "model.double_quant", "true");
        keys.list_without_effect(
            "bnb_config_kwargs.",
            &[(SPEED, "bnb_4bit_compute_dtype bnb_4bit_quant_storage llm_int8_has_fp16_weight")],
        );
        if !is_qlora {
            keys.differs(
                "load_in_4bit",
                "the model is quantized, which Axolotl 0.18 does only with `adapter: qlora`",
            );
        }
    } else {
        draft.set("model.quant", if has_8_bits { "int8" } else { "none" }, "load_in_8bit");
        keys.no_effect("bnb_config_kwargs", "the model is not in 4 bits");
    }
    if is_qlora && !has_4_bits {
        keys.refuse("adapter", "is `qlora`, which needs `load_in_4bit: true`");
    }
}

fn precision(keys: &mut Keys, draft: &mut Draft) {
    let key = keys.first_given(&["bf16", "bfloat16"]);
    // It may also be `auto`, the default, or `full`.
    let has_bf16 = keys.take(key).is_none_or(|value| flag_of(&value) != Some(false));
    let fp16_key = keys.first_given(&["fp16", "float16"]);
    let is_fp16 = keys.is_on(fp16_key);
    if keys.is_on("float32") {
        draft.set("model.compute_dtype", "f32", "float32");
    } else if has_bf16 {
        draft.set("model.compute_dtype", "auto", key);
        keys.no_effect(fp16_key, format!("`{key}` wins"));
    } else if is_fp16 {
        draft.set("model.compute_dtype", "f16", fp16_key);
        keys.no_effect(key, format!("`{fp16_key}` wins"));
    } else {
        draft.set("model.compute_dtype", "f32", key);
    }
    keys.no_effect("torch_dtype", format!("`{key}` wins"));
}

fn adapter(keys: &mut Keys, draft: &mut Draft) {
    if keys.peek("adapter").is_none() {
        keys.refuse(
            "adapter",
            "is missing, so all weights are trained, and `peft` trains adapters; add `adapter: lora`",
        );
    }
    let has_adapter = keys.choice("adapter", &[("lora", ()), ("qlora", ())]).is_some();
    keys.no_effect("adapter", "`peft` always trains LoRA, and `model.quant` makes it QLoRA");
    if model::continue_adapter(keys, draft, "lora_model_dir") {
        let others = ["lora_target_modules", "lora_target_linear", "lora_dropout"];
        for key in tables::ADAPTER.iter().map(|(key, ..)| *key).chain(others) {
            keys.no_effect(key, model::OWN_SETTINGS);
        }
        return;
    }
    draft.copy_all(keys, tables::ADAPTER);
    for key in ["lora_r", "lora_alpha"] {
        if has_adapter && keys.peek(key).is_none() {
            keys.refuse(key, "is missing, and Axolotl has no default for it");
        }
    }
    targets(keys, draft, has_adapter);
    model::copy_dropout(
        keys,
        draft,
        "lora_dropout",
        0.0,
        !draft.task.has_dropout() && draft.task != Task::Grpo,
    );
}

fn targets(keys: &mut Keys, draft: &mut Draft, has_adapter: bool) {
    let key = "lora_target_modules";
    if keys.is_on("lora_target_linear") {
        model::target_linear_layers(keys, draft, "lora_target_linear");
        let is_all_linear = draft.get("lora.target_modules").is_some_and(toml::Value::is_str);
        let is_covered = |name: &String| {
            name.ends_with("_proj") && (is_all_linear || model::ATTENTION.contains(&name.as_str()))
        };
        if keys.names(key).iter().all(is_covered) {
            keys.no_effect(key, "`lora_target_linear` includes these");
        } else {
            keys.refuse(key, "adds to `lora_target_linear`; list all the targets, and remove that key");
        }
    } else if keys.peek(key).is_some() {
        model::copy_targets(keys, draft, key);
    } else if draft.get("lora.target_parameters").is_some() {
        keys.take(key);
        draft.set("lora.target_modules", Vec::<String>::new(), key);
    } else if has_adapter {
        keys.refuse(key, "is missing; list the targets, or add `lora_target_linear: true`");
    } else {
        keys.take(key);
    }
}

fn tokens(keys: &mut Keys, draft: &mut Draft) {
    keys.open("special_tokens");
    keys.no_effect("special_tokens.pad_token", "batches have no padding here");
    keys.no_effect("special_tokens.unk_token", "the model's own files say this");
    let mut added = keys.names("tokens");
    let from = if added.is_empty() { "special_tokens" } else { "tokens" };
    added.extend(keys.names("special_tokens.additional_special_tokens"));
    let trains_embedding = draft.get("lora.modules_to_save").is_some();
    for (key, role) in [("special_tokens.bos_token", "BOS"), ("special_tokens.eos_token", "EOS")] {
        let Some(token) = keys.text(key) else { continue };
        keys.differs(
            key,
            format!("the model's own {role} token stays; check with `peft preview` that it is {token}"),
        );
        // Axolotl demands a trained embedding for a token that is new.
        if trains_embedding && !added.contains(&token) {
            added.push(token);
        }
    }
    if !added.is_empty() {
        draft.set("model.additional_tokens", added, from);
    }
}

fn plugins(keys: &mut Keys) {
    let is_harmless = |plugin: &String| {
        let module = plugin.strip_prefix("axolotl.integrations.").and_then(|rest| rest.split('.').next());
        module.is_some_and(|module| tables::HARMLESS_PLUGINS.contains(&module))
    };
    match keys.names("plugins").iter().find(|plugin| !is_harmless(plugin)) {
        Some(plugin) => keys.refuse("plugins", format!("has `{plugin}`, whose work `peft` cannot do")),
        None => keys.no_effect("plugins", SPEED),
    }
}
