//! Tiny tokenizers under the settings that models come with, against transformers' `AutoTokenizer`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::Tokenizer;
use crate::hub::ModelFiles;
use crate::testing::{Expected, fixture};

fn located(folder: &Path) -> ModelFiles {
    ModelFiles::locate(folder.to_str().unwrap(), "main").unwrap()
}

fn load(base: &TempDir) -> Tokenizer {
    Tokenizer::load(&located(base.path()), &Default::default()).unwrap()
}

fn base_of(expected: &Value, case: &Value) -> TempDir {
    let base = tempfile::tempdir().unwrap();
    let config = fixture(case["model"].as_str().unwrap()).join("config.json");
    fs::copy(config, base.path().join("config.json")).unwrap();
    let definition = &expected["kinds"][case["kind"].as_str().unwrap()];
    fs::write(base.path().join("tokenizer.json"), definition.to_string()).unwrap();
    for (name, contents) in case["files"].as_object().unwrap() {
        fs::write(base.path().join(name), contents.to_string()).unwrap();
    }
    base
}

fn ids(expected: &Value, tokenizer: &tokenizers::Tokenizer) -> Vec<Vec<u32>> {
    let texts = expected["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap());
    texts.map(|text| tokenizer.encode(text, true).unwrap().get_ids().to_vec()).collect()
}

fn assert_agrees(expected: &Value, name: &str, tokenizer: &Tokenizer) {
    let case = &expected["cases"][name];
    let ids = ids(expected, tokenizer.definition());
    assert_eq!(json!(ids), case["ids"], "{name}");
    let decoded: Vec<_> = ids.iter().map(|ids| tokenizer.decode(ids).unwrap()).collect();
    assert_eq!(json!(decoded), case["decoded"], "{name}");
    for (variable, text) in case["variables"].as_object().unwrap() {
        assert_eq!(tokenizer.named_tokens.get(variable), Some(text), "{name}");
    }
    // `eos_token` may also come from `config.json`.
    for variable in tokenizer.named_tokens.keys().filter(|variable| *variable != "eos_token") {
        assert!(case["variables"][variable].is_string(), "{name}: {variable}");
    }
}

#[test]
fn every_class_gives_the_ids_texts_and_variables_of_transformers() {
    let expected = Expected::json("tokenizers");
    for (name, case) in expected["cases"].as_object().unwrap() {
        assert_agrees(&expected, name, &load(&base_of(&expected, case)));
    }
}

#[test]
fn saved_files_give_the_same_ids_with_or_without_a_config_and_from_tokenizer_json_alone() {
    let expected = Expected::json("tokenizers");
    for (name, case) in expected["cases"].as_object().unwrap() {
        let base = base_of(&expected, case);
        let tokenizer = load(&base);

        let adapter = tempfile::tempdir().unwrap();
        for (file, contents) in tokenizer.files(false).unwrap() {
            fs::write(adapter.path().join(file), contents).unwrap();
        }
        let reloaded = load(&adapter);
        assert_agrees(&expected, name, &reloaded);
        assert!(!reloaded.is_changed, "{name}");

        let merged = tempfile::tempdir().unwrap();
        fs::copy(base.path().join("config.json"), merged.path().join("config.json")).unwrap();
        tokenizer.save(merged.path(), false).unwrap();
        assert_agrees(&expected, name, &load(&merged));

        // `tokenizer.json` has no place for this setting.
        if case["files"]["tokenizer_config.json"]["split_special_tokens"].is_null() {
            let alone = tokenizers::Tokenizer::from_file(adapter.path().join("tokenizer.json")).unwrap();
            assert_eq!(json!(ids(&expected, &alone)), case["ids"], "{name}");
        }
    }
}

#[test]
fn a_class_that_would_lose_text_with_this_vocabulary_is_not_applied() {
    let expected = Expected::json("tokenizers");
    let mut case = expected["cases"]["llama-without-class"].clone();
    case["files"]["tokenizer_config.json"]["tokenizer_class"] = "GPT2Tokenizer".into();
    assert_agrees(&expected, "llama-without-class", &load(&base_of(&expected, &case)));
}

#[test]
fn a_fingerprint_of_the_file_as_it_is_still_matches() {
    let expected = Expected::json("tokenizers");
    let [as_it_is, rebuilt] = ["llama-without-class", "llama-no-prefix"]
        .map(|name| load(&base_of(&expected, &expected["cases"][name])));
    let count = as_it_is.token_count();
    let stored = as_it_is.fingerprint(count).unwrap();
    assert_ne!(rebuilt.fingerprint(count).unwrap(), stored);
    assert!(rebuilt.has_fingerprint(count, |found| found == stored).unwrap());
    let other = load(&base_of(&expected, &expected["cases"]["smollm"]));
    assert!(!other.has_fingerprint(count, |found| found == stored).unwrap());
}

#[test]
fn a_chat_with_tools_gets_the_template_named_for_them() {
    let expected = Expected::json("tokenizers");
    let base = base_of(&expected, &expected["cases"]["smollm"]);
    let picked = || {
        let tokenizer = load(&base);
        [false, true].map(|has_tools| match tokenizer.chat_template_for(has_tools) {
            Ok(template) => template.source.clone(),
            Err(error) => error.to_string(),
        })
    };
    let write = |name: &str, contents: &str| fs::write(base.path().join(name), contents).unwrap();
    let list = |names: &[&str]| {
        let templates: Vec<_> = names.iter().map(|name| json!({ "name": name, "template": name })).collect();
        write("tokenizer_config.json", &json!({ "chat_template": templates }).to_string());
    };

    list(&["tool_use", "rag"]);
    let [without_tools, with_tools] = picked();
    assert!(without_tools.contains("is named `default`: it has `rag`"), "{without_tools}");
    assert_eq!(with_tools, "tool_use");
    list(&["default", "rag"]);
    assert_eq!(picked(), ["default", "default"]);
    list(&["default", "tool_use"]);
    assert_eq!(picked(), ["default", "tool_use"]);
    write("chat_template.jinja", "file");
    assert_eq!(picked(), ["file", "file"]);

    let before = load(&base).identity().unwrap();
    fs::create_dir(base.path().join("additional_chat_templates")).unwrap();
    write("additional_chat_templates/tool_use.jinja", "file for tools");
    assert_eq!(picked(), ["file", "file for tools"]);
    assert_ne!(load(&base).identity().unwrap(), before);
}
