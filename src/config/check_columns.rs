//! The rules between the keys that say what a row's columns mean, and the task.

use std::collections::BTreeSet;

use super::choices::Task;
use super::data::{TEMPLATE_ARGUMENTS_KEY, TrainOn};
use super::recipe::Recipe;
use crate::error::Result;

impl Recipe {
    pub(super) fn check_columns(&self) -> Result<()> {
        self.check_keys_of_task()?;
        self.check_templates()?;
        let data = &self.data;
        let is_encoding =
            |label: &String| encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).is_some();
        self.require(
            data.encoding.as_ref().is_none_or(is_encoding),
            "data.encoding",
            "a name such as \"utf-8\", \"windows-1251\" or \"shift_jis\"",
        )?;
        let is_date = |text: &String| text.parse::<jiff::civil::Date>().is_ok();
        self.require(
            data.template_date.as_ref().is_none_or(is_date),
            "data.template_date",
            "a date such as \"2026-07-26\"",
        )?;
        for (key, names, least) in [("data.columns", &data.columns, 1), ("data.labels", &data.labels, 2)] {
            let is_valid = |names: &Vec<String>| {
                names.len() >= least && names.iter().collect::<BTreeSet<_>>().len() == names.len()
            };
            if !names.as_ref().is_none_or(is_valid) {
                return Err(self.error(
                    key,
                    format!("needs {least} or more names, each once"),
                    "fix the list",
                ));
            }
        }
        Ok(())
    }

    fn check_keys_of_task(&self) -> Result<()> {
        let data = &self.data;
        let task = self.train.task;
        let sft = (task == Task::Sft, "\"sft\"");
        let pairs = (matches!(task, Task::Orpo | Task::Dpo), "\"orpo\" or \"dpo\"");
        let classes = (task == Task::Classify, "\"classify\"");
        let answers = (!classes.0, "\"sft\", \"orpo\" or \"dpo\"");
        for (key, is_given, (fits, tasks)) in [
            ("data.system", data.system.is_some(), answers),
            ("data.user", data.user.is_some(), answers),
            ("data.prompt", data.prompt.is_some(), answers),
            ("data.chat_template", data.chat_template.is_some(), answers),
            (TEMPLATE_ARGUMENTS_KEY, !data.chat_template_kwargs.is_empty(), answers),
            ("data.as_chat", data.as_chat == Some(true), answers),
            ("data.ignored_keys", !data.ignored_keys.is_empty(), answers),
            ("data.max_prompt_length", data.max_prompt_length.is_some(), answers),
            ("data.max_completion_length", data.max_completion_length.is_some(), answers),
            ("data.train_on", data.train_on == TrainOn::Last, answers),
            ("data.train_on", data.train_on == TrainOn::All, sft),
            ("data.messages", data.messages.is_some(), sft),
            ("data.assistant", data.assistant.is_some(), sft),
            ("data.completion", data.completion.is_some(), sft),
            ("data.text", data.text.is_some(), (!pairs.0, "\"sft\" or \"classify\"")),
            ("data.chosen", data.chosen.is_some(), pairs),
            ("data.rejected", data.rejected.is_some(), pairs),
            ("data.text_pair", data.text_pair.is_some(), classes),
            ("data.label", data.label.is_some(), classes),
            ("data.labels", data.labels.is_some(), classes),
            ("data.box_units", data.box_units.is_some(), classes),
        ] {
            if is_given && !fits {
                let hint = format!("remove it, or set `train.task` to {tasks}");
                return Err(self.error(key, "has no meaning for this task", hint));
            }
        }
        Ok(())
    }

    fn check_templates(&self) -> Result<()> {
        let data = &self.data;
        let of_sft = [
            ("data.user", &data.user, "data.assistant", &data.assistant),
            ("data.assistant", &data.assistant, "data.user", &data.user),
            ("data.prompt", &data.prompt, "data.completion", &data.completion),
            ("data.completion", &data.completion, "data.prompt", &data.prompt),
        ];
        let of_others = [("data.text_pair", &data.text_pair, "data.text", &data.text)];
        let partners = if self.train.task == Task::Sft { &of_sft[..] } else { &of_others };
        for (key, template, partner_key, partner) in partners {
            if template.is_some() && partner.is_none() {
                return Err(self.error(
                    key,
                    format!("needs `{partner_key}` too"),
                    "add it, such as \"{{ column }}\"",
                ));
            }
        }
        // A system message suits any layout whose rows are chats, or whose run is prompted as one.
        let lone_system =
            data.system.as_ref().filter(|_| data.messages.is_none() && data.as_chat != Some(true));
        let layouts = [
            ("data.user", data.user.as_ref().or(lone_system)),
            ("data.messages", data.messages.as_ref()),
            ("data.prompt", data.prompt.as_ref()),
            ("data.text", data.text.as_ref()),
        ];
        if let Some((key, _)) = layouts.iter().filter(|(_, template)| template.is_some()).nth(1) {
            let hint =
                "keep one kind: system / user / assistant, or messages, or prompt / completion, or text";
            return Err(self.error(key, "is set beside another kind of template", hint));
        }
        let asks_for_chats = [
            ("data.as_chat", data.as_chat == Some(true)),
            (TEMPLATE_ARGUMENTS_KEY, !data.chat_template_kwargs.is_empty()),
        ];
        if data.prompt.is_some()
            && let Some((key, _)) = asks_for_chats.iter().find(|(_, asks)| *asks)
        {
            let hint = "remove it, or read the rows as chats with `data.user`";
            return Err(self.error(key, "is for chats, but `data.prompt` makes every row plain text", hint));
        }
        Ok(())
    }
}
