//! One row to its example, and what the length limits made of it.

use crate::config::{Data, Overlong, Task};
use crate::data::check::Finding;
use crate::data::example::{Example, Extra, Prompting};
use crate::data::layout::{ClassifierInput, Content, Label, Layout, RowReader};
use crate::data::source::{Location, Row};
use crate::data::tokenizer::{Encoded, Tokenizer};
use crate::error::{Error, Result};
use crate::model::Architecture;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Training,
    /// Labels are not read, long rows are cut, and no row may be left out.
    Predicting,
    /// Only a file's first rows are read, and nothing is said of them.
    Probing,
}

/// A finding that leaves the row as it is, with a detail for the message.
type Remark = (Finding, Option<String>);

pub struct Prepared {
    pub example: Example,
    /// Why the row is cut or dropped. It is `None` for a row that is kept whole.
    pub outcome: Option<Finding>,
    pub prompting: Prompting,
    /// A classifier's label stays here until the classes are known.
    pub label: Option<Label>,
    pub remarks: Vec<Remark>,
}

impl Prepared {
    pub fn is_kept(&self) -> bool {
        matches!(self.outcome, None | Some(Finding::Cut))
    }
}

pub struct Preparer<'a> {
    /// The recipe's settings, with the length limit that the model allows.
    pub data: Data,
    pub tokenizer: &'a Tokenizer,
    pub model: &'a Architecture,
    pub reader: RowReader,
}

impl Preparer<'_> {
    pub fn prepare(&self, layout: Layout, row: &Row, purpose: Purpose) -> Result<Prepared> {
        if purpose == Purpose::Predicting {
            let prepared = self.prepare_unlabelled(layout, row, Overlong::Truncate)?;
            if !prepared.is_kept() {
                return Err(Error::input("this row has no text", "fix or remove it"));
            }
            return Ok(prepared);
        }
        match self.reader.task {
            Task::Sft => self.prepare_text(layout, row),
            Task::Orpo | Task::Dpo => self.prepare_pair(layout, row),
            Task::Classify => {
                let column = self.reader.label_column(layout, &row.columns);
                let label = Label::read(&row.columns, column, layout == Layout::TokenizedClass)?;
                let prepared = self.prepare_unlabelled(layout, row, self.data.overlong)?;
                Ok(Prepared { label: Some(label), ..prepared })
            }
        }
    }

    fn prepare_text(&self, layout: Layout, row: &Row) -> Result<Prepared> {
        let mut content = self.reader.read(layout, &row.columns)?;
        let prompting = prompting_of(&content);
        let mut remarks = self.remarks_on(&content.texts());
        if self.write_tools_as_text(&mut content) {
            remarks.push((Finding::ToolsAsText, None));
        }
        let encoded = self.tokenizer.encode(&content, self.data.train_on)?;
        let (example, outcome) = self.apply_limits(encoded, &row.location)?;
        Ok(Prepared { example, outcome, prompting, label: None, remarks })
    }

    fn prepare_pair(&self, layout: Layout, row: &Row) -> Result<Prepared> {
        let mut sides = self.reader.read_pair(layout, &row.columns)?;
        let prompting = prompting_of(&sides[0]);
        let mut remarks = self.remarks_on(&[sides[0].texts(), sides[1].texts()].concat());
        let rewritten = sides.each_mut().map(|side| self.write_tools_as_text(side));
        if rewritten.contains(&true) {
            remarks.push((Finding::ToolsAsText, None));
        }
        let [chosen, rejected] = self.tokenizer.encode_pair(&sides, self.data.train_on)?;
        let (chosen, chosen_outcome) = self.apply_limits(chosen, &row.location)?;
        let (rejected, rejected_outcome) = self.apply_limits(rejected, &row.location)?;
        if chosen.tokens == rejected.tokens {
            remarks.push((Finding::SameSides, None));
        }
        let example = Example { extra: Extra::Rejected(Box::new(rejected)), ..chosen };
        // A pair has the outcome of its worse side, which sorts later.
        let outcome = chosen_outcome.max(rejected_outcome);
        Ok(Prepared { example, outcome, prompting, label: None, remarks })
    }

    /// Writes out the tools that the chat template would leave out, and returns whether there were any.
    fn write_tools_as_text(&self, content: &mut Content) -> bool {
        let Content::Chat(chat) = content else { return false };
        let lacks_tools = self.tokenizer.chat_template().is_ok_and(|template| !template.has_tools);
        if !lacks_tools || !chat.uses_tools() {
            return false;
        }
        chat.write_tools_as_text();
        true
    }

    fn remarks_on(&self, texts: &[&str]) -> Vec<Remark> {
        let mut remarks = Vec::new();
        if texts.iter().any(|text| text.trim().is_empty()) {
            remarks.push((Finding::Blank, None));
        }
        if let Some(token) = texts.iter().find_map(|text| self.tokenizer.special_token_in(text)) {
            remarks.push((Finding::TypedSpecial, Some(token.to_owned())));
        }
        remarks
    }

    /// Prepares a classifier's row, except for its label.
    fn prepare_unlabelled(&self, layout: Layout, row: &Row, overlong: Overlong) -> Result<Prepared> {
        let input = self.reader.read_classifier_input(layout, row)?;
        let limit = self.data.length_limit();
        let encoded = self.tokenizer.encode_classifier_input(&input, limit)?;
        self.check_ids(&encoded.ids)?;
        let outcome = match encoded.whole_len {
            0 => Some(Finding::NothingToTrain),
            len if len <= limit => None,
            len => {
                let cause = format!("the row has {len} tokens; the limit is {limit}");
                Some(outcome_of_excess(overlong, cause, "data.max_length")?)
            }
        };
        // transformers gives some families no token types, whatever their tokenizer.json says.
        let has_types = self.model.family.uses_token_types && encoded.types.contains(&1);
        let token_types = if has_types { encoded.types } else { Vec::new() };
        let extra = Extra::Class { label: None, token_types, page: encoded.page.map(Box::new) };
        let example =
            Example { location: row.location.clone(), tokens: encoded.ids, labels: Vec::new(), extra };
        let remarks = match input {
            ClassifierInput::Texts(first, None) => self.remarks_on(&[&first]),
            ClassifierInput::Texts(first, Some(second)) => self.remarks_on(&[&first, &second]),
            ClassifierInput::Page(page) => {
                page.clamped.into_iter().map(|word| (Finding::Clamped, Some(word))).collect()
            }
            ClassifierInput::Tokens(_) => Vec::new(),
        };
        Ok(Prepared { example, outcome, prompting: Prompting::default(), label: None, remarks })
    }

    fn apply_limits(&self, mut encoded: Encoded, location: &Location) -> Result<(Example, Option<Finding>)> {
        let labels = encoded.labels.iter().filter(|label| **label != Example::UNTRAINED);
        self.check_ids(encoded.tokens.iter().chain(labels))?;
        let has_target = |labels: &[u32]| labels.iter().skip(1).any(|label| *label != Example::UNTRAINED);
        let mut outcome = None;
        if !has_target(&encoded.labels) {
            outcome = Some(Finding::NothingToTrain);
        } else if let Some((cause, key)) = encoded.excess(&self.data) {
            outcome = Some(outcome_of_excess(self.data.overlong, cause, key)?);
        }
        if outcome == Some(Finding::Cut) {
            encoded.truncate(&self.data, self.tokenizer.leading_tokens());
            if !has_target(&encoded.labels) {
                outcome = Some(Finding::CutToNothing);
            }
        }
        let Encoded { tokens, labels, .. } = encoded;
        Ok((Example { location: location.clone(), tokens, labels, extra: Extra::Nothing }, outcome))
    }

    fn check_ids<'t>(&self, ids: impl IntoIterator<Item = &'t u32>) -> Result<()> {
        let vocabulary = self.model.vocabulary;
        if let Some(id) = ids.into_iter().find(|id| **id as usize >= vocabulary) {
            let cause = format!("the token id {id} is beyond the model's vocabulary of {vocabulary}");
            return Err(Error::input(cause, "use the tokenizer that belongs to the model"));
        }
        Ok(())
    }
}

fn prompting_of(content: &Content) -> Prompting {
    match content {
        Content::Chat(chat) => Prompting { chat: true, system: chat.system().map(str::to_owned) },
        _ => Prompting::default(),
    }
}

fn outcome_of_excess(overlong: Overlong, cause: String, key: &str) -> Result<Finding> {
    match overlong {
        Overlong::Truncate => Ok(Finding::Cut),
        Overlong::Drop => Ok(Finding::TooLong),
        Overlong::Error => {
            Err(Error::input(cause, format!("shorten it, raise `{key}`, or change `data.overlong`")))
        }
    }
}
