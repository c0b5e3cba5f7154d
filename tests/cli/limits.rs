//! Input past a stated limit is refused, and input below it costs what its size does.

use std::process::Command;

use serde_json::{Value, json};

use crate::workspace::{ADAPTER, Workspace, succeeds};

/// Runs with 2 GB of address space. Few threads and arenas keep what is merely reserved far below that.
fn capped(workspace: &Workspace, line: &str) -> Command {
    let mut command = workspace.command_under(&["sh", "-c", r#"ulimit -v 2000000; exec "$@""#, "sh"], line);
    command.env("RAYON_NUM_THREADS", "2").env("MALLOC_ARENA_MAX", "2");
    command
}

#[test]
fn an_absurd_number_in_a_models_config_is_refused_by_name() {
    let workspace = Workspace::new();
    for (model, key, value, cause) in [
        ("llama", "hidden_size", json!(1_000_000_000), "`hidden_size` is 1000000000, and the limit is 65536"),
        ("llama", "hidden_size", json!(1e9), "and the limit is 65536"),
        ("llama", "intermediate_size", json!(1_000_000_000), "`intermediate_size` is 1000000000"),
        ("llama", "vocab_size", json!(4_000_000_000_u64), "`vocab_size` is 4000000000"),
        ("llama", "num_hidden_layers", json!(1_000_000), "`num_hidden_layers` is 1000000"),
        ("llama", "num_attention_heads", json!(60_000), "60000 heads of 20 channels"),
        ("llama", "max_position_embeddings", json!(1_000_000_000), "`max_position_embeddings` is 1000000000"),
        ("llama", "rms_norm_eps", json!(1e39), "`rms_norm_eps`"),
        ("llama", "rope_parameters", json!({ "rope_theta": 1e-320 }), "`rope_theta`"),
        ("families/gpt2", "n_embd", json!(1_000_000_000), "`n_embd` is 1000000000"),
        ("families/gemma2", "final_logit_softcapping", json!(1e39), "`final_logit_softcapping`"),
        // These are below the limits, but are not those of the weights.
        ("llama", "intermediate_size", json!(500_000), "has the shape [88, 48], not [500000, 48]"),
        ("llama", "num_hidden_layers", json!(4096), "model.layers.2.input_layernorm.weight` is missing"),
    ] {
        workspace.copy_fixture(model, model);
        workspace.edit_json(&format!("{model}/config.json"), key, value);
        let line = format!("train --adapter lora.toml model.name_or_path={model} lora.r=256");
        let message = workspace.fails(2, &mut capped(&workspace, &line));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_plan_needs_no_header_of_the_weights() {
    let workspace = Workspace::new();
    workspace.write("llama/model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    workspace.run("plan --adapter lora.toml");
    assert!(workspace.refuses("train --adapter lora.toml").contains("a Git LFS pointer"));
}

#[test]
fn an_adapter_that_outgrows_the_memory_is_an_error_and_no_abort() {
    let workspace = Workspace::new();
    std::fs::remove_file(workspace.path("llama/model.safetensors")).unwrap();
    workspace.edit_json("llama/config.json", "intermediate_size", json!(500_000));
    let message = workspace.fails(1, &mut capped(&workspace, "train --adapter lora.toml lora.r=256"));
    assert!(message.contains("there is no memory for the adapter"), "{message}");
}

#[test]
fn a_huge_config_or_index_is_not_read() {
    for (name, limit) in [
        ("mistral/config.json", "16 MiB"),
        ("mistral/model.safetensors.index.json", "64 MiB"),
        ("mistral/tokenizer.json", "256 MiB"),
        ("theirs/adapter_config.json", "1048576"),
    ] {
        let workspace = Workspace::new();
        workspace.copy_fixture("mistral", "mistral");
        workspace.copy_fixture("mistral-start", "theirs");
        std::fs::File::options().write(true).open(workspace.path(name)).unwrap().set_len(1 << 32).unwrap();
        let line = "train --adapter lora.toml model.name_or_path=mistral lora.init_from=theirs";
        let message = workspace.fails(2, &mut capped(&workspace, line));
        assert!(message.contains(&format!("it has 4294967296 bytes, and the limit is {limit}")), "{message}");
    }
}

/// A safetensors file of f32 tensors whose bytes are all `byte`.
fn tensors(shapes: &[(&str, [usize; 2])], byte: u8) -> Vec<u8> {
    let mut header = json!({});
    let mut end = 0;
    for (name, shape) in shapes {
        let start = end;
        end += 4 * shape[0] * shape[1];
        header[format!("base_model.model.{name}")] =
            json!({ "dtype": "F32", "shape": shape, "data_offsets": [start, end] });
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![byte; end]].concat()
}

#[test]
fn an_absurd_number_in_an_adapter_is_refused_by_name() {
    let workspace = Workspace::new();
    let merge = "merge --from theirs --output merged model.name_or_path=llama";
    let patterns: Value = (0..5000).map(|index| (format!("layer{index}"), json!(4))).collect();
    for (key, value, cause) in [
        ("r", json!(1_000_000_000), "has 1000000000, not a rank from 1 to 8192"),
        ("lora_alpha", json!(1e39), "has 1e39, and the limit is 1e8"),
        ("alpha_pattern", json!({ "q_proj": -1e300 }), "has -1e300"),
        ("rank_pattern", patterns, "may have 4096 entries"),
        ("exclude_modules", json!(r"((.*)*(?=.))*\2x"), "cannot be tried on"),
    ] {
        workspace.copy_fixture("llama-start", "theirs");
        workspace.edit_json("theirs/adapter_config.json", key, value);
        let message = workspace.fails(2, &mut capped(&workspace, merge));
        assert!(message.contains(cause), "{message}");
    }
    workspace.copy_fixture("llama-start", "theirs");
    for name in ["score.weight", "lm_head.weight"] {
        workspace.write(&format!("theirs/{ADAPTER}"), tensors(&[(name, [4_000_000_000, 0])], 0));
        let message = workspace.fails(2, &mut capped(&workspace, merge));
        assert!(message.contains("its shape is [4000000000, 0]"), "{message}");
    }
}

#[test]
fn a_rank_beyond_a_layers_size_costs_a_report_no_more_than_the_file() {
    let workspace = Workspace::new();
    workspace.copy_fixture("llama-start", "theirs");
    let sides = [("layer.lora_A.weight", [30_000, 1]), ("layer.lora_B.weight", [1, 30_000])];
    workspace.write(&format!("theirs/{ADAPTER}"), tensors(&sides, 0x3c));
    succeeds(&mut capped(&workspace, "report theirs"));
    // The product is one number, which is its own singular value.
    let value = 30_000.0 * f32::from_le_bytes([0x3c; 4]).powi(2);
    let page = String::from_utf8(workspace.read("theirs/report.html")).unwrap();
    assert!(page.contains(&format!("<td>{value:.3}</td>")), "{value}");
}

#[test]
fn many_classes_take_memory_and_files_in_proportion() {
    const CLASSES: usize = 20_000;
    let workspace = Workspace::new();
    workspace.copy_fixture("families/bert", "bert");
    let names: Vec<_> = (0..CLASSES).map(|class| format!("c{class}")).collect();
    workspace.write("labels.toml", format!("[data]\nlabels = {}", json!(names)));
    let labels = [7, 7, 7, 12_345, CLASSES - 1];
    let rows = labels.map(|label| json!({ "text": "hot tea", "label": names[label] }).to_string());
    workspace.write("rows.jsonl", rows.join("\n"));
    let task = "model.name_or_path=bert train.task=classify data.eval=rows.jsonl train.data_parallel=2";
    let line = format!("train --adapter lora.toml --config labels.toml {task} train.max_steps=2");
    succeeds(&mut capped(&workspace, &line));

    // The rows have one text, and so one prediction.
    let line = workspace.run("predict --from run --input rows.jsonl");
    let line: Value = serde_json::from_str(line.lines().next().unwrap()).unwrap();
    let predicted = names.iter().position(|name| line["label"] == *name).unwrap();
    let cells = [(7, 3), (12_345, 1), (CLASSES - 1, 1)]
        .map(|(label, rows)| json!({ "label": label, "predicted": predicted, "rows": rows }));
    assert_eq!(workspace.json("run/summary.json")["eval_confusion_matrix"], json!(cells));
    for name in ["summary.json", "metrics.jsonl", "checkpoint-2/state.json"] {
        assert!(workspace.read(&format!("run/{name}")).len() < 10_000, "{name}");
    }
    let page = String::from_utf8(workspace.read("run/report.html")).unwrap();
    assert!(page.contains("of 20,000 labels with the most mistakes") && page.contains("3 of 3 rows"));
    assert!(page.len() < 100 * CLASSES);
}
