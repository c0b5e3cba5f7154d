//! How a source's own settings combine with those of `[data]`.

use std::path::Path;

use super::data::Data;
use super::recipe::Recipe;
use super::sources::{Source, TEMPLATE_KEYS};
use super::task::Task;
use crate::error::Result;

impl Data {
    /// The sources to train on and then those to evaluate on, each with its key.
    pub fn sources(&self) -> impl Iterator<Item = (&'static str, &Source)> {
        let train = self.train.0.iter().map(|source| ("data.train", source));
        train.chain(self.eval.0.iter().map(|source| ("data.eval", source)))
    }

    pub fn names_file(&self, file: &Path) -> bool {
        self.sources().any(|(_, source)| source.names_file(file))
    }

    /// The source whose layout holds for `file`: the one that names it, or else any, if all are read alike.
    pub fn source_like(&self, file: &Path) -> Option<&Source> {
        if let Some((_, source)) = self.sources().find(|(_, source)| source.names_file(file)) {
            return Some(source);
        }
        let sources = if self.eval.0.is_empty() { &self.train.0 } else { &self.eval.0 };
        let common =
            sources.first().filter(|first| sources.iter().all(|source| source.layout == first.layout));
        if common.is_none() && !sources.is_empty() {
            tracing::warn!(
                "the sources have different templates, and {} is read by none of them; --set gives it some, \
                 such as `data.user`",
                file.display()
            );
        }
        common
    }

    fn texts_by_name(&mut self) -> [(&'static str, &mut Option<String>); 14] {
        [
            ("messages", &mut self.messages),
            ("system", &mut self.system),
            ("user", &mut self.user),
            ("assistant", &mut self.assistant),
            ("prompt", &mut self.prompt),
            ("completion", &mut self.completion),
            ("chosen", &mut self.chosen),
            ("rejected", &mut self.rejected),
            ("text", &mut self.text),
            ("text_pair", &mut self.text_pair),
            ("anchor", &mut self.anchor),
            ("positive", &mut self.positive),
            ("negative", &mut self.negative),
            ("label", &mut self.label),
        ]
    }
}

impl Recipe {
    /// The recipe as it holds for the rows of one `source` of `key`.
    pub fn for_source(&self, key: &str, source: &Source) -> Self {
        let mut recipe = self.clone();
        let data = &mut recipe.data;
        for (name, text) in data.texts_by_name() {
            if source.replaces(name) {
                *text = source.layout.get(name).cloned();
            }
        }
        data.train_on = source.train_on().unwrap_or(data.train_on);
        if source.replaces("as_chat") {
            data.as_chat = None;
            data.chat_template_kwargs.clear();
        }
        recipe.system_is_inherited &= !source.replaces("system");
        let origin = format!("{}, the source {}", self.place_of(key), source.path());
        for name in source.layout.keys() {
            recipe.origins.insert(format!("data.{name}"), origin.clone());
        }
        recipe
    }

    pub(super) fn check_sources(&self) -> Result<()> {
        if let Some(source) = self.data.eval.0.iter().find(|source| source.weight.is_some()) {
            let cause = format!("gives {} a `weight`, but each row is evaluated once", source.path());
            return Err(self.error("data.eval", cause, "remove it; `max_rows` takes fewer rows"));
        }
        self.check_training_sources()?;
        for (key, source) in self.data.sources().filter(|(_, source)| source.has_layout()) {
            self.for_source(key, source).check_columns()?;
        }
        self.check_layout_is_used()
    }

    fn check_training_sources(&self) -> Result<()> {
        let sources = &self.data.train.0;
        for (index, source) in sources.iter().enumerate() {
            let path = source.path();
            if self.train.task == Task::Embed && source.weight > Some(1.0) {
                let cause = format!("repeats the rows of {path}, and a row's copy would be its own negative");
                return Err(self.error(
                    "data.train",
                    cause,
                    "give the other sources a `weight` below 1 instead",
                ));
            }
            let is_twin =
                |other: &Source| other.identity() == source.identity() && other.layout != source.layout;
            if self.data.eval_fraction.is_some() && sources[..index].iter().any(is_twin) {
                let cause =
                    format!("would hold out rows of {path} that are trained under its other templates");
                return Err(self.error("data.eval_fraction", cause, "give rows of their own in `data.eval`"));
            }
        }
        Ok(())
    }

    /// Refuses a template of `[data]` that every source replaces.
    fn check_layout_is_used(&self) -> Result<()> {
        let is_replaced = |name: &str| self.data.sources().all(|(_, source)| source.replaces(name));
        let is_unused = |name: &&str| self.is_set(&format!("data.{name}")) && is_replaced(name);
        match TEMPLATE_KEYS.into_iter().find(is_unused) {
            Some(name) => Err(self.error(
                &format!("data.{name}"),
                "has no effect, since every source has templates of its own",
                "remove it, or change the sources' tables",
            )),
            None => Ok(()),
        }
    }
}
