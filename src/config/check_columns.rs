//! The rules between the keys that say what a row's columns mean, and the task.

use std::collections::BTreeSet;

use super::choices::TrainOn;
use super::data::TEMPLATE_ARGUMENTS_KEY;
use super::recipe::Recipe;
use super::task::{RowKind, Task};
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
        use Task::{
            Classify, Distill, Dpo, Embed, Grpo, Kto, MultiLabel, Orpo, Regress, Reward, Sft, TokenClassify,
        };
        let data = &self.data;
        let prompted: &[Task] = &[Sft, Orpo, Dpo, Kto, Grpo, Distill, Reward];
        let answered = &[Sft, Kto, Grpo, Distill];
        let pairs = &[Orpo, Dpo, Reward];
        let texts = &[Classify, Regress, MultiLabel];
        for (key, is_given, tasks) in [
            ("data.system", data.system.is_some(), prompted),
            ("data.user", data.user.is_some(), prompted),
            ("data.prompt", data.prompt.is_some(), prompted),
            ("data.chat_template", data.chat_template.is_some(), prompted),
            (TEMPLATE_ARGUMENTS_KEY, !data.chat_template_kwargs.is_empty(), prompted),
            ("data.as_chat", data.as_chat == Some(true), prompted),
            ("data.ignored_keys", !data.ignored_keys.is_empty(), prompted),
            ("data.max_prompt_length", data.max_prompt_length.is_some(), prompted),
            ("data.max_completion_length", data.max_completion_length.is_some(), prompted),
            ("data.train_on", data.train_on == TrainOn::Last, prompted),
            ("data.train_on", data.train_on == TrainOn::All, &[Sft, Distill]),
            ("data.messages", data.messages.is_some(), answered),
            ("data.assistant", data.assistant.is_some(), answered),
            ("data.completion", data.completion.is_some(), answered),
            ("data.text", data.text.is_some(), &[Sft, Distill, Classify, Regress, MultiLabel]),
            ("data.chosen", data.chosen.is_some(), pairs),
            ("data.rejected", data.rejected.is_some(), pairs),
            ("data.text_pair", data.text_pair.is_some(), texts),
            ("data.anchor", data.anchor.is_some(), &[Embed]),
            ("data.positive", data.positive.is_some(), &[Embed]),
            ("data.negative", data.negative.is_some(), &[Embed]),
            ("data.label", data.label.is_some(), &[Classify, Regress, MultiLabel, TokenClassify, Kto]),
            ("data.labels", data.labels.is_some(), &[Classify, MultiLabel, TokenClassify]),
            ("data.box_units", data.box_units.is_some(), &[Classify, Regress, MultiLabel, TokenClassify]),
        ] {
            self.require_task(is_given, key, tasks)?;
        }
        if data.train_on == TrainOn::All && self.train.samples_answers() {
            let cause = "is \"all\", but only the answer of a sampled row is trained";
            return Err(self.error("data.train_on", cause, "remove it, or set `train.lmbda` to 0"));
        }
        Ok(())
    }

    fn check_templates(&self) -> Result<()> {
        let data = &self.data;
        let mut partners = vec![
            ("data.assistant", &data.assistant, "data.user", &data.user),
            ("data.completion", &data.completion, "data.prompt", &data.prompt),
            ("data.text_pair", &data.text_pair, "data.text", &data.text),
        ];
        if self.train.row_kind() == RowKind::Answers {
            let askers = [
                ("data.user", &data.user, "data.assistant", &data.assistant),
                ("data.prompt", &data.prompt, "data.completion", &data.completion),
            ];
            partners.splice(0..0, askers);
        }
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
