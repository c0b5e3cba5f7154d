//! Which layout a file has, by the task and the columns of its first row.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use super::columns::{Columns, propose};
use super::layout::{Layout, Reader};
use super::pair::SIDES;
use super::source::Row;
use crate::config::Task;
use crate::error::{Error, Result, quoted};

type Known = &'static [(&'static [&'static str], Layout)];

/// The columns by which each layout is known. The more telling ones come first.
const OF_ANSWERS: Known = &[
    (&["input_ids"], Layout::Tokenized),
    (&["messages"], Layout::Messages),
    (&["prompt", "completion"], Layout::PromptCompletion),
    (&["instruction", "output"], Layout::Alpaca),
    (&["text"], Layout::Text),
];
const OF_CLASSES: Known = &[
    (&["input_ids"], Layout::TokenizedClass),
    (&["text", "text_pair"], Layout::Texts("text", Some("text_pair"))),
    (&["sentence1", "sentence2"], Layout::Texts("sentence1", Some("sentence2"))),
    (&["premise", "hypothesis"], Layout::Texts("premise", Some("hypothesis"))),
    (&["question1", "question2"], Layout::Texts("question1", Some("question2"))),
    (&["question", "sentence"], Layout::Texts("question", Some("sentence"))),
    (&["text"], Layout::Texts("text", None)),
    (&["sentence"], Layout::Texts("sentence", None)),
];
const OF_PAGES: Known = &[
    (&["input_ids", "bbox", "image"], Layout::TokenizedClass),
    (&["image", "words", "boxes"], Layout::Page),
];

impl Layout {
    fn name(self) -> String {
        match self {
            Self::Templates => "by the recipe's templates",
            Self::Tokenized | Self::TokenizedPair | Self::TokenizedClass => "as tokenized rows",
            Self::Messages => "as `messages`",
            Self::PromptCompletion => "as `prompt` and `completion`",
            Self::Alpaca => "as Alpaca rows",
            Self::Text => "as `text`",
            Self::Pair => "as pairs",
            Self::Page => "as pages",
            Self::Texts(first, None) => return format!("as `{first}`"),
            Self::Texts(first, Some(second)) => return format!("as `{first}` and `{second}`"),
        }
        .to_owned()
    }

    fn is_tokenized(self) -> bool {
        matches!(self, Self::Tokenized | Self::TokenizedPair | Self::TokenizedClass)
    }
}

impl Reader {
    /// Templates win, except over rows that are nothing but tokens, as `peft preview` prints them.
    pub fn recognize(&self, first: &Row) -> Result<Layout> {
        let columns = &first.columns;
        let among = |known: Known| {
            let fits = |names: &[&str]| names.iter().all(|name| columns.contains_key(*name));
            known.iter().find(|(names, _)| fits(names)).map(|(_, layout)| *layout)
        };
        let found = match self.task {
            Task::Sft => among(OF_ANSWERS),
            Task::Classify => among(if self.of_pages { OF_PAGES } else { OF_CLASSES }),
            Task::Orpo | Task::Dpo => {
                return self.recognize_pairs(columns).ok_or_else(|| self.unknown(first));
            }
        };
        let is_only_tokens = |layout: &Layout| {
            let read = self.columns(*layout, columns);
            layout.is_tokenized() && columns.keys().all(|name| read.contains(&name.as_str()))
        };
        match self.answered {
            Some(_) => Ok(found.filter(is_only_tokens).unwrap_or(Layout::Templates)),
            None if found == Some(Layout::Page) && self.box_units.is_none() => Err(Error::input(
                "`data.box_units` is missing",
                "under [data], set box_units = \"pixels\", or \"normalized\" for boxes from 0 to 1000",
            )),
            None => found.ok_or_else(|| self.unknown(first)),
        }
    }

    fn recognize_pairs(&self, columns: &Columns) -> Option<Layout> {
        if columns.get(SIDES[0]).is_some_and(|side| side.get("input_ids").is_some()) {
            return Some(Layout::TokenizedPair);
        }
        let mut sides = [&self.answered, &self.second].into_iter().zip(SIDES);
        sides.all(|(template, name)| template.is_some() || columns.contains_key(name)).then_some(Layout::Pair)
    }

    fn unknown(&self, first: &Row) -> Error {
        let or_say = "or say under [data] what yours mean";
        let hint = match self.task {
            Task::Sft => format!(
                "use the columns `messages`, `prompt` and `completion`, `instruction` and `output`, `text` or \
                 `input_ids`; {or_say}:\n{}",
                propose(&first.columns)
            ),
            Task::Orpo | Task::Dpo => format!(
                "use the columns `prompt`, `chosen` and `rejected`; {or_say}:\n  prompt = \"{{{{ COLUMN }}}}\"\n  \
                 chosen = \"{{{{ COLUMN }}}}\"\n  rejected = \"{{{{ COLUMN }}}}\""
            ),
            Task::Classify if self.of_pages => "a page has `image`, `words`, `boxes` and `label`".to_owned(),
            Task::Classify => format!(
                "use the columns `text`, `sentence`, or `sentence1` and `sentence2`; {or_say}:\n  \
                 text = \"{{{{ COLUMN }}}}\"\n  label = \"COLUMN\""
            ),
        };
        let cause = format!("no known layout has the columns {}", quoted(first.columns.keys()));
        Error::input(cause, hint).at(&first.location)
    }

    /// `data.label`, or else the usual name. Tokenized rows have the usual one whatever their source had.
    pub fn label_column(&self, layout: Layout, columns: &Columns) -> &str {
        let usual =
            if columns.contains_key("labels") && !columns.contains_key("label") { "labels" } else { "label" };
        self.label
            .as_deref()
            .filter(|name| !layout.is_tokenized() || columns.contains_key(*name))
            .unwrap_or(usual)
    }

    /// The columns that are read by their names, in a file whose first row is `first`.
    fn columns(&self, layout: Layout, first: &Columns) -> Vec<&str> {
        let of_chat = |own: &[&'static str]| [own, &["system", "tools", "chat_template_kwargs"]].concat();
        let is_list = |name: &str| first.get(name).is_some_and(Value::is_array);
        let mut names = match layout {
            Layout::Templates => Vec::new(),
            Layout::Tokenized => {
                vec!["input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"]
            }
            Layout::Messages => of_chat(&["messages"]),
            Layout::PromptCompletion if is_list("prompt") => of_chat(&["prompt", "completion"]),
            Layout::PromptCompletion => vec!["prompt", "completion"],
            Layout::Alpaca => of_chat(&["instruction", "input", "output", "history"]),
            Layout::Text => vec!["text"],
            Layout::TokenizedPair => SIDES.to_vec(),
            Layout::Pair => {
                let parts = [(&self.asked, "prompt"), (&self.answered, SIDES[0]), (&self.second, SIDES[1])];
                let own: Vec<_> =
                    parts.iter().filter(|(template, _)| template.is_none()).map(|part| part.1).collect();
                if self.as_chat || own.iter().any(|name| is_list(name)) { of_chat(&own) } else { own }
            }
            Layout::TokenizedClass if self.of_pages => {
                vec!["input_ids", "attention_mask", "token_type_ids", "bbox", "image"]
            }
            Layout::TokenizedClass => vec!["input_ids", "attention_mask", "token_type_ids"],
            Layout::Texts(first, second) => [first].into_iter().chain(second).collect(),
            Layout::Page => vec!["image", "words", "boxes"],
        };
        names.extend((self.task == Task::Classify).then(|| self.label_column(layout, first)));
        names
    }

    /// Logs how a file is read, with the columns that nothing reads and those that no row has.
    pub fn announce(&self, file: &Path, layout: Layout, rows: &[Row]) {
        let given: BTreeSet<&str> =
            rows.iter().flat_map(|row| row.columns.keys()).map(String::as_str).collect();
        let all = [&self.system, &self.asked, &self.answered, &self.second];
        let templates = || all.into_iter().flatten().filter(|_| !layout.is_tokenized());
        let mut used: BTreeSet<&str> = templates().flat_map(|template| template.reads(&given)).collect();
        used.extend(rows.first().map(|first| self.columns(layout, &first.columns)).unwrap_or_default());
        let unused = quoted(given.difference(&used));
        let unused = if unused.is_empty() { unused } else { format!("; not used: {unused}") };
        tracing::info!("{}: {} rows, read {}{unused}", file.display(), rows.len(), layout.name());
        for template in templates() {
            for name in template.reads(&given).difference(&given) {
                tracing::warn!(
                    "{} reads the column `{name}`, which no row of {} has",
                    template.place,
                    file.display()
                );
            }
        }
    }
}
