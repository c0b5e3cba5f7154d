//! Training's tokens are transformers' tokens, in each folder that a run leaves. `scripts/check_tokenizers.py` loads
//! those folders in transformers and llama.cpp.

use std::fs::{self, File};

use candle_core::quantized::gguf_file::Content;
use serde_json::{Value, json};

use crate::formats::rewrite;
use crate::server::{Hub, bare, refusal};
use crate::workspace::{ADAPTER, Workspace, fixture, succeeds};

/// A workspace whose model `base` has the tokenizer of one of the fixture's cases, and whose one row is its chat.
fn with_case(name: &str) -> (Workspace, Value) {
    let expected: Value =
        serde_json::from_slice(&fs::read(fixture("expected/tokenizers.json")).unwrap()).unwrap();
    let case = &expected["cases"][name];
    let workspace = Workspace::new();
    workspace.copy_fixture(case["model"].as_str().unwrap(), "base");
    workspace.write("base/tokenizer.json", expected["kinds"][case["kind"].as_str().unwrap()].to_string());
    workspace.write("base/chat_template.jinja", expected["template"].as_str().unwrap());
    for (file, contents) in case["files"].as_object().unwrap() {
        workspace.write(&format!("base/{file}"), contents.to_string());
    }
    workspace.write("rows.jsonl", json!({ "messages": expected["chat"] }).to_string());
    workspace.write("lora.toml", workspace.text("lora.toml").replace("\"llama\"", "\"base\""));
    (workspace, case.clone())
}

/// The ids through the last one that is trained.
fn trained_ids(workspace: &Workspace, more: &str) -> Vec<Value> {
    let printed = workspace.run(&format!("preview --adapter lora.toml --json {more}"));
    let row: Value = serde_json::from_str(&printed).unwrap();
    let last = row["labels"].as_array().unwrap().iter().rposition(|label| *label != -100).unwrap();
    row["input_ids"].as_array().unwrap()[..=last].to_vec()
}

/// transformers' ids for the chat, through its last `</s>`.
fn wanted_ids(case: &Value) -> &[Value] {
    let ids = case["chat_ids"].as_array().unwrap();
    &ids[..=ids.iter().rposition(|id| *id == 1).unwrap()]
}

#[test]
fn a_run_its_folder_and_its_merge_have_the_ids_of_transformers() {
    for name in ["only-in-the-config", "tinyllama", "phi3"] {
        let (workspace, case) = with_case(name);
        workspace.train("train.max_steps=1");
        workspace.run("merge --from run --output merged --no-verify");
        for source in ["", "lora.init_from=run", "model.name_or_path=merged"] {
            assert_eq!(trained_ids(&workspace, source), wanted_ids(&case), "{name} {source}");
        }
    }
}

#[test]
fn an_adapter_that_was_trained_with_tokenizer_json_as_it_is_keeps_those_ids() {
    let (workspace, as_it_is) = with_case("llama-without-class");
    workspace.train("train.max_steps=1");
    let loss = workspace.eval_loss("--from run");
    // Release 0.1.0 copied the class without applying it.
    for folder in ["base", "run"] {
        workspace.edit_json(
            &format!("{folder}/tokenizer_config.json"),
            "tokenizer_class",
            "LlamaTokenizer".into(),
        );
    }
    assert_ne!(trained_ids(&workspace, ""), wanted_ids(&as_it_is));

    assert_eq!(workspace.eval_loss("--from run"), loss);
    workspace.run("merge --from run --output merged --no-verify");
    for source in ["lora.init_from=run", "model.name_or_path=merged"] {
        assert_eq!(trained_ids(&workspace, source), wanted_ids(&as_it_is), "{source}");
    }
}

#[test]
fn a_merge_has_what_the_converter_of_llama_cpp_reads() {
    let (workspace, _) = with_case("phi3");
    workspace.write("base/tokenizer.model", "pieces");
    workspace.edit_json("base/tokenizer_config.json", "chat_template", "replaced by the file".into());
    workspace.train("train.max_steps=1");
    workspace.run("merge --from run --output merged --no-verify");
    assert_eq!(workspace.text("merged/tokenizer.model"), "pieces");
    let config = workspace.json("merged/tokenizer_config.json");
    assert_eq!(config["tokenizer_class"], "LlamaTokenizer");
    assert_eq!(
        config["added_tokens_decoder"],
        workspace.json("base/tokenizer_config.json")["added_tokens_decoder"]
    );
    assert_eq!(config.get("chat_template"), None);
    // With no config.json to overrule it, `LlamaTokenizer` would give other ids.
    assert_eq!(workspace.json("run/tokenizer_config.json")["tokenizer_class"], "PreTrainedTokenizerFast");
}

#[test]
fn named_templates_are_kept_in_the_run_and_its_merge() {
    let (workspace, _) = with_case("smollm");
    workspace.write("base/additional_chat_templates/tool_use.jinja", "for tools");
    workspace.write("base/additional_chat_templates/rag.jinja", "for documents");
    workspace.train("train.max_steps=1");
    workspace.run("merge --from run --output merged --no-verify");
    let want = json!([
        { "name": "default", "template": workspace.text("base/chat_template.jinja") },
        { "name": "rag", "template": "for documents" },
        { "name": "tool_use", "template": "for tools" },
    ]);
    for folder in ["run", "merged"] {
        assert_eq!(workspace.json(&format!("{folder}/tokenizer_config.json"))["chat_template"], want);
        // transformers would read this file alone.
        assert!(!workspace.path(&format!("{folder}/chat_template.jinja")).exists());
    }
}

#[test]
fn rare_files_are_downloaded_and_a_lost_one_is_never_taken_as_absent() {
    let rare = ["added_tokens.json", "tool_use.jinja"];
    let (model, case) = with_case("older-files");
    model.write("base/additional_chat_templates/tool_use.jinja", "for tools");
    let serve = |lost: &'static str| {
        let files = model.tree("base");
        Hub::start(move |request| match files.get(request.path.splitn(6, '/').last().unwrap()) {
            _ if request.name() == lost => bare("400 Bad"),
            Some(contents) => request.file(contents),
            None => refusal(404, "EntryNotFound"),
        })
    };
    for lost in rare {
        let (workspace, _) = with_case("older-files");
        let preview = "preview --adapter lora.toml model.name_or_path=owner/model";
        let message = workspace.fails(1, &mut serve(lost).command(&workspace, preview));
        assert!(message.contains(lost), "{message}");
        assert!(workspace.refuses(preview).contains("HF_HUB_OFFLINE"));

        succeeds(&mut serve("").train(&workspace, "model.name_or_path=owner/model train.max_steps=1"));
        assert_eq!(workspace.json("run/tokenizer_config.json")["chat_template"][1]["template"], "for tools");
        let ids = trained_ids(&workspace, "model.name_or_path=owner/model");
        assert!(ids.len() > 20 && case["chat_ids"].as_array().unwrap().starts_with(&ids), "{ids:?}");
    }
}

#[test]
fn a_gguf_has_the_tokens_of_the_config_the_steps_of_the_class_and_every_stop_token() {
    let (workspace, _) = with_case("only-in-the-config");
    workspace.write("base/generation_config.json", r#"{"eos_token_id": [1, 10, 11, 12]}"#);
    workspace.train("train.max_steps=1");
    workspace.run("merge --from run --output a.gguf --no-verify");
    let Content { metadata, .. } = Content::read(&mut File::open(workspace.path("a.gguf")).unwrap()).unwrap();
    let key = |name: &str| &metadata[&format!("tokenizer.ggml.{name}")];
    assert_eq!(key("pre").to_string().unwrap(), "qwen2");
    let tokens = key("tokens").to_vec().unwrap();
    let think = tokens.iter().position(|token| token.to_string().unwrap() == "<think>").unwrap();
    let listed = &workspace.json("base/tokenizer_config.json")["added_tokens_decoder"];
    assert_eq!(listed[think.to_string()]["content"], "<think>");
    let ends =
        ["eos", "eot", "eom", "fim_pad"].map(|name| key(&format!("{name}_token_id")).to_u32().unwrap());
    assert_eq!(ends, [1, 10, 11, 12]);
}

#[test]
fn a_gguf_whose_prompts_would_have_other_tokens_is_refused() {
    let (workspace, _) = with_case("smollm");
    let stripping = json!({ "1": { "content": "</s>", "rstrip": true, "special": true } });
    workspace.edit_json("base/tokenizer_config.json", "added_tokens_decoder", stripping);
    workspace.train("train.max_steps=1");
    let message = workspace.refuses("merge --from run --output a.gguf");
    assert!(message.contains("white space") && message.contains("`</s>`"), "{message}");
}

#[test]
fn a_run_that_the_release_began_resumes_with_the_ids_that_it_had() {
    let (workspace, as_it_is) = with_case("llama-without-class");
    workspace.train("train.save_steps=2 train.output_dir=unbroken");
    // Release 0.1.0 did not apply the class, and its recipes have no `hold_out_by`.
    workspace.edit_json("base/tokenizer_config.json", "tokenizer_class", "LlamaTokenizer".into());
    assert_ne!(trained_ids(&workspace, ""), wanted_ids(&as_it_is));
    assert_eq!(trained_ids(&workspace, "data.raw_tokenizer=true"), wanted_ids(&as_it_is));
    workspace.copy_folder("unbroken/checkpoint-2", "run/checkpoint-2");
    rewrite(&workspace, "run/checkpoint-2", "recipe.toml", |text| {
        text.replace("hold_out_by = \"prompt\"\n", "")
    });
    fs::remove_file(workspace.path("run/checkpoint-2/peft-files.json")).unwrap();

    workspace.train("--resume train.save_steps=2");
    assert!(workspace.read(&format!("run/{ADAPTER}")) == workspace.read(&format!("unbroken/{ADAPTER}")));
    workspace.train("--resume train.save_steps=2 train.max_steps=6");
}
