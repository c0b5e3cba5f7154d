//! The layouts that a file's rows can have.

use serde_json::Value;

use super::chat::turn;
use super::columns::recipe_line;
use super::fields::{present, text, unwrapped, wrong_value};
use super::keys::ignoring;
use super::messages::{MessageReader, holds_messages};
use super::names;
use crate::data::source::Columns;
use crate::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Templates,
    Tokenized,
    /// The messages are in this column, unless the recipe names one.
    Messages(&'static str),
    PromptCompletion,
    /// One column holds the user's question, and one the answer.
    Round {
        asked: &'static str,
        answered: &'static str,
    },
    Text,
    /// Each part is read by its template, or else from its column. This names the prompt's column, if there is one.
    Pair(Option<&'static str>),
    TokenizedPair,
    /// The columns of a classifier's one or two texts.
    Texts(&'static str, Option<&'static str>),
    Page,
    TokenizedClass,
    /// This column holds a prompt that the model answers itself.
    Asked(&'static str),
    /// This column holds a list of words.
    Words(&'static str),
    /// The columns of an anchor and of its match, each of which a template may replace.
    Matches(&'static str, &'static str),
}

impl Layout {
    pub fn name(self) -> String {
        match self {
            Self::Templates => "by the recipe's templates",
            Self::Tokenized | Self::TokenizedPair | Self::TokenizedClass => "as tokenized rows",
            Self::Messages("conversations") => "as ShareGPT conversations",
            Self::Messages(_) => "as chats",
            Self::PromptCompletion => "as `prompt` and `completion`",
            Self::Round { asked: "instruction", answered: "output" } => "as Alpaca rows",
            Self::Round { asked: "instruction", .. } => "as Dolly rows",
            Self::Round { answered: names::CALLS, .. } => "as xLAM rows",
            Self::Round { asked, answered } => return format!("as `{asked}` and `{answered}`"),
            Self::Text => "as `text`",
            Self::Pair(None) => "as pairs",
            Self::Pair(Some(prompt)) => return format!("as pairs that answer `{prompt}`"),
            Self::Page => "as pages",
            Self::Asked("") => "as prompts",
            Self::Asked(column) => return format!("as prompts in `{column}`"),
            Self::Words(column) => return format!("as words in `{column}`"),
            Self::Matches(..) => "as anchors and their matches",
            Self::Texts(first, None) => return format!("as `{first}`"),
            Self::Texts(first, Some(second)) => return format!("as `{first}` and `{second}`"),
        }
        .to_owned()
    }

    /// The lines under [data] that choose it, of the layouts that can be confused.
    pub fn recipe_lines(self, first: &Columns) -> Option<String> {
        match self {
            Self::Messages(column) => Some(format!("  messages = \"{column}\"")),
            Self::PromptCompletion => {
                Some(["prompt", "completion"].map(|name| recipe_line(name, name)).join("\n"))
            }
            Self::Round { asked, answered } => {
                let mut parts = vec![asked];
                parts.extend(names::contexts(asked).iter().filter(|name| first.contains_key(**name)));
                let printed: Vec<String> = parts.iter().map(|name| format!("{{{{ {name} }}}}")).collect();
                Some(format!(
                    "  user = \"{}\"\n{}",
                    printed.join("\\n\\n"),
                    recipe_line("assistant", answered)
                ))
            }
            _ => None,
        }
    }

    pub fn is_tokenized(self) -> bool {
        matches!(self, Self::Tokenized | Self::TokenizedPair | Self::TokenizedClass)
    }
}

impl MessageReader {
    /// The turns up to the answer: the rounds in `history`, and then the question in the column `asked`.
    ///
    /// The question's context, if it has one, follows it after a blank line.
    pub fn question(&self, columns: &Columns, asked: &str) -> Result<Vec<Value>> {
        let mut turns = Vec::new();
        if let Some(history) = present(columns, "history") {
            let rounds: Vec<[String; 2]> = serde_json::from_value(unwrapped(history).into_owned())
                .map_err(|_| wrong_value("history", Some(history), "a list of [question, answer] pairs"))?;
            for [question, answer] in rounds {
                turns.push(turn("user", &question));
                turns.push(turn("assistant", &answer));
            }
        }
        if holds_messages(columns, asked) {
            if let Some(context) = names::contexts(asked).iter().find(|name| present(columns, name).is_some())
            {
                let cause = format!("`{asked}` is a list of messages, which has no place for `{context}`");
                return Err(Error::input(cause, format!("put it into a message, or {}", ignoring(context))));
            }
            turns.extend(self.read(columns, asked)?);
            return Ok(turns);
        }
        let mut parts = vec![text(columns, asked)?];
        for context in names::contexts(asked) {
            if present(columns, context).is_some() {
                parts.push(text(columns, context)?);
            }
        }
        turns.push(turn("user", &parts.join("\n\n")));
        Ok(turns)
    }
}
