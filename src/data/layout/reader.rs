//! Reads rows by the recipe's settings.

use std::collections::HashMap;

use serde_json::Value;

use super::chat::{Chat, turn};
use super::columns::ColumnTemplate;
use super::content::{Content, chat, tokenized};
use super::fields::text;
use super::kind::{Layout, question_turns};
use super::messages::{answer_turns, holds_answer, holds_messages, messages};
use super::names;
use crate::config::{BoxUnits, Recipe, Task};
use crate::data::source::Columns;
use crate::error::{Error, Result};

/// Turns rows into contents.
pub struct RowReader {
    pub task: Task,
    pub system: Option<ColumnTemplate>,
    /// The templates of what is asked and of what is answered; `text` is an answer alone.
    pub asked: Option<ColumnTemplate>,
    pub answered: Option<ColumnTemplate>,
    /// The template of the rejected answer, or of a classifier's second text.
    pub second: Option<ColumnTemplate>,
    pub as_chat: bool,
    pub label: Option<String>,
    pub messages: Option<String>,
    /// The names that are looked for, by their normalized spelling.
    spellings: HashMap<String, Vec<String>>,
    pub of_pages: bool,
    pub box_units: Option<BoxUnits>,
}

impl RowReader {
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
        let asked = first_template(recipe, &[("data.user", &data.user), ("data.prompt", &data.prompt)])?;
        if let Some(asked) = asked.as_ref().filter(|asked| asked.is_constant()) {
            tracing::warn!("{} uses no column, so every row gets the same prompt", asked.place);
        }
        let mut reader = Self {
            task: recipe.train.task,
            system: first_template(recipe, &[("data.system", &data.system)])?,
            asked,
            answered: first_template(
                recipe,
                &[
                    ("data.assistant", &data.assistant),
                    ("data.completion", &data.completion),
                    ("data.chosen", &data.chosen),
                    ("data.text", &data.text),
                ],
            )?,
            second: first_template(
                recipe,
                &[("data.rejected", &data.rejected), ("data.text_pair", &data.text_pair)],
            )?,
            as_chat: data.user.is_some(),
            label: data.label.clone(),
            of_pages,
            box_units: data.box_units,
            messages: data.messages.clone(),
            spellings: HashMap::new(),
        };
        reader.spellings = reader.wanted_spellings();
        Ok(reader)
    }

    pub(super) fn templates(&self) -> impl Iterator<Item = &ColumnTemplate> {
        [&self.system, &self.asked, &self.answered, &self.second].into_iter().flatten()
    }

    /// Every name that a column may be read by. The recipe's own come first.
    fn wanted_spellings(&self) -> HashMap<String, Vec<String>> {
        let mut wanted: Vec<&str> = self.templates().flat_map(ColumnTemplate::names).collect();
        wanted.extend(self.label.as_deref());
        wanted.extend(self.messages.as_deref());
        wanted.extend(names::all());
        let mut spellings: HashMap<_, Vec<_>> = HashMap::new();
        for name in wanted {
            spellings.entry(names::normalized(name)).or_default().push(name.to_owned());
        }
        spellings
    }

    /// Gives `Question ` the name `question`, and does the same for every column that is looked for.
    pub fn normalize_names(&self, columns: Columns) -> Result<Columns> {
        let new_name = |name: &String| {
            let wanted = self.spellings.get(&names::normalized(name))?.first()?;
            if columns.contains_key(wanted) { None } else { Some(wanted.clone()) }
        };
        let new_names: Vec<_> = columns.keys().map(new_name).collect();
        let mut renamed = Columns::new();
        for (new_name, (given, value)) in new_names.into_iter().zip(columns) {
            let name = new_name.unwrap_or(given);
            if renamed.insert(name.clone(), value).is_some() {
                return Err(Error::input(format!("two columns could be `{name}`"), "rename one of them"));
            }
        }
        Ok(renamed)
    }

    /// A row without values, from the cells of what may be a table's header.
    pub fn header_columns(&self, cells: &[String]) -> Result<Columns> {
        self.normalize_names(cells.iter().map(|name| (name.trim().to_owned(), Value::Null)).collect())
    }

    /// Whether a template may take a column's number as a number.
    pub fn computes_with(&self, name: &str) -> bool {
        let Some(spellings) = self.spellings.get(&names::normalized(name)) else { return false };
        spellings.iter().any(|name| self.templates().any(|template| template.computes_with(name)))
    }

    /// Reads a row for supervised fine-tuning.
    pub fn read(&self, layout: Layout, columns: &Columns) -> Result<Content> {
        let content = match layout {
            Layout::Templates => {
                let prompt = render(&self.asked, columns)?.unwrap_or_default();
                let completion = render(&self.answered, columns)?.unwrap_or_default();
                if self.as_chat {
                    Content::Chat(Chat::new(vec![turn("user", &prompt), turn("assistant", &completion)]))
                } else {
                    Content::Plain { prompt, completion }
                }
            }
            Layout::Tokenized => tokenized(columns)?,
            Layout::Messages(usual) => {
                chat(columns, Vec::new(), messages(columns, self.messages.as_deref().unwrap_or(usual))?)?
            }
            Layout::PromptCompletion if holds_messages(columns, "prompt") => {
                let completion = if holds_messages(columns, "completion") { messages } else { answer_turns };
                chat(columns, messages(columns, "prompt")?, completion(columns, "completion")?)?
            }
            Layout::PromptCompletion if holds_answer(columns, "completion") => chat(
                columns,
                vec![turn("user", &text(columns, "prompt")?)],
                messages(columns, "completion")?,
            )?,
            Layout::PromptCompletion => {
                Content::Plain { prompt: text(columns, "prompt")?, completion: text(columns, "completion")? }
            }
            Layout::Round { asked, answered } => {
                let answer = answer_turns(columns, answered)?;
                let mut turns = question_turns(columns, asked)?;
                turns.extend(answer);
                chat(columns, Vec::new(), turns)?
            }
            _ if holds_messages(columns, "text") => chat(columns, Vec::new(), messages(columns, "text")?)?,
            _ => Content::Plain { prompt: String::new(), completion: text(columns, "text")? },
        };
        self.with_system(content, columns)
    }

    pub fn with_system(&self, mut content: Content, columns: &Columns) -> Result<Content> {
        let Some(system) = render(&self.system, columns)? else { return Ok(content) };
        let Content::Chat(chat) = &mut content else {
            return Err(Error::input("`data.system` is set, but this row is not a chat", "remove the key"));
        };
        chat.default_system(&system);
        Ok(content)
    }
}

pub(super) fn render(template: &Option<ColumnTemplate>, columns: &Columns) -> Result<Option<String>> {
    template.as_ref().map(|template| template.render(columns)).transpose()
}

/// Compiles the first of `choices` that the recipe sets. Each choice is a key and its value.
fn first_template(
    recipe: &Recipe,
    choices: &[(&'static str, &Option<String>)],
) -> Result<Option<ColumnTemplate>> {
    let Some((key, source)) = choices.iter().find_map(|(key, source)| Some((*key, source.as_deref()?)))
    else {
        return Ok(None);
    };
    let hint = "a template is Jinja, such as \"{{ question }}\"";
    let template = ColumnTemplate::new(key, recipe.place_of(key), source)
        .map_err(|cause| recipe.error(key, format!("is not a valid template: {cause}"), hint))?;
    let is_trained = !["data.system", "data.user", "data.prompt"].contains(&key);
    if is_trained && template.is_constant() {
        return Err(recipe.error(key, "uses no column, so every row would teach the same text", hint));
    }
    Ok(Some(template))
}
