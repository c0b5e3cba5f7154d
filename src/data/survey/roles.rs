//! What the columns of no known layout are likely to mean, by their names and their values.

use std::collections::HashSet;

use serde_json::Value;

use crate::config::{RowKind, Task};
use crate::data::layout::columns::expression;
use crate::data::layout::{labels, names};
use crate::data::source::{Columns, Row};
use crate::error::{Error, Result, quoted};

// The last word of a column's name tells its role. In each list, the more telling words come first.
const ASKED: &[&str] = &[
    "question",
    "prompt",
    "query",
    "instruction",
    "input",
    "request",
    "problem",
    "q",
    "user",
    "human",
    "customer",
    "article",
    "document",
    "text",
    "source",
    "src",
];
const ANSWERED: &[&str] = &[
    "answer",
    "response",
    "reply",
    "completion",
    "output",
    "solution",
    "a",
    "assistant",
    "agent",
    "bot",
    "summary",
    "translation",
    "target",
    "tgt",
];
const CHOSEN: &[&str] = &["chosen", "accepted", "preferred", "better", "good", "winner"];
const REJECTED: &[&str] = &["rejected", "dispreferred", "worse", "bad", "loser"];
const LABEL: &[&str] = &[
    "label",
    "class",
    "category",
    "sentiment",
    "intent",
    "topic",
    "tag",
    "target",
    "rating",
    "score",
    "star",
];
/// These say something about a row, and are no part of it.
const BOOKKEEPING: &[&str] = &["id", "uuid", "idx", "index", "url", "date", "time", "timestamp", "at"];

struct Column {
    name: String,
    /// The words of its name, without a final "text".
    words: Vec<String>,
    is_numeric: bool,
    has_fractions: bool,
    /// Whether a few values come again and again, as classes do.
    repeats: bool,
    /// Whether each row has text or a number in it.
    is_full: bool,
    is_scalar: bool,
}

impl Column {
    fn of(name: &str, sample: &[Row]) -> Self {
        let mut words = Vec::from_iter(names::normalized(name).split('_').map(str::to_owned));
        if words.len() > 1 && words.last().is_some_and(|word| word == "text") {
            words.pop();
        }
        let mut values = Vec::from_iter(sample.iter().map(|row| as_text(&row.columns, name)));
        values.retain(|value| !value.trim().is_empty());
        let numbers = Vec::from_iter(values.iter().filter_map(|value| labels::number(value)));
        let is_numeric = numbers.len() == values.len();
        let is_nested =
            |row: &Row| row.columns.get(name).is_some_and(|value| value.is_array() || value.is_object());
        Self {
            name: name.to_owned(),
            words,
            is_numeric,
            has_fractions: is_numeric && numbers.iter().any(|number| number.fract() != 0.0),
            repeats: 3 * HashSet::<&String>::from_iter(&values).len() <= values.len(),
            is_full: values.len() == sample.len(),
            is_scalar: !sample.iter().any(is_nested),
        }
    }

    fn is_called(&self, word: &str) -> bool {
        self.words
            .last()
            .is_some_and(|last| last == word || (word.len() > 1 && last.strip_suffix('s') == Some(word)))
    }

    fn is_text(&self) -> bool {
        self.is_scalar && !self.is_numeric && !self.repeats
    }
}

pub struct Roles {
    /// The columns that may be a part of what is learned.
    columns: Vec<Column>,
    all_names: String,
}

impl Roles {
    pub fn of(sample: &[Row]) -> Self {
        let names = sample[0].columns.keys();
        let mut columns = Vec::from_iter(names.clone().map(|name| Column::of(name, sample)));
        // pandas writes its index under an empty name, and reads that as "Unnamed: 0".
        let is_index = |column: &Column| column.name.is_empty() || column.name.starts_with("Unnamed: ");
        columns.retain(|column| !is_index(column) && !BOOKKEEPING.iter().any(|word| column.is_called(word)));
        Self { columns, all_names: quoted(names) }
    }

    /// The column of the most telling of `words`. Two of one word, such as a right and a wrong answer, give none.
    fn called(&self, words: &[&str], suits: impl Fn(&Column) -> bool) -> Option<&str> {
        let with =
            |word: &&str| Vec::from_iter(self.columns.iter().filter(|one| one.is_called(word) && suits(one)));
        only(words.iter().map(with).find(|found| !found.is_empty())?)
    }

    fn texts(&self) -> Vec<&str> {
        self.columns.iter().filter(|column| column.is_text()).map(|column| column.name.as_str()).collect()
    }

    /// The only text that is none of `others`.
    fn text_besides(&self, others: &[&str]) -> Option<&str> {
        only(
            self.columns.iter().filter(|one| one.is_text() && !others.contains(&one.name.as_str())).collect(),
        )
    }

    pub fn named_question(&self) -> Option<&str> {
        self.called(ASKED, Column::is_text)
    }

    pub fn named_answer(&self) -> Option<&str> {
        // A `target` with a few values is a class.
        self.called(ANSWERED, |column| column.is_scalar && (column.is_text() || !column.is_called("target")))
    }

    /// The columns of a question and of its answer. Of two texts with no telling names, the first asks.
    fn round(&self) -> Option<[&str; 2]> {
        match (self.named_question(), self.named_answer(), &self.texts()[..]) {
            (Some(asked), Some(answered), _) => Some([asked, answered]),
            (None, Some(answered), _) => Some([self.text_besides(&[answered])?, answered]),
            (Some(asked), None, [_, _]) => Some([asked, self.text_besides(&[asked])?]),
            (None, None, [first, second]) => Some([first, second]),
            (_, None, [text]) => Some([text, self.label()?]),
            _ => None,
        }
    }

    /// Whether the rows are one text, with nothing to answer it. An answer alone has lost its question.
    pub fn is_plain_text(&self) -> bool {
        self.round().is_none() && self.texts().len() == 1 && self.named_answer().is_none()
    }

    pub fn sides(&self) -> Option<[&str; 2]> {
        let with = |words: &[&str]| {
            let has_word = |column: &&Column| column.words.iter().any(|word| words.contains(&word.as_str()));
            only(self.columns.iter().filter(|column| !column.is_numeric).filter(has_word).collect())
        };
        Some([with(CHOSEN)?, with(REJECTED)?])
    }

    fn named_label(&self) -> Option<&str> {
        self.called(LABEL, |_| true)
    }

    pub fn label(&self) -> Option<&str> {
        self.named_label().or_else(|| only(self.columns.iter().filter(|column| !column.is_text()).collect()))
    }

    /// The task that predicts the label, if the rows are one text and a label.
    pub fn task_of_label(&self) -> Option<Task> {
        // A corpus has columns such as `language` beside its `text`.
        let name = if self.texts() == ["text"] { self.named_label() } else { self.label() }?;
        let label = self.columns.iter().find(|column| column.name == name)?;
        if name != "label" {
            self.text_besides(&[name])?;
        }
        Some(match label {
            Column { is_scalar: false, .. } => Task::MultiLabel,
            Column { has_fractions: true, .. } => Task::Regress,
            _ => Task::Classify,
        })
    }

    /// The column that GRPO's graders compare with, where its name is not one that they know.
    pub fn reference(&self, task: Task) -> Option<&str> {
        let [_, answered] = self.round().filter(|_| task == Task::Grpo)?;
        Some(answered).filter(|name| !names::REFERENCES.contains(name))
    }

    /// The recipe's templates for rows of this `kind`.
    pub fn templates(&self, kind: RowKind) -> Result<Vec<(&'static str, String)>> {
        let keys: &[&'static str] = match kind {
            RowKind::Answers if self.is_plain_text() => &["data.text"],
            RowKind::Answers => &["data.user", "data.assistant"],
            RowKind::Prompts => &["data.user"],
            RowKind::Pairs => &["data.user", "data.chosen", "data.rejected"],
            RowKind::Texts => &["data.text"],
            RowKind::Matches => &["data.anchor", "data.positive"],
            // Lists of words have no templates.
            RowKind::Words => return Ok(Vec::new()),
        };
        let Some(columns) = self.columns_for(keys) else {
            let flags = Vec::from_iter(keys.iter().map(|key| format!("--set '{key}={{{{ COLUMN }}}}'")));
            let cause = format!("the names of the columns {} do not tell what they mean", self.all_names);
            return Err(Error::input(cause, format!("say it: {}", flags.join(" "))));
        };
        let template = |(key, column): (&&'static str, &str)| match self.context() {
            Some(context) if *key == "data.user" && !columns.contains(&context) => {
                (*key, format!("{}\n\n{}", template_of(column), template_of(context)))
            }
            _ => (*key, template_of(column)),
        };
        Ok(keys.iter().zip(columns.iter().copied()).map(template).collect())
    }

    fn columns_for(&self, keys: &[&str]) -> Option<Vec<&str>> {
        match keys {
            ["data.text"] => Some(vec![self.text_besides(self.named_label().as_slice())?]),
            ["data.user"] => {
                Some(vec![self.round().map(|[asked, _]| asked).or_else(|| self.text_besides(&[]))?])
            }
            [_, _] => self.round().map(Vec::from),
            _ => {
                let sides = self.sides()?;
                let named =
                    self.called(ASKED, |column| column.is_text() && !sides.contains(&column.name.as_str()));
                Some(vec![named.or_else(|| self.text_besides(&sides))?, sides[0], sides[1]])
            }
        }
    }

    fn context(&self) -> Option<&str> {
        self.called(&["context"], |column| column.is_scalar && column.is_full)
    }
}

fn only(columns: Vec<&Column>) -> Option<&str> {
    if let [column] = columns[..] { Some(&column.name) } else { None }
}

pub fn as_text(columns: &Columns, name: &str) -> String {
    match columns.get(name) {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
    }
}

pub fn template_of(column: &str) -> String {
    format!("{{{{ {} }}}}", expression(column))
}
