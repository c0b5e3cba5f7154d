//! Questions for a model to answer: typed ones, and the rows of a file.

use std::path::Path;

use serde_json::Value;

use super::layout::columns::{ColumnTemplate, Columns};
use super::layout::messages::{messages, unwrapped};
use super::layout::reader::{Reader, Round, chat_of, present, turn};
use super::source::{self, DataFile, Location};
use super::tokenizer::template::Chat;
use super::{Prompting, Tokenizer};
use crate::config::Recipe;
use crate::error::{Error, Result, quoted};

const CHATS: [&str; 4] = ["messages", "conversations", "conversation", "prompt"];
const QUESTIONS: [&str; 8] =
    ["prompt", "instruction", "question", "query", "problem", "input", "user", "text"];

/// What a row of a file asks.
pub struct Prompt {
    pub location: Location,
    /// Its text, or its messages.
    pub asked: Value,
    pub tokens: Vec<u32>,
}

/// Puts questions as training did.
pub struct Prompter<'a> {
    pub tokenizer: &'a Tokenizer,
    pub prompting: &'a Prompting,
    /// It stands in for the run's system message, but not for a row's own.
    pub system: Option<&'a str>,
}

impl Prompter<'_> {
    /// `history` has the earlier questions with their answers; only a chat has a place for them.
    pub fn typed(&self, history: &[[String; 2]], question: &str) -> Result<Vec<u32>> {
        if !self.prompting.chat {
            return self.plain(question);
        }
        let earlier = history.iter().flat_map(|[asked, said]| [turn("user", asked), turn("assistant", said)]);
        self.chat(Chat::new(earlier.chain([turn("user", question)]).collect()), None)
    }

    fn plain(&self, text: &str) -> Result<Vec<u32>> {
        if self.system.is_some() {
            let cause = "--system needs a chat, but this model is prompted with plain text";
            return Err(Error::input(cause, "leave it out, or put its text into the prompt"));
        }
        self.tokenizer.plain_prompt(text)
    }

    /// `rendered` is what the run's template makes of a row for a system message.
    fn chat(&self, mut chat: Chat, rendered: Option<&str>) -> Result<Vec<u32>> {
        chat.default_system(
            self.system.or(rendered).or(self.prompting.system.as_deref()).unwrap_or_default(),
        );
        if !self.tokenizer.chat_template()?.has_tools && chat.uses_tools() {
            chat.write_tools_as_text();
        }
        self.tokenizer.chat_prompt(&chat)
    }

    /// Every row of a file, in its order. `recipe` has the run's templates, and says how to read the file.
    pub fn file(&self, path: &Path, recipe: &Recipe) -> Result<Vec<Prompt>> {
        let (file, reader) = (DataFile::open(path)?, Reader::new(recipe, false)?);
        let mut notes = Vec::new();
        let items = source::read(&file, &recipe.data, &|names| is_header(&reader, names), &mut notes);
        notes.iter().for_each(|note| note.log(&file));
        let prompt = |item: source::Item| {
            let location = Location { file: file.path.clone(), position: item.position };
            let columns = item.row.parse(|name| !reader.computes_with(name));
            let read = columns.and_then(|columns| self.row(&reader, &reader.respell(columns)?));
            let (asked, tokens) = read.map_err(|error| error.at(&location))?;
            Ok(Prompt { location, asked, tokens })
        };
        let prompts: Vec<_> = items?.map(|item| prompt(item?)).collect::<Result<_>>()?;
        if prompts.is_empty() { Err(source::no_rows(path)) } else { Ok(prompts) }
    }

    fn row(&self, reader: &Reader, columns: &Columns) -> Result<(Value, Vec<u32>)> {
        let (turns, is_chat) = self.turns(reader, columns)?;
        let asked = match &turns[..] {
            [] => return Err(Error::input("this row has nothing to answer", "mend or remove it")),
            [only] if only["role"] == "user" => only["content"].clone(),
            all => all.into(),
        };
        let tokens = match asked.as_str() {
            Some(text) if !is_chat => self.plain(text)?,
            _ => {
                self.chat(chat_of(columns, turns, Vec::new())?, render(&reader.system, columns)?.as_deref())?
            }
        };
        Ok((asked, tokens))
    }

    /// A row's turns before the answer, and whether they are a chat.
    fn turns(&self, reader: &Reader, columns: &Columns) -> Result<(Vec<Value>, bool)> {
        if let Some(text) = render(&reader.asked, columns)? {
            return Ok((vec![turn("user", &text)], reader.as_chat));
        }
        let is_chat = |name: &&str| {
            present(columns, name).is_some_and(|value| *name != "prompt" || are_messages(value))
        };
        if let Some(name) = reader.messages.as_deref().into_iter().chain(CHATS).find(is_chat) {
            let mut turns = messages(columns, name)?;
            turns.pop_if(|last| last["role"] == "assistant");
            return Ok((turns, true));
        }
        let asked = QUESTIONS.into_iter().find(|name| present(columns, name).is_some()).ok_or_else(|| {
            let cause = format!("this row has no prompt in its columns {}", quoted(columns.keys()));
            Error::input(cause, format!("put it in `messages`, or in one of {}", quoted(QUESTIONS)))
        })?;
        Ok((Round { asked, answered: "" }.prompt(columns)?, self.prompting.chat))
    }
}

/// A question may be JSON too.
fn are_messages(value: &Value) -> bool {
    !value.is_string() && (value.is_array() || value.is_object()) || unwrapped(value)[0]["role"].is_string()
}

/// `None` unless the row has one of the columns that the template reads.
fn render(template: &Option<ColumnTemplate>, columns: &Columns) -> Result<Option<String>> {
    let applies =
        |one: &&ColumnTemplate| one.is_constant() || one.names().any(|name| columns.contains_key(name));
    template.as_ref().filter(applies).map(|template| template.render(columns)).transpose()
}

fn is_header(reader: &Reader, names: &[String]) -> bool {
    let own = reader.asked.iter().flat_map(ColumnTemplate::names).chain(reader.messages.as_deref());
    let columns = reader.respell(names.iter().map(|name| (name.trim().to_owned(), Value::Null)).collect());
    columns.is_ok_and(|columns| own.chain(CHATS).chain(QUESTIONS).any(|name| columns.contains_key(name)))
}
