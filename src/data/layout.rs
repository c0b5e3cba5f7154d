//! What a row's columns mean: by the recipe's templates, or else by the columns' names.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use super::chat::{Chat, calls_tools};
use super::columns::{ColumnTemplate, Columns, propose};
use super::{Example, source::Row};
use crate::config::Recipe;
use crate::error::{Error, Result, quoted};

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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Templates,
    Tokenized,
    Messages,
    PromptCompletion,
    Alpaca,
    Text,
}

impl Layout {
    fn name(self) -> &'static str {
        match self {
            Self::Templates => "by the recipe's templates",
            Self::Tokenized => "as tokenized rows",
            Self::Messages => "as `messages`",
            Self::PromptCompletion => "as `prompt` and `completion`",
            Self::Alpaca => "as Alpaca rows",
            Self::Text => "as `text`",
        }
    }

    /// The columns that it reads, in a file whose first row is `first`.
    fn columns(self, first: &Columns) -> Vec<&'static str> {
        let of_chat = |own: &[&'static str]| [own, &["system", "tools", "chat_template_kwargs"]].concat();
        match self {
            Self::Templates => Vec::new(),
            Self::Tokenized => {
                vec!["input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"]
            }
            Self::Messages => of_chat(&["messages"]),
            Self::PromptCompletion if first.get("prompt").is_some_and(Value::is_array) => {
                of_chat(&["prompt", "completion"])
            }
            Self::PromptCompletion => vec!["prompt", "completion"],
            Self::Alpaca => of_chat(&["instruction", "input", "output", "history"]),
            Self::Text => vec!["text"],
        }
    }
}

/// Turns rows into contents.
pub struct Reader {
    system: Option<ColumnTemplate>,
    /// The templates of what is asked and of what is answered; `text` is an answer alone.
    asked: Option<ColumnTemplate>,
    answered: Option<ColumnTemplate>,
    as_chat: bool,
}

impl Reader {
    pub fn new(recipe: &Recipe) -> Result<Self> {
        let data = &recipe.data;
        let first = |choices: &[(&str, &Option<String>)]| {
            let given = choices.iter().find_map(|(key, source)| Some((*key, source.as_deref()?)));
            let compiled = given.map(|(key, source)| {
                let hint = "a template is Jinja, such as \"{{ question }}\"";
                let template = ColumnTemplate::new(recipe.place_of(key), source)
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
        Ok(Self {
            system: first(&[("data.system", &data.system)])?,
            asked,
            answered: first(&[
                ("data.assistant", &data.assistant),
                ("data.completion", &data.completion),
                ("data.text", &data.text),
            ])?,
            as_chat: data.user.is_some(),
        })
    }

    /// The layout of a file, by its first row. The more telling columns win.
    pub fn recognize(&self, first: &Row) -> Result<Layout> {
        let layouts: [(&[&str], Layout); 5] = [
            (&["input_ids"], Layout::Tokenized),
            (&["messages"], Layout::Messages),
            (&["prompt", "completion"], Layout::PromptCompletion),
            (&["instruction", "output"], Layout::Alpaca),
            (&["text"], Layout::Text),
        ];
        let fits = |names: &[&str]| names.iter().all(|name| first.columns.contains_key(*name));
        let found = layouts.iter().find(|(names, _)| fits(names)).map(|(_, layout)| *layout);
        self.answered.as_ref().map(|_| Layout::Templates).or(found).ok_or_else(|| {
            let hint = format!(
                "use the columns `messages`, `prompt` and `completion`, `instruction` and `output`, `text` or \
                 `input_ids`; or say under [data] what yours mean:\n{}",
                propose(&first.columns)
            );
            Error::input(format!("no known layout has the columns {}", quoted(first.columns.keys())), hint).at(&first.location)
        })
    }

    /// Logs how a file is read, with the columns that nothing reads and those that no row has.
    pub fn announce(&self, file: &Path, layout: Layout, rows: &[Row]) {
        let given: BTreeSet<&str> =
            rows.iter().flat_map(|row| row.columns.keys()).map(String::as_str).collect();
        let templates = || [&self.system, &self.asked, &self.answered].into_iter().flatten();
        let mut used: BTreeSet<&str> = templates().flat_map(|template| template.reads(&given)).collect();
        used.extend(rows.first().map(|first| layout.columns(&first.columns)).unwrap_or_default());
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

    pub fn read(&self, layout: Layout, columns: &Columns) -> Result<Content> {
        let render =
            |template: &Option<ColumnTemplate>| template.as_ref().map(|one| one.render(columns)).transpose();
        let mut content = match layout {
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
            Layout::Messages => chat(columns, Vec::new(), messages(columns, "messages")?)?,
            Layout::PromptCompletion if columns.get("prompt").is_some_and(Value::is_array) => {
                chat(columns, messages(columns, "prompt")?, messages(columns, "completion")?)?
            }
            Layout::PromptCompletion => {
                Content::Plain { prompt: text(columns, "prompt")?, completion: text(columns, "completion")? }
            }
            Layout::Alpaca => alpaca(columns)?,
            Layout::Text => Content::Plain { prompt: String::new(), completion: text(columns, "text")? },
        };
        match (&mut content, render(&self.system)?) {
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

fn wrong(name: &str, value: Option<&Value>, wanted: &str) -> Error {
    let found = match value {
        None => "is missing".to_owned(),
        Some(Value::Array(_)) => "is a list of something else".to_owned(),
        Some(Value::Object(_)) => "is an object".to_owned(),
        Some(other) => format!("is {:.40}", other.to_string()),
    };
    Error::input(format!("`{name}` must be {wanted}, but {found}"), "mend or remove the row")
}

fn as_text(name: &str, value: Option<&Value>) -> Result<String> {
    match value {
        Some(Value::String(text)) => Ok(text.clone()),
        Some(Value::Number(number)) => Ok(number.to_string()),
        other => Err(wrong(name, other, "text")),
    }
}

fn text(columns: &Columns, name: &str) -> Result<String> {
    as_text(name, columns.get(name))
}

fn present<'a>(columns: &'a Columns, name: &str) -> Option<&'a Value> {
    columns.get(name).filter(|value| !value.is_null() && *value != "")
}

fn alpaca(columns: &Columns) -> Result<Content> {
    let optional = |name| present(columns, name).map(|_| text(columns, name)).transpose();
    let mut turns = Vec::new();
    if let Some(history) = present(columns, "history") {
        let rounds: Vec<[String; 2]> = serde_json::from_value(history.clone())
            .map_err(|_| wrong("history", Some(history), "a list of [question, answer] pairs"))?;
        turns.extend(
            rounds.iter().flat_map(|[asked, answered]| [turn("user", asked), turn("assistant", answered)]),
        );
    }
    let request = text(columns, "instruction")?
        + &optional("input")?.map_or(String::new(), |input| format!("\n\n{input}"));
    turns.extend([turn("user", &request), turn("assistant", &text(columns, "output")?)]);
    chat(columns, Vec::new(), turns)
}

fn messages(columns: &Columns, name: &str) -> Result<Vec<Value>> {
    const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
    let list = columns.get(name).and_then(Value::as_array).filter(|list| list.iter().all(Value::is_object));
    let mut list = list.ok_or_else(|| wrong(name, columns.get(name), "a list of messages"))?.clone();
    for (index, message) in list.iter_mut().enumerate() {
        let field = |field: &str| format!("{name}[{index}].{field}");
        if !ROLES.iter().any(|role| message["role"] == *role) {
            return Err(wrong(&field("role"), message.get("role"), &format!("one of {}", quoted(ROLES))));
        }
        if !message["weight"].is_null() && !matches!(message["weight"].as_f64(), Some(0.0 | 1.0)) {
            return Err(wrong(&field("weight"), message.get("weight"), "0 or 1"));
        }
        message["content"] = match message.get("content") {
            None | Some(Value::Null) if calls_tools(message) => "".into(),
            Some(Value::Array(parts)) => joined(&field("content"), parts)?.into(),
            content => as_text(&field("content"), content)?.into(),
        };
    }
    Ok(list)
}

/// Content that comes in parts, as OpenAI's interface allows.
fn joined(name: &str, parts: &[Value]) -> Result<String> {
    let text = |(index, part): (usize, &Value)| match part.get("type") {
        Some(kind) if kind == "text" => as_text(&format!("{name}[{index}].text"), part.get("text")),
        kind => Err(wrong(&format!("{name}[{index}].type"), kind, "\"text\"")),
    };
    parts.iter().enumerate().map(text).collect()
}

/// Only the turns of `trained` may be trained.
fn chat(columns: &Columns, context: Vec<Value>, trained: Vec<Value>) -> Result<Content> {
    let mut chat = Chat { context_turns: context.len(), ..Chat::new([context, trained].concat()) };
    if let Some(given) = present(columns, "tools") {
        let parsed = given.as_str().map_or(Some(given.clone()), |text| serde_json::from_str(text).ok());
        let tools = parsed.filter(Value::is_array).ok_or_else(|| wrong("tools", Some(given), "a list"))?;
        chat.variables.insert("tools".to_owned(), if tools == json!([]) { Value::Null } else { tools });
    }
    if let Some(given) = present(columns, "chat_template_kwargs") {
        chat.variables.extend(
            given
                .as_object()
                .cloned()
                .ok_or_else(|| wrong("chat_template_kwargs", Some(given), "an object"))?,
        );
    }
    if present(columns, "system").is_some() {
        chat.default_system(&text(columns, "system")?);
    }
    Ok(Content::Chat(chat))
}

fn tokenized(columns: &Columns) -> Result<Content> {
    let numbers = |name: &str, wanted: &str| {
        let number = |item: &Value| match item.as_i64()? {
            -100 if name == "labels" => Some(Example::UNTRAINED),
            other => u32::try_from(other).ok().filter(|id| *id != Example::UNTRAINED),
        };
        let list = columns
            .get(name)
            .and_then(Value::as_array)
            .and_then(|list| list.iter().map(number).collect::<Option<Vec<_>>>());
        list.ok_or_else(|| wrong(name, columns.get(name), wanted))
    };
    let tokens = numbers("input_ids", "a list of token ids")?;
    let parallel = |name: &str, wanted: &str| {
        let list = present(columns, name).map(|_| numbers(name, wanted)).transpose()?;
        match list {
            Some(list) if list.len() != tokens.len() => {
                let cause = format!("`{name}` has {} entries, and `input_ids` {}", list.len(), tokens.len());
                Err(Error::input(cause, "give one entry for each token, not shifted"))
            }
            list => Ok(list),
        }
    };
    let mut labels = parallel("labels", "a list of token ids and -100")?.unwrap_or_else(|| tokens.clone());
    for name in ["completion_mask", "assistant_masks"] {
        let mask = parallel(name, "a list of 0 and 1")?.unwrap_or_default();
        labels
            .iter_mut()
            .zip(mask)
            .filter(|(_, on)| *on == 0)
            .for_each(|(label, _)| *label = Example::UNTRAINED);
    }
    // Padding is left out: no other token attends to it.
    let real = parallel("attention_mask", "a list of 0 and 1")?;
    let pairs = tokens
        .iter()
        .zip(labels)
        .enumerate()
        .filter(|(at, _)| real.as_ref().is_none_or(|real| real[*at] != 0));
    let (tokens, labels) = pairs.map(|(_, (token, label))| (*token, label)).unzip();
    Ok(Content::Tokens { tokens, labels })
}
