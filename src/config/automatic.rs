//! The defaults that depend on the task, the data or the machine. A run records what they came to, and keeps that
//! when it is resumed.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::choices::Quant;
use super::data::Data;
use super::inherited::ChatSettings;
use super::recipe::Recipe;
use super::setting::QUANT_KEY;
use super::task::Task;
use crate::error::{Error, Result};

/// A resumed run takes these from its own recipe, unless the command sets them.
const KEPT_KEYS: [&str; 11] = [
    "model.quant",
    "data.encoding",
    "data.hold_out_by",
    "data.labels",
    "data.max_length",
    "data.overlong",
    "data.pack_length",
    "data.raw_tokenizer",
    "data.template_date",
    "train.learning_rate",
    "train.num_train_epochs",
];

/// A new head learns nothing in its first steps, so a small set is repeated until it gives this many at the task's
/// own batch size.
const HEAD_STEPS: usize = 200;
const HEAD_EPOCHS: std::ops::RangeInclusive<usize> = 3..=20;
/// GRPO's step has this many prompts, unless the recipe sizes it.
const PROMPTS_A_STEP: usize = 4;

// `docs/defaults.md` has the measurements behind these.
impl Task {
    fn learning_rate(self) -> f64 {
        match self {
            Self::Sft | Self::Orpo | Self::Distill => 2e-4,
            Self::Dpo | Self::Kto => 5e-5,
            Self::Grpo => 1e-4,
            Self::Reward
            | Self::Classify
            | Self::Regress
            | Self::MultiLabel
            | Self::TokenClassify
            | Self::Embed => 5e-4,
        }
    }

    fn batch_size(self) -> usize {
        match self {
            // The other rows of a step are each row's negatives.
            Self::Embed => 32,
            Self::TokenClassify => 16,
            // The other rows of a step estimate the KL term.
            Self::Kto => 8,
            _ => 4,
        }
    }

    fn epochs(self, rows: usize) -> usize {
        if !self.has_classes() && self != Self::Regress {
            return 1;
        }
        (HEAD_STEPS * self.batch_size()).div_ceil(rows.max(1)).clamp(*HEAD_EPOCHS.start(), *HEAD_EPOCHS.end())
    }
}

impl Recipe {
    /// Gives the keys that are left open the values of the task.
    pub(super) fn settle_task_defaults(&mut self) {
        let is_open = |key: &str| !self.origins.contains_key(key);
        let train = &mut self.train;
        let task = train.task;
        if is_open("train.learning_rate") {
            train.learning_rate = task.learning_rate();
        }
        if is_open("train.per_device_train_batch_size") {
            train.per_device_train_batch_size = task.batch_size();
            if task == Task::Grpo {
                train.per_device_train_batch_size = train.num_generations;
                if is_open("train.gradient_accumulation_steps") {
                    train.gradient_accumulation_steps = PROMPTS_A_STEP;
                }
            }
        }
        // These tasks compare a step's rows with each other, so the rows must be a fair sample.
        if is_open("train.group_by_length") && matches!(task, Task::Grpo | Task::Kto | Task::Embed) {
            train.group_by_length = false;
        }
        if is_open("train.beta") {
            train.beta = match task {
                Task::Grpo => 0.0,
                // This gives the defaults of both of TRL's trainers: 1 with own answers alone, and 0.5 with half.
                Task::Distill => train.lmbda,
                _ => train.beta,
            };
        }
        if train.samples_answers() && is_open("score.max_new_tokens") {
            self.score.max_new_tokens = self.sampled_length();
        }
    }

    /// Gives a recipe that leaves the epochs open those of its task, for so many training `rows`.
    pub fn settle_epochs(&mut self, rows: usize) {
        if !self.is_set("train.num_train_epochs") {
            self.train.num_train_epochs = self.train.task.epochs(rows) as f64;
        }
    }

    /// Sets `model.quant` as a user would, where `origin` says why.
    pub fn require_quant(&mut self, quant: Quant, origin: &str) {
        self.model.quant = quant;
        self.origins.insert(QUANT_KEY.to_owned(), origin.to_owned());
    }

    /// Takes what this recipe leaves open from the entries of the run that has `begun`, which are stored at `origin`.
    pub fn keep_defaults_of(&mut self, begun: &BTreeMap<String, Value>, origin: &str) -> Result<()> {
        // Another task's defaults would not suit.
        if begun.get("train.task") != Some(&json!(self.train.task)) {
            return Ok(());
        }
        // Splitting was chosen for want of a limit, and does not hold once there is one.
        let has_new_limit =
            self.is_set("data.max_length") && begun.get("data.overlong") == Some(&json!("split"));
        let mut sections = json!(self);
        for key in KEPT_KEYS {
            if key == "data.overlong" && has_new_limit {
                continue;
            }
            let Some(value) = begun.get(key).filter(|value| !value.is_null() && !self.is_set(key)) else {
                continue;
            };
            if let Some(entry) = sections.pointer_mut(&format!("/{}", key.replace('.', "/"))) {
                *entry = value.clone();
                self.origins.insert(key.to_owned(), origin.to_owned());
            }
        }
        let kept: Self = serde_json::from_value(sections).map_err(|cause| unreadable(&cause, origin))?;
        self.model.quant = kept.model.quant;
        self.data = kept.data;
        self.train.learning_rate = kept.train.learning_rate;
        self.train.num_train_epochs = kept.train.num_train_epochs;
        if begun.get("lora.init_from").is_some_and(|start| !start.is_null()) {
            self.keep_inheritance_of(begun, origin)?;
        }
        Ok(())
    }

    /// A run that has `begun` keeps what it has inherited, and inherits no more. Earlier releases inherited less.
    fn keep_inheritance_of(&mut self, begun: &BTreeMap<String, Value>, origin: &str) -> Result<()> {
        let given = begun.iter().filter(|(_, value)| !value.is_null());
        let of_data = given.filter_map(|(key, value)| Some((key.strip_prefix("data.")?, value.clone())));
        let data: Data =
            serde_json::from_value(of_data.collect()).map_err(|cause| unreadable(&cause, origin))?;
        self.inherit(ChatSettings::inherited_by(&data), origin);
        let double_quant = begun.get("model.double_quant").and_then(Value::as_bool);
        if let Some(double_quant) = double_quant.filter(|_| !self.is_set("model.double_quant")) {
            self.model.double_quant = double_quant;
        }
        Ok(())
    }
}

fn unreadable(cause: &serde_json::Error, origin: &str) -> Error {
    Error::input(cause, "resume it with the `peft` that wrote it, or a newer one").at(origin)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kept_key_exists() {
        let known = Recipe::default().entries();
        for key in KEPT_KEYS {
            assert!(known.contains_key(key), "{key}");
        }
    }
}
