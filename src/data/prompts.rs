//! Questions for a model to answer: typed ones, and the rows of a file.

use std::path::Path;

use serde_json::{Map, Value};

use super::answer::AnswerFormat;
use super::input::{InputRow, input_rows};
use super::layout::columns::ColumnTemplate;
use super::layout::names::{self, CHATS};
use super::layout::{Chat, RowReader, holds_messages, present, turn};
use super::prompting::Prompting;
use super::source::{self, Columns, DataFile};
use super::tokenizer::Tokenizer;
use crate::config::Recipe;
use crate::error::{Error, Result, quoted};

/// Any text can be a prompt, so `text` counts here too.
fn question_columns() -> impl Iterator<Item = &'static str> {
    names::questions().chain(["text"])
}

/// What a row of a file asks.
pub struct Prompt {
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

impl Tokenizer {
    /// The tokens with which training would have begun the answer to `text`.
    pub fn prompt(&self, prompting: &Prompting, text: &str) -> Result<Vec<u32>> {
        Prompter { tokenizer: self, prompting, system: None }.typed(&[], text)
    }

    /// Refuses a template argument that would change nothing.
    pub fn check_arguments(&self, arguments: &Map<String, Value>) -> Result<()> {
        let templates = [self.chat_template_for(false)?, self.chat_template_for(true)?];
        // Tools are written as text for a template that has none.
        let is_read =
            |name: &str| name == "tools" || templates.iter().any(|template| template.mentions(name));
        let Some(name) = arguments.keys().find(|name| !is_read(name)) else { return Ok(()) };
        let cause = format!("the chat template does not read the argument `{name}`");
        Err(Error::input(cause, "leave it out, or check its spelling in the template"))
    }
}

impl Prompter<'_> {
    /// `history` has the earlier questions with their answers; only a chat has a place for them.
    pub fn typed(&self, history: &[[Value; 2]], question: &str) -> Result<Vec<u32>> {
        if !self.prompting.chat {
            return self.framed(question);
        }
        let earlier = history.iter().flatten().cloned();
        self.chat(Chat::new(earlier.chain([turn("user", question)]).collect()), None)
    }

    /// A question and the model's answer to it, as a client would send them back.
    pub fn round(&self, question: &str, answer: &str) -> [Value; 2] {
        let format = AnswerFormat::of(self.tokenizer, &self.prompting.chat_template_kwargs);
        [turn("user", question), format.parse(answer, &[]).into_turn()]
    }

    /// The tokens of a client's chat, and the format of its answer. `request` has `messages`, and may have `tools`
    /// and `chat_template_kwargs`.
    pub fn request(&self, reader: &RowReader, request: &Columns) -> Result<(Vec<u32>, AnswerFormat)> {
        let turns = reader.message_reader.read(request, "messages")?;
        if turns.last().is_none_or(|last| last["role"] == "assistant") {
            return Err(Error::input(
                "the last message must be a user's or a tool's",
                "end them with a question",
            ));
        }
        let mut chat = reader.chat_of(request, turns, Vec::new())?;
        if self.prompting.chat {
            self.complete(&mut chat, None);
            return Ok((
                self.tokenizer.chat_prompt(&chat)?,
                AnswerFormat::of(self.tokenizer, &chat.variables),
            ));
        }
        match &chat.messages[..] {
            [only] if only["role"] == "user" && chat.variables.values().all(Value::is_null) => {
                Ok((self.framed(only["content"].as_str().unwrap_or_default())?, AnswerFormat::default()))
            }
            _ => Err(Error::input(
                "this model is prompted with plain text, which has no place for other turns, tools or template arguments",
                "give one message from the user",
            )),
        }
    }

    /// The text of `prompt` without what [`Self::typed`] puts around a question, where it has that.
    pub(super) fn question_in(&self, prompt: &[u32]) -> Result<String> {
        const STAND_IN: &str = "zqzq";
        let text = self.tokenizer.decode(prompt)?;
        let frame =
            self.typed(&[], STAND_IN).and_then(|frame| self.tokenizer.decode(&frame)).unwrap_or_default();
        let Some((before, after)) = frame.split_once(STAND_IN) else { return Ok(text) };
        let question = text.strip_prefix(before).and_then(|rest| rest.strip_suffix(after));
        Ok(question.unwrap_or(&text).to_owned())
    }

    /// A plain prompt, from a question that no template of the run has seen.
    fn framed(&self, question: &str) -> Result<Vec<u32>> {
        match &self.prompting.frame {
            Some(frame) => self.plain(&frame.around(question)),
            None => self.plain(question),
        }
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
        self.complete(&mut chat, rendered);
        self.tokenizer.chat_prompt(&chat)
    }

    /// Adds the run's system message and template arguments, where the chat has none of its own.
    fn complete(&self, chat: &mut Chat, rendered: Option<&str>) {
        let system = self.system.or(rendered).or(self.prompting.system.as_deref());
        chat.default_system(system.unwrap_or_default());
        for (name, value) in &self.prompting.chat_template_kwargs {
            if chat.variables.get(name).is_none_or(Value::is_null) {
                chat.variables.insert(name.clone(), value.clone());
            }
        }
    }

    /// Reads a file's rows, up to `limit` of them, in its order. A blank row has no prompt.
    ///
    /// `recipe` has the run's templates, and says how to read the file.
    pub fn file(
        &self,
        path: &Path,
        recipe: &Recipe,
        limit: usize,
    ) -> Result<Vec<(InputRow, Option<Prompt>)>> {
        let file = DataFile::open(path)?;
        let reader = RowReader::new(recipe, false)?;
        let is_header = |names: &[String]| is_header(&reader, names);
        let mut notes = Vec::new();
        let items = source::read(&file, &recipe.data, &is_header, &mut notes);
        for note in &notes {
            note.log(path);
        }
        let mut columns = Vec::new();
        for item in items?.take(limit) {
            columns.push(item?.row.parse(|name| !reader.computes_with(name)));
        }
        if columns.is_empty() {
            return Err(source::no_rows(path));
        }
        let prompt = |columns: Result<Columns>| -> Result<Prompt> {
            let (asked, tokens) = self.row(&reader, &reader.normalize_names(columns?)?)?;
            Ok(Prompt { asked, tokens })
        };
        let mut prompts = columns.into_iter().map(prompt);
        let mut rows = Vec::new();
        for row in input_rows(&file, &recipe.data, &is_header)?.take(limit) {
            let row = row?;
            let prompt = if row.is_blank { None } else { prompts.next() };
            let prompt = prompt.transpose().map_err(|error| error.at(&row.location))?;
            rows.push((row, prompt));
        }
        Ok(rows)
    }

    fn row(&self, reader: &RowReader, columns: &Columns) -> Result<(Value, Vec<u32>)> {
        let rendered = render(&reader.asked, columns)?;
        let (turns, is_chat) = match &rendered {
            Some(text) => (vec![turn("user", text)], reader.as_chat),
            None => self.turns(reader, columns)?,
        };
        let asked = match &turns[..] {
            [] => return Err(Error::input("this row has nothing to answer", "fix or remove it")),
            [only] if only["role"] == "user" => only["content"].clone(),
            all => all.into(),
        };
        let chat = reader.chat_of(columns, turns, Vec::new())?;
        let tokens = match asked.as_str() {
            Some(_) if !is_chat && chat.variables.values().any(|value| !value.is_null()) => {
                let cause =
                    "this row has tools or template arguments, but the model is prompted with plain text";
                return Err(Error::input(cause, "leave them out, or give the row as `messages`"));
            }
            Some(text) if !is_chat && rendered.is_some() => self.plain(text)?,
            Some(text) if !is_chat => self.framed(text)?,
            _ => self.chat(chat, render(&reader.system, columns)?.as_deref())?,
        };
        Ok((asked, tokens))
    }

    /// The turns before the answer of a row that no template reads, and whether they are a chat.
    fn turns(&self, reader: &RowReader, columns: &Columns) -> Result<(Vec<Value>, bool)> {
        let asked = question_columns().find(|name| present(columns, name).is_some());
        let mut chat_columns = reader.messages.as_deref().into_iter().chain(CHATS);
        let chat_column = chat_columns.find(|name| present(columns, name).is_some());
        if let Some(name) = chat_column.or(asked.filter(|name| holds_messages(columns, name))) {
            let mut turns = reader.message_reader.read(columns, name)?;
            // An answer may come as several turns, such as its reasoning and then its calls.
            while turns.pop_if(|last| last["role"] == "assistant").is_some() {}
            return Ok((turns, true));
        }
        let asked = asked.ok_or_else(|| {
            let cause = format!("this row has no prompt in its columns {}", quoted(columns.keys()));
            Error::input(cause, format!("put it in `messages`, or in one of {}", quoted(question_columns())))
        })?;
        Ok((reader.message_reader.question(columns, asked)?, self.prompting.chat))
    }
}

/// Returns `None` unless the row has one of the columns that the template reads.
fn render(template: &Option<ColumnTemplate>, columns: &Columns) -> Result<Option<String>> {
    let applies =
        |one: &&ColumnTemplate| one.is_constant() || one.names().any(|name| columns.contains_key(name));
    template.as_ref().filter(applies).map(|template| template.render(columns)).transpose()
}

fn is_header(reader: &RowReader, cells: &[String]) -> bool {
    let Ok(columns) = reader.header_columns(cells) else { return false };
    let has = |name: &str| columns.contains_key(name);
    let mut from_recipe =
        reader.asked.iter().flat_map(ColumnTemplate::names).chain(reader.messages.as_deref());
    from_recipe.any(has) || CHATS.into_iter().chain(question_columns()).any(has)
}
