//! A model's tokenizer with its special tokens and its chat template, and the files that they came from.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::OnceLock;

use fancy_regex::Regex;
use jiff::civil::Date;
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::template_files::{self, DEFAULT, Sources, TEMPLATE_FILE, TOOL_USE};
use super::wordpiece;
use crate::config::Data;
use crate::data::chat::{ChatTemplate, DEFAULT_TEMPLATE};
use crate::error::{Error, Result, quoted};
use crate::files::{damaged, read_json};
use crate::hub::{CONFIG, ModelFiles};
use crate::model::{Architecture, Family};

pub const TOKENIZER_FILE: &str = "tokenizer.json";
const VOCABULARY_FILE: &str = "vocab.txt";
pub const SETTINGS_FILES: [&str; 3] =
    ["tokenizer_config.json", "special_tokens_map.json", "generation_config.json"];
/// All that [`Tokenizer::save`] may write.
pub const FILES: [&str; 6] =
    [TOKENIZER_FILE, VOCABULARY_FILE, SETTINGS_FILES[0], SETTINGS_FILES[1], SETTINGS_FILES[2], TEMPLATE_FILE];

pub struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    /// What the tokenizer puts before a text: BOS, or nothing.
    pub(super) leading: Vec<u32>,
    /// An encoder has none, and needs none.
    pub(super) eos: Result<u32>,
    /// Every id that the model's files call an end of text.
    pub(super) end_tokens: BTreeSet<u32>,
    /// The chat templates that a chat can select. A broken one matters only once it is selected.
    templates: BTreeMap<&'static str, Result<ChatTemplate>>,
    pub(super) template_sources: Sources,
    /// This is false where the default template stands in.
    pub has_chat_template: bool,
    /// The ids of the recipe's own tokens.
    pub(super) added: Vec<u32>,
    /// The files as they were loaded. They may since have been moved or changed.
    pub(super) sources: Vec<(&'static str, Vec<u8>)>,
    /// `tokenizer_config.json`, or null.
    pub(super) config: Value,
    /// `tokenizer_config.json` with the class added, where the model leaves that to its `config.json`.
    pub(super) completed_config: Option<Value>,
    today: Date,
    /// It matches any special token.
    specials: OnceLock<Option<Regex>>,
}

impl Tokenizer {
    /// `data` may replace the model's own chat template, and the date that it is told.
    pub fn load(model: &ModelFiles, data: &Data) -> Result<Self> {
        Self::load_for(model, model, data)
    }

    /// Loads from the files of `model`, which may be an adapter's. Those seldom say how `base` generates.
    pub fn load_for(base: &ModelFiles, model: &ModelFiles, data: &Data) -> Result<Self> {
        let template_file = data.chat_template.as_deref();
        let today = data.template_date();
        let (name, path) = model.first_of(&[TOKENIZER_FILE, VOCABULARY_FILE])?;
        let mut sources = vec![(name, contents_of(&path)?)];
        let model_config = base.local(CONFIG).map_or(Ok(Value::Null), |path| read_json(&path))?;
        let is_encoder = Architecture::parse(&model_config, Path::new(CONFIG)).is_ok_and(|base| !base.causal);
        let mut settings = [Value::Null, Value::Null, Value::Null];
        for (name, contents) in SETTINGS_FILES.into_iter().zip(&mut settings) {
            let found = if name != SETTINGS_FILES[2] {
                model.optional(name)?
            } else if is_encoder {
                // An encoder does not generate, so Python's cache does not say whether it has this file.
                model.local(name)
            } else {
                match model.optional(name)? {
                    None if !std::ptr::eq(base, model) => base.optional(name)?,
                    found => found,
                }
            };
            if let Some(path) = found {
                *contents = read_json(&path)?;
                sources.push((name, contents_of(&path)?));
            }
        }
        let [config, special_map, generation] = settings;
        let listed_ends = [&generation, &model_config].map(|file| ids(&file["eos_token_id"])).concat();

        let completed_config = with_class(&config, &model_config);
        let mut specials = special_tokens([&config, &special_map]);
        let mut inner = if name == TOKENIZER_FILE {
            tokenizers::Tokenizer::from_bytes(&sources[0].1).map_err(|cause| damaged(&path, cause))?
        } else {
            let added =
                model.optional("added_tokens.json")?.map_or(Ok(Value::Null), |path| read_json(&path))?;
            wordpiece::build(&path, completed_config.as_ref().unwrap_or(&config), &specials, &added)?
        };
        // Some files switch these on, which would cut and pad rows unseen.
        inner.with_padding(None).with_truncation(None).map_err(|cause| damaged(&path, cause))?;
        let probe = inner.encode("a", true).map_err(|cause| damaged(&path, cause))?;
        let added = probe.get_ids().iter().zip(probe.get_special_tokens_mask());
        let leading: Vec<u32> = added.take_while(|(_, special)| **special == 1).map(|(id, _)| *id).collect();

        let named_eos =
            specials.get("eos_token").and_then(Value::as_str).and_then(|name| inner.token_to_id(name));
        let eos = named_eos.or(listed_ends.first().copied()).ok_or_else(|| {
            let cause = format!("the tokenizer of {} has no end-of-text token", model.name());
            Error::input(cause, "set `eos_token` in its tokenizer_config.json")
        });
        if let Ok(eos) = eos {
            specials.entry("eos_token").or_insert(inner.id_to_token(eos).into());
        }

        let mut template_sources = match template_file {
            Some(path) => template_files::read(path)?,
            None => template_files::of_model(model, &config, is_encoder)?,
        };
        let has_chat_template = !template_sources.is_empty();
        if !has_chat_template {
            // The saved template must work in other programs, which would not set the variable.
            let source = format!("{{%- set add_bos_token = {} %}}\n{DEFAULT_TEMPLATE}", !leading.is_empty());
            template_sources.insert(DEFAULT.to_owned(), source);
        }
        let mut templates = BTreeMap::new();
        for name in [DEFAULT, TOOL_USE] {
            let Some(source) = template_sources.get(name) else { continue };
            let template = ChatTemplate::new(source.clone(), specials.clone(), today);
            if let (Some(path), Err(error)) = (template_file, &template) {
                return Err(error.clone().at(path.display()));
            }
            templates.insert(name, template);
        }
        let end_tokens = listed_ends.into_iter().chain(eos.clone()).collect();
        Ok(Self {
            inner,
            leading,
            eos,
            end_tokens,
            templates,
            template_sources,
            has_chat_template,
            added: Vec::new(),
            sources,
            config,
            completed_config,
            today,
            specials: OnceLock::new(),
        })
    }

    /// The template for a chat without tools.
    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        self.chat_template_for(false)
    }

    /// As in transformers, a chat with `tools` gets the template named `tool_use`, if there is one.
    pub fn chat_template_for(&self, has_tools: bool) -> Result<&ChatTemplate> {
        let for_tools = self.templates.get(TOOL_USE).filter(|_| has_tools);
        let Some(template) = for_tools.or(self.templates.get(DEFAULT)) else {
            let names = quoted(self.template_sources.keys());
            let cause = format!("none of the model's chat templates is named `{DEFAULT}`: it has {names}");
            return Err(Error::input(
                cause,
                "save the one to use in a file, and give it in `data.chat_template`",
            ));
        };
        template.as_ref().map_err(Error::clone)
    }

    /// The name and the source of each template other than the default, such as `tool_use`.
    pub fn named_templates(&self) -> impl Iterator<Item = (&str, &str)> {
        let named = self.template_sources.iter().filter(|(name, _)| *name != DEFAULT);
        named.map(|(name, source)| (name.as_str(), source.as_str()))
    }

    /// The date that the chat templates write, if they write one.
    pub fn template_date(&self) -> Option<String> {
        let mut working = self.templates.values().flatten();
        working.any(|template| template.source.contains("strftime_now")).then(|| self.today.to_string())
    }

    /// All that a row's tokens depend on here.
    pub fn identity(&self) -> Result<Value> {
        let sources: Vec<u64> = self.sources.iter().map(|(_, contents)| xxh3_64(contents)).collect();
        let added = BTreeMap::from_iter(self.inner.get_added_tokens_decoder());
        let specials = self.templates.values().flatten().next().map(|template| &template.specials);
        Ok(json!([sources, added, self.end_tokens, self.template_sources, specials, self.template_date()]))
    }

    pub fn special_token_in<'t>(&self, text: &'t str) -> Option<&'t str> {
        let any = self.specials.get_or_init(|| {
            let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
            let specials: Vec<_> = added
                .filter(|token| token.special)
                .map(|token| fancy_regex::escape(&token.content))
                .collect();
            Regex::new(&specials.join("|")).ok().filter(|_| !specials.is_empty())
        });
        any.as_ref()?.find(text).ok()?.map(|found| found.as_str())
    }

    /// The text of `tokens`, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner
            .decode(tokens, false)
            .map_err(|cause| Error::failure(format!("cannot decode tokens: {cause}")))
    }
}

fn contents_of(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|cause| Error::unreadable(path, cause))
}

/// An adapter's folder has no `config.json`, by which transformers would know the tokenizer's class.
fn with_class(config: &Value, model_config: &Value) -> Option<Value> {
    let class = match model_config["tokenizer_class"].as_str() {
        Some(class) => class,
        None => Family::of(model_config)?.tokenizer_class?,
    };
    let mut entries = config.as_object().cloned().unwrap_or_default();
    entries.insert("tokenizer_class".to_owned(), class.into());
    config["tokenizer_class"].is_null().then(|| entries.into())
}

/// One id, or a list of them.
fn ids(value: &Value) -> Vec<u32> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    items.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect()
}

/// The `*_token` entries, each stored as text or as `{"content": text}`. The first file wins.
fn special_tokens(files: [&Value; 2]) -> Map<String, Value> {
    let entries = files.into_iter().rev().filter_map(Value::as_object).flatten();
    let tokens = entries.filter(|(name, _)| name.ends_with("_token"));
    tokens
        .filter_map(|(name, token)| {
            Some((name.clone(), token.as_str().or(token["content"].as_str())?.into()))
        })
        .collect()
}
