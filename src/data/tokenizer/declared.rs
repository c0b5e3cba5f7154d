//! The special and added tokens that a model declares outside `tokenizer.json`, read as transformers reads them.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Map, Value};
use tokenizers::{AddedToken, Tokenizer};

use super::class::Class;
use super::sources::Sources;

/// New tokens get their ids in this order, and before those with other names.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub struct SpecialTokens {
    /// Those that a chat template can read, such as `bos_token` or `image_token`.
    named: Vec<(String, AddedToken)>,
    unnamed: Vec<AddedToken>,
}

/// A token is stored as its text, or as an object with `content` and flags.
fn token(stored: &Value, is_special: bool) -> Option<AddedToken> {
    let content = stored.as_str().or(stored["content"].as_str())?;
    let flag = |name: &str| stored[name].as_bool();
    let special = is_special || flag("special") == Some(true);
    Some(AddedToken {
        content: content.to_owned(),
        single_word: flag("single_word").unwrap_or(false),
        lstrip: flag("lstrip").unwrap_or(false),
        rstrip: flag("rstrip").unwrap_or(false),
        normalized: flag("normalized").unwrap_or(!special),
        special,
    })
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

impl SpecialTokens {
    /// `special_map` counts only beside a `config` of the older kind, which does not list the added tokens.
    pub fn read(class: Class, config: &Value, special_map: &Value) -> Self {
        let special_map = if config["added_tokens_decoder"].is_object() { &Value::Null } else { special_map };
        // A null stays in, because it cancels the class's default.
        let mut stored = Map::from_iter(STANDARD_NAMES.map(|name| (name.to_owned(), Value::Null)));
        for (name, text) in class.default_tokens() {
            stored.insert((*name).to_owned(), (*text).into());
        }
        for file in [config, special_map] {
            let named = entries(file).filter(|(name, _)| name.ends_with("_token"));
            for (name, value) in named.chain(entries(&file["extra_special_tokens"])) {
                stored.insert(name.clone(), value.clone());
            }
        }
        let named = stored.into_iter().filter_map(|(name, value)| Some((name, token(&value, true)?)));

        let extra = config["extra_special_tokens"].as_array().filter(|list| !list.is_empty());
        let of_config = extra.or(config["additional_special_tokens"].as_array());
        let mut of_map = special_map["extra_special_tokens"].as_array();
        if of_config.is_none() && of_map.is_none() {
            of_map = special_map["additional_special_tokens"].as_array();
        }
        let unnamed = of_config.into_iter().chain(of_map).flatten().filter_map(|value| token(value, true));
        Self { named: named.collect(), unnamed: unnamed.collect() }
    }

    pub fn text_of(&self, name: &str) -> Option<&str> {
        self.named.iter().find(|(known, _)| known == name).map(|(_, token)| token.content.as_str())
    }

    /// The variables that a chat template gets.
    pub fn variables(&self) -> Map<String, Value> {
        self.named.iter().map(|(name, token)| (name.clone(), token.content.as_str().into())).collect()
    }

    pub fn all(&self) -> impl Iterator<Item = &AddedToken> {
        self.named.iter().map(|(_, token)| token).chain(&self.unnamed)
    }

    /// The added tokens that the model's files list, by their ids. `stored` is `tokenizer.json` as it is.
    pub fn listed(&self, sources: &Sources, stored: &Tokenizer) -> BTreeMap<u32, AddedToken> {
        if let Value::Object(listed) = &sources.config["added_tokens_decoder"] {
            return listed
                .iter()
                .filter_map(|(id, value)| Some((id.parse().ok()?, token(value, false)?)))
                .collect();
        }
        let specials: HashSet<&String> = self.all().map(|token| &token.content).collect();
        let older = entries(&sources.added_tokens).filter_map(|(content, id)| {
            let id = u32::try_from(id.as_u64()?).ok()?;
            Some((id, AddedToken::from(content, specials.contains(content))))
        });
        older.chain(stored.get_added_tokens_decoder()).collect()
    }

    /// Adds the `listed` tokens that `tokenizer` lacks or has with other flags, and then the special ones it lacks.
    pub fn add_to(
        &self,
        tokenizer: &mut Tokenizer,
        listed: BTreeMap<u32, AddedToken>,
    ) -> tokenizers::Result<()> {
        let present: HashSet<AddedToken> = tokenizer.get_added_tokens_decoder().into_values().collect();
        let mut new: Vec<AddedToken> =
            listed.into_values().filter(|token| !present.contains(token)).collect();
        for token in &mut new {
            token.special |= self.named.iter().any(|(_, named)| named.content == token.content);
        }
        let known: HashSet<String> = present.iter().chain(&new).map(|token| token.content.clone()).collect();
        new.extend(self.all().filter(|token| !known.contains(&token.content)).cloned());
        tokenizer.add_tokens(new)?;
        Ok(())
    }
}
