//! One row to its example, for a model that gives scores or embeddings.

use super::prepare::{LengthPolicy, Prepared, Preparer, Remark, outcome_of_excess};
use crate::config::{Overlong, Task};
use crate::data::check::Finding;
use crate::data::example::{Example, Extra, PromptHashes, Target, Word};
use crate::data::layout::{ClassifierInput, Label, Layout, TaggedInput, Tokens, labels};
use crate::data::source::Row;
use crate::error::Result;

impl Preparer<'_> {
    pub(super) fn prepare_classified(
        &self,
        layout: Layout,
        row: &Row,
        policy: LengthPolicy,
    ) -> Result<Prepared> {
        let (target, labels) = self.target_of(layout, row)?;
        let input = self.reader.read_classifier_input(layout, row)?;
        let (encoded, outcome) = self.encode_within(&input, policy)?;
        let whole_len = encoded.whole_len;
        let mut example = self.example_of(encoded, row);
        let prompts = PromptHashes::both(example.hash());
        if let Extra::Class { target: own, .. } = &mut example.extra {
            *own = target;
        }
        let remarks = match input {
            ClassifierInput::Texts(first, None) => self.remarks_on(&[&first]),
            ClassifierInput::Texts(first, Some(second)) => self.remarks_on(&[&first, &second]),
            ClassifierInput::Page(page) => clamped(page.clamped),
            ClassifierInput::Tokens(_) => Vec::new(),
        };
        Ok(Prepared { labels, remarks, ..Prepared::new(example, outcome, &[whole_len], prompts) })
    }

    /// The target's classes are indices into the labels.
    fn target_of(&self, layout: Layout, Row { columns, .. }: &Row) -> Result<(Target, Vec<Label>)> {
        let column = self.reader.label_column(layout, columns);
        Ok(match self.reader.task {
            _ if self.reader.is_predicting => (Target::Unknown, Vec::new()),
            Task::Regress => (Target::Number(labels::read_number(columns, column)?), Vec::new()),
            Task::MultiLabel => {
                let tags = self.reader.read_tags(layout, columns)?;
                (Target::Tags((0..tags.len() as u32).collect()), tags)
            }
            _ => (Target::Class(0), vec![Label::read(columns, column, layout.is_tokenized())?]),
        })
    }

    /// The tokens up to the limit, and why the row is not kept whole.
    fn encode_within(
        &self,
        input: &ClassifierInput,
        policy: LengthPolicy,
    ) -> Result<(Tokens, Option<Finding>)> {
        let limit = policy.limits.row;
        let encoded = match (input, &self.model.sentences) {
            (ClassifierInput::Texts(text, _), Some(sentences)) => {
                let input = ClassifierInput::Texts(sentences.text_of(text), None);
                self.tokenizer.encode_classifier_input(&input, limit)?
            }
            _ => self.tokenizer.encode_classifier_input(input, limit)?,
        };
        self.check_ids(&encoded.ids)?;
        // Such a model is served with its texts cut there.
        let is_at_models_end = (self.model.is_encoder() && limit >= self.model.context_length())
            || self.model.served_length().is_some_and(|length| limit >= length);
        let outcome = match encoded.whole_len {
            0 => Some(Finding::NothingToTrain),
            len if len <= limit => None,
            _ if policy.overlong == Overlong::Split && !is_at_models_end => Some(Finding::Unfit),
            len => Some(excess(policy.overlong, len, limit)?),
        };
        Ok((encoded, outcome))
    }

    fn example_of(&self, encoded: Tokens, row: &Row) -> Example {
        // transformers gives some families no token types, whatever their tokenizer.json says.
        let has_types = self.model.family.uses_token_types && encoded.types.contains(&1);
        let token_types = if has_types { encoded.types } else { Vec::new() };
        let extra = Extra::Class { target: Target::Unknown, token_types, page: encoded.page.map(Box::new) };
        Example::unlabelled(&row.location, encoded.ids, extra)
    }

    pub(super) fn prepare_matches(
        &self,
        layout: Layout,
        row: &Row,
        policy: LengthPolicy,
    ) -> Result<Prepared> {
        let texts = self.reader.read_matches(layout, &row.columns)?;
        let remarks = self.remarks_on(&Vec::from_iter(texts.iter().map(String::as_str)));
        let mut tokens = Vec::new();
        let mut lengths = Vec::new();
        let mut outcome = None;
        for text in texts {
            let (encoded, own_outcome) = self.encode_within(&ClassifierInput::Texts(text, None), policy)?;
            outcome = outcome.max(own_outcome);
            lengths.push(encoded.whole_len);
            tokens.push(encoded.ids);
        }
        let mut example = Example::unlabelled(&row.location, tokens.remove(0), Extra::Nothing);
        let prompts = PromptHashes::both(example.hash());
        example.extra = Extra::Matches(tokens);
        Ok(Prepared { remarks, ..Prepared::new(example, outcome, &lengths, prompts) })
    }

    /// A long row becomes several windows, unless the recipe asks for something else.
    pub(super) fn prepare_words(&self, layout: Layout, row: &Row, policy: LengthPolicy) -> Result<Prepared> {
        let input = self.reader.read_words(layout, row)?;
        let mut labels = Vec::new();
        if !self.reader.is_predicting {
            labels = self.reader.read_word_tags(layout, &row.columns, &input)?;
        }
        let limit = policy.limits.row;
        let may_split =
            self.reader.is_predicting || matches!(policy.overlong, Overlong::Auto | Overlong::Split);
        let (windows, whole_len) = self.windows_of(&input, row, limit, may_split)?;
        for window in &windows {
            self.check_ids(&window.tokens)?;
        }

        let mut outcome = None;
        if windows.first().is_none_or(|first| first.words().is_empty()) {
            outcome = Some(Finding::NothingToTrain);
        } else if whole_len > limit && layout.is_tokenized() {
            // Its words are not known, so it has no windows.
            outcome = Some(Finding::Unfit);
        } else if whole_len > limit && !may_split {
            outcome = Some(excess(policy.overlong, whole_len, limit)?);
        }
        let mut windows = windows.into_iter();
        let example =
            windows.next().unwrap_or_else(|| Example::unlabelled(&row.location, Vec::new(), Extra::Nothing));
        let prompts = PromptHashes::both(xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&example.tokens)));
        let remarks = if let TaggedInput::Page(page) = input { clamped(page.clamped) } else { Vec::new() };
        let prepared = Prepared::new(example, outcome, &[whole_len], prompts);
        Ok(Prepared { continuations: windows.collect(), labels, remarks, ..prepared })
    }

    /// Each word has its own number for a tag. The second value is the row's length as one window.
    fn windows_of(
        &self,
        input: &TaggedInput,
        row: &Row,
        limit: usize,
        may_split: bool,
    ) -> Result<(Vec<Example>, usize)> {
        let tagged = |tokens: Tokens, labelled: Vec<(usize, usize)>| {
            let mut example = self.example_of(tokens, row);
            let word =
                |(word, position): (usize, usize)| Word { position: position as u32, tag: word as u32 };
            if let Extra::Class { target, .. } = &mut example.extra {
                *target = Target::Words(labelled.into_iter().map(word).collect());
            }
            example
        };
        let (words, page) = match input {
            TaggedInput::Words(words) => (words.words(), None),
            TaggedInput::Page(page) => (page.words.iter().map(String::as_str).collect(), Some(page)),
            TaggedInput::Tokens(tokens, positions) => {
                let labelled = positions.iter().copied().enumerate().collect();
                return Ok((vec![tagged(tokens.clone(), labelled)], tokens.whole_len));
            }
        };
        let (windows, whole_len) = self.tokenizer.encode_words(&words, limit, may_split)?;
        let examples = windows.into_iter().map(|window| {
            let page = page.map(|page| page.spread(&window.word_of_token));
            tagged(Tokens { ids: window.tokens, types: Vec::new(), page, whole_len }, window.labelled)
        });
        Ok((examples.collect(), whole_len))
    }
}

fn clamped(words: Vec<String>) -> Vec<Remark> {
    words.into_iter().map(|word| (Finding::Clamped, Some(word))).collect()
}

fn excess(overlong: Overlong, len: usize, limit: usize) -> Result<Finding> {
    outcome_of_excess(overlong, format!("the row has {len} tokens; the limit is {limit}"), "data.max_length")
}
