//! Adapters as other trainers leave them; `scripts/fixtures/make_foreign_fixtures.py` writes them, and PEFT's losses.

use candle_core::{Device::Cpu, safetensors};
use serde_json::{Value, json};

use crate::workspace::{ADAPTER, Workspace, assert_close, fixture};

const ON_TEXT: &str = "data.train=text.jsonl data.eval=text.jsonl model.compute_dtype=f32";

impl Workspace {
    /// Writes the text that the expected losses are of, and returns that of `group`'s `case`.
    pub fn expect_loss(&self, group: &str, case: &str) -> f64 {
        let expected: Value =
            serde_json::from_slice(&std::fs::read(fixture("expected/foreign.json")).unwrap()).unwrap();
        self.write("text.jsonl", json!({ "text": expected["text"] }).to_string());
        expected[group][case].as_f64().unwrap()
    }

    /// The `adapter` on `model` has the loss `want` wherever it is used, and so has what is trained from it.
    pub fn assert_usable(&self, adapter: &str, model: &str, want: f64) {
        let loss = |from: &str| self.eval_loss(&format!("{ON_TEXT} --from {from}"));
        assert_close(loss(&format!("{adapter} {model}")), want, 1e-5);
        self.run(&format!("merge --from {adapter} {model} --output merged --dtype f32"));
        assert_close(loss("merged"), want, 1e-5);
        assert_eq!(self.json("merged/config.json").get("quantization_config"), None);

        self.write("further.toml", "[train]\noutput_dir = \"run\"\nlogging_steps = 1\nwarmup_steps = 0\n");
        let train = format!(
            "train --adapter further.toml {ON_TEXT} {model} lora.init_from={adapter} model.dropout=0"
        );
        self.run(&format!("{train} train.max_steps=1"));
        assert_close(self.metrics("run")[0]["loss"].as_f64().unwrap(), want, 1e-5);
        self.run(&format!("{train} train.max_steps=2 --resume"));
        let trained = self.json("run/summary.json")["eval_loss"].as_f64().unwrap();
        assert!(trained < want);
        assert_close(loss("run"), trained, 1e-5);
        self.run("generate --from run --compare --prompt Hi --max-new-tokens 2");
    }
}

#[test]
fn adapters_are_evaluated_merged_and_trained_further() {
    for (case, base) in [
        ("pattern", "llama"),
        ("narrowed", "llama"),
        ("grown", "mistral"),
        ("grown-saved", "llama"),
        ("shrunk", "llama"),
    ] {
        eprintln!("{case}");
        let workspace = Workspace::new();
        workspace.copy_fixture(base, base);
        workspace.copy_fixture(&format!("foreign/{case}"), "theirs");
        workspace.edit_json(&format!("{base}/generation_config.json"), "top_k", json!(7));
        let model = format!("model.name_or_path={base} model.quant=none");
        workspace.assert_usable("theirs", &model, workspace.expect_loss("foreign", case));
        assert_eq!(workspace.json("merged/generation_config.json")["top_k"], 7);
    }
}

#[test]
fn fields_that_change_nothing_are_passed_over() {
    let workspace = Workspace::new();
    workspace.copy_fixture("foreign/pattern", "theirs");
    for (key, value) in [
        ("auto_mapping", json!({ "base_model_class": "LlamaForCausalLM", "unsloth_fixed": true })),
        ("loftq_config", json!({ "loftq_bits": 4, "loftq_iter": 1 })),
        ("layers_to_transform", json!([])),
        ("enable_lora", Value::Null),
        ("merge_weights", json!(true)),
        ("an_option_of_a_later_release", json!(false)),
    ] {
        workspace.edit_json("theirs/adapter_config.json", key, value);
    }
    let want = workspace.expect_loss("foreign", "pattern");
    assert_close(workspace.eval_loss(&format!("{ON_TEXT} --from theirs model.quant=none")), want, 1e-5);
}

#[test]
fn what_is_not_built_or_does_not_fit_is_refused_by_name() {
    let workspace = Workspace::new();
    for (key, value, named) in [
        ("bias", json!("all"), "`bias`"),
        ("lora_bias", json!(true), "`lora_bias`"),
        ("peft_type", json!("IA3"), "`peft_type`"),
        ("init_lora_weights", json!("olora"), "`init_lora_weights`"),
        ("layer_replication", json!([[0, 2], [1, 2]]), "`layer_replication`"),
        ("trainable_token_indices", json!([5]), "`trainable_token_indices`"),
        ("target_parameters", json!(["mlp.up_proj.weight"]), "is no parameter of a router or of experts"),
        ("ensure_weight_tying", json!(true), "`ensure_weight_tying`"),
        ("an_option_of_a_later_release", json!(1), "`an_option_of_a_later_release`"),
        ("modules_to_save", json!(["input_layernorm"]), "`input_layernorm`"),
        ("target_modules", json!(["query_key_value"]), "`query_key_value`"),
        ("layers_to_transform", json!("all"), "`layers_to_transform`"),
        ("layers_to_transform", json!([0, 1]), "layers.0.self_attn.q_proj.lora_A.weight` is missing"),
        ("layers_pattern", json!(["h"]), "belongs to no targeted module"),
        ("exclude_modules", json!(".*"), "leaves no target"),
    ] {
        workspace.copy_fixture("foreign/narrowed", "theirs");
        workspace.edit_json("theirs/adapter_config.json", key, value);
        let message = workspace.refuses("merge --from theirs --output merged");
        assert!(message.contains(named), "{message}");
    }
}

#[test]
fn tensors_under_another_prefix_are_shown_with_a_name_found_and_a_name_expected() {
    let workspace = Workspace::new();
    workspace.copy_fixture("families/bert", "bert");
    std::fs::copy(fixture("classes.jsonl"), workspace.path("classes.jsonl")).unwrap();
    workspace.train(
        "model.name_or_path=bert train.task=classify data.train=classes.jsonl train.output_dir=encoder",
    );
    workspace.copy_fixture("llama-start", "decoder");
    for (adapter, model, tensor) in [
        ("decoder", "llama", "model.layers.0.self_attn.q_proj.lora_A.weight"),
        ("encoder", "bert", "bert.encoder.layer.0.attention.self.query.lora_A.weight"),
    ] {
        let path = workspace.path(&format!("{adapter}/{ADAPTER}"));
        let tensors = safetensors::load(&path, &Cpu).unwrap().into_iter();
        let renamed = tensors.map(|(name, tensor)| (name.replace("base_model.model.", "wrapper."), tensor));
        safetensors::save(&renamed.collect(), &path).unwrap();
        let message =
            workspace.refuses(&format!("merge --from {adapter} --output merged model.name_or_path={model}"));
        let names =
            format!("`base_model.model.{tensor}` is missing; the file has names such as `wrapper.{tensor}`");
        assert!(message.contains(&names) && !message.contains("damaged"), "{message}");
    }
}
