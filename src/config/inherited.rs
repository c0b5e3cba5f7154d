//! The settings for chats that a recipe takes from an earlier run, unless it says otherwise.

use serde_json::{Map, Value};

use super::data::{Data, TEMPLATE_ARGUMENTS_KEY};
use super::recipe::Recipe;
use super::task::Task;
use crate::files::read_text;

/// How a run has put its rows to the chat template.
#[derive(Default)]
pub struct ChatSettings {
    /// Whether plain prompts become chats.
    pub as_chat: bool,
    /// A template over a row's columns, as `data.system` is.
    pub system: Option<String>,
    pub arguments: Map<String, Value>,
}

impl ChatSettings {
    /// Those that a run's own recipe may have from the run before it.
    pub fn inherited_by(data: &Data) -> Self {
        if data.as_chat != Some(true) {
            return Self::default();
        }
        Self { as_chat: true, system: data.system.clone(), arguments: data.chat_template_kwargs.clone() }
    }
}

impl Recipe {
    /// Whether it has still to take its open settings from the run of `lora.init_from`.
    pub fn may_inherit(&self) -> bool {
        self.lora.init_from.is_some() && !self.has_inherited
    }

    /// Takes what this recipe leaves open from the `earlier` settings, which are stored at `origin`. Returns the keys
    /// that it has taken. Afterwards it inherits nothing more.
    pub fn inherit(&mut self, earlier: ChatSettings, origin: &str) -> Vec<&'static str> {
        self.has_inherited = true;
        let wants_no_arguments =
            self.is_set(TEMPLATE_ARGUMENTS_KEY) && self.data.chat_template_kwargs.is_empty();
        let data = &mut self.data;
        let has_chats = self.train.task.writes_text() || self.train.task == Task::Reward;
        if !has_chats || data.prompt.is_some() || data.as_chat == Some(false) {
            return Vec::new();
        }
        let mut taken = Vec::new();
        if earlier.as_chat && data.as_chat.is_none() {
            data.as_chat = Some(true);
            taken.push("data.as_chat");
        }
        if earlier.system.is_some() && data.system.is_none() {
            data.system = earlier.system;
            self.system_is_inherited = true;
            taken.push("data.system");
        }
        // A template that cannot be read is reported when it is loaded.
        let own_template = data.chat_template.as_deref().and_then(|path| read_text(path).ok());
        let mut arguments = earlier.arguments;
        arguments.retain(|name, _| {
            let has_meaning = own_template.as_ref().is_none_or(|source| source.contains(name));
            has_meaning && !data.chat_template_kwargs.contains_key(name)
        });
        if !arguments.is_empty() && !wants_no_arguments {
            data.chat_template_kwargs.extend(arguments);
            taken.push(TEMPLATE_ARGUMENTS_KEY);
        }
        for key in &taken {
            self.origins.entry((*key).to_owned()).or_insert_with(|| origin.to_owned());
        }
        taken
    }
}
