//! A GGUF file as the base model. llama.cpp's own tools have made the fixture, in Q4_K_M and in two parts.

use std::fs;

use candle_core::Tensor;
use serde_json::{Value, json};

use crate::gguf::tensor;
use crate::server::{COMMIT, Hub, Request, refusal};
use crate::workspace::{ADAPTER, Workspace, assert_close, fixture, succeeds};

const PARTS: [&str; 2] = ["llama-00001-of-00002.gguf", "llama-00002-of-00002.gguf"];
const BASE: &str = "model.name_or_path=gguf/llama-00001-of-00002.gguf";

fn with_file() -> Workspace {
    let workspace = Workspace::new();
    workspace.copy_fixture("gguf", "gguf");
    workspace
}

#[test]
fn the_loss_is_that_of_transformers_on_the_same_file() {
    let workspace = with_file();
    let expected: Value = serde_json::from_slice(&fs::read(fixture("expected/gguf.json")).unwrap()).unwrap();
    let rows =
        expected["texts"].as_array().unwrap().iter().map(|text| format!("{}\n", json!({ "text": text })));
    workspace.write("rows.jsonl", String::from_iter(rows));
    // A config beside the file is another model's.
    fs::copy(fixture("mistral/config.json"), workspace.path("gguf/config.json")).unwrap();
    let by_name = format!("model.name_or_path=gguf model.gguf_file={}", PARTS[1]);
    for base in [BASE, &by_name] {
        let loss = workspace.eval_loss(&format!("{base} model.compute_dtype=f32"));
        assert_close(loss, expected["loss"].as_f64().unwrap(), 1e-5);
    }
}

#[test]
fn the_tokenizer_and_the_chat_template_are_those_of_the_file() {
    let workspace = with_file();
    let preview = |base: &str| workspace.run(&format!("preview --adapter lora.toml --json --rows 20 {base}"));
    assert_eq!(preview(BASE), preview("model.name_or_path=llama"));
}

#[test]
fn a_run_resumes_merges_and_exports_for_its_file() {
    let workspace = with_file();
    workspace.train(&format!("{BASE} train.save_steps=2"));
    assert!(workspace.eval_loss("--from run") < workspace.eval_loss(BASE));
    let trained = workspace.read(&format!("run/{ADAPTER}"));
    fs::remove_dir_all(workspace.path("run/checkpoint-4")).unwrap();
    workspace.train(&format!("{BASE} train.save_steps=2 --resume"));
    assert!(workspace.read(&format!("run/{ADAPTER}")) == trained);

    for output in ["merged", "merged.gguf"] {
        workspace.run(&format!("merge --from run --output {output} --dtype f32"));
        let merged = workspace
            .eval_loss(&format!("model.name_or_path={output} model.quant=none model.compute_dtype=f32"));
        assert_close(merged, workspace.eval_loss("--from run model.compute_dtype=f32"), 1e-5);
    }
    let answer = |from: &str| workspace.run(&format!("generate --from {from} --prompt a --max-new-tokens 8"));
    assert_eq!(answer("merged.gguf"), answer("merged"));
    workspace.run("export --from run --output adapter.gguf --format gguf");
    assert!(workspace.text("adapter.Modelfile").contains(&format!("FROM \"./{}\"\nADAPTER", PARTS[0])));
    assert!(workspace.text("run/README.md").contains(&format!("llama-server -m {} --lora", PARTS[0])));
    let other = workspace.refuses("generate --from run --prompt a model.name_or_path=merged.gguf");
    assert!(other.contains("is not the model that the adapter"), "{other}");
}

#[test]
fn the_adapter_of_a_joined_tensor_adds_to_it_what_a_merge_does() {
    let workspace = with_file();
    let targets = r#"lora.target_modules=["q_proj","v_proj"] lora.lora_alpha=6 lora.rank_pattern={v_proj=2}"#;
    workspace.train(&format!("{BASE} {targets}"));
    workspace.train(&format!("{BASE} train.max_steps=1 train.warmup_steps=1 train.output_dir=untrained"));
    let [merged, bare] = ["run", "untrained"].map(|run| {
        let file = format!("{run}.gguf");
        workspace.run(&format!("merge --from {run} --output {file} --dtype f32"));
        let parts =
            ["q", "k", "v"].map(|part| tensor(&workspace, &file, &format!("blk.0.attn_{part}.weight")));
        Tensor::cat(&parts, 0).unwrap()
    });
    workspace.run("export --from run --output adapter.gguf --format gguf");
    let [a, b] = ["a", "b"]
        .map(|side| tensor(&workspace, "adapter.gguf", &format!("blk.0.attn_qkv.weight.lora_{side}")));
    // The rank is 6 as well, so llama.cpp's scale is 1.
    assert_eq!(a.dims(), [6, 32]);
    let largest =
        |values: Tensor| f64::from(values.abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap());
    let added = (merged - bare).unwrap();
    assert!(largest(added.clone()) > 1e-3);
    assert_close(largest((b.matmul(&a).unwrap() - added).unwrap()), 0.0, 1e-6);
}

#[test]
fn every_part_of_a_file_on_the_hub_is_downloaded_and_nothing_else() {
    let serve = |request: &Request| match fs::read(fixture("gguf").join(request.name())) {
        Ok(file) => request.file(&file),
        Err(_) => refusal(404, "EntryNotFound"),
    };
    let workspace = Workspace::new();
    let hub = Hub::start(serve);
    let base = format!("model.name_or_path=owner/model model.gguf_file=q4/{}", PARTS[0]);
    succeeds(&mut hub.train(&workspace, &base));
    assert!(hub.requests.lock().unwrap().iter().all(|request| request.path.contains("/q4/llama-0000")));
    assert_eq!(workspace.json("run/adapter_config.json")["revision"], COMMIT);

    // The adapter finds its base without the recipe, as it must once it is published.
    let loss = workspace.eval_loss("--from run");
    fs::remove_file(workspace.path("run/recipe.toml")).unwrap();
    workspace.write("lora.toml", "[data]\ntrain = \"rows.jsonl\"\n");
    assert_eq!(workspace.eval_loss("--from run"), loss);

    let unnamed = workspace.fails(2, &mut hub.train(&workspace, "model.name_or_path=owner/model"));
    assert!(unnamed.contains("`model.gguf_file`"), "{unnamed}");
}

#[test]
fn a_file_that_cannot_be_used_is_refused_with_the_cause() {
    let workspace = with_file();
    let refuses = |more: &str, want: &str| {
        let said = workspace.refuses(&format!("train --adapter lora.toml {more}"));
        assert!(said.contains(want), "{want}: {said}");
    };
    refuses(&format!("{BASE} model.quant=nf4"), "used as they are stored");
    refuses(&format!("{BASE} model.gguf_file=a.gguf"), "remove `model.gguf_file`");
    refuses("model.name_or_path=owner/a.gguf", "there is no file owner/a.gguf");
    refuses("model.name_or_path=llama/model.safetensors", "not a GGUF file");
    fs::copy(fixture("gguf").join(PARTS[0]), workspace.path("renamed.gguf")).unwrap();
    refuses("model.name_or_path=renamed.gguf", "is part 1 of 2");

    let last = format!("gguf/{}", PARTS[1]);
    let whole = workspace.read(&last);
    workspace.write(&last, &whole[..whole.len() - 100]);
    refuses(BASE, "is cut short");
    // A matrix's type follows its name, its number of axes, and their two lengths.
    let name = b"blk.1.ffn_up.weight";
    let at = whole.windows(name.len()).position(|bytes| bytes == name).unwrap() + name.len() + 4 + 16;
    workspace.write(&last, [&whole[..at], &[16], &whole[at + 1..]].concat());
    refuses(BASE, "`blk.1.ffn_up.weight` is stored in IQ2_XXS");
    workspace.write(&last, [&whole[..whole.len() - 64], &[0xff; 64]].concat());
    refuses(BASE, "a NaN or an infinity");
    fs::remove_file(workspace.path(&last)).unwrap();
    refuses(BASE, &format!("has no {}", PARTS[1]));
}
