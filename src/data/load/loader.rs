//! Loads the training and evaluation sets, and accounts for every row that is cut or dropped.

use std::path::Path;
use std::sync::{Arc, Once};

use xxhash_rust::xxh3::Xxh3;

use super::classes::discover;
use super::hold_out::{describe_overlap, hold_out};
use super::lengths;
use super::mixture::{OpenSource, weighted};
use super::prepare::{Preparer, Purpose};
use super::questions::{merged, questions};
use super::tokenize::tokenize;
use crate::config::{Data, Files, Recipe, RowKind, SampleBy, Source, Task};
use crate::data::batch::{Dataset, Packs, Sample};
use crate::data::check::Finding;
use crate::data::example::{Example, Extra};
use crate::data::input::{InputRow, InputRows, input_rows};
use crate::data::layout::{Classes, WordSpans};
use crate::data::prompting::Prompting;
use crate::data::prompts::Prompter;
use crate::data::source::{self, DataFile, DataPath, Format, Row};
use crate::data::store::Examples;
use crate::data::tokenizer::Tokenizer;
use crate::error::{Result, quoted};
use crate::model::Architecture;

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
        let preparer = Preparer::new(recipe, tokenizer, model)?;
        Ok(Self { recipe, preparer, trained_classes: None, template_warning: Once::new() })
    }

    /// Labels are then found among a trained classifier's `names`.
    pub fn with_classes(self, names: Vec<String>) -> Self {
        Self { trained_classes: Some(names), ..self }
    }

    /// The most tokens of a row: the recipe's limit, or else the model's.
    pub fn length_limit(recipe: &Recipe, model: &Architecture) -> Result<usize> {
        lengths::limit(recipe, model)
    }

    /// The recipe's `[data]` with its lengths written out, so that a run's own recipe repeats the run.
    pub fn resolve_lengths(recipe: &Recipe, model: &Architecture) -> Result<Data> {
        lengths::resolve(recipe, model)
    }

    /// Finds a wrong path before anything is downloaded.
    pub fn check_paths(recipe: &Recipe) -> Result<()> {
        let mut formats = Vec::new();
        for (key, source) in recipe.data.sources() {
            let paths = source::expand(source, key).map_err(|error| error.at(recipe.place_of(key)))?;
            formats.extend(paths.iter().filter_map(|found| Format::named_by(&found.path)));
        }
        let has_plain = formats.contains(&Format::Plain);
        let has_table =
            has_plain || formats.iter().any(|format| matches!(format, Format::Table(_) | Format::Conll));
        if recipe.data.columns.is_some() && !has_table {
            tracing::warn!(
                "{} has no effect: no file is a .csv, a .tsv or a .conll",
                recipe.place_of("data.columns")
            );
        }
        if recipe.data.sample_by.is_some() && !has_plain {
            tracing::warn!("{} has no effect: no file is a .txt", recipe.place_of("data.sample_by"));
        }
        if recipe.is_set("data.pack_length") && !recipe.train.packing {
            tracing::warn!("{} has no effect: `train.packing` is off", recipe.place_of("data.pack_length"));
        }
        Ok(())
    }

    /// The training set, and the evaluation set, which may be empty.
    pub fn both(&self) -> Result<[Dataset; 2]> {
        let sources = self.open("data.train", &self.recipe.data.train)?;
        let (all, warnings) = self.read("data.train", &sources)?;
        let classes = self.classes(&all)?;
        // Rows are held out first, so that no copy of one is trained.
        let training_set =
            |rows| self.dataset_of(weighted(rows, &sources, self.recipe.train.seed), &classes, warnings);
        let [mut train, eval] = match self.recipe.data.eval_fraction {
            None => [training_set(all)?, self.eval_files(&classes)?],
            Some(fraction) => {
                let [kept, held_out] = hold_out(self.recipe, &all, fraction)?;
                [training_set(kept)?, self.eval_set(&sources, held_out, &classes, Vec::new())?]
            }
        };
        self.add_questions(&mut train, &sources, false)?;
        train.warnings.extend(eval.warnings.iter().cloned());
        if self.recipe.data.eval_fraction.is_some() {
            train.lost_tokens -= eval.examples.entries().map(|entry| u64::from(entry.lost)).sum::<u64>();
        }
        if let Some(warning) = describe_overlap(&train.examples, &eval.examples) {
            tracing::warn!("{warning}");
            train.warnings.push(warning);
        }
        if self.recipe.train.packing {
            self.pack(&mut train);
        }
        Ok([train, eval])
    }

    fn pack(&self, train: &mut Dataset) {
        let data = &self.preparer.data;
        let sides = if self.preparer.reader.kind == RowKind::Pairs { 2 } else { 1 };
        let length = data.pack_length.map_or(usize::MAX, usize::from).min(data.length_limit());
        let capacity = length.saturating_mul(sides).min(u32::MAX as usize);
        let pack = if self.recipe.train.shuffle { Packs::tightest } else { Packs::in_order };
        let packs = train.packs.insert(pack(&train.examples, capacity));
        tracing::info!(
            "packed {} rows into {} packs of up to {capacity} tokens",
            train.examples.len(),
            packs.count()
        );
        let longer = train.examples.entries().filter(|entry| entry.tokens as usize > capacity).count();
        if longer > 0 {
            tracing::info!("{longer} rows are longer than that, and each is a pack by itself");
        }
        train.fingerprint ^= capacity as u64;
    }

    pub fn eval(&self) -> Result<Dataset> {
        match self.known_classes()? {
            Some(classes) if self.recipe.data.eval_fraction.is_none() => self.eval_files(classes),
            _ => self.both().map(|[_, eval]| eval),
        }
    }

    /// A file's rows, and the examples of those that are not blank, in order. Labels are not read.
    pub fn for_prediction(&mut self, path: &Path) -> Result<(InputRows, Examples)> {
        self.preparer.reader.start_predicting();
        let Preparer { data, reader, .. } = &self.preparer;
        let mut file = DataPath::of(path).open()?;
        if file.format == Format::Plain
            && reader.kind == RowKind::Words
            && self.starts_with_tagged_word(&file)
        {
            file.format = Format::Conll;
        }
        let sources = [OpenSource::of_file(file)];
        let examples = tokenize(&self.preparer, &sources, Purpose::Predicting)?;
        self.check_lengths(&examples)?;
        report_findings(&examples);
        Ok((input_rows(&sources[0].files[0], data, &|names| reader.is_header(names))?, examples))
    }

    /// Whether the first line of a text file ends with a tag, as that of a CoNLL file does.
    fn starts_with_tagged_word(&self, file: &DataFile) -> bool {
        let by_line = Data { sample_by: Some(SampleBy::Line), ..self.preparer.data.clone() };
        let first =
            source::read(file, &by_line, &|_| false, &mut Vec::new()).ok().and_then(|mut lines| lines.next());
        let columns = first.and_then(|line| line.ok()?.row.parse(|_| true).ok()).unwrap_or_default();
        let text = columns.get("text").and_then(|text| text.as_str()).unwrap_or_default();
        let tag = text.split_whitespace().skip(1).last();
        let is_known = |tag: &str| self.trained_classes.iter().flatten().any(|known| known == tag);
        tag.is_some_and(|tag| is_known(tag) || tag.starts_with("B-"))
    }

    /// The words of one of the rows of [`Self::for_prediction`].
    pub fn word_spans(&self, row: &InputRow) -> Result<WordSpans> {
        let reader = &self.preparer.reader;
        let columns = reader.normalize_names(row.columns.clone())?;
        reader.word_spans(&Row { location: row.location.clone(), columns })
    }

    /// The first rows to evaluate on, or else to train on, if they are in a file that is still there.
    pub fn first_rows(&self) -> Option<Examples> {
        let local = || self.recipe.data.sources().filter(|(_, source)| source.on_hub().is_none());
        let (key, source) = local().find(|(key, _)| *key == "data.eval").or_else(|| local().next())?;
        let path = source::expand(source, key).ok()?.into_iter().find(|found| found.path.is_file())?;
        tokenize(&self.preparer, &[self.open_source(key, source, &[path]).ok()?], Purpose::Probing)
            .ok()
            .filter(|examples| !examples.is_empty())
    }

    fn eval_files(&self, classes: &[String]) -> Result<Dataset> {
        if self.recipe.data.eval.0.is_empty() {
            return self.dataset_of(Examples::of(&[])?, classes, Vec::new());
        }
        let sources = self.open("data.eval", &self.recipe.data.eval)?;
        let (examples, warnings) = self.read("data.eval", &sources)?;
        self.eval_set(&sources, examples, classes, warnings)
    }

    fn eval_set(
        &self,
        sources: &[OpenSource],
        examples: Examples,
        classes: &[String],
        warnings: Vec<String>,
    ) -> Result<Dataset> {
        let mut eval = self.dataset_of(examples, classes, warnings)?;
        self.add_questions(&mut eval, sources, true)?;
        Ok(eval)
    }

    /// Gives a set what its generated answers are graded by.
    fn add_questions(&self, data: &mut Dataset, sources: &[OpenSource], is_evaluated: bool) -> Result<()> {
        let is_rewarded = self.recipe.train.task == Task::Grpo;
        if !is_evaluated && !is_rewarded {
            return Ok(());
        }
        let by_row = questions(self.recipe, &self.preparer, sources, &data.examples)?;
        if is_evaluated {
            data.questions = merged(&by_row).into();
        }
        if is_rewarded {
            // Any column may change a reward.
            let mut hash = Xxh3::with_seed(data.fingerprint);
            for question in &by_row {
                hash.update(
                    serde_json::json!([question.columns, question.references]).to_string().as_bytes(),
                );
            }
            data.fingerprint = hash.digest();
            data.row_questions = by_row.into();
        }
        Ok(())
    }

    /// Returns `None` where only the training rows can tell.
    fn known_classes(&self) -> Result<Option<&[String]>> {
        match (&self.trained_classes, &self.recipe.data.labels) {
            _ if !self.recipe.train.task.has_classes() => Ok(Some(&[])),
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
        discover(self.recipe, train)
    }

    fn open(&self, key: &str, files: &Files) -> Result<Vec<OpenSource<'a>>> {
        let open = |source: &Source| {
            let paths = source::expand(source, key).map_err(|error| error.at(self.recipe.place_of(key)))?;
            self.open_source(key, source, &paths)
        };
        files.0.iter().map(open).collect()
    }

    fn open_source(&self, key: &str, source: &Source, paths: &[DataPath]) -> Result<OpenSource<'a>> {
        let Preparer { tokenizer, model, .. } = self.preparer;
        let mut preparer = None;
        if source.has_layout() {
            preparer = Some(Preparer::new(&self.recipe.for_source(key, source), tokenizer, model)?);
        }
        let usual_limit = self.recipe.data.max_rows.filter(|_| key == "data.train");
        Ok(OpenSource {
            name: source.path().to_owned(),
            files: paths
                .iter()
                .map(|path| path.open_for(self.preparer.reader.kind))
                .collect::<Result<_>>()?,
            preparer,
            max_rows: source.max_rows.or(usual_limit).map_or(usize::MAX, usize::from),
            weight: source.weight.unwrap_or(1.0),
        })
    }

    /// The rows that are kept, of which there is at least one, and the warnings that were logged.
    fn read(&self, key: &str, sources: &[OpenSource]) -> Result<(Examples, Vec<String>)> {
        let examples = tokenize(&self.preparer, sources, Purpose::Training)?;
        if key == "data.train" {
            let is_chat = examples.summary().prompting.chat || self.recipe.data.as_chat == Some(true);
            self.check_template_arguments(is_chat)?;
        }
        if examples.summary().prompting.chat {
            self.template_warning.call_once(|| self.warn_of_template());
        }
        self.check_lengths(&examples)?;
        self.report_splits(&examples);
        let warnings = report_findings(&examples);
        self.check_kept(key, &examples)?;
        Ok((examples, warnings))
    }

    fn check_lengths(&self, examples: &Examples) -> Result<()> {
        let Preparer { data, model, .. } = &self.preparer;
        lengths::check_fit(self.recipe, model, data.length_limit(), examples)?;
        lengths::check_positions(self.recipe, model, examples)
    }

    fn report_splits(&self, examples: &Examples) {
        let summary = examples.summary();
        if summary.split_rows > 0 {
            let pieces = examples.len() - examples.row_starts().count() + summary.split_rows;
            tracing::info!(
                "{} of {} rows are longer than {} tokens, and are split into {pieces} rows",
                summary.split_rows,
                summary.rows_read,
                self.preparer.data.length_limit()
            );
        }
    }

    fn warn_of_template(&self) {
        if !self.preparer.tokenizer.has_chat_template {
            tracing::warn!(
                "the model has no chat template; a plain `### Instruction:` one is used, and saved with the adapter"
            );
        }
        let tokenizer = self.preparer.tokenizer;
        match tokenizer.ordinary_closing().as_deref() {
            _ if tokenizer.writes_end_token() => {}
            None | Some("") => {
                tracing::info!(
                    "the chat template puts no end token after an answer, so each is trained with one"
                )
            }
            Some(closing) => tracing::warn!(
                "the chat template does not fit the tokenizer: it ends an answer with {closing:?}, which is not a \
                 special token; EOS is trained in its place"
            ),
        }
    }

    /// Refuses a template argument of the recipe that would change nothing.
    fn check_template_arguments(&self, has_chats: bool) -> Result<()> {
        const KEY: &str = "data.chat_template_kwargs";
        for name in self.recipe.data.chat_template_kwargs.keys() {
            if !has_chats {
                return Err(self.recipe.error(KEY, "is set, but no row is a chat", "remove it"));
            }
            let reads = |has_tools| {
                self.preparer
                    .tokenizer
                    .chat_template_for(has_tools)
                    .is_ok_and(|template| template.mentions(name))
            };
            if !reads(false) && !reads(true) {
                let cause = format!("has `{name}`, which the chat template does not read");
                return Err(self.recipe.error(
                    KEY,
                    cause,
                    "remove it, or check its spelling in the template",
                ));
            }
        }
        Ok(())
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
            } else if matches!(self.preparer.reader.kind, RowKind::Texts | RowKind::Words | RowKind::Matches)
            {
                "a row needs some text".to_owned()
            } else {
                "a row needs an answer: an assistant's turn that no mark leaves out, a completion, or labels other than -100"
                    .to_owned()
            };
            return Err(self.recipe.error(key, "has no row left to use", hint));
        }
        Ok(())
    }

    fn dataset_of(&self, examples: Examples, classes: &[String], warnings: Vec<String>) -> Result<Dataset> {
        let known = Classes::new(classes, self.recipe.data.labels.is_some());
        let summary = examples.summary();
        let class_of = |(label, row_id): &(_, _)| {
            known.index_of(label).map_err(|error| error.at(examples.locate(*row_id)))
        };
        let class_of_label = summary.labels.iter().map(class_of).collect::<Result<_>>()?;
        let mut prompting = summary.prompting.clone();
        for (name, value) in &self.recipe.data.chat_template_kwargs {
            prompting.chat_template_kwargs.entry(name).or_insert(value.clone());
        }
        let has_prompt = |row: &Example| row.labels.first() == Some(&Example::UNTRAINED);
        let asking = examples.row_starts().take(SAMPLED_ROWS).map(|row| examples.get(row));
        let asking = asking
            .filter(|row| self.preparer.model.writes_text() && !matches!(row.extra, Extra::Verdict(false)));
        let asking = asking.filter_map(|row| row.sequences().next()).find(has_prompt);
        let sample = asking.map(|row| self.sample(&row, &prompting)).transpose()?;
        let mut hash = Xxh3::new();
        for entry in examples.entries() {
            hash.update(&entry.hash.to_le_bytes());
        }
        for name in classes {
            hash.update(format!("{name}\n").as_bytes());
        }
        Ok(Dataset {
            lost_tokens: summary.lost_tokens,
            examples: examples.with_classes(class_of_label),
            packs: None,
            prompting,
            classes: classes.to_vec(),
            sample,
            questions: Arc::default(),
            row_questions: Arc::default(),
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

/// Returns the warnings among them.
fn report_findings(examples: &Examples) -> Vec<String> {
    let summary = examples.summary();
    let mut warnings = Vec::new();
    for (finding, sentence) in summary.findings.describe(summary.rows_read, |row_id| examples.locate(row_id))
    {
        if finding.is_note() {
            tracing::info!("{sentence}");
        } else {
            tracing::warn!("{sentence}");
            warnings.push(sentence);
        }
    }
    warnings
}
