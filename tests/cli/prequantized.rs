//! Models that transformers saved quantized; `scripts/fixtures/make_foreign_fixtures.py` writes them, and their losses.

use serde_json::{Value, json};

use crate::workspace::{ADAPTER, Workspace, assert_close, fixture};

/// With the model in `bnb`.
fn workspace_of(case: &str, family: &str) -> Workspace {
    let workspace = Workspace::new();
    workspace.copy_fixture(&format!("prequantized/{case}"), "bnb");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(fixture(family).join(name), workspace.path("bnb").join(name)).unwrap();
    }
    workspace
}

#[test]
fn every_command_uses_the_stored_codes() {
    for (case, family, quant) in [
        ("nf4", "llama", "\"nf4\"\ndouble_quant = true"),
        ("int8", "llama", "\"int8\""),
        ("fp4-skipping", "mistral", "\"fp4\"\ndouble_quant = false"),
        ("gpt2", "families/gpt2", "\"nf4\""),
    ] {
        eprintln!("{case}");
        let workspace = workspace_of(case, family);
        workspace.copy_fixture(&format!("{family}-start"), "start");
        workspace.assert_usable(
            "start",
            "model.name_or_path=bnb",
            workspace.expect_loss("prequantized", case),
        );
        assert!(
            String::from_utf8(workspace.read("run/recipe.toml"))
                .unwrap()
                .contains(&format!("quant = {quant}"))
        );
    }
}

#[test]
fn a_quantized_pooler_and_classifier_are_expanded() {
    let workspace = workspace_of("bert", "families/bert");
    std::fs::copy(fixture("classes.jsonl"), workspace.path("rows.jsonl")).unwrap();
    let got = workspace.eval_loss("--from bnb train.task=classify model.compute_dtype=f32");
    assert_close(got, workspace.expect_loss("prequantized", "bert"), 1e-5);
}

#[test]
fn training_goes_as_on_the_original_quantized_here_and_in_its_memory() {
    for case in ["nf4", "int8"] {
        let (workspace, settings) =
            (workspace_of(case, "llama"), "lora.use_dora=true model.compute_dtype=f32");
        workspace.train(&format!("{settings} model.name_or_path=bnb"));
        workspace.train(&format!("{settings} model.quant={case} train.output_dir=here"));
        workspace.assert_same_run("run", "here");
        let [saved, here] = ["run", "here"].map(|run| {
            workspace.json(&format!("{run}/summary.json"))["peak_bytes_by_device"]["cpu:0"].as_u64()
        });
        assert!(saved.unwrap() <= here.unwrap());
    }
}

#[test]
fn a_checkpoint_knows_the_codes_and_an_embedding_that_stays_on_disk() {
    for (case, family, tensor) in [
        ("int8", "llama", "model.layers.1.mlp.up_proj.SCB"),
        ("fp4-skipping", "mistral", "model.embed_tokens.weight"),
    ] {
        let workspace = workspace_of(case, family);
        workspace.train("model.name_or_path=bnb");
        let sharded = || workspace.json("bnb/model.safetensors.index.json")["weight_map"][tensor].clone();
        let file = if case == "int8" { json!("model.safetensors") } else { sharded() };
        let file = format!("bnb/{}", file.as_str().unwrap());
        let mut bytes = workspace.read(&file);
        let data = 8 + usize::from_le_bytes(bytes[..8].try_into().unwrap());
        let header: Value = serde_json::from_slice(&bytes[8..data]).unwrap();
        bytes[data + header[tensor]["data_offsets"][0].as_u64().unwrap() as usize] ^= 1;
        workspace.write(&file, bytes);
        let message =
            workspace.refuses("train --adapter lora.toml model.name_or_path=bnb --resume train.max_steps=5");
        assert!(message.contains("the base model's weights"), "{message}");
    }
}

#[test]
fn refusals() {
    let workspace = workspace_of("nf4", "llama");
    workspace.train("lora.init_lora_weights=pissa model.quant=nf4 train.output_dir=pissa");
    workspace.train("model.name_or_path=bnb");
    let train = "train --adapter lora.toml train.output_dir=refused model.name_or_path=bnb";
    let refusal = |change: &str, line: &str| format!("$ {change}\n{}", workspace.refuses(line));
    let settings = [
        "model.quant=none",
        "model.double_quant=false",
        "lora.init_lora_weights=pissa",
        "lora.init_lora_weights=loftq",
    ];
    let mut messages = settings.map(|setting| refusal(setting, &format!("{train} {setting}"))).to_vec();
    for line in [
        "merge --from run --output merged --base original",
        "generate --from pissa --prompt Hi model.name_or_path=bnb",
    ] {
        messages.push(refusal(line, line));
    }
    workspace.run("merge --from run --output merged --base original model.name_or_path=llama model.allow_other_base=true");

    let (file, whole) = ("bnb/model.safetensors", workspace.read("bnb/model.safetensors"));
    for [old, new] in [
        ["\"blocksize\": 64", "\"blocksize\": 32"],
        ["[80, 48]", "[80, 40]"],
        ["weight.absmax", "weight.absmix"],
    ] {
        let (mut bytes, at) =
            (whole.clone(), whole.windows(old.len()).position(|part| part == old.as_bytes()).unwrap());
        bytes[at..at + new.len()].copy_from_slice(new.as_bytes());
        workspace.write(file, bytes);
        messages.push(refusal(new, train));
    }
    workspace.write(file, workspace.read("llama/model.safetensors"));
    messages.push(refusal("the original's tensors", train));
    for method in ["gptq", "awq"] {
        workspace.edit_json("bnb/config.json", "quantization_config", json!({ "quant_method": method }));
        messages.push(refusal(method, train));
    }
    assert!(!workspace.path("refused").join(ADAPTER).exists());
    insta::assert_snapshot!(messages.join("\n"));
}
