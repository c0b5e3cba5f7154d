//! The head that a base has in its files, and the one that a task gives it.

use std::path::Path;

use super::base::Base;
use crate::config::{Recipe, Task};
use crate::error::{Error, Result};
use crate::hub::ModelFiles;
use crate::model::head_kind::HeadKind;
use crate::model::sentences::{MODULES_FILE, Sentences};

/// transformers gives a decoder's head for tokens this rate, unless the config has one.
const TOKEN_DROPOUT: f64 = 0.1;

impl Base {
    /// This comes before any tensor is read. `adapter` is the folder of an adapter, which may say how it pools.
    pub fn set_head(&mut self, recipe: &Recipe, task: Task, adapter: Option<&Path>) -> Result<()> {
        self.architecture.head = HeadKind::of(task);
        match self.architecture.head {
            HeadKind::Language | HeadKind::Sequence => {}
            HeadKind::Token => {
                let asked = recipe.model.dropout.map(|rate| rate as f32);
                self.architecture.dropout.classifier = asked.or(self.token_dropout());
            }
            HeadKind::Embedding => self.architecture.sentences = Some(self.sentences(recipe, adapter)?),
        }
        Ok(())
    }

    fn token_dropout(&self) -> Option<f32> {
        let shape = &self.architecture;
        if shape.is_encoder() {
            return shape.token_dropout.or(shape.dropout.classifier);
        }
        let given =
            ["classifier_dropout", "hidden_dropout"].into_iter().find_map(|key| self.config[key].as_f64());
        Some(given.filter(|rate| (0.0..1.0).contains(rate)).unwrap_or(TOKEN_DROPOUT) as f32)
    }

    fn sentences(&self, recipe: &Recipe, adapter: Option<&Path>) -> Result<Sentences> {
        let shape = &self.architecture;
        if self.gguf().is_some() || shape.wrapper.is_some() || shape.pages.is_some() {
            let cause = format!("{} cannot be trained for embeddings", self.files.name());
            return Err(Error::input(cause, "use a model of text alone, in the files of transformers"));
        }
        let found = match adapter.filter(|folder| folder.join(MODULES_FILE).is_file()) {
            Some(folder) => Sentences::read(&ModelFiles::locate(&folder.to_string_lossy(), "main")?)?,
            None => Sentences::read(&self.files)?,
        };
        let mut sentences = found.unwrap_or_else(|| Sentences::usual(shape.is_encoder()));
        // A model that is trained on longer texts is to read them whole afterwards.
        let asked = recipe.data.max_length.filter(|_| recipe.is_set("data.max_length")).map(usize::from);
        sentences.max_length = sentences.max_length.map(|own| own.max(asked.unwrap_or(0)));
        Ok(sentences)
    }

    /// The head for rows or for tokens that its files hold, if they hold one.
    pub fn stored_head(&self) -> Option<HeadKind> {
        let class = self.config["architectures"][0].as_str()?;
        [HeadKind::Sequence, HeadKind::Token].into_iter().find(|head| class.ends_with(head.class_suffix()))
    }

    /// The names of the labels of its stored head.
    pub fn classes(&self) -> Option<Vec<String>> {
        self.stored_head()?;
        let names = &self.config["id2label"];
        // transformers leaves out two labels that have no names.
        let count = names.as_object().map_or(2, |names| names.len());
        let name_of = |index: usize| match names[index.to_string()].as_str() {
            Some(name) if name != format!("LABEL_{index}") => name.to_owned(),
            _ => index.to_string(),
        };
        Some((0..count).map(name_of).collect())
    }

    /// Refuses an encoder for a task that needs a decoder, and a routers' loss where there is none.
    pub fn check_task(&self, recipe: &Recipe) -> Result<()> {
        let model_type = self.architecture.family.model_type;
        let is_weighed = recipe.train.router_aux_loss_coef.is_some_and(|coefficient| coefficient > 0.0);
        if is_weighed && self.architecture.router_loss.is_none() {
            let cause = format!("is set, but this `{model_type}` model has no routers' loss");
            return Err(recipe.error("train.router_aux_loss_coef", cause, "remove the key"));
        }
        let task = recipe.train.task;
        if self.architecture.is_encoder() && (task.writes_text() || task == Task::Reward) {
            let cause = format!("is {task}, but a `{model_type}` model is an encoder, and writes no text");
            let fitting = [Task::Classify, Task::Regress, Task::MultiLabel, Task::TokenClassify, Task::Embed];
            let hint = format!("set it to {}, or use a decoder", Task::any_of(&fitting));
            return Err(recipe.error("train.task", cause, hint));
        }
        Ok(())
    }
}
