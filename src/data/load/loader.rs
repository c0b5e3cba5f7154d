//! Loads the training and evaluation sets, and accounts for every row that is cut or dropped.

use std::path::Path;
use std::sync::Once;

use xxhash_rust::xxh3::Xxh3;

use super::tokenize::Purpose;
use crate::config::{Data, Files, Recipe, Task};
use crate::data::check::findings::Finding;
use crate::data::check::report;
use crate::data::layout::labels::{self, Classes};
use crate::data::layout::reader::Reader;
use crate::data::source::{self, Format};
use crate::data::{Dataset, Example, Examples, Packs, Prompting, Tokenizer};
use crate::error::{Result, quoted};
use crate::model::Architecture;
use peft_kernels::random::Key;

/// A sample is looked for among so many rows.
const SAMPLED_ROWS: usize = 100;

/// A held-out prompt and the answer that the data gives.
#[derive(Debug, Clone)]
pub struct Sample {
    /// As a person would read it: a chat's question without its template.
    pub question: String,
    pub prompt: Vec<u32>,
    pub answer: Vec<u32>,
}

pub struct Loader<'a> {
    pub recipe: &'a Recipe,
    /// The recipe's, with the length limit that the model allows.
    pub data: Data,
    pub tokenizer: &'a Tokenizer,
    pub model: &'a Architecture,
    pub reader: Reader,
    /// Those of a trained classifier.
    trained_classes: Option<Vec<String>>,
    template_warning: Once,
}

impl<'a> Loader<'a> {
    pub fn new(recipe: &'a Recipe, tokenizer: &'a Tokenizer, model: &'a Architecture) -> Result<Self> {
        let data =
            Data { max_length: Self::length_limit(recipe, model)?.try_into().ok(), ..recipe.data.clone() };
        let reader = Reader::new(recipe, model.pages.is_some())?;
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
        let mut formats = Vec::new();
        for (key, files) in [("data.train", &recipe.data.train), ("data.eval", &recipe.data.eval)] {
            let paths = source::expand(files, key).map_err(|error| error.at(recipe.place_of(key)))?;
            formats.extend(paths.iter().filter_map(|path| Format::named_by(path)));
        }
        let has_plain = formats.contains(&Format::Plain);
        let has_table = has_plain || formats.iter().any(|format| matches!(format, Format::Table(_)));
        if recipe.data.columns.is_some() && !has_table {
            tracing::warn!("{} has no effect: no file is a .csv or a .tsv", recipe.place_of("data.columns"));
        }
        if recipe.data.sample_by.is_some() && !has_plain {
            tracing::warn!("{} has no effect: no file is a .txt", recipe.place_of("data.sample_by"));
        }
        Ok(())
    }

    /// The training set, and the evaluation set, which may be empty.
    pub fn both(&self) -> Result<[Dataset; 2]> {
        let (all, warnings) = self.read("data.train", &self.data.train)?;
        let classes = self.classes(&all)?;
        let [mut train, eval] = match self.data.eval_fraction {
            None => [self.gather(all, &classes, warnings)?, self.eval_files(&classes)?],
            Some(fraction) => {
                let [kept, held_out] = self.hold_out(&all, fraction)?;
                [self.gather(kept, &classes, warnings)?, self.gather(held_out, &classes, Vec::new())?]
            }
        };
        let overlap = report::overlap(&train.examples, &eval.examples);
        overlap.iter().for_each(|warning| tracing::warn!("{warning}"));
        train.warnings.extend(eval.warnings.iter().cloned().chain(overlap));
        if self.recipe.train.packing {
            self.pack(&mut train);
        }
        Ok([train, eval])
    }

    fn hold_out(&self, all: &Examples, fraction: f64) -> Result<[Examples; 2]> {
        let count = (all.len() as f64 * fraction).ceil() as usize;
        if count >= all.len() {
            let cause = format!("leaves none of the {} rows to train on", all.len());
            return Err(self.recipe.error("data.eval_fraction", cause, "lower it, or add rows"));
        }
        tracing::info!("holding out {count} rows for evaluation");
        let ranks = Key::new(self.recipe.train.seed).named("held out").permutation(all.len());
        Ok([false, true].map(|is_held_out| all.subset(|row| (ranks[row] < count) == is_held_out)))
    }

    fn pack(&self, train: &mut Dataset) {
        let sides = if matches!(self.recipe.train.task, Task::Orpo | Task::Dpo) { 2 } else { 1 };
        let capacity = self.data.length_limit().saturating_mul(sides).min(u32::MAX as usize);
        let pack = if self.recipe.train.shuffle { Packs::tightest } else { Packs::in_order };
        let packs = train.packs.insert(pack(&train.examples, capacity));
        tracing::info!(
            "packed {} rows into {} packs of up to {capacity} tokens",
            train.examples.len(),
            packs.count()
        );
        train.fingerprint ^= capacity as u64;
    }

    pub fn eval(&self) -> Result<Dataset> {
        match self.known_classes()? {
            Some(classes) if self.data.eval_fraction.is_none() => self.eval_files(classes),
            _ => self.both().map(|[_, eval]| eval),
        }
    }

    /// A classifier's example for each row of a file, in order. Labels are not read, and long rows are cut.
    pub fn for_prediction(&self, path: &Path) -> Result<Examples> {
        let examples = self.tokenize(&[path.to_owned()], Purpose::Predicting)?;
        warn_of_findings(&examples);
        Ok(examples)
    }

    /// The first rows to evaluate on, or else to train on, if they are in a file that is still there.
    pub fn first_rows(&self) -> Option<Examples> {
        let source =
            self.data.eval.0.iter().chain(&self.data.train.0).find(|source| source.on_hub().is_none())?;
        let paths = source::expand(&Files(vec![source.clone()]), "data.eval").ok()?;
        let path = paths.into_iter().find(|path| path.is_file())?;
        self.tokenize(&[path], Purpose::Probing).ok().filter(|examples| !examples.is_empty())
    }

    fn eval_files(&self, classes: &[String]) -> Result<Dataset> {
        let (examples, warnings) = match &self.data.eval {
            files if files.0.is_empty() => (Examples::of(&[])?, Vec::new()),
            files => self.read("data.eval", files)?,
        };
        self.gather(examples, classes, warnings)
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

    fn classes(&self, train: &Examples) -> Result<Vec<String>> {
        if let Some(known) = self.known_classes()? {
            return Ok(known.to_vec());
        }
        let given: Vec<_> =
            train.summary().labels.iter().map(|(label, spot)| (label, train.locate(*spot))).collect();
        let classes = labels::discover(&given.iter().map(|(label, at)| (*label, at)).collect::<Vec<_>>())?;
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

    /// The rows that are kept, of which there is at least one, and the warnings that were logged.
    fn read(&self, key: &str, files: &Files) -> Result<(Examples, Vec<String>)> {
        let paths = source::expand(files, key).map_err(|error| error.at(self.recipe.place_of(key)))?;
        let examples = self.tokenize(&paths, Purpose::Training)?;
        if examples.summary().prompting.chat {
            self.template_warning.call_once(|| self.warn_of_template());
        }
        let warnings = warn_of_findings(&examples);
        self.check_kept(key, &examples).map(|()| (examples, warnings))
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

    fn check_kept(&self, key: &str, examples: &Examples) -> Result<()> {
        let summary = examples.summary();
        let has = |finding| summary.findings.count(finding) > 0;
        if examples.is_empty() {
            let hint = if has(Finding::TooLong) || has(Finding::CutToNothing) {
                format!(
                    "raise `data.max_length` from {}, or the other length limits",
                    self.data.length_limit()
                )
            } else if has(Finding::Broken) {
                "remove `data.skip_bad_rows` to see how to mend the first".to_owned()
            } else if self.recipe.train.task == Task::Classify {
                "a row needs some text".to_owned()
            } else {
                "a row needs an answer: an assistant's turn, a completion, or labels other than -100"
                    .to_owned()
            };
            return Err(self.recipe.error(key, "has no row left to use", hint));
        }
        if let Some(limit) = self.model.max_positions.filter(|limit| summary.longest > *limit) {
            let longest = summary.longest;
            tracing::warn!(
                "a row has {longest} tokens, but the model was made for {limit}; lower `data.max_length`"
            );
        }
        Ok(())
    }

    fn gather(&self, examples: Examples, classes: &[String], warnings: Vec<String>) -> Result<Dataset> {
        let (known, summary) = (Classes::new(classes), examples.summary());
        let class_of =
            |(label, spot): &(_, _)| known.index_of(label).map_err(|error| error.at(examples.locate(*spot)));
        let class_of_label = summary.labels.iter().map(class_of).collect::<Result<_>>()?;
        let prompting = summary.prompting.clone();
        let asking =
            examples.iter().take(SAMPLED_ROWS).find(|row| row.labels.first() == Some(&Example::UNTRAINED));
        let sample = asking.map(|row| self.sample(&row, &prompting)).transpose()?;
        let mut hash = Xxh3::new();
        examples.entries().for_each(|entry| hash.update(&entry.hash.to_le_bytes()));
        classes.iter().for_each(|name| hash.update(format!("{name}\n").as_bytes()));
        let (examples, classes) = (examples.with_classes(class_of_label), classes.to_vec());
        Ok(Dataset {
            examples,
            packs: None,
            prompting,
            classes,
            sample,
            fingerprint: hash.digest(),
            warnings,
        })
    }

    fn sample(&self, Example { tokens, labels, .. }: &Example, prompting: &Prompting) -> Result<Sample> {
        let is_trained = |label: &&u32| **label != Example::UNTRAINED;
        let prompt = &tokens[..labels.iter().take_while(|label| !is_trained(label)).count()];
        let answer = labels[prompt.len()..].iter().take_while(is_trained).copied().collect();
        Ok(Sample {
            question: self.tokenizer.question_in(prompting, prompt)?,
            prompt: prompt.to_vec(),
            answer,
        })
    }
}

fn warn_of_findings(examples: &Examples) -> Vec<String> {
    let summary = examples.summary();
    let warnings = summary.findings.describe(summary.rows_read, |spot| examples.locate(spot));
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    warnings
}
