//! What a row's columns mean: by the recipe's templates, or else by the columns' names.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::columns::{ColumnTemplate, Columns};
use super::messages::{self, messages, unwrapped};
use crate::config::{BoxUnits, Recipe, Task};
use crate::data::Example;
use crate::data::tokenizer::template::Chat;
use crate::error::{Error, Result};

/// A row, whatever its columns were.
pub enum Content {
    /// Plain text is a completion with an empty prompt.
    Plain {
        prompt: String,
        completion: String,
    },
    Chat(Chat),
    Tokens {
        tokens: Vec<u32>,
        labels: Vec<u32>,
    },
}

impl Content {
    /// What the row itself says. Plain text has no prompt, and a turn that calls tools needs no text.
    pub fn texts(&self) -> Vec<&str> {
        match self {
            Self::Plain { prompt, completion } if prompt.is_empty() => vec![completion],
            Self::Plain { prompt, completion } => vec![prompt, completion],
            Self::Chat(chat) => {
                let says = |message: &&Value| message["content"] != "" || message["tool_calls"].is_null();
                chat.messages.iter().filter(says).filter_map(|message| message["content"].as_str()).collect()
            }
            Self::Tokens { .. } => Vec::new(),
        }
    }
}

/// The columns of one round of a chat. The user says what is asked, a blank line and the context, if any.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Round {
    pub asked: &'static str,
    pub answered: &'static str,
}

impl Round {
    /// The columns that may hold its context; Alpaca's and Dolly's come first.
    pub fn contexts(self) -> &'static [&'static str] {
        if self.asked == "instruction" { &["input", "context"] } else { &["context"] }
    }

    /// The turns up to the answer.
    pub fn prompt(self, columns: &Columns) -> Result<Vec<Value>> {
        let mut turns = Vec::new();
        if let Some(history) = present(columns, "history") {
            let rounds: Vec<[String; 2]> = serde_json::from_value(unwrapped(history))
                .map_err(|_| wrong("history", Some(history), "a list of [question, answer] pairs"))?;
            turns.extend(
                rounds
                    .iter()
                    .flat_map(|[asked, answered]| [turn("user", asked), turn("assistant", answered)]),
            );
        }
        let contexts = self.contexts().iter().filter(|name| present(columns, name).is_some());
        let parts = [&self.asked].into_iter().chain(contexts).map(|name| text(columns, name));
        turns.push(turn("user", &parts.collect::<Result<Vec<_>>>()?.join("\n\n")));
        Ok(turns)
    }
}

/// The columns that may hold a chat's system message.
pub const SYSTEM: [&str; 2] = ["system", "system_prompt"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Templates,
    Tokenized,
    /// In this column, unless the recipe names one.
    Messages(&'static str),
    PromptCompletion,
    Round(Round),
    Text,
    /// Each part by its template, or else from its column. The prompt's is named, if there is one.
    Pair(Option<&'static str>),
    TokenizedPair,
    /// The columns of a classifier's one or two texts.
    Texts(&'static str, Option<&'static str>),
    Page,
    TokenizedClass,
}

/// Turns rows into contents.
pub struct Reader {
    pub task: Task,
    pub system: Option<ColumnTemplate>,
    /// The templates of what is asked and of what is answered; `text` is an answer alone.
    pub asked: Option<ColumnTemplate>,
    pub answered: Option<ColumnTemplate>,
    /// That of the rejected answer, or of a classifier's second text.
    pub second: Option<ColumnTemplate>,
    pub as_chat: bool,
    pub label: Option<String>,
    pub messages: Option<String>,
    /// The names that are looked for, by their plain spelling.
    pub spellings: HashMap<String, Vec<String>>,
    pub of_pages: bool,
    pub box_units: Option<BoxUnits>,
}

impl Reader {
    pub fn new(recipe: &Recipe, of_pages: bool) -> Result<Self> {
        let data = &recipe.data;
        if of_pages && data.text.is_some() {
            return Err(recipe.error(
                "data.text",
                "is set, but this model reads a page's `words`",
                "remove it",
            ));
        }
        if !of_pages && data.box_units.is_some() {
            return Err(recipe.error(
                "data.box_units",
                "is set, but only LayoutLMv2 reads boxes",
                "remove it",
            ));
        }
        let first = |choices: &[(&'static str, &Option<String>)]| {
            let given = choices.iter().find_map(|(key, source)| Some((*key, source.as_deref()?)));
            let compiled = given.map(|(key, source)| {
                let hint = "a template is Jinja, such as \"{{ question }}\"";
                let template = ColumnTemplate::new(key, recipe.place_of(key), source)
                    .map_err(|cause| recipe.error(key, format!("is not a valid template: {cause}"), hint))?;
                if !["data.system", "data.user", "data.prompt"].contains(&key) && template.is_constant() {
                    return Err(recipe.error(
                        key,
                        "uses no column, so every row would teach the same text",
                        hint,
                    ));
                }
                Ok(template)
            });
            compiled.transpose()
        };
        let asked = first(&[("data.user", &data.user), ("data.prompt", &data.prompt)])?;
        if let Some(asked) = asked.as_ref().filter(|asked| asked.is_constant()) {
            tracing::warn!("{} uses no column, so every row gets the same prompt", asked.place);
        }
        let reader = Self {
            task: recipe.train.task,
            system: first(&[("data.system", &data.system)])?,
            asked,
            answered: first(&[
                ("data.assistant", &data.assistant),
                ("data.completion", &data.completion),
                ("data.chosen", &data.chosen),
                ("data.text", &data.text),
            ])?,
            second: first(&[("data.rejected", &data.rejected), ("data.text_pair", &data.text_pair)])?,
            as_chat: data.user.is_some(),
            label: data.label.clone(),
            of_pages,
            box_units: data.box_units,
            messages: data.messages.clone(),
            spellings: HashMap::new(),
        };
        Ok(Self { spellings: reader.wanted_spellings(), ..reader })
    }

    /// A row of supervised fine-tuning.
    pub fn read(&self, layout: Layout, columns: &Columns) -> Result<Content> {
        let render =
            |template: &Option<ColumnTemplate>| template.as_ref().map(|one| one.render(columns)).transpose();
        let content = match layout {
            Layout::Templates => {
                let (prompt, completion) =
                    (render(&self.asked)?.unwrap_or_default(), render(&self.answered)?.unwrap_or_default());
                match self.as_chat {
                    true => {
                        Content::Chat(Chat::new(vec![turn("user", &prompt), turn("assistant", &completion)]))
                    }
                    false => Content::Plain { prompt, completion },
                }
            }
            Layout::Tokenized => tokenized(columns)?,
            Layout::Messages(usual) => {
                chat(columns, Vec::new(), messages(columns, self.messages.as_deref().unwrap_or(usual))?)?
            }
            Layout::PromptCompletion if columns.get("prompt").is_some_and(Value::is_array) => {
                chat(columns, messages(columns, "prompt")?, messages(columns, "completion")?)?
            }
            Layout::PromptCompletion => {
                Content::Plain { prompt: text(columns, "prompt")?, completion: text(columns, "completion")? }
            }
            Layout::Round(round) => {
                let answer = turn("assistant", &text(columns, round.answered)?);
                chat(columns, Vec::new(), [round.prompt(columns)?, vec![answer]].concat())?
            }
            _ => Content::Plain { prompt: String::new(), completion: text(columns, "text")? },
        };
        self.with_system(content, columns)
    }

    pub fn with_system(&self, mut content: Content, columns: &Columns) -> Result<Content> {
        match (&mut content, self.system.as_ref().map(|system| system.render(columns)).transpose()?) {
            (Content::Chat(chat), Some(system)) => chat.default_system(&system),
            (_, Some(_)) => {
                return Err(Error::input(
                    "`data.system` is set, but this row is not a chat",
                    "remove the key",
                ));
            }
            (_, None) => {}
        }
        Ok(content)
    }
}

pub fn turn(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

pub fn wrong(name: &str, value: Option<&Value>, wanted: &str) -> Error {
    let found = match value {
        None => "is missing".to_owned(),
        Some(Value::Array(_)) => "is a list of something else".to_owned(),
        Some(Value::Object(_)) => "is an object".to_owned(),
        Some(other) => format!("is {:.40}", other.to_string()),
    };
    Error::input(format!("`{name}` must be {wanted}, but {found}"), "mend or remove the row")
}

pub fn as_text(name: &str, value: Option<&Value>) -> Result<String> {
    match value {
        Some(Value::String(text)) => Ok(text.clone()),
        Some(value @ (Value::Number(_) | Value::Bool(_))) => Ok(value.to_string()),
        other => Err(wrong(name, other, "text")),
    }
}

pub fn text(columns: &Columns, name: &str) -> Result<String> {
    as_text(name, columns.get(name))
}

pub fn present<'a>(columns: &'a Columns, name: &str) -> Option<&'a Value> {
    columns.get(name).filter(|value| !value.is_null() && *value != "")
}

/// Only the turns of `trained` may be trained.
pub fn chat(columns: &Columns, context: Vec<Value>, trained: Vec<Value>) -> Result<Content> {
    chat_of(columns, context, trained).map(Content::Chat)
}

pub fn chat_of(columns: &Columns, context: Vec<Value>, trained: Vec<Value>) -> Result<Chat> {
    let mut chat = Chat { context_turns: context.len(), ..Chat::new([context, trained].concat()) };
    chat.variables
        .insert("tools".to_owned(), messages::tools(columns, columns.contains_key("conversations"))?);
    if let Some(given) = present(columns, "chat_template_kwargs") {
        let Value::Object(variables) = unwrapped(given) else {
            return Err(wrong("chat_template_kwargs", Some(given), "an object"));
        };
        chat.variables.extend(variables);
    }
    if let Some(name) = SYSTEM.into_iter().find(|name| present(columns, name).is_some()) {
        chat.default_system(&text(columns, name)?);
    }
    Ok(chat)
}

/// The columns of a tokenized row, each of which has an entry for every token.
pub struct TokenColumns<'a> {
    columns: &'a Columns,
    pub tokens: Vec<u32>,
}

impl<'a> TokenColumns<'a> {
    pub fn new(columns: &'a Columns) -> Result<Self> {
        Ok(Self { columns, tokens: numbers(columns, "input_ids", "a list of token ids")? })
    }

    pub fn parallel(&self, name: &str, wanted: &str) -> Result<Option<Vec<u32>>> {
        match present(self.columns, name).map(|_| numbers(self.columns, name, wanted)).transpose()? {
            Some(list) if list.len() != self.tokens.len() => {
                let cause =
                    format!("`{name}` has {} entries, and `input_ids` {}", list.len(), self.tokens.len());
                Err(Error::input(cause, "give one entry for each token, not shifted"))
            }
            list => Ok(list),
        }
    }

    /// Padding is left out: no other token attends to it.
    pub fn unpadded<T: Copy>(&self, entries: &[T]) -> Result<Vec<T>> {
        let Some(real) = self.parallel("attention_mask", "a list of 0 and 1")? else {
            return Ok(entries.to_vec());
        };
        Ok(entries.iter().zip(real).filter(|(_, real)| *real != 0).map(|(entry, _)| *entry).collect())
    }
}

fn numbers(columns: &Columns, name: &str, wanted: &str) -> Result<Vec<u32>> {
    let number = |item: &Value| match item.as_i64()? {
        -100 if name == "labels" => Some(Example::UNTRAINED),
        other => u32::try_from(other).ok().filter(|id| *id != Example::UNTRAINED),
    };
    let list = columns.get(name).and_then(Value::as_array).and_then(|list| list.iter().map(number).collect());
    list.ok_or_else(|| wrong(name, columns.get(name), wanted))
}

pub fn tokenized(columns: &Columns) -> Result<Content> {
    let given = TokenColumns::new(columns)?;
    let mut labels =
        given.parallel("labels", "a list of token ids and -100")?.unwrap_or_else(|| given.tokens.clone());
    for name in ["completion_mask", "assistant_masks"] {
        let mask = given.parallel(name, "a list of 0 and 1")?.unwrap_or_default();
        labels
            .iter_mut()
            .zip(mask)
            .filter(|(_, on)| *on == 0)
            .for_each(|(label, _)| *label = Example::UNTRAINED);
    }
    Ok(Content::Tokens { tokens: given.unpadded(&given.tokens)?, labels: given.unpadded(&labels)? })
}
