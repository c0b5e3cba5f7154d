//! Loads the training and evaluation sets, and accounts for every row that is cut or dropped.

use std::sync::Once;

use rayon::prelude::*;

use super::layout::{Content, Layout, Reader};
use super::source::{self, Location, Row};
use super::{Dataset, Example, Prompting, Tokenizer};
use crate::config::{Files, Overlong, Recipe};
use crate::error::{Error, Result};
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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Kept,
    Cut,
    TooLong,
    CutToNothing,
    NothingToTrain,
}

struct Prepared {
    example: Example,
    fate: Fate,
    prompting: Prompting,
    question: Option<String>,
}

pub struct Loader<'a> {
    recipe: &'a Recipe,
    tokenizer: &'a Tokenizer,
    model: &'a Architecture,
    reader: Reader,
    template_warning: Once,
}

impl<'a> Loader<'a> {
    pub fn new(recipe: &'a Recipe, tokenizer: &'a Tokenizer, model: &'a Architecture) -> Result<Self> {
        Ok(Self { recipe, tokenizer, model, reader: Reader::new(recipe)?, template_warning: Once::new() })
    }

    /// Finds a wrong path before anything is downloaded.
    pub fn check_paths(recipe: &Recipe) -> Result<()> {
        let sets = [("data.train", &recipe.data.train), ("data.eval", &recipe.data.eval)];
        sets.into_iter().try_for_each(|(key, files)| {
            source::expand(files).map(drop).map_err(|error| error.at(recipe.place_of(key)))
        })
    }

    /// The training set, and the evaluation set, which may be empty.
    pub fn both(&self) -> Result<[Dataset; 2]> {
        let data = &self.recipe.data;
        let mut train = self.prepare("data.train", &data.train)?;
        let Some(fraction) = data.eval_fraction else {
            return Ok([self.gather(train)?, self.eval()?]);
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
        Ok([self.gather(train)?, self.gather(held_out)?])
    }

    pub fn eval(&self) -> Result<Dataset> {
        match &self.recipe.data {
            data if data.eval_fraction.is_some() => self.both().map(|[_, eval]| eval),
            data if data.eval.0.is_empty() => Ok(Dataset::default()),
            data => self.gather(self.prepare("data.eval", &data.eval)?),
        }
    }

    /// The rows that are kept, of which there is at least one.
    fn prepare(&self, key: &str, files: &Files) -> Result<Vec<Prepared>> {
        let mut prepared = Vec::new();
        for path in source::expand(files).map_err(|error| error.at(self.recipe.place_of(key)))? {
            let rows = source::read(&path)?;
            let layout = self.reader.recognize(&rows[0])?;
            self.reader.announce(&path, layout, &rows);
            let results: Vec<_> = rows
                .into_par_iter()
                .map(|row| self.prepare_row(layout, &row).map_err(|error| error.at(&row.location)))
                .collect();
            // Collected in order, so that the first bad row is the one reported.
            prepared.extend(results.into_iter().collect::<Result<Vec<_>>>()?);
        }
        if prepared.iter().any(|row| row.prompting.chat) {
            self.template_warning.call_once(|| self.warn_of_template());
        }
        self.report(key, &prepared)?;
        prepared.retain(|row| matches!(row.fate, Fate::Kept | Fate::Cut));
        Ok(prepared)
    }

    fn prepare_row(&self, layout: Layout, row: &Row) -> Result<Prepared> {
        let data = &self.recipe.data;
        let content = self.reader.read(layout, &row.columns)?;
        let mut encoded = self.tokenizer.encode(&content, data.train_on)?;
        let labels = encoded.labels.iter().filter(|label| **label != Example::UNTRAINED);
        if let Some(id) =
            encoded.tokens.iter().chain(labels).find(|id| **id as usize >= self.model.vocabulary)
        {
            let cause =
                format!("the token id {id} is beyond the model's vocabulary of {}", self.model.vocabulary);
            return Err(Error::input(cause, "use the tokenizer that belongs to the model"));
        }
        let trains = |labels: &[u32]| labels.iter().skip(1).any(|label| *label != Example::UNTRAINED);
        let fate = match (encoded.excess(data), data.overlong) {
            _ if !trains(&encoded.labels) => Fate::NothingToTrain,
            (None, _) => Fate::Kept,
            (Some(_), Overlong::Drop) => Fate::TooLong,
            (Some((cause, key)), Overlong::Error) => {
                return Err(Error::input(
                    cause,
                    format!("shorten it, raise `{key}`, or change `data.overlong`"),
                ));
            }
            (Some(_), Overlong::Truncate) => {
                encoded.truncate(data, &self.tokenizer.leading);
                if trains(&encoded.labels) { Fate::Cut } else { Fate::CutToNothing }
            }
        };
        let (prompting, question) = match &content {
            Content::Chat(chat) => {
                let asked =
                    match &chat.messages[usize::from(chat.system().is_some()).min(chat.messages.len())..] {
                        [question, _] => question["content"].as_str(),
                        _ => None,
                    };
                (Prompting { chat: true, system: chat.system().map(str::to_owned) }, asked.map(str::to_owned))
            }
            _ => Default::default(),
        };
        let example = Example {
            location: row.location.clone(),
            tokens: encoded.tokens,
            labels: encoded.labels,
            extra: Default::default(),
        };
        Ok(Prepared { example, fate, prompting, question })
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

    fn report(&self, key: &str, rows: &[Prepared]) -> Result<()> {
        let limits = "the length limits";
        for (fate, what) in [
            (Fate::Cut, format!("cut to {limits}")),
            (Fate::TooLong, format!("dropped for being over {limits}")),
            (Fate::CutToNothing, format!("dropped because {limits} leave nothing of the answer")),
            (Fate::NothingToTrain, "dropped for having no token to train".to_owned()),
        ] {
            let met: Vec<&Location> =
                rows.iter().filter(|row| row.fate == fate).map(|row| &row.example.location).collect();
            if let Some(first) = met.first() {
                tracing::warn!("{} of {} rows {what}; the first is at {first}", met.len(), rows.len());
            }
        }
        let kept = rows.iter().filter(|row| matches!(row.fate, Fate::Kept | Fate::Cut));
        let Some(longest) = kept.map(|row| row.example.tokens.len()).max() else {
            let hint = match rows.iter().all(|row| row.fate == Fate::NothingToTrain) {
                true => "a row needs an answer: an assistant's turn, a completion, or labels other than -100"
                    .to_owned(),
                false => format!(
                    "raise `data.max_length` from {}, or the other length limits",
                    self.recipe.data.length_limit()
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

    fn gather(&self, rows: Vec<Prepared>) -> Result<Dataset> {
        let chats: Vec<&Prompting> = rows.iter().map(|row| &row.prompting).filter(|one| one.chat).collect();
        let system = chats
            .first()
            .filter(|first| chats.iter().all(|other| other == *first))
            .and_then(|first| first.system.clone());
        let prompting = Prompting { chat: !chats.is_empty(), system };
        let sample = rows
            .iter()
            .find(|row| row.example.labels[0] == Example::UNTRAINED)
            .map(|row| self.sample(row))
            .transpose()?;
        Ok(Dataset {
            examples: rows.into_iter().map(|row| row.example).collect(),
            prompting,
            classes: Vec::new(),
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
