//! The commands on hybrid, expert and wrapped models.

use std::collections::BTreeSet;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::workspace::{Workspace, assert_close};

const EXACT: &str = "model.quant=none model.compute_dtype=f32";
const STACKS: &str = r#"lora.target_parameters=["gate_up_proj","down_proj"]"#;

/// Trains `run` on the fixture `family`.
fn trained(family: &str, more: &str) -> Workspace {
    eprintln!("{family}");
    let workspace = Workspace::new();
    workspace.copy_fixture(&format!("families/{family}"), "base");
    workspace.train(&format!("model.name_or_path=base train.max_steps=2 {more}"));
    workspace
}

fn tensor_names(workspace: &Workspace, model: &str) -> BTreeSet<String> {
    let bytes = workspace.read(&format!("{model}/model.safetensors"));
    SafeTensors::deserialize(&bytes).unwrap().names().into_iter().map(str::to_owned).collect()
}

#[test]
fn a_merge_is_the_model_that_was_trained_and_has_all_tensors_of_its_base() {
    let dense =
        ["phi3-partial", "smollm3", "mistral3", "gemma3", "lfm2", "lfm3", "qwen3_5_text", "gemma4_text"];
    let sparse = [
        ("qwen3_moe", ""),
        ("mixtral", ""),
        ("gpt_oss", STACKS),
        ("qwen3_5_moe", STACKS),
        ("gemma4", STACKS),
    ];
    for (family, more) in dense.map(|family| (family, "")).into_iter().chain(sparse) {
        let workspace = trained(family, &format!("model.quant=nf4 model.compute_dtype=f32 {more}"));
        workspace.run("merge --from run --output merged --dtype f32 --no-verify");
        let merged = workspace.eval_loss(&format!("model.name_or_path=merged {EXACT}"));
        assert_close(merged, workspace.eval_loss("--from run model.compute_dtype=f32"), 1e-4);
        assert_eq!(tensor_names(&workspace, "merged"), tensor_names(&workspace, "base"));
    }
}

/// `scripts/check_gguf.py` has every family, and holds the files to llama.cpp.
#[test]
fn a_merge_to_gguf_is_a_base_with_the_same_loss() {
    let dense = ["phi3-partial", "qwen3-yarn", "mistral3", "gemma4_text"].map(|family| (family, ""));
    for (family, more) in dense.into_iter().chain([("mixtral", ""), ("gemma4", STACKS)]) {
        let workspace = trained(family, &format!("{EXACT} {more}"));
        workspace.run("merge --from run --output merged.gguf --dtype f32");
        let merged = workspace.eval_loss(&format!("model.name_or_path=merged.gguf {EXACT}"));
        assert_close(merged, workspace.eval_loss("--from run model.compute_dtype=f32"), 1e-4);
    }
}

#[test]
fn what_llama_cpp_would_get_wrong_is_refused() {
    let cases = [
        ("smollm3", "these `no_rope_layers`"),
        ("lfm2", "`conv_bias`"),
        ("lfm3", "not written for `lfm3`"),
        ("qwen3_moe", "experts in only some blocks"),
        ("qwen3_5_text", "heads of different sizes"),
    ];
    for (family, want) in cases {
        let said = trained(family, EXACT).refuses("merge --from run --output merged.gguf");
        assert!(said.contains(want), "{said}");
    }
}

#[test]
fn an_adapter_that_is_trained_on_gemma_4s_file_has_only_what_llama_cpp_applies() {
    let workspace = trained("gemma4_text", EXACT);
    let said = workspace.refuses("export --from run --output adapter.gguf --format gguf");
    assert!(
        said.contains("per_layer_model_projection`, which llama.cpp would load and never apply"),
        "{said}"
    );
    workspace.run("merge --from run --output merged.gguf --no-verify");
    workspace.train("model.name_or_path=merged.gguf train.output_dir=second");
    workspace.run("export --from second --output adapter.gguf --format gguf");
}

#[test]
fn a_row_with_an_image_is_refused_by_name() {
    let workspace = trained("gemma3", EXACT);
    let asked = json!([{ "type": "image", "image": "cat.png" }, { "type": "text", "text": "What is it?" }]);
    let messages =
        json!([{ "role": "user", "content": asked }, { "role": "assistant", "content": "A cat." }]);
    for row in [
        json!({ "messages": messages }),
        json!({ "messages": [{ "role": "user", "content": "What?" }, messages[1]], "images": ["cat.png"] }),
    ] {
        workspace.write("rows.jsonl", row.to_string());
        let said =
            workspace.refuses("train --adapter lora.toml model.name_or_path=base train.output_dir=other");
        assert!(said.contains("image"), "{said}");
    }
}

#[test]
fn the_routers_loss_is_logged_and_the_card_loads_the_whole_wrapper() {
    let workspace = trained("qwen3_5_moe", "model.quant=nf4 train.logging_steps=1");
    // It is the number of chosen experts where routing is even, and more otherwise.
    assert!(
        workspace
            .metrics("run")
            .iter()
            .filter_map(|line: &Value| line["aux_loss"].as_f64())
            .any(|loss| loss > 1.9)
    );
    let card = workspace.text("run/README.md");
    assert!(card.contains("AutoModelForImageTextToText") && !card.contains("BitsAndBytesConfig"), "{card}");
}

#[test]
fn a_run_does_not_resume_with_adapters_on_other_experts() {
    let attention = r#"lora.target_modules=["q_proj"]"#;
    let workspace = trained("mixtral", attention);
    let line = "train --adapter lora.toml model.name_or_path=base train.max_steps=2 --resume";
    let said = workspace.refuses(&format!(r#"{line} lora.target_modules=["q_proj","w2"]"#));
    assert!(said.contains("the modules that have an adapter"), "{said}");
    workspace.run(&format!("{line} {attention}"));
}
