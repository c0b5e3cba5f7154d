//! Training on a file is tested in `tests/cli/gguf_base.rs`, and against llama.cpp by `scripts/check_gguf.py`.

use serde_json::{Value, json};

use super::{GgufTensors, config, tokenizer};
use crate::error::Result;
use crate::files::gguf::{GgufFile, part_names};
use crate::fuzz::fuzz;
use crate::model::Architecture;
use crate::testing::fixture;

fn llama() -> GgufFile {
    let parts = part_names("gguf/llama-00001-of-00002.gguf");
    GgufFile::open(&Vec::from_iter(parts.iter().map(|name| fixture(name)))).unwrap()
}

fn open(file: GgufFile) -> Result<Architecture> {
    let model = Architecture::parse(&config::of(&file)?, file.path())?;
    tokenizer::of(&file)?;
    GgufTensors::new(file, &model).map(|_| model)
}

#[test]
fn a_key_that_cannot_be_followed_is_named() {
    let cases = [
        ("general.architecture", json!("mamba"), "the architecture `mamba` is not supported"),
        ("general.type", json!("adapter"), "holds no language model"),
        ("llama.block_count", json!(1), "has the tensor `blk.1."),
        ("llama.block_count", json!(3), "the tensor `blk.2.attn_norm.weight` is missing"),
        ("llama.feed_forward_length", json!(128), "has the shape [32, 256], and its keys describe [32, 128]"),
        ("llama.attention.causal", json!(false), "`llama.attention.causal` = false is not supported"),
        ("llama.rope.scaling.attn_factor", json!(2.0), "`llama.rope.scaling.attn_factor` = 2.0"),
        ("llama.embedding_length", json!("wide"), "`llama.embedding_length` is wrong"),
        ("tokenizer.ggml.pre", json!("bloom"), "`tokenizer.ggml.pre` = \"bloom\" is not supported"),
        ("tokenizer.ggml.merges", json!(["a </s>"]), "does not join two tokens into a third"),
        ("tokenizer.ggml.model", json!("t5"), "`tokenizer.ggml.model` = \"t5\" is not supported"),
    ];
    for (key, value, want) in cases {
        let mut file = llama();
        file.keys.insert(key.to_owned(), value);
        let error = open(file).unwrap_err();
        assert!(error.is_bad_input() && error.cause().contains(want), "{key}: {}", error.cause());
    }
}

#[test]
fn fuzzed_keys_are_refused_or_describe_the_files_tensors() {
    let sizes = json!({
        "block_count": 2, "context_length": 256, "embedding_length": 32, "feed_forward_length": [256, 256],
        "attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 8,
        "attention.key_length_swa": 8, "attention.layer_norm_rms_epsilon": 1e-5, "attention.sliding_window": 4,
        "attention.shared_kv_layers": 0, "attention.temperature_scale": 0.1, "embedding_length_per_layer_input": 0,
        "expert_count": 0, "expert_used_count": 2, "nextn_predict_layers": 0, "rope.dimension_count": 8,
        "rope.freq_base": 100, "rope.scaling.type": "yarn", "rope.scaling.factor": 4, "shortconv.l_cache": 3,
        "ssm.conv_kernel": 4, "ssm.state_size": 8, "ssm.inner_size": 16, "ssm.group_count": 1, "ssm.time_step_rank": 2,
    });
    let seeds = ["llama", "gemma3", "gemma4", "lfm2", "mistral3", "qwen35", "gpt-oss"].map(|name| {
        let mut own = sizes.clone();
        own["attention.sliding_window_pattern"] =
            if name == "gemma4" { json!([true, false]) } else { json!(2) };
        json!([name, own]).to_string()
    });
    fuzz(&seeds.each_ref().map(|seed| seed.as_bytes()), |text| {
        let Ok((name, keys)) = serde_json::from_slice::<(String, serde_json::Map<String, Value>)>(text)
        else {
            return;
        };
        let mut file = llama();
        file.keys.extend(keys.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)));
        file.keys["general.architecture"] = name.into();
        match open(file) {
            Ok(model) => assert_eq!([model.blocks(), model.hidden], [2, 32]),
            Err(error) => assert!(error.is_bad_input(), "{}", error.cause()),
        }
    });
}

#[test]
fn fuzzed_tokenizers_are_refused_or_encode() {
    let seeds = ["gpt2", "llama", "gemma4"].map(|model| {
        json!({
            "model": model, "pre": "qwen2", "tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "<0x63>", "[PAD8]"],
            "token_type": [2, 3, 3, 1, 1, 1, 1, 6, 5], "scores": [0, 0, 0, -1, -2, -0.5, -3, 0, 0], "merges": ["a b"],
            "bos_token_id": 1, "eos_token_id": 2, "eos_token_ids": [2], "add_bos_token": true,
        })
        .to_string()
    });
    fuzz(&seeds.each_ref().map(|seed| seed.as_bytes()), |text| {
        let Ok(keys) = serde_json::from_slice::<serde_json::Map<String, Value>>(text) else { return };
        let mut file = llama();
        file.keys = keys.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect();
        match tokenizer::of(&file) {
            Ok(files) => {
                let tokenizer = tokenizers::Tokenizer::from_bytes(files.definition.to_string()).unwrap();
                tokenizer.encode("ab c</s>", true).unwrap();
            }
            Err(error) => assert!(error.is_bad_input(), "{}", error.cause()),
        }
    });
}
