//! `peft merge --format gguf` and `peft export`. `scripts/check_gguf.py` runs the files in the real programs.

use std::fs::File;

use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Tensor};
use serde_json::json;

use crate::workspace::{ADAPTER, Workspace, assert_close};

fn content(workspace: &Workspace, name: &str) -> Content {
    Content::read(&mut File::open(workspace.path(name)).unwrap()).unwrap()
}

pub fn tensor(workspace: &Workspace, file: &str, name: &str) -> Tensor {
    let mut reader = File::open(workspace.path(file)).unwrap();
    let stored = content(workspace, file).tensor(&mut reader, name, &Device::Cpu).unwrap();
    stored.dequantize(&Device::Cpu).unwrap()
}

fn divergence(printed: &str) -> f64 {
    printed.split_once("KL divergence ").unwrap().1.split_once(',').unwrap().0.parse().unwrap()
}

#[test]
fn the_modelfiles_context_follows_the_rows_and_not_the_models_positions() {
    let workspace = Workspace::new();
    workspace.edit_json("llama/config.json", "max_position_embeddings", 131_072.into());
    workspace.train("train.max_steps=1");
    workspace.run("merge --from run/checkpoint-1 --output m.gguf --no-verify");
    assert!(workspace.text("Modelfile").contains("PARAMETER num_ctx 4096\n"));
}

#[test]
fn every_family_reads_back_as_it_was_trained() {
    let workspace = Workspace::new();
    let families =
        ["phi3", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt2"].map(|name| format!("families/{name}"));
    for family in families.iter().map(String::as_str).chain(["llama", "mistral"]) {
        let run = format!("{family}-run");
        workspace.copy_fixture(family, family);
        workspace.copy_fixture(&format!("{family}-start"), &run);
        let merge =
            format!("merge --from {run} --output {run}/a.gguf --dtype f32 model.name_or_path={family}");
        if family.ends_with("gemma3_text") {
            assert!(workspace.refuses(&merge).contains("these `layer_types`"));
            workspace.edit_json(&format!("{family}/config.json"), "layer_types", json!(null));
        }
        assert_close(divergence(&workspace.run(&merge)), 0.0, 1e-9);
    }
}

#[test]
fn types_tokens_and_the_template_are_in_the_files() {
    let workspace = Workspace::new();
    let turns = [("system", "Say \"\"\"\n{{ x }}"), ("user", "a"), ("assistant", "<x>")];
    let turns = turns.map(|(role, content)| json!({ "role": role, "content": content }));
    workspace.write("rows.jsonl", json!({ "messages": turns }).to_string());
    workspace.copy_fixture("families/qwen3", "qwen3");
    workspace.train(r#"model.name_or_path=qwen3 data.chat_template=llama/chat_template.jinja model.additional_tokens=["<x>"] lora.modules_to_save=["embed_tokens","lm_head"]"#);
    assert!(divergence(&workspace.run("merge --from run --output out/a.gguf --dtype q4_k_m")) < 0.02);

    let Content { metadata, tensor_infos, .. } = content(&workspace, "out/a.gguf");
    // Rows of 32 are too short for a K-quant, and rows of 40 fit no block.
    let types = ["output", "blk.0.ffn_down", "output_norm"]
        .map(|name| tensor_infos[&format!("{name}.weight")].ggml_dtype);
    assert_eq!(types, [GgmlDType::Q8_0, GgmlDType::F16, GgmlDType::F32]);
    let key = |name: &str| &metadata[&format!("tokenizer.ggml.{name}")];
    assert_eq!(key("tokens").to_vec().unwrap()[320].to_string().unwrap(), "<x>");
    assert_eq!(key("token_type").to_vec().unwrap()[320].to_i32().unwrap(), 4);
    assert_eq!(["eos_token_id", "eot_token_id"].map(|name| key(name).to_u32().unwrap()), [1, 3]);
    assert!(key("add_bos_token").to_bool().unwrap());
    let template = metadata["tokenizer.chat_template"].to_string().unwrap();
    assert!(template.ends_with(&workspace.text("llama/chat_template.jinja")));

    let modelfile = String::from_utf8(workspace.read("out/Modelfile")).unwrap();
    assert!(
        modelfile.starts_with("FROM \"./a.gguf\"\n") && modelfile.contains("PARAMETER stop \"<|im_end|>\"\n")
    );
    assert!(modelfile.contains(r#""Say \u0022\u0022\u0022\n{{ x }}""#) && !modelfile.contains("<s>"));
    // These quotes would end the value.
    assert!(!modelfile.contains("SYSTEM"));

    assert!(workspace.refuses("merge --from run --output out/a.gguf").contains("exists already"));
    assert!(workspace.run("merge --from run --output out/b.gguf --no-verify").ends_with("b.Modelfile\n"));
    assert_eq!(workspace.read("out/Modelfile"), modelfile.as_bytes());
    assert!(workspace.refuses("export --from run --output c.gguf").contains("added tokens"));
}

#[test]
fn an_exported_adapter_has_pefts_scale_and_llama_cpps_rows() {
    let workspace = Workspace::new();
    workspace.train("lora.use_rslora=true lora.lora_alpha=6");
    workspace.run("export --from run --output a.gguf --format gguf");
    let ours =
        candle_core::safetensors::load(workspace.path(&format!("run/{ADAPTER}")), &Device::Cpu).unwrap();
    let Content { metadata, tensor_infos, .. } = content(&workspace, "a.gguf");
    assert_eq!(tensor_infos.len(), ours.len());
    let scale = metadata["adapter.lora.alpha"].to_f32().unwrap() / 4.0;
    let got = tensor(&workspace, "a.gguf", "blk.1.attn_k.weight.lora_b").to_vec2::<f32>().unwrap();
    let want =
        ours["base_model.model.model.layers.1.self_attn.k_proj.lora_B.weight"].to_vec2::<f32>().unwrap();
    assert_eq!(got.len(), 40);
    for (row, got) in got.iter().enumerate() {
        // Heads have 20 rows, and rsLoRA's scale is 6 / √4.
        let want = &want[row / 20 * 20 + row % 2 * 10 + row % 20 / 2];
        got.iter()
            .zip(want)
            .for_each(|(got, want)| assert_close((got * scale).into(), (want * 3.0).into(), 1e-8));
    }
}

#[test]
fn what_gguf_cannot_hold_is_refused_by_name() {
    let workspace = Workspace::new();
    let refusal = |adapter: &str, base: &str, command: &str| {
        workspace.copy_fixture(adapter, adapter);
        workspace.copy_fixture(base, base);
        workspace.refuses(&format!("{command} --from {adapter} --output a.gguf model.name_or_path={base}"))
    };
    for (adapter, base, command, cause) in [
        ("variants/dora", "llama", "export", "DoRA"),
        ("variants/saved", "families/qwen3", "export", "trained whole"),
        ("variants/tables", "families/gemma2", "export", "one table"),
        ("variants/tables", "families/gemma2", "merge", "`lm_head.weight` differ"),
        ("variants/bert", "families/bert", "merge", "scores or embeddings"),
        ("llama-start", "llama", "merge --format safetensors --dtype q8_0", "only GGUF"),
    ] {
        let message = refusal(adapter, base, command);
        assert!(message.contains(cause), "{message}");
    }
    workspace.edit_json("llama/tokenizer.json", "normalizer", json!({ "type": "Lowercase" }));
    let message = workspace.refuses("merge --from llama-start --output a.gguf model.name_or_path=llama");
    assert!(message.contains("no tokenizer") && message.contains("Lowercase"), "{message}");
    assert!(!workspace.path("a.gguf").exists() && !workspace.path("Modelfile").exists());
}
