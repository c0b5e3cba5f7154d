//! The recipe's templates over a row's columns: which columns they read, and which to propose.

use std::collections::BTreeSet;

use serde_json::json;

use super::names;
use crate::data::jinja::{ROW, Template};
use crate::data::source::Columns;
use crate::error::{Error, Result, quoted};

/// These mean something else in a template.
const RESERVED: &str =
    "and or not in is if else true false none True False None loop self range dict namespace";

pub struct ColumnTemplate {
    pub key: &'static str,
    /// Its key, and where that was set.
    pub place: String,
    template: Template,
    variables: Vec<String>,
    /// The names in `row["name"]` and `row.name`.
    row_keys: Vec<String>,
    /// Its source without the places that only print a column.
    computation: String,
}

impl ColumnTemplate {
    pub fn new(key: &'static str, place: String, source: &str) -> Result<Self, String> {
        let template = Template::for_columns(source)?;
        let keys = fancy_regex::Regex::new(
            r#"\brow(?:\[\s*"([^"\\]*)"\s*\]|\[\s*'([^'\\]*)'\s*\]|\.(\w+)\b(?!\())"#,
        )
        .map_err(|cause| cause.to_string())?;
        let name =
            |found: fancy_regex::Captures| Some(found.iter().skip(1).flatten().next()?.as_str().to_owned());
        let row_keys = keys.captures_iter(source).flatten().filter_map(name).collect();
        let printing = fancy_regex::Regex::new(r#"\{\{-?\s*(\w+|row\[[^\]]*\])\s*-?\}\}"#)
            .map_err(|cause| cause.to_string())?;
        let computation = printing.replace_all(source, "").into_owned();
        Ok(Self { key, place, variables: template.variables(), template, row_keys, computation })
    }

    pub fn is_constant(&self) -> bool {
        self.variables.is_empty()
    }

    /// Whether it may do more with a column than print it.
    pub fn computes_with(&self, name: &str) -> bool {
        self.names().any(|own| own == name) && self.computation.contains(name)
    }

    /// The columns that it names.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.variables.iter().chain(&self.row_keys).map(String::as_str)
    }

    /// The columns that it reads, where the data has those `given`.
    pub fn reads<'a>(&'a self, given: &BTreeSet<&'a str>) -> BTreeSet<&'a str> {
        let mut names: BTreeSet<&str> = self.variables.iter().map(String::as_str).collect();
        if !given.contains(ROW) && names.remove(ROW) {
            if self.row_keys.is_empty() {
                names.extend(given);
            } else {
                names.extend(self.row_keys.iter().map(String::as_str));
            }
        }
        names
    }

    pub fn render(&self, columns: &Columns) -> Result<String> {
        let (cause, more) = match self.template.render_row(columns) {
            Ok(Some(text)) => return Ok(text),
            Ok(None) => (self.lack(columns), "; `{{ column or \"\" }}` makes one optional"),
            Err(cause) => (cause, ""),
        };
        let hint = format!("fix the template or the row, whose columns are {}{more}", quoted(columns.keys()));
        Err(Error::input(format!("the template at {} fails: {cause}", self.place), hint))
    }

    /// What it reads that this row has no value for.
    fn lack(&self, columns: &Columns) -> String {
        let lack = |name: &str| match columns.get(name) {
            None => Some(format!("the row has no column `{name}`")),
            Some(value) => value.is_null().then(|| format!("`{name}` is null")),
        };
        let given = columns.keys().map(String::as_str).collect();
        let lacks: Vec<String> = self.reads(&given).into_iter().filter_map(lack).collect();
        if lacks.is_empty() {
            "it needs a value that is missing or null".to_owned()
        } else {
            lacks.join(", and ")
        }
    }
}

/// A recipe's line that reads `key` from a column.
pub fn recipe_line(key: &str, column: &str) -> String {
    format!("  {key} = {}", toml::Value::from(format!("{{{{ {} }}}}", expression(column))))
}

/// The recipe's lines for a row of no known layout. Only a telling name is proposed: a wrong guess would train.
pub fn propose(columns: &Columns) -> String {
    let answers = ["chosen", "response", "answer", "output", "completion", "solution", "reply", "assistant"];
    let asked = names::questions().find_map(|word| column_called(columns, word));
    let answered = answers.into_iter().find_map(|word| column_called(columns, word));
    let lines =
        |asked, answered| format!("{}\n{}", recipe_line("user", asked), recipe_line("assistant", answered));
    match (asked, answered, &columns.keys().collect::<Vec<_>>()[..]) {
        (None, None, [first, second]) => {
            format!("  # if `{second}` answers `{first}`\n{}", lines(first, second))
        }
        _ => lines(asked.unwrap_or("COLUMN"), answered.unwrap_or("COLUMN")),
    }
}

/// The column of text or a number whose name is `word`, but for its case or an added "text".
fn column_called<'a>(columns: &'a Columns, word: &str) -> Option<&'a str> {
    let is_called =
        |name: &str| name.to_lowercase().replace("text", "").trim_matches([' ', '_', '-', '.']) == word;
    let found =
        columns.iter().find(|(name, value)| is_called(name) && (value.is_string() || value.is_number()));
    found.map(|(name, _)| name.as_str())
}

/// How a template names a column.
pub fn expression(name: &str) -> String {
    let is_identifier = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
    let is_reserved = RESERVED.split(' ').any(|word| word == name);
    if is_identifier && !is_reserved { name.to_owned() } else { format!("{ROW}[{}]", json!(name)) }
}
