//! One row to its example, and what the length limits made of it.

use super::class::Subject;
use super::encode::Encoded;
use super::labels::Label;
use super::layout::{Content, Layout};
use super::source::Row;
use super::{Example, Extra, Loader, Location, Prompting};
use crate::config::{Overlong, Task};
use crate::error::{Error, Result};

/// From the best to the worst; a pair shares that of its worse side.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    Kept,
    Cut,
    TooLong,
    CutToNothing,
    NothingToTrain,
}

pub struct Prepared {
    pub example: Example,
    pub fate: Fate,
    pub prompting: Prompting,
    pub question: Option<String>,
    /// A classifier's, until the classes are known.
    pub label: Option<Label>,
    /// The words of a page whose boxes were clamped.
    pub clamped: Vec<String>,
}

impl Prepared {
    fn new(example: Example, fate: Fate) -> Self {
        Self {
            example,
            fate,
            prompting: Prompting::default(),
            question: None,
            label: None,
            clamped: Vec::new(),
        }
    }

    fn asking(self, content: &Content) -> Self {
        let Content::Chat(chat) = content else { return self };
        let question = match &chat.messages[usize::from(chat.system().is_some()).min(chat.messages.len())..] {
            [question, _] => question["content"].as_str().map(str::to_owned),
            _ => None,
        };
        Self {
            prompting: Prompting { chat: true, system: chat.system().map(str::to_owned) },
            question,
            ..self
        }
    }

    pub fn is_kept(&self) -> bool {
        self.fate <= Fate::Cut
    }
}

impl Loader<'_> {
    pub(super) fn prepare_row(&self, layout: Layout, row: &Row) -> Result<Prepared> {
        let train_on = self.data.train_on;
        match self.recipe.train.task {
            Task::Sft => {
                let content = self.reader.read(layout, &row.columns)?;
                let (example, fate) =
                    self.limited(self.tokenizer.encode(&content, train_on)?, &row.location)?;
                Ok(Prepared::new(example, fate).asking(&content))
            }
            Task::Orpo | Task::Dpo => {
                let sides = self.reader.read_pair(layout, &row.columns)?;
                let [chosen, rejected] = self
                    .tokenizer
                    .encode_pair(&sides, train_on)?
                    .map(|side| self.limited(side, &row.location));
                let ((chosen, fate), (rejected, other_fate)) = (chosen?, rejected?);
                let example = Example { extra: Extra::Rejected(Box::new(rejected)), ..chosen };
                Ok(Prepared::new(example, fate.max(other_fate)).asking(&sides[0]))
            }
            Task::Classify => {
                let column = self.reader.label_column(layout, &row.columns);
                let label = Label::read(&row.columns, column, layout == Layout::TokenizedClass)?;
                Ok(Prepared { label: Some(label), ..self.prepare_subject(layout, row, self.data.overlong)? })
            }
        }
    }

    /// A classifier's row, but for its label.
    pub(super) fn prepare_subject(&self, layout: Layout, row: &Row, overlong: Overlong) -> Result<Prepared> {
        let (subject, limit) = (self.reader.read_subject(layout, row)?, self.data.length_limit());
        let encoded = self.tokenizer.encode_subject(&subject, limit)?;
        self.check_ids(&encoded.ids)?;
        let fate = match encoded.whole_len {
            0 => Fate::NothingToTrain,
            len if len <= limit => Fate::Kept,
            len => fate_of_excess(
                overlong,
                format!("the row has {len} tokens; the limit is {limit}"),
                "data.max_length",
            )?,
        };
        // transformers gives the other families no token types, whatever their tokenizer.json says.
        let has_types =
            ["bert", "layoutlmv2"].contains(&self.model.family.as_str()) && encoded.types.contains(&1);
        let token_types = if has_types { encoded.types } else { Vec::new() };
        let extra = Extra::Class { label: None, token_types, page: encoded.page.map(Box::new) };
        let example =
            Example { location: row.location.clone(), tokens: encoded.ids, labels: Vec::new(), extra };
        let clamped = if let Subject::Page(page) = subject { page.clamped } else { Vec::new() };
        Ok(Prepared { clamped, ..Prepared::new(example, fate) })
    }

    fn limited(&self, mut encoded: Encoded, location: &Location) -> Result<(Example, Fate)> {
        let labels = encoded.labels.iter().filter(|label| **label != Example::UNTRAINED);
        self.check_ids(encoded.tokens.iter().chain(labels))?;
        let trains = |labels: &[u32]| labels.iter().skip(1).any(|label| *label != Example::UNTRAINED);
        let mut fate = match encoded.excess(&self.data) {
            _ if !trains(&encoded.labels) => Fate::NothingToTrain,
            None => Fate::Kept,
            Some((cause, key)) => fate_of_excess(self.data.overlong, cause, key)?,
        };
        if fate == Fate::Cut {
            encoded.truncate(&self.data, &self.tokenizer.leading);
            fate = if trains(&encoded.labels) { Fate::Cut } else { Fate::CutToNothing };
        }
        let Encoded { tokens, labels, .. } = encoded;
        Ok((Example { location: location.clone(), tokens, labels, extra: Extra::Nothing }, fate))
    }

    fn check_ids<'t>(&self, ids: impl IntoIterator<Item = &'t u32>) -> Result<()> {
        let vocabulary = self.model.vocabulary;
        ids.into_iter().find(|id| **id as usize >= vocabulary).map_or(Ok(()), |id| {
            let cause = format!("the token id {id} is beyond the model's vocabulary of {vocabulary}");
            Err(Error::input(cause, "use the tokenizer that belongs to the model"))
        })
    }
}

fn fate_of_excess(overlong: Overlong, cause: String, key: &str) -> Result<Fate> {
    match overlong {
        Overlong::Truncate => Ok(Fate::Cut),
        Overlong::Drop => Ok(Fate::TooLong),
        Overlong::Error => {
            Err(Error::input(cause, format!("shorten it, raise `{key}`, or change `data.overlong`")))
        }
    }
}
