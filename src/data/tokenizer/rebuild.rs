//! Changes a stored tokenizer as its class in transformers 5 does on loading.
//!
//! Steps are written as `tokenizer.json` writes them.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::processors::roberta::RobertaProcessing;
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{
    AddedToken, AddedVocabulary, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, Result, Tokenizer,
};

use super::class::Class;
use super::declared::SpecialTokens;
use super::sources::Sources;
use crate::model::gguf::patterns;

/// SentencePiece's stand-in for a space.
pub const SPACE: &str = "\u{2581}";
/// transformers heeds `fix_mistral_regex` only for a vocabulary larger than this.
const TEKKEN_MIN_TOKENS: usize = 100_000;

struct Steps {
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
}

/// Returns whether `tokenizer` has changed, so that its file no longer describes it.
pub fn rebuild(
    tokenizer: &mut Tokenizer,
    class: Class,
    specials: &SpecialTokens,
    sources: &Sources,
) -> Result<bool> {
    let config = &sources.config;
    let before = outline(tokenizer);
    let listed = specials.listed(sources, tokenizer);
    if let Some(steps) = steps_of(class, config, tokenizer) {
        tokenizer.with_added_vocabulary(AddedVocabulary::new());
        tokenizer.with_normalizer(parse::<Option<NormalizerWrapper>>(&steps.normalizer)?)?;
        tokenizer.with_pre_tokenizer(Some(parse::<PreTokenizerWrapper>(&steps.pre_tokenizer)?));
        tokenizer.with_decoder(Some(parse::<DecoderWrapper>(&steps.decoder)?));
        reset_model(tokenizer, class, specials);
    }
    specials.add_to(tokenizer, listed)?;
    if class == Class::Qwen2 {
        // This class adds its special tokens once more, which clears their flags.
        tokenizer.add_tokens(specials.all().map(|token| AddedToken::from(&token.content, true)))?;
    }
    if let Some(processor) = post_processor_of(class, specials, tokenizer)? {
        tokenizer.with_post_processor(Some(processor));
    }
    let is_mistral = matches!(sources.model_config["model_type"].as_str(), Some("mistral" | "mistral3"));
    if config["fix_mistral_regex"] == true && is_mistral {
        fix_mistral_regex(tokenizer)?;
    }
    tokenizer.set_encode_special_tokens(config["split_special_tokens"] == true);
    Ok(outline(tokenizer) != before)
}

/// Some steps can be read only from text.
fn parse<T: DeserializeOwned>(step: &Value) -> Result<T> {
    Ok(serde_json::from_str(&step.to_string())?)
}

/// All that `rebuild` may change.
fn outline(tokenizer: &Tokenizer) -> Value {
    json!([
        tokenizer.get_normalizer(),
        tokenizer.get_pre_tokenizer(),
        tokenizer.get_post_processor(),
        tokenizer.get_decoder(),
        model_options(tokenizer.get_model()),
        BTreeMap::from_iter(tokenizer.get_added_tokens_decoder()),
    ])
}

/// Returns `None` for the class that keeps the stored steps.
fn steps_of(class: Class, config: &Value, stored: &Tokenizer) -> Option<Steps> {
    let flag = |name: &str, default: bool| config[name].as_bool().unwrap_or(default);
    let steps = match class {
        Class::Generic => return None,
        Class::Llama | Class::CodeLlama => {
            let adds_space = flag("add_prefix_space", true);
            let is_legacy = class == Class::Llama && flag("legacy", false);
            let scheme = match (adds_space, is_legacy) {
                (false, _) => "never",
                (true, false) => "first",
                (true, true) => "always",
            };
            Steps {
                normalizer: Value::Null,
                pre_tokenizer: metaspace(scheme, false),
                decoder: piece_decoder(adds_space || class == Class::CodeLlama),
            }
        }
        Class::Gemma => Steps {
            normalizer: json!({ "type": "Replace", "pattern": { "String": " " }, "content": SPACE }),
            pre_tokenizer: split(json!({ "String": " " }), "MergedWithPrevious"),
            decoder: piece_decoder(false),
        },
        Class::Qwen2 | Class::Qwen3_5 => {
            let pattern = if class == Class::Qwen2 { patterns::QWEN2 } else { patterns::QWEN3_5 };
            let words = split(json!({ "Regex": pattern }), "Isolated");
            let bytes = byte_level(flag("add_prefix_space", false), false);
            Steps {
                normalizer: json!({ "type": "NFC" }),
                pre_tokenizer: json!({ "type": "Sequence", "pretokenizers": [words, bytes] }),
                decoder: byte_level(true, true),
            }
        }
        Class::Gpt2 | Class::GptNeoX | Class::Roberta => Steps {
            normalizer: if class == Class::GptNeoX { json!({ "type": "NFC" }) } else { Value::Null },
            pre_tokenizer: byte_level(flag("add_prefix_space", false), true),
            decoder: byte_level(true, true),
        },
        Class::XlmRoberta => {
            let pieces = metaspace(if flag("add_prefix_space", true) { "always" } else { "never" }, true);
            let words = json!({ "type": "WhitespaceSplit" });
            Steps {
                normalizer: precompiled_normalizer(stored),
                pre_tokenizer: json!({ "type": "Sequence", "pretokenizers": [words, pieces] }),
                decoder: pieces,
            }
        }
        Class::Bert => Steps {
            normalizer: json!({
                "type": "BertNormalizer",
                "clean_text": true,
                "handle_chinese_chars": flag("tokenize_chinese_chars", true),
                "strip_accents": config["strip_accents"].as_bool(),
                "lowercase": flag("do_lower_case", true),
            }),
            pre_tokenizer: json!({ "type": "BertPreTokenizer" }),
            decoder: json!({ "type": "WordPiece", "prefix": "##", "cleanup": true }),
        },
    };
    Some(steps)
}

fn byte_level(adds_space: bool, uses_regex: bool) -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true, "use_regex": uses_regex })
}

fn metaspace(scheme: &str, splits: bool) -> Value {
    json!({ "type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": splits })
}

fn split(pattern: Value, behavior: &str) -> Value {
    json!({ "type": "Split", "pattern": pattern, "behavior": behavior, "invert": false })
}

fn piece_decoder(strips_first_space: bool) -> Value {
    let mut steps = vec![
        json!({ "type": "Replace", "pattern": { "String": SPACE }, "content": " " }),
        json!({ "type": "ByteFallback" }),
        json!({ "type": "Fuse" }),
    ];
    if strips_first_space {
        steps.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    json!({ "type": "Sequence", "decoders": steps })
}

/// SentencePiece's table of characters among the stored normalizers, or null.
fn precompiled_normalizer(stored: &Tokenizer) -> Value {
    let normalizer = json!(stored.get_normalizer());
    let steps = normalizer["normalizers"].as_array().map_or(std::slice::from_ref(&normalizer), Vec::as_slice);
    steps.iter().find(|step| step["type"] == "Precompiled").cloned().unwrap_or_default()
}

/// The model's settings, without its vocabulary.
fn model_options(model: &ModelWrapper) -> Value {
    match model {
        ModelWrapper::BPE(bpe) => {
            json!([bpe.dropout, bpe.unk_token, bpe.fuse_unk, bpe.byte_fallback, bpe.ignore_merges])
        }
        ModelWrapper::WordPiece(pieces) => json!([pieces.unk_token, pieces.max_input_chars_per_word]),
        _ => Value::Null,
    }
}

fn reset_model(tokenizer: &mut Tokenizer, class: Class, specials: &SpecialTokens) {
    let unknown = specials.text_of("unk_token").map(str::to_owned);
    let model: ModelWrapper = match tokenizer.get_model() {
        ModelWrapper::BPE(stored) => {
            let has_pieces = matches!(class, Class::Llama | Class::CodeLlama | Class::Gemma);
            let unknown = unknown.filter(|_| matches!(class, Class::CodeLlama | Class::Gemma));
            // A copy of a large vocabulary takes time and memory.
            if model_options(tokenizer.get_model()) == json!([null, unknown, has_pieces, has_pieces, false]) {
                return;
            }
            let mut bpe = stored.clone();
            bpe.dropout = None;
            bpe.unk_token = unknown;
            bpe.fuse_unk = has_pieces;
            bpe.byte_fallback = has_pieces;
            bpe.ignore_merges = false;
            bpe.into()
        }
        ModelWrapper::WordPiece(stored) => {
            let mut pieces = stored.clone();
            pieces.unk_token = unknown.unwrap_or(pieces.unk_token);
            pieces.max_input_chars_per_word = 100;
            pieces.into()
        }
        _ => return,
    };
    tokenizer.with_model(model);
}

/// What the class puts around a text. Returns `None` if it keeps what is stored, whatever `add_bos_token` says.
fn post_processor_of(
    class: Class,
    specials: &SpecialTokens,
    tokenizer: &Tokenizer,
) -> Result<Option<PostProcessorWrapper>> {
    let special = |name: &str| {
        let text = specials.text_of(name).ok_or_else(|| format!("its class needs a `{name}`"))?;
        let id = tokenizer.token_to_id(text).ok_or_else(|| format!("it lacks the token {text}"))?;
        Result::Ok((text.to_owned(), id))
    };
    let (single, pair, tokens) = match class {
        Class::Roberta => {
            let processor = RobertaProcessing::new(special("sep_token")?, special("cls_token")?);
            return Ok(Some(processor.add_prefix_space(false).into()));
        }
        Class::Bert => {
            let tokens = vec![special("cls_token")?, special("sep_token")?];
            let cls = &tokens[0].0;
            let sep = &tokens[1].0;
            (format!("{cls} $A {sep}"), format!("{cls} $A {sep} $B:1 {sep}:1"), tokens)
        }
        Class::XlmRoberta => {
            let tokens = vec![special("bos_token")?, special("eos_token")?];
            let bos = &tokens[0].0;
            let eos = &tokens[1].0;
            (format!("{bos} $A {eos}"), format!("{bos} $A {eos} {eos} $B {eos}"), tokens)
        }
        Class::CodeLlama => {
            let tokens = vec![special("bos_token")?];
            let bos = &tokens[0].0;
            (format!("{bos} $A"), format!("{bos} $A {bos}:1 $B:1"), tokens)
        }
        Class::GptNeoX => ("$A".to_owned(), "$A $B:1".to_owned(), Vec::new()),
        _ => return Ok(None),
    };
    let processor =
        TemplateProcessing::builder().try_single(single)?.try_pair(pair)?.special_tokens(tokens).build()?;
    Ok(Some(processor.into()))
}

/// Some of Mistral's files split words by another pattern than the model was trained with.
fn fix_mistral_regex(tokenizer: &mut Tokenizer) -> Result<()> {
    let mut pre_tokenizer = json!(tokenizer.get_pre_tokenizer());
    if tokenizer.get_vocab_size(true) > TEKKEN_MIN_TOKENS
        && let Some(first) = pre_tokenizer.pointer_mut("/pretokenizers/0")
    {
        *first = split(json!({ "Regex": patterns::TEKKEN }), "Isolated");
        tokenizer.with_pre_tokenizer(Some(parse::<PreTokenizerWrapper>(&pre_tokenizer)?));
    }
    Ok(())
}
