//! Reads rows by the recipe's settings.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Map, Value};

use super::api_rows::rename_api_columns;
use super::chat::{Chat, turn};
use super::columns::ColumnTemplate;
use super::content::Content;
use super::extras::Extras;
use super::keys::Ignored;
use super::messages::MessageReader;
use super::names;
use crate::config::{BoxUnits, Recipe, RowKind, Task, TrainOn};
use crate::data::source::Columns;
use crate::error::{Error, Result};

/// Turns rows into contents.
pub struct RowReader {
    pub task: Task,
    pub kind: RowKind,
    /// Whether the rows are to be predicted, and so need no label.
    pub is_predicting: bool,
    pub system: Option<ColumnTemplate>,
    /// The templates of what is asked and of what is answered; `text` and `anchor` count as answers.
    pub asked: Option<ColumnTemplate>,
    pub answered: Option<ColumnTemplate>,
    /// The template of the rejected answer, of a classifier's second text, or of an anchor's match.
    pub second: Option<ColumnTemplate>,
    pub negative: Option<ColumnTemplate>,
    /// Whether the template of what is asked is the user's turn of a chat.
    pub as_chat: bool,
    /// Whether a `prompt` column of plain text is the user's turn of a chat.
    pub prompts_are_chats: bool,
    /// What the chat template writes after a question, where prompts are chats.
    prompt_end: Option<String>,
    pub message_reader: MessageReader,
    /// The recipe's arguments for the chat template.
    template_arguments: Map<String, Value>,
    pub label: Option<String>,
    /// The names in `data.labels`.
    pub(super) listed_labels: Vec<String>,
    pub messages: Option<String>,
    /// The names that are looked for, by their normalized spelling.
    spellings: HashMap<String, Vec<String>>,
    system_is_inherited: bool,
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
            kind: recipe.train.row_kind(),
            is_predicting: false,
            system: first_template(recipe, &[("data.system", &data.system)])?,
            asked,
            answered: first_template(
                recipe,
                &[
                    ("data.assistant", &data.assistant),
                    ("data.completion", &data.completion),
                    ("data.chosen", &data.chosen),
                    ("data.text", &data.text),
                    ("data.anchor", &data.anchor),
                ],
            )?,
            second: first_template(
                recipe,
                &[
                    ("data.rejected", &data.rejected),
                    ("data.text_pair", &data.text_pair),
                    ("data.positive", &data.positive),
                ],
            )?,
            negative: first_template(recipe, &[("data.negative", &data.negative)])?,
            as_chat: data.user.is_some(),
            prompts_are_chats: data.as_chat == Some(true),
            prompt_end: None,
            message_reader: MessageReader {
                ignored: Ignored(data.ignored_keys.clone()),
                trains_only_answers: data.train_on != TrainOn::All,
            },
            template_arguments: data.chat_template_kwargs.clone(),
            label: data.label.clone(),
            listed_labels: data.labels.clone().unwrap_or_default(),
            system_is_inherited: recipe.system_is_inherited,
            of_pages,
            box_units: data.box_units,
            messages: data.messages.clone(),
            spellings: HashMap::new(),
        };
        reader.spellings = reader.wanted_spellings();
        Ok(reader)
    }

    /// From now on it reads rows to predict. Such a row has one text where a training row has several.
    pub fn start_predicting(&mut self) {
        self.is_predicting = true;
        self.kind = match self.kind {
            RowKind::Pairs => RowKind::Answers,
            RowKind::Matches => RowKind::Texts,
            other => other,
        };
    }

    /// Learns how the chat template ends a prompt. `prompt_of` gives the text with which a chat is answered.
    pub fn with_template(mut self, prompt_of: impl Fn(&Chat) -> Result<String>) -> Self {
        const QUESTION: &str = "zqzq";
        if self.prompts_are_chats {
            // A template that fails is reported with the first row that needs it.
            let prompt = prompt_of(&Chat::new(vec![turn("user", QUESTION)])).unwrap_or_default();
            let end = prompt.rsplit_once(QUESTION).map(|(_, end)| end.trim().to_owned());
            self.prompt_end = end.filter(|end| !end.is_empty());
        }
        self
    }

    /// Whether a `prompt` of plain text is the user's turn. One that has been through the template already is not.
    pub(super) fn is_users_turn(&self, prompt: &str) -> bool {
        self.prompts_are_chats && !self.prompt_end.as_ref().is_some_and(|end| prompt.contains(end))
    }

    /// The recipe's system message, if that is the same for every row.
    pub fn constant_system(&self) -> Result<Option<String>> {
        let Some(template) = self.system.as_ref().filter(|template| template.is_constant()) else {
            return Ok(None);
        };
        Ok(Some(template.render(&Columns::new())?).filter(|system| !system.is_empty()))
    }

    pub(super) fn templates(&self) -> impl Iterator<Item = &ColumnTemplate> {
        [&self.system, &self.asked, &self.answered, &self.second, &self.negative].into_iter().flatten()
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

    /// Gives `Question ` the name `question`, and does the same for every column that is looked for. The columns of
    /// `data.ignored_keys` are left out, unless the recipe reads them.
    pub fn normalize_names(&self, mut columns: Columns) -> Result<Columns> {
        columns.retain(|name, _| !self.message_reader.ignored.has(name) || self.is_named(name));
        if self.answered.is_none() && self.asked.is_none() && self.messages.is_none() {
            rename_api_columns(&mut columns);
        }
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

    /// Whether the recipe names this column.
    fn is_named(&self, column: &str) -> bool {
        let mut named = self.templates().flat_map(ColumnTemplate::names).chain(self.messages.as_deref());
        named.any(|name| names::normalized(name) == names::normalized(column))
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

    pub(super) fn extras<'a>(&'a self, columns: &'a Columns) -> Extras<'a> {
        let given: BTreeSet<&str> = columns.keys().map(String::as_str).collect();
        let mut templated: BTreeSet<&str> =
            self.templates().flat_map(|template| template.reads(&given)).collect();
        templated.extend(self.messages.as_deref());
        Extras { columns, reader: &self.message_reader, templated }
    }

    /// The chat of a row, with the recipe's template arguments under its own. Only the turns of `trained` may be
    /// trained.
    pub fn chat_of(&self, columns: &Columns, context: Vec<Value>, trained: Vec<Value>) -> Result<Chat> {
        let mut chat = self.extras(columns).chat(context, trained)?;
        for (name, value) in &self.template_arguments {
            if chat.variables.get(name).is_none_or(Value::is_null) {
                chat.variables.insert(name.clone(), value.clone());
            }
        }
        Ok(chat)
    }

    pub(super) fn with_system(&self, mut content: Content, columns: &Columns) -> Result<Content> {
        match &mut content {
            Content::Chat(chat) => chat.default_system(&render(&self.system, columns)?.unwrap_or_default()),
            // Such a run is prompted as a chat, and so keeps its system message whatever these rows are.
            _ if self.prompts_are_chats || self.system_is_inherited => {}
            _ if render(&self.system, columns)?.is_some_and(|system| !system.is_empty()) => {
                let hint = "remove the key, or read plain prompts as chats with `data.as_chat = true`";
                return Err(Error::input("`data.system` is set, but this row is not a chat", hint));
            }
            _ => {}
        }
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
