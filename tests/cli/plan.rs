//! `peft plan`, and the same check before `peft train` downloads weights.

use serde_json::{Value, json};

use crate::server::{Answer, Hub, Request, refusal};
use crate::workspace::{ADAPTER, Workspace, assert_close, fixture, log_of};

fn plan(workspace: &Workspace, more: &str) -> Value {
    serde_json::from_str(&workspace.run(&format!("plan --adapter lora.toml --json {more}"))).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// With `bare`, a model that has no weights, and `long.jsonl`, whose rows take more memory than weights do.
fn with_bare_model() -> Workspace {
    let workspace = Workspace::new();
    workspace.copy_fixture("llama", "bare");
    std::fs::remove_file(workspace.path("bare/model.safetensors")).unwrap();
    let row = |seed: usize| {
        let tokens: Vec<usize> = (0..400).map(|at| 3 + at * (seed + 1) % 50).collect();
        format!("{}\n", json!({ "input_ids": tokens, "labels": tokens }))
    };
    workspace.write("long.jsonl", (0..4).map(row).collect::<String>());
    workspace
}

/// Gives `bare` the shape of Llama-3.1-8B.
fn enlarge(workspace: &Workspace) {
    let shape = json!({
        "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128_256,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "dtype": "bfloat16",
    });
    for (key, value) in shape.as_object().unwrap() {
        workspace.edit_json("bare/config.json", key, value.clone());
    }
}

const LARGE: &str = "model.name_or_path=bare model.device_map=auto data.train=long.jsonl lora.r=16";

#[test]
fn steps_and_tokens_are_those_of_the_run_and_need_no_weights() {
    let workspace = with_bare_model();
    for settings in [
        "",
        "train.max_steps=-1 train.num_train_epochs=2.5 train.per_device_train_batch_size=5",
        "train.packing=true data.max_length=128 train.data_parallel=2",
        "lora.use_dora=true lora.modules_to_save=[\"lm_head\"]",
    ] {
        let planned = plan(&workspace, &format!("model.name_or_path=bare {settings}"));
        assert!(!workspace.path("run").exists());
        workspace.train(&format!("--overwrite train.output_dir=real {settings}"));
        let summary = workspace.json("real/summary.json");
        assert_eq!(
            [&planned["steps"], &planned["tokens"]],
            [&summary["steps"], &summary["tokens"]],
            "{settings}"
        );
        assert!(number(&planned["train_seconds"]) > 0.0 && planned["fits"] == true, "{planned}");
        // Four bytes a weight, behind a header.
        let file = workspace.read(&format!("real/{ADAPTER}"));
        let header = 8 + usize::from_le_bytes(file[..8].try_into().unwrap());
        assert_eq!(planned["trained_weights"], (file.len() - header) / 4, "{settings}");
    }
}

#[test]
fn every_change_that_is_listed_lets_the_run_train() {
    let workspace = with_bare_model();
    let settings = "data.train=long.jsonl train.max_steps=1 train.gradient_checkpointing=false train.optim=adamw_torch \
         model.quant=nf4 data.max_length=1024";
    let one_row = plan(&workspace, &format!("{settings} train.per_device_train_batch_size=1"));
    let parts = ["weights", "adapters", "optimizer", "activations", "logits"];
    let need: f64 = parts.iter().map(|part| number(&one_row["devices"][0][part])).sum();
    let limited = |share: f64| format!("{settings} model.max_memory={{cpu={}}}", (need * share) as usize);

    let split = plan(&workspace, &limited(1.3));
    assert_eq!(
        (&split["fits"], &split["measures"]),
        (&json!(true), &json!(["micro-batches will be split at 400 tokens"]))
    );
    workspace.train(&limited(1.3));

    let short = plan(&workspace, &limited(0.6));
    workspace
        .fails(1, &mut workspace.command(&format!("train --adapter lora.toml --overwrite {}", limited(0.6))));
    let changes: Vec<Vec<String>> = serde_json::from_value(short["changes"].clone()).unwrap();
    assert!(
        short["fits"] == false && changes.concat().iter().any(|one| one.starts_with("data.max_length=")),
        "{short}"
    );
    for change in changes {
        workspace.train(&format!("--overwrite {} {}", limited(0.6), change.join(" ")));
    }
}

#[test]
fn no_length_is_offered_that_would_leave_the_rows_without_answers() {
    let workspace = Workspace::new();
    let offers_length = |prompt: usize, more: &str| {
        let labels = Vec::from_iter((0..400).map(|at| if at < prompt { -100 } else { 7 }));
        let row = json!({ "input_ids": vec![7; 400], "labels": labels });
        workspace.write("rows.jsonl", format!("{row}\n").repeat(4));
        let settings =
            format!("model.quant=nf4 data.max_length=1024 train.gradient_checkpointing=true {more}");
        let alone = plan(&workspace, &format!("{settings} train.per_device_train_batch_size=1"));
        let device = &alone["devices"][0];
        let parts = ["weights", "adapters", "optimizer", "activations", "logits", "scratch"];
        let limit = (0.7 * parts.iter().map(|part| number(&device[part])).sum::<f64>()) as usize;
        let short = plan(&workspace, &format!("{settings} model.max_memory={{cpu={limit}}}"));
        assert_eq!(short["fits"], false);
        short["changes"].to_string().contains("data.max_length=")
    };
    assert!(offers_length(10, ""));
    assert!(!offers_length(390, ""));
    assert!(!offers_length(10, "data.overlong=drop"));
    assert!(!offers_length(10, "data.overlong=error"));
}

#[test]
fn gpus_elsewhere_get_replicas_or_a_pipeline_or_a_list_of_changes() {
    let workspace = with_bare_model();
    enlarge(&workspace);
    let roomy = plan(&workspace, &format!("{LARGE} model.quant=nf4 --gpus 2x24GiB"));
    assert_eq!(
        [&roomy["replicas"], &roomy["fits"], &roomy["train_seconds"]],
        [&json!(2), &json!(true), &Value::Null]
    );
    // PEFT's count for rank 16, and QLoRA's 4.127 bits a weight, with the head in bf16.
    assert_eq!(roomy["trained_weights"], 41_943_040);
    assert_close(
        number(&roomy["devices"][0]["weights"]),
        6_979_321_856.0 * 4.127 / 8.0 + 128_256.0 * 4096.0 * 2.0,
        1e6,
    );

    let spread = plan(&workspace, &format!("{LARGE} model.quant=none --gpus 12GiB,12GiB"));
    let devices = spread["devices"].as_array().unwrap();
    assert_eq!((devices.len(), &spread["replicas"], &spread["fits"]), (2, &json!(1), &json!(true)));
    let parts = ["weights", "adapters", "optimizer", "activations", "logits"];
    let total: f64 = devices.iter().flat_map(|device| parts.map(|part| number(&device[part]))).sum();
    assert_close(number(&spread["peak_memory_bytes"]), total, 0.0);

    insta::assert_snapshot!(
        "gpus_elsewhere",
        ["model.quant=none --gpus 12GiB", "lora.r=256 model.quant=none --gpus 8GiB", "--gpus 2GiB"]
            .map(|more| workspace.run(&format!("plan --adapter lora.toml {LARGE} {more}")))
            .map(|printed| printed.split_once('\n').unwrap().1.to_owned())
            .join("\n")
    );
    for wrong in ["2x", "0x24GiB", "24", "two", "999x1GiB"] {
        let message = workspace.refuses(&format!("plan --adapter lora.toml {LARGE} --gpus {wrong}"));
        assert!(message.contains("such as 2x24GiB"), "{message}");
    }
    assert!(workspace.refuses("plan --adapter lora.toml --gpus 24GiB").contains("model.device_map=auto"));
}

#[test]
fn a_run_that_cannot_fit_is_refused_before_any_weights_are_downloaded() {
    fn model(request: &Request) -> Answer {
        let file = std::fs::read(fixture("llama").join(request.name()));
        file.map_or_else(|_| refusal(404, "EntryNotFound"), |file| request.file(&file))
    }
    let (workspace, hub) = (Workspace::new(), Hub::start(model));
    let settings = "model.name_or_path=owner/model lora.use_dora=true model.max_memory={cpu=50000}";
    let message = workspace.fails(1, &mut hub.train(&workspace, settings));
    assert!(message.starts_with("error: cpu:0 has 48.83 KiB, and the run needs about"), "{message}");
    assert!(hub.requests.lock().unwrap().iter().all(|request| !request.name().starts_with("model.")));
    assert!(!workspace.path("run").exists());
}

#[cfg(target_os = "linux")]
#[test]
fn the_machines_own_memory_is_a_limit_too() {
    let workspace = with_bare_model();
    enlarge(&workspace);
    workspace.edit_json("bare/config.json", "intermediate_size", json!(1 << 20));
    workspace.edit_json("bare/config.json", "num_hidden_layers", json!(1000));
    let line = "train --adapter lora.toml model.name_or_path=bare lora.target_modules=[\"layers.0.self_attn.q_proj\"]";
    let message = workspace.fails(1, &mut workspace.command(line));
    assert!(message.starts_with("error: this machine has") && message.contains("smaller model"), "{message}");
}

#[test]
fn a_profile_names_each_kind_of_work_and_changes_no_result() {
    let workspace = Workspace::new();
    let log = log_of(&mut workspace.command("train --adapter lora.toml --profile"));
    let share =
        |line: &str| line.split_whitespace().find_map(|word| word.strip_suffix('%')?.parse::<f64>().ok());
    let table = log.lines().skip_while(|line| !line.ends_with("GFLOP/s")).skip(1);
    let shares: Vec<f64> =
        table.take_while(|line| !line.starts_with("whole steps")).filter_map(share).collect();
    // A negative rest would mean that some work was counted twice.
    assert!(shares.len() == 7 && shares.iter().all(|share| *share >= 0.0), "{log}");
    assert_close(shares.iter().sum(), 100.0, 0.5);
    workspace.train("train.output_dir=plain");
    assert!(workspace.read(&format!("run/{ADAPTER}")) == workspace.read(&format!("plain/{ADAPTER}")));
}

#[test]
fn the_replica_with_the_least_memory_decides() {
    let workspace = with_bare_model();
    let on_cpus =
        r#"model.name_or_path=bare train.data_parallel=2 model.max_memory={"cpu:0"="1GiB","cpu:1"=50000}"#;
    let shortfall = plan(&workspace, on_cpus)["shortfall"].to_string();
    assert!(shortfall.contains("cpu:1 has 48.83 KiB"), "{shortfall}");

    enlarge(&workspace);
    for map in ["auto", "cuda:0"] {
        let settings = format!("{LARGE} model.device_map={map} train.data_parallel=2");
        assert_eq!(plan(&workspace, &format!("{settings} --gpus 2x24GiB"))["fits"], true);
        let shortfall = plan(&workspace, &format!("{settings} --gpus 24GiB,4GiB"))["shortfall"].to_string();
        assert!(shortfall.contains("cuda:1 has 2.75 GiB"), "{map}: {shortfall}");
    }
}

#[test]
fn gpus_that_a_replica_leaves_unused_do_not_split_its_micro_batches() {
    let workspace = with_bare_model();
    let settings =
        "model.name_or_path=bare model.device_map=auto data.train=long.jsonl train.data_parallel=1";
    for gpus in ["24GiB", "2x24GiB"] {
        let planned = plan(&workspace, &format!("{settings} --gpus {gpus}"));
        // Each of the four rows has 400 tokens, and its last one is no input.
        assert_eq!(planned["largest_batch_tokens"], 4 * 399, "{gpus}");
    }
}

#[test]
fn paging_is_foreseen_only_with_the_kernels_that_can_page() {
    let workspace = with_bare_model();
    let settings = "model.name_or_path=bare model.device_map=auto data.train=long.jsonl \
                    train.gradient_checkpointing=true --gpus 24GiB";
    let need = number(&plan(&workspace, settings)["peak_memory_bytes"]);
    let measures = |kernels: &str| {
        let limited = format!("{settings} model.max_memory={{0={}}} model.kernels={kernels}", need - 1.0);
        plan(&workspace, &limited)["measures"].clone()
    };
    assert_eq!(measures("fused"), json!(["the optimizer's state will live in host memory"]));
    assert_eq!(measures("portable"), json!(["micro-batches will be split at 798 tokens"]));
}

#[test]
fn offloading_is_foreseen_with_the_portable_kernels_too() {
    let workspace = with_bare_model();
    let settings = "model.name_or_path=bare model.device_map=auto data.train=long.jsonl model.kernels=portable \
                    train.per_device_train_batch_size=1 train.gradient_accumulation_steps=1 \
                    train.gradient_checkpointing=true model.quant=nf4 data.max_length=1024 --gpus 24GiB";
    let need = number(&plan(&workspace, settings)["peak_memory_bytes"]);
    let limited = plan(&workspace, &format!("{settings} model.max_memory={{0={}}}", need - 1.0));
    assert_eq!(limited["measures"], json!(["checkpointed activations will wait in host memory"]));
}
