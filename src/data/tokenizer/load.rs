//! A model's tokenizer with its special tokens and its chat template, and the files that they came from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use fancy_regex::Regex;
use jiff::civil::Date;
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::auto::{self, Built};
use super::prelude::without_prelude;
use super::sources::Sources;
use super::template_files::{self, DEFAULT, NamedSources, TOOL_USE};
use crate::config::Data;
use crate::data::chat::{ChatTemplate, DEFAULT_TEMPLATE};
use crate::error::{Error, Result, quoted};
use crate::files::damaged;
use crate::hub::ModelFiles;

/// Only the folders that `peft` writes have this file.
const OWN_FILE: &str = "prompting.json";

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
    pub(super) template_sources: NamedSources,
    /// This is false where the default template stands in.
    pub has_chat_template: bool,
    /// The ids of the recipe's own tokens.
    pub(super) added: Vec<u32>,
    /// `bos_token`, `eos_token` and their like, each with its text.
    pub(super) named_tokens: Map<String, Value>,
    pub(super) sources: Sources,
    /// The class that a saved `tokenizer_config.json` must name.
    pub(super) class_name: String,
    /// Whether the loaded `tokenizer.json` describes another tokenizer than `inner`.
    pub(super) is_changed: bool,
    /// A merged model gets more of the base's files than training reads.
    pub(super) base: ModelFiles,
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
        let sources = Sources::read(base, model)?;
        let is_own_adapter = !std::ptr::eq(base, model) && model.local(OWN_FILE).is_some();
        // No class of transformers' has a say in how llama.cpp splits text.
        let is_raw = is_own_adapter || model.gguf_file().is_some() || data.raw_tokenizer == Some(true);
        let built = if is_raw { auto::build_as_trained(&sources)? } else { auto::build(&sources)? };
        let Built { tokenizer: inner, specials, class_name, is_changed } = built;
        let mut specials = specials.variables();
        let listed_ends = sources.listed_end_tokens();

        let probe = inner.encode("a", true).map_err(|cause| damaged(&sources.path, cause))?;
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
            None => template_files::of_model(model, &sources.config, sources.is_encoder)?,
        };
        // A run's defaults are in its `prompting.json` too, and must not act a second time.
        for source in template_sources.values_mut() {
            *source = without_prelude(source).to_owned();
        }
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
            named_tokens: specials,
            sources,
            class_name,
            is_changed,
            base: base.clone(),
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
        let files: Vec<u64> = self.sources.files.iter().map(|(_, contents)| xxh3_64(contents)).collect();
        let added = BTreeMap::from_iter(self.inner.get_added_tokens_decoder());
        let tokenizer = json!([files, self.class_name, self.is_changed, added, self.end_tokens]);
        Ok(json!([tokenizer, self.template_sources, self.named_tokens, self.template_date()]))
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
