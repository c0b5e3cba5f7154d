//! Loads the training and evaluation sets, and accounts for every row that is cut or dropped.

use std::path::Path;
use std::sync::Once;

use rayon::prelude::*;

use super::labels::{self, Classes};
use super::layout::{Layout, Reader};
use super::prepare::{Fate, Prepared};
use super::source::{self, Location, Row};
use super::{Dataset, Example, Extra, Prompting, Tokenizer, table};
use crate::config::{Data, Files, Overlong, Recipe, Task};
use crate::error::{Error, Result, quoted};
use crate::model::Architecture;
use crate::random::Key;

/// A held-out prompt and the answer that the data gives.
#[derive(Debug, Clone)]
pub struct Sample {
    /// As a person would read it: a chat's question without its template.
    pub question: String,
    pub prompt: Vec<u32>,
    pub answer: Vec<u32>,
}

pub struct Loader<'a> {
    pub(super) recipe: &'a Recipe,
    /// The recipe's, with the length limit that the model allows.
    pub(super) data: Data,
    pub(super) tokenizer: &'a Tokenizer,
    pub(super) model: &'a Architecture,
    pub(super) reader: Reader,
    /// Those of a trained classifier.
    trained_classes: Option<Vec<String>>,
    template_warning: Once,
}

impl<'a> Loader<'a> {
    pub fn new(recipe: &'a Recipe, tokenizer: &'a Tokenizer, model: &'a Architecture) -> Result<Self> {
        let data =
            Data { max_length: Self::length_limit(recipe, model)?.try_into().ok(), ..recipe.data.clone() };
        let reader = Reader::new(recipe, model.family == "layoutlmv2")?;
        Ok(Self {
            recipe,
            data,
            tokenizer,
            model,
            reader,
            trained_classes: None,
            template_warning: Once::new(),
        })
    }

    /// Labels are then found among a trained classifier's `names`.
    pub fn with_classes(self, names: Vec<String>) -> Self {
        Self { trained_classes: Some(names), ..self }
    }

    /// The most tokens of a row: the recipe's limit, within the positions that the model has.
    pub fn length_limit(recipe: &Recipe, model: &Architecture) -> Result<usize> {
        let asked = recipe.data.length_limit();
        match model.position_limit().filter(|limit| asked > *limit) {
            Some(limit) if recipe.is_set("data.max_length") => Err(recipe.error(
                "data.max_length",
                format!("is {asked}, but the model has positions for {limit} tokens"),
                format!("give at most {limit}"),
            )),
            limit => Ok(limit.unwrap_or(asked)),
        }
    }

    /// Finds a wrong path before anything is downloaded.
    pub fn check_paths(recipe: &Recipe) -> Result<()> {
        let mut has_table = false;
        for (key, files) in [("data.train", &recipe.data.train), ("data.eval", &recipe.data.eval)] {
            let paths = source::expand(files, key).map_err(|error| error.at(recipe.place_of(key)))?;
            has_table |= paths.iter().any(|path| table::separator_of(path).is_some());
        }
        if recipe.data.columns.is_some() && !has_table {
            tracing::warn!("{} has no effect: no file is a .csv or a .tsv", recipe.place_of("data.columns"));
        }
        Ok(())
    }

    /// The training set, and the evaluation set, which may be empty.
    pub fn both(&self) -> Result<[Dataset; 2]> {
        let data = &self.data;
        let mut train = self.prepare("data.train", &data.train)?;
        let classes = self.classes(&train)?;
        let Some(fraction) = data.eval_fraction else {
            return Ok([self.gather(train, &classes)?, self.eval_files(&classes)?]);
        };
        let count = (train.len() as f64 * fraction).ceil() as usize;
        if count >= train.len() {
            let cause = format!("leaves none of the {} rows to train on", train.len());
            return Err(self.recipe.error("data.eval_fraction", cause, "lower it, or add rows"));
        }
        let mut ranks =
            Key::new(self.recipe.train.seed).named("held out").permutation(train.len()).into_iter();
        let held_out = train.extract_if(.., |_| ranks.next().is_some_and(|rank| rank < count)).collect();
        tracing::info!("holding out {count} rows for evaluation");
        Ok([self.gather(train, &classes)?, self.gather(held_out, &classes)?])
    }

    pub fn eval(&self) -> Result<Dataset> {
        match self.known_classes()? {
            Some(classes) if self.data.eval_fraction.is_none() => self.eval_files(classes),
            _ => self.both().map(|[_, eval]| eval),
        }
    }

    /// A classifier's example for each row of a file, in order. Labels are not read, and long rows are cut.
    pub fn for_prediction(&self, path: &Path) -> Result<Vec<Example>> {
        let rows = self.prepare_file(path, |layout, row| {
            let prepared = Some(self.prepare_subject(layout, row, Overlong::Truncate)?);
            prepared
                .filter(Prepared::is_kept)
                .ok_or_else(|| Error::input("this row has no text", "mend or remove it"))
        })?;
        warn_of_changes(&rows);
        Ok(rows.into_iter().map(|row| row.example).collect())
    }

    fn eval_files(&self, classes: &[String]) -> Result<Dataset> {
        match &self.data.eval {
            files if files.0.is_empty() => self.gather(Vec::new(), classes),
            files => self.gather(self.prepare("data.eval", files)?, classes),
        }
    }

    /// `None` where only the training rows can tell.
    fn known_classes(&self) -> Result<Option<&[String]>> {
        match (&self.trained_classes, &self.data.labels) {
            _ if self.recipe.train.task != Task::Classify => Ok(Some(&[])),
            (Some(trained), Some(listed)) if trained != listed => {
                let cause = format!("differs from the classifier's, which are {}", quoted(trained));
                Err(self.recipe.error("data.labels", cause, "remove the key"))
            }
            (trained, listed) => Ok(trained.as_deref().or(listed.as_deref())),
        }
    }

    fn classes(&self, train: &[Prepared]) -> Result<Vec<String>> {
        if let Some(known) = self.known_classes()? {
            return Ok(known.to_vec());
        }
        let given: Vec<_> =
            train.iter().filter_map(|row| Some((row.label.as_ref()?, &row.example.location))).collect();
        let classes = labels::discover(&given)?;
        if classes.len() < 2 {
            let hint = "add rows of another class, or name the right column in `data.label`";
            return Err(self.recipe.error(
                "data.train",
                format!("has only the label {}", quoted(&classes)),
                hint,
            ));
        }
        tracing::info!("{} classes: {:.300}", classes.len(), quoted(&classes));
        Ok(classes)
    }

    /// The rows that are kept, of which there is at least one.
    fn prepare(&self, key: &str, files: &Files) -> Result<Vec<Prepared>> {
        let mut prepared = Vec::new();
        for path in source::expand(files, key).map_err(|error| error.at(self.recipe.place_of(key)))? {
            prepared.extend(self.prepare_file(&path, |layout, row| self.prepare_row(layout, row))?);
        }
        if prepared.iter().any(|row| row.prompting.chat) {
            self.template_warning.call_once(|| self.warn_of_template());
        }
        warn_of_changes(&prepared);
        self.check_kept(key, &prepared)?;
        prepared.retain(Prepared::is_kept);
        Ok(prepared)
    }

    fn prepare_file(
        &self,
        path: &Path,
        prepare: impl Fn(Layout, &Row) -> Result<Prepared> + Sync,
    ) -> Result<Vec<Prepared>> {
        let rows = source::read(path, self.data.columns.as_deref())?;
        let layout = self.reader.recognize(&rows[0])?;
        self.reader.announce(path, layout, &rows);
        let results: Vec<_> = rows
            .into_par_iter()
            .map(|row| prepare(layout, &row).map_err(|error| error.at(&row.location)))
            .collect();
        // Collected in order, so that the first bad row is the one reported.
        results.into_iter().collect()
    }

    fn warn_of_template(&self) {
        if !self.tokenizer.has_chat_template {
            tracing::warn!(
                "the model has no chat template; a plain `### Instruction:` one is used, and saved with the adapter"
            );
        }
        match self.tokenizer.ordinary_closing().as_deref() {
            None => {}
            Some("") => tracing::warn!(
                "the chat template puts no end token after an answer; a chat's last one gets EOS"
            ),
            Some(closing) => tracing::warn!(
                "the chat template does not fit the tokenizer: it ends an answer with {closing:?}, which is not a \
                 special token; that is trained as text, and EOS ends a chat's last answer"
            ),
        }
    }

    fn check_kept(&self, key: &str, rows: &[Prepared]) -> Result<()> {
        let kept = rows.iter().filter(|row| row.is_kept()).flat_map(|row| row.example.sides());
        let Some(longest) = kept.map(|side| side.tokens.len()).max() else {
            let hint = match rows.iter().all(|row| row.fate == Fate::NothingToTrain) {
                true if self.recipe.train.task == Task::Classify => "a row needs some text".to_owned(),
                true => "a row needs an answer: an assistant's turn, a completion, or labels other than -100"
                    .to_owned(),
                false => format!(
                    "raise `data.max_length` from {}, or the other length limits",
                    self.data.length_limit()
                ),
            };
            return Err(self.recipe.error(key, "has no row left to use", hint));
        };
        if let Some(limit) = self.model.max_positions.filter(|limit| longest > *limit) {
            tracing::warn!(
                "a row has {longest} tokens, but the model was made for {limit}; lower `data.max_length`"
            );
        }
        Ok(())
    }

    fn gather(&self, mut rows: Vec<Prepared>, classes: &[String]) -> Result<Dataset> {
        let known = Classes::new(classes);
        for Prepared { example, label: given, .. } in &mut rows {
            if let (Extra::Class { label, .. }, Some(given)) = (&mut example.extra, given) {
                *label = Some(known.index_of(given).map_err(|error| error.at(&example.location))?);
            }
        }
        let chats: Vec<&Prompting> = rows.iter().map(|row| &row.prompting).filter(|one| one.chat).collect();
        let system = chats
            .first()
            .filter(|first| chats.iter().all(|other| other == *first))
            .and_then(|first| first.system.clone());
        let prompting = Prompting { chat: !chats.is_empty(), system };
        let sample = rows
            .iter()
            .find(|row| row.example.labels.first() == Some(&Example::UNTRAINED))
            .map(|row| self.sample(row))
            .transpose()?;
        Ok(Dataset {
            examples: rows.into_iter().map(|row| row.example).collect(),
            prompting,
            classes: classes.to_vec(),
            sample,
        })
    }

    fn sample(&self, row: &Prepared) -> Result<Sample> {
        let is_trained = |label: &&u32| **label != Example::UNTRAINED;
        let Example { tokens, labels, .. } = &row.example;
        let prompt = &tokens[..labels.iter().take_while(|label| !is_trained(label)).count()];
        let answer = labels[prompt.len()..].iter().take_while(is_trained).copied().collect();
        let question = row.question.clone().map_or_else(|| self.tokenizer.decode(prompt), Ok)?;
        Ok(Sample { question, prompt: prompt.to_vec(), answer })
    }
}

fn warn_of_changes(rows: &[Prepared]) {
    let warn = |what: &str, is_met: &dyn Fn(&Prepared) -> bool| {
        let met: Vec<&Location> =
            rows.iter().filter(|row| is_met(row)).map(|row| &row.example.location).collect();
        if let Some(first) = met.first() {
            tracing::warn!("{} of {} rows {what}; the first is at {first}", met.len(), rows.len());
        }
    };
    for (fate, what) in [
        (Fate::Cut, "cut to the length limits"),
        (Fate::TooLong, "dropped for being over the length limits"),
        (Fate::CutToNothing, "dropped because the length limits leave nothing of the answer"),
        (Fate::NothingToTrain, "dropped for having no token to train"),
    ] {
        warn(what, &|row| row.fate == fate);
    }
    warn("have an empty text", &|row| row.is_kept() && row.is_blank);
    warn("have the same tokens on both sides, and so show no preference", &|row| {
        row.is_kept() && row.example.sides().skip(1).any(|rejected| rejected.tokens == row.example.tokens)
    });
    let mut clamped =
        rows.iter().flat_map(|row| row.clamped.iter().map(|word| (word, &row.example.location)));
    if let Some((word, location)) = clamped.next() {
        tracing::warn!(
            "{} boxes clamped to the page's edge; the first is {word} at {location}; if they are many, check \
             `data.box_units`",
            1 + clamped.count()
        );
    }
}
