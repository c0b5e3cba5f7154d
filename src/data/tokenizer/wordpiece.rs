//! BERT's tokenizer, built as transformers builds it from a `vocab.txt` and the settings beside it.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::{AddedToken, Tokenizer, decoders};

use crate::error::{Error, Result};
use crate::files::damaged;

/// Other classes keep a `vocab.txt` too, and split text in other ways.
const CLASSES: [&str; 4] =
    ["BertTokenizer", "DistilBertTokenizer", "LayoutLMTokenizer", "LayoutLMv2Tokenizer"];
const SPECIALS: [(&str, &str); 5] = [
    ("unk_token", "[UNK]"),
    ("cls_token", "[CLS]"),
    ("sep_token", "[SEP]"),
    ("pad_token", "[PAD]"),
    ("mask_token", "[MASK]"),
];

/// `config` is `tokenizer_config.json`, and `added` is `added_tokens.json`.
pub fn build(path: &Path, config: &Value, specials: &Map<String, Value>, added: &Value) -> Result<Tokenizer> {
    let class = config["tokenizer_class"].as_str().unwrap_or(CLASSES[0]);
    if !CLASSES.contains(&class.trim_end_matches("Fast")) || config["do_basic_tokenize"] == false {
        let cause = format!("{}: this {class} does not split text as BERT's does", path.display());
        return Err(Error::input(cause, "use a model that has a tokenizer.json"));
    }
    let broken = |cause| damaged(path, cause);
    let names = SPECIALS.map(|(key, usual)| specials.get(key).and_then(Value::as_str).unwrap_or(usual));
    let model = WordPiece::from_file(&path.to_string_lossy()).unk_token(names[0].to_owned()).build();
    let mut tokenizer = Tokenizer::new(model.map_err(broken)?);
    let [unknown, cls, sep] = [0, 1, 2].map(|at| {
        let missing = || damaged(path, format!("it lacks the token {}", names[at]));
        tokenizer.token_to_id(names[at]).map(|id| (names[at].to_owned(), id)).ok_or_else(missing)
    });
    unknown?;
    let flag = |key: &str| config[key].as_bool();
    let normalizer = BertNormalizer::new(
        true,
        flag("tokenize_chinese_chars").unwrap_or(true),
        flag("strip_accents"),
        flag("do_lower_case").unwrap_or(true),
    );
    tokenizer.with_normalizer(Some(normalizer)).map_err(broken)?;
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer));
    tokenizer.with_post_processor(Some(BertProcessing::new(sep?, cls?)));
    tokenizer.with_decoder(Some(decoders::wordpiece::WordPiece::default()));
    for (id, token) in added_tokens(config, added) {
        let content = token.content.clone();
        tokenizer.add_tokens([token]).map_err(broken)?;
        if tokenizer.token_to_id(&content).map(u64::from) != Some(id) {
            return Err(damaged(path, format!("the added token {content} cannot have the id {id}")));
        }
    }
    let known = names.into_iter().filter(|name| tokenizer.token_to_id(name).is_some());
    let known: Vec<_> = known.map(|name| AddedToken::from(name, true)).collect();
    tokenizer.add_special_tokens(known).map_err(broken)?;
    Ok(tokenizer)
}

/// Finds the added tokens, by their ids. Newer versions of transformers list them in the config.
fn added_tokens(config: &Value, added: &Value) -> BTreeMap<u64, AddedToken> {
    let is_special = |content: &str| {
        config["additional_special_tokens"].as_array().is_some_and(|all| all.iter().any(|one| one == content))
    };
    let older = added.as_object().into_iter().flatten();
    let older = older
        .filter_map(|(content, id)| Some((id.as_u64()?, AddedToken::from(content, is_special(content)))));
    let newer = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let newer =
        newer.filter_map(|(id, token)| Some((id.parse().ok()?, serde_json::from_value(token.clone()).ok()?)));
    older.chain(newer).collect()
}
