//! The options for Python's readers that a data set's card gives with a configuration.

use encoding_rs::Encoding;
use serde_json::{Map, Value, json};

use crate::error::{Error, Result};

/// These keys say what a configuration is, or only how quickly Python reads it.
const NOT_ABOUT_ROWS: [&str; 12] = [
    "config_name",
    "data_dir",
    "data_files",
    "default",
    "description",
    "version",
    "features",
    "batch_size",
    "block_size",
    "chunksize",
    "use_threads",
    "engine",
];

/// How a file's publisher says to read it. What is not said is found as it is for a local file.
#[derive(Debug, Clone, Default)]
pub struct ReadOptions {
    pub encoding: Option<&'static Encoding>,
    pub separator: Option<u8>,
    /// Whether a table's cells may be quoted.
    pub quoting: Option<bool>,
    pub has_no_header: bool,
    /// The columns of a table that has no header.
    pub column_names: Option<Vec<String>>,
    /// The key of a JSON object under which the list of rows is.
    pub field: Option<String>,
    /// `line`, `paragraph` or `document`.
    pub sample_by: Option<String>,
}

impl ReadOptions {
    /// Whether a key of a card's configuration may change the rows.
    pub fn is_option(key: &str) -> bool {
        !NOT_ABOUT_ROWS.contains(&key)
    }

    /// Fails on an option that is not followed, since the rows would differ from the publisher's.
    pub(super) fn of(entry: &Map<String, Value>, hint: &str) -> Result<Self> {
        let mut options = Self::default();
        for (key, value) in entry.iter().filter(|(key, _)| Self::is_option(key)) {
            if options.follow(key, value, entry).is_none() {
                let cause = format!("its card reads the files with `{key}: {value}`, which is not supported");
                return Err(Error::input(cause, hint));
            }
        }
        Ok(options)
    }

    fn follow(&mut self, key: &str, value: &Value, entry: &Map<String, Value>) -> Option<()> {
        let is_given = |key: &str| entry.get(key).is_some_and(|value| !value.is_null());
        match key {
            "header" if value.is_null() => self.has_no_header = true,
            _ if value.is_null() || changes_nothing(key, value) => {}
            // With names, `header: 0` would mean that they replace the file's own.
            "header" if value == 0 && !is_given("names") && !is_given("column_names") => {}
            // Python prefers the second spelling of each of these.
            "sep" if is_given("delimiter") => {}
            "names" if is_given("column_names") => {}
            "sep" | "delimiter" => self.separator = Some(separator(value.as_str()?)?),
            "names" | "column_names" => self.column_names = serde_json::from_value(value.clone()).ok()?,
            // These are `QUOTE_MINIMAL`, `QUOTE_ALL` and `QUOTE_NONE` of Python's `csv`.
            "quoting" if value == 0 || value == 1 => self.quoting = Some(true),
            "quoting" if value == 3 => self.quoting = Some(false),
            "encoding" => self.encoding = Some(encoding(value.as_str()?)?),
            "field" => self.field = Some(value.as_str()?.to_owned()),
            "sample_by" if value == "line" || value == "paragraph" || value == "document" => {
                self.sample_by = value.as_str().map(str::to_owned);
            }
            _ => return None,
        }
        Some(())
    }
}

/// Whether an option asks for what the readers do anyway.
fn changes_nothing(key: &str, value: &Value) -> bool {
    let usual = match key {
        "header" => json!("infer"),
        "quotechar" => json!("\""),
        "encoding_errors" => json!("strict"),
        "on_bad_lines" => json!("error"),
        "doublequote" | "skip_blank_lines" => json!(true),
        "keep_default_na" | "na_filter" | "keep_linebreaks" | "skipinitialspace" | "index_col" => {
            json!(false)
        }
        "skiprows" | "skipfooter" => json!(0),
        _ => return false,
    };
    *value == usual
}

fn separator(text: &str) -> Option<u8> {
    match text.as_bytes() {
        // YAML keeps the backslash of an unquoted `\t`, and pandas reads that as a pattern for a tab.
        br"\t" => Some(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Some(*byte),
        _ => None,
    }
}

/// Takes the name of one of Python's codecs.
fn encoding(name: &str) -> Option<&'static Encoding> {
    let name = name.to_lowercase();
    let label = name.trim_end_matches("-sig").trim_end_matches("_sig");
    let spellings = [label.to_owned(), label.replace('_', "-"), label.replace(['-', '_'], "")];
    spellings.iter().find_map(|label| Encoding::for_label_no_replacement(label.as_bytes()))
}
