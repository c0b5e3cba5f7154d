//! The recipe's `[data]` section.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::choices::{TrainOn, choices};
use super::sources::Files;

pub const TEMPLATE_ARGUMENTS_KEY: &str = "data.chat_template_kwargs";
/// The chat template gets these from the chat itself.
pub const RESERVED_TEMPLATE_ARGUMENTS: [&str; 2] = ["messages", "add_generation_prompt"];

choices! {
    pub enum BoxUnits { Pixels, Normalized }
    pub enum SampleBy { Line, Paragraph, Document }
    #[derive(Default)]
    pub enum HoldOutBy { #[default] Prompt, Row }
    /// What becomes of a row that is over `max_length`.
    #[derive(Default)]
    pub enum Overlong {
        /// Plain text is split, and other rows are cut. It becomes `Split` unless the user has set `max_length`.
        #[default]
        Auto,
        /// Plain text is split, and any other row stops the run.
        Split,
        Truncate,
        Drop,
        Error,
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Data {
    pub train: Files,
    pub eval: Files,
    /// The `max_rows` of each training source that has none of its own.
    pub max_rows: Option<NonZeroUsize>,
    pub eval_fraction: Option<f64>,
    pub hold_out_by: HoldOutBy,
    /// Read it through [`Self::length_limit`].
    pub max_length: Option<NonZeroUsize>,
    pub max_prompt_length: Option<NonZeroUsize>,
    pub max_completion_length: Option<NonZeroUsize>,
    pub overlong: Overlong,
    /// The size of a pack, where that is less than `max_length`.
    pub pack_length: Option<NonZeroUsize>,
    pub skip_bad_rows: bool,
    /// The encoding of the text files, where their bytes do not show it.
    pub encoding: Option<String>,
    /// What a row of a plain text file is.
    pub sample_by: Option<SampleBy>,
    pub train_on: TrainOn,
    /// Whether a plain `prompt` is the user's turn of a chat. A run that starts from a chat's adapter sets it.
    pub as_chat: Option<bool>,
    /// Whether `tokenizer.json` is used as it is, without what transformers changes on loading it.
    pub raw_tokenizer: Option<bool>,
    pub chat_template: Option<PathBuf>,
    /// Read it through [`Self::template_date`].
    pub template_date: Option<String>,
    /// What the chat template is given besides the messages, such as `enable_thinking`. A row's own entries win.
    #[serde(skip_serializing_if = "serde_json::Map::is_empty")]
    pub chat_template_kwargs: serde_json::Map<String, serde_json::Value>,
    /// The keys of messages and the columns that mean nothing for training, and would otherwise be refused.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ignored_keys: Vec<String>,
    /// The column of a chat's messages.
    pub messages: Option<String>,
    pub system: Option<String>,
    pub user: Option<String>,
    pub assistant: Option<String>,
    pub prompt: Option<String>,
    pub completion: Option<String>,
    pub chosen: Option<String>,
    pub rejected: Option<String>,
    pub text: Option<String>,
    pub text_pair: Option<String>,
    pub anchor: Option<String>,
    pub positive: Option<String>,
    pub negative: Option<String>,
    /// The column of a row's label, of its tags or of its number.
    pub label: Option<String>,
    pub labels: Option<Vec<String>>,
    /// The names of the columns of a table that has no header.
    pub columns: Option<Vec<String>>,
    pub box_units: Option<BoxUnits>,
}

impl Data {
    /// The most tokens of a row, as far as the recipe says.
    pub fn length_limit(&self) -> usize {
        match (self.max_length, self.max_prompt_length, self.max_completion_length) {
            (Some(limit), _, _) => limit.get(),
            (None, Some(prompt), Some(completion)) => prompt.get().saturating_add(completion.get()),
            _ => usize::MAX,
        }
    }

    /// The date that a chat template is told.
    pub fn template_date(&self) -> jiff::civil::Date {
        self.template_date
            .as_ref()
            .and_then(|date| date.parse().ok())
            .unwrap_or_else(|| jiff::Zoned::now().date())
    }

    pub fn has_eval(&self) -> bool {
        !self.eval.0.is_empty() || self.eval_fraction.is_some()
    }
}
