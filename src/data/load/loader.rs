//! Loads the training and evaluation sets, and accounts for every row that is cut or dropped.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Once;

use xxhash_rust::xxh3::Xxh3;

use super::prepare::{Preparer, Purpose};
use super::tokenize::tokenize;
use crate::config::{Data, Files, Recipe, Task};
use crate::data::batch::{Dataset, Packs, Sample};
use crate::data::check::{Finding, NAMED_ROWS, list_locations};
use crate::data::example::{Example, Prompting};
use crate::data::layout::RowReader;
use crate::data::layout::labels::{self, Classes};
use crate::data::prompts::Prompter;
use crate::data::source::{self, DataPath, Format};
use crate::data::store::Examples;
use crate::data::tokenizer::Tokenizer;
use crate::error::{Result, quoted};
use crate::model::Architecture;
use peft_kernels::random::Key;

/// A sample is looked for among this many rows.
const SAMPLED_ROWS: usize = 100;

pub struct Loader<'a> {
    recipe: &'a Recipe,
    preparer: Preparer<'a>,
    /// The classes of a classifier that is trained already.
    trained_classes: Option<Vec<String>>,
    template_warning: Once,
}

impl<'a> Loader<'a> {
    pub fn new(recipe: &'a Recipe, tokenizer: &'a Tokenizer, model: &'a Architecture) -> Result<Self> {
        let data =
            Data { max_length: Self::length_limit(recipe, model)?.try_into().ok(), ..recipe.data.clone() };
        let reader = RowReader::new(recipe, model.pages.is_some())?;
        Ok(Self {
            recipe,
            preparer: Preparer { data, tokenizer, model, reader },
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
            formats.extend(paths.iter().filter_map(|found| Format::named_by(&found.path)));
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
        let (all, warnings) = self.read("data.train", &self.recipe.data.train)?;
        let classes = self.classes(&all)?;
        let [mut train, eval] = match self.recipe.data.eval_fraction {
            None => [self.dataset_of(all, &classes, warnings)?, self.eval_files(&classes)?],
            Some(fraction) => {
                let [kept, held_out] = self.hold_out(&all, fraction)?;
                [self.dataset_of(kept, &classes, warnings)?, self.dataset_of(held_out, &classes, Vec::new())?]
            }
        };
        train.warnings.extend(eval.warnings.iter().cloned());
        if let Some(warning) = describe_overlap(&train.examples, &eval.examples) {
            tracing::warn!("{warning}");
            train.warnings.push(warning);
        }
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
        let capacity = self.preparer.data.length_limit().saturating_mul(sides).min(u32::MAX as usize);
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
            Some(classes) if self.recipe.data.eval_fraction.is_none() => self.eval_files(classes),
            _ => self.both().map(|[_, eval]| eval),
        }
    }

    /// A classifier's example for each row of a file, in order. Labels are not read, and long rows are cut.
    pub fn for_prediction(&self, path: &Path) -> Result<Examples> {
        let examples = tokenize(&self.preparer, &[DataPath::of(path)], Purpose::Predicting)?;
        warn_of_findings(&examples);
        Ok(examples)
    }

    /// The first rows to evaluate on, or else to train on, if they are in a file that is still there.
    pub fn first_rows(&self) -> Option<Examples> {
        let source = self
            .recipe
            .data
            .eval
            .0
            .iter()
            .chain(&self.recipe.data.train.0)
            .find(|source| source.on_hub().is_none())?;
        let paths = source::expand(&Files(vec![source.clone()]), "data.eval").ok()?;
        let path = paths.into_iter().find(|found| found.path.is_file())?;
        tokenize(&self.preparer, &[path], Purpose::Probing).ok().filter(|examples| !examples.is_empty())
    }

    fn eval_files(&self, classes: &[String]) -> Result<Dataset> {
        let (examples, warnings) = match &self.recipe.data.eval {
            files if files.0.is_empty() => (Examples::of(&[])?, Vec::new()),
            files => self.read("data.eval", files)?,
        };
        self.dataset_of(examples, classes, warnings)
    }

    /// Returns `None` where only the training rows can tell.
    fn known_classes(&self) -> Result<Option<&[String]>> {
        match (&self.trained_classes, &self.recipe.data.labels) {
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
            train.summary().labels.iter().map(|(label, row_id)| (label, train.locate(*row_id))).collect();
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
        let examples = tokenize(&self.preparer, &paths, Purpose::Training)?;
        if examples.summary().prompting.chat {
            self.template_warning.call_once(|| self.warn_of_template());
        }
        let warnings = warn_of_findings(&examples);
        self.check_kept(key, &examples)?;
        Ok((examples, warnings))
    }

    fn warn_of_template(&self) {
        if !self.preparer.tokenizer.has_chat_template {
            tracing::warn!(
                "the model has no chat template; a plain `### Instruction:` one is used, and saved with the adapter"
            );
        }
        match self.preparer.tokenizer.ordinary_closing().as_deref() {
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
                    self.preparer.data.length_limit()
                )
            } else if has(Finding::Broken) {
                "remove `data.skip_bad_rows` to see how to fix the first".to_owned()
            } else if self.recipe.train.task == Task::Classify {
                "a row needs some text".to_owned()
            } else {
                "a row needs an answer: an assistant's turn, a completion, or labels other than -100"
                    .to_owned()
            };
            return Err(self.recipe.error(key, "has no row left to use", hint));
        }
        if let Some(limit) = self.preparer.model.max_positions.filter(|limit| summary.longest > *limit) {
            let longest = summary.longest;
            tracing::warn!(
                "a row has {longest} tokens, but the model was made for {limit}; lower `data.max_length`"
            );
        }
        Ok(())
    }

    fn dataset_of(&self, examples: Examples, classes: &[String], warnings: Vec<String>) -> Result<Dataset> {
        let known = Classes::new(classes);
        let summary = examples.summary();
        let class_of = |(label, row_id): &(_, _)| {
            known.index_of(label).map_err(|error| error.at(examples.locate(*row_id)))
        };
        let class_of_label = summary.labels.iter().map(class_of).collect::<Result<_>>()?;
        let prompting = summary.prompting.clone();
        let asking =
            examples.iter().take(SAMPLED_ROWS).find(|row| row.labels.first() == Some(&Example::UNTRAINED));
        let sample = asking.map(|row| self.sample(&row, &prompting)).transpose()?;
        let mut hash = Xxh3::new();
        for entry in examples.entries() {
            hash.update(&entry.hash.to_le_bytes());
        }
        for name in classes {
            hash.update(format!("{name}\n").as_bytes());
        }
        Ok(Dataset {
            examples: examples.with_classes(class_of_label),
            packs: None,
            prompting,
            classes: classes.to_vec(),
            sample,
            fingerprint: hash.digest(),
            warnings,
        })
    }

    fn sample(&self, Example { tokens, labels, .. }: &Example, prompting: &Prompting) -> Result<Sample> {
        let is_trained = |label: &&u32| **label != Example::UNTRAINED;
        let prompt = &tokens[..labels.iter().take_while(|label| !is_trained(label)).count()];
        let answer = labels[prompt.len()..].iter().take_while(is_trained).copied().collect();
        let prompter = Prompter { tokenizer: self.preparer.tokenizer, prompting, system: None };
        Ok(Sample { question: prompter.question_in(prompt)?, prompt: prompt.to_vec(), answer })
    }
}

fn warn_of_findings(examples: &Examples) -> Vec<String> {
    let summary = examples.summary();
    let warnings = summary.findings.describe(summary.rows_read, |row_id| examples.locate(row_id));
    for warning in &warnings {
        tracing::warn!("{warning}");
    }
    warnings
}

/// A sentence on the evaluation rows that are trained on too, if there are any.
fn describe_overlap(train: &Examples, eval: &Examples) -> Option<String> {
    let mut unseen: HashSet<u64> = eval.entries().map(|entry| entry.hash).collect();
    for entry in train.entries() {
        unseen.remove(&entry.hash);
    }
    let seen = || eval.entries().enumerate().filter(|(_, entry)| !unseen.contains(&entry.hash));
    let count = seen().count();
    if count == 0 {
        return None;
    }
    let locations = list_locations(seen().take(NAMED_ROWS).map(|(row, _)| eval.get(row).location), count);
    Some(format!(
        "{count} of {} evaluation rows are training rows too, which flatters the result, {locations}",
        eval.len()
    ))
}
