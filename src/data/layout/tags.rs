//! The set of tags that a whole row has.

use serde_json::Value;

use super::classes::LIST_SEPARATORS;
use super::fields::{as_flag, as_number, as_text, unwrapped, wrong_value};
use super::keys::is_among;
use super::kind::Layout;
use super::labels::{Label, missing_label};
use super::reader::RowReader;
use crate::data::source::Columns;
use crate::error::{Error, Result};

/// Spreadsheets, pandas and databases write these.
const MISSING_VALUES: [&str; 4] = ["nan", "n/a", "#n/a", "null"];

impl RowReader {
    /// Whether each of `data.labels` is a column that says whether the row has that tag.
    pub(super) fn has_tag_columns(&self, columns: &Columns) -> bool {
        let listed = &self.listed_labels;
        self.label.is_none() && !listed.is_empty() && listed.iter().all(|name| columns.contains_key(name))
    }

    /// No tag comes twice.
    pub fn read_tags(&self, layout: Layout, columns: &Columns) -> Result<Vec<Label>> {
        let mut names = Vec::new();
        if self.has_tag_columns(columns) {
            for name in &self.listed_labels {
                let value = &columns[name];
                if as_flag(value).ok_or_else(|| wrong_value(name, Some(value), "0 or 1"))? {
                    names.push(name.clone());
                }
            }
        } else {
            names = self.names_in(columns, self.label_column(layout, columns))?;
        }
        names.retain(|name| !name.is_empty());
        names.sort_unstable();
        names.dedup();
        Ok(names.into_iter().map(|name| Label::new(name, layout.is_tokenized())).collect())
    }

    fn names_in(&self, columns: &Columns, column: &str) -> Result<Vec<String>> {
        let given = columns.get(column).ok_or_else(|| missing_label(columns, column))?;
        let listed = match unwrapped(given).into_owned() {
            Value::Array(listed) => listed,
            Value::String(text) if self.listed_labels.iter().any(|name| name == text.trim()) => {
                return Ok(vec![text.trim().to_owned()]);
            }
            Value::String(text) if is_among(&text, &MISSING_VALUES) => {
                let cause = format!("`{column}` is `{}`, which stands for a missing value", text.trim());
                return Err(Error::input(cause, "leave it empty for no tags, or remove the row"));
            }
            Value::String(text) => text.split(LIST_SEPARATORS).map(Value::from).collect(),
            number @ Value::Number(_) => vec![number],
            other => return Err(wrong_value(column, Some(&other), "a list of tags, which may be empty")),
        };
        let Some(flags) = self.as_flags(column, &listed)? else {
            return listed.iter().map(|tag| Ok(as_text(column, Some(tag))?.trim().to_owned())).collect();
        };
        let name = |index: usize| self.listed_labels.get(index).cloned().unwrap_or(index.to_string());
        Ok((0..flags.len()).filter(|index| flags[*index]).map(name).collect())
    }

    /// A list of 0 and 1 has a flag for each tag, unless it can be the tags' indices, none of which comes twice.
    fn as_flags(&self, column: &str, listed: &[Value]) -> Result<Option<Vec<bool>>> {
        let flag = |value: &Value| {
            if value.is_boolean() || as_number(value).is_some() { as_flag(value) } else { None }
        };
        let Some(flags) = listed.iter().map(flag).collect::<Option<Vec<bool>>>() else { return Ok(None) };
        let are_whole = listed.iter().all(|value| !value.is_f64() && !value.is_boolean());
        let count = self.listed_labels.len();
        if are_whole && flags.len() == 2 && (flags[0] == flags[1] || count == 2) {
            let cause =
                format!("`{column}` has two numbers, which could be indices or a flag for each of two tags");
            return Err(Error::input(cause, "give the tags' names, or flags as true and false"));
        }
        if are_whole && flags.len() <= 2 {
            return Ok(None);
        }
        if count > 0 && flags.len() != count {
            let cause = format!("`{column}` has {} flags, and `data.labels` {count} names", flags.len());
            return Err(Error::input(cause, "give a 0 or a 1 for each name"));
        }
        Ok(Some(flags))
    }
}
