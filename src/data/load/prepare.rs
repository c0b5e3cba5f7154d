//! One row to its example, and what the length limits made of it.

use super::tokenize::Purpose;
use crate::config::{Overlong, Task};
use crate::data::check::findings::Finding;
use crate::data::layout::class::Subject;
use crate::data::layout::labels::Label;
use crate::data::layout::reader::{Content, Layout};
use crate::data::source::Row;
use crate::data::tokenizer::encode::Encoded;
use crate::data::{Example, Extra, Loader, Location, Prompting};
use crate::error::{Error, Result};

/// `None` for a row that is kept whole. A pair shares that of its worse side, which sorts later.
type Fate = Option<Finding>;
/// With a detail for the message.
type Remark = (Finding, Option<String>);

pub struct Prepared {
    pub example: Example,
    pub fate: Fate,
    pub prompting: Prompting,
    /// A classifier's, until the classes are known.
    pub label: Option<Label>,
    pub remarks: Vec<Remark>,
}

impl Prepared {
    pub fn is_kept(&self) -> bool {
        matches!(self.fate, None | Some(Finding::Cut))
    }
}

impl Loader<'_> {
    pub fn prepare(&self, layout: Layout, row: &Row, purpose: Purpose) -> Result<Prepared> {
        if purpose == Purpose::Predicting {
            let prepared =
                Some(self.prepare_subject(layout, row, Overlong::Truncate)?).filter(Prepared::is_kept);
            return prepared.ok_or_else(|| Error::input("this row has no text", "mend or remove it"));
        }
        let train_on = self.data.train_on;
        match self.recipe.train.task {
            Task::Sft => {
                let mut sides = [self.reader.read(layout, &row.columns)?];
                let (prompting, remarks) = self.look_over(&mut sides);
                let (example, fate) =
                    self.limited(self.tokenizer.encode(&sides[0], train_on)?, &row.location)?;
                Ok(Prepared { example, fate, prompting, label: None, remarks })
            }
            Task::Orpo | Task::Dpo => {
                let mut sides = self.reader.read_pair(layout, &row.columns)?;
                let (prompting, mut remarks) = self.look_over(&mut sides);
                let [chosen, rejected] = self
                    .tokenizer
                    .encode_pair(&sides, train_on)?
                    .map(|side| self.limited(side, &row.location));
                let ((chosen, fate), (rejected, other_fate)) = (chosen?, rejected?);
                remarks.extend((chosen.tokens == rejected.tokens).then_some((Finding::SameSides, None)));
                let example = Example { extra: Extra::Rejected(Box::new(rejected)), ..chosen };
                Ok(Prepared { example, fate: fate.max(other_fate), prompting, label: None, remarks })
            }
            Task::Classify => {
                let column = self.reader.label_column(layout, &row.columns);
                let label = Label::read(&row.columns, column, layout == Layout::TokenizedClass)?;
                Ok(Prepared { label: Some(label), ..self.prepare_subject(layout, row, self.data.overlong)? })
            }
        }
    }

    /// Writes out the tools that the chat template would leave out.
    fn look_over(&self, sides: &mut [Content]) -> (Prompting, Vec<Remark>) {
        let mut remarks = self.remarks_on(&sides.iter().flat_map(Content::texts).collect::<Vec<_>>());
        let prompting = match sides.first() {
            Some(Content::Chat(chat)) => Prompting { chat: true, system: chat.system().map(str::to_owned) },
            _ => Prompting::default(),
        };
        let lacks_tools = self.tokenizer.chat_template().is_ok_and(|template| !template.has_tools);
        for side in sides {
            if let Content::Chat(chat) = side
                && lacks_tools
                && chat.uses_tools()
            {
                chat.write_tools_as_text();
                remarks.push((Finding::ToolsAsText, None));
            }
        }
        remarks.dedup();
        (prompting, remarks)
    }

    fn remarks_on(&self, texts: &[&str]) -> Vec<Remark> {
        let blank = texts.iter().any(|text| text.trim().is_empty()).then_some((Finding::Blank, None));
        let special = texts.iter().find_map(|text| self.tokenizer.special_token_in(text));
        blank
            .into_iter()
            .chain(special.map(|token| (Finding::TypedSpecial, Some(token.to_owned()))))
            .collect()
    }

    /// A classifier's row, but for its label.
    fn prepare_subject(&self, layout: Layout, row: &Row, overlong: Overlong) -> Result<Prepared> {
        let (subject, limit) = (self.reader.read_subject(layout, row)?, self.data.length_limit());
        let encoded = self.tokenizer.encode_subject(&subject, limit)?;
        self.check_ids(&encoded.ids)?;
        let fate = match encoded.whole_len {
            0 => Some(Finding::NothingToTrain),
            len if len <= limit => None,
            len => fate_of_excess(
                overlong,
                format!("the row has {len} tokens; the limit is {limit}"),
                "data.max_length",
            )?,
        };
        // transformers gives the other families no token types, whatever their tokenizer.json says.
        let has_types = self.model.family.uses_token_types && encoded.types.contains(&1);
        let token_types = if has_types { encoded.types } else { Vec::new() };
        let extra = Extra::Class { label: None, token_types, page: encoded.page.map(Box::new) };
        let example =
            Example { location: row.location.clone(), tokens: encoded.ids, labels: Vec::new(), extra };
        let remarks = match subject {
            Subject::Texts(first, second) => {
                self.remarks_on(&[&*first].into_iter().chain(second.as_deref()).collect::<Vec<_>>())
            }
            Subject::Page(page) => {
                page.clamped.into_iter().map(|word| (Finding::Clamped, Some(word))).collect()
            }
            Subject::Tokens(_) => Vec::new(),
        };
        Ok(Prepared { example, fate, prompting: Prompting::default(), label: None, remarks })
    }

    fn limited(&self, mut encoded: Encoded, location: &Location) -> Result<(Example, Fate)> {
        let labels = encoded.labels.iter().filter(|label| **label != Example::UNTRAINED);
        self.check_ids(encoded.tokens.iter().chain(labels))?;
        let trains = |labels: &[u32]| labels.iter().skip(1).any(|label| *label != Example::UNTRAINED);
        let mut fate = match encoded.excess(&self.data) {
            _ if !trains(&encoded.labels) => Some(Finding::NothingToTrain),
            None => None,
            Some((cause, key)) => fate_of_excess(self.data.overlong, cause, key)?,
        };
        if fate == Some(Finding::Cut) {
            encoded.truncate(&self.data, &self.tokenizer.leading);
            fate = Some(if trains(&encoded.labels) { Finding::Cut } else { Finding::CutToNothing });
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
        Overlong::Truncate => Ok(Some(Finding::Cut)),
        Overlong::Drop => Ok(Some(Finding::TooLong)),
        Overlong::Error => {
            Err(Error::input(cause, format!("shorten it, raise `{key}`, or change `data.overlong`")))
        }
    }
}
