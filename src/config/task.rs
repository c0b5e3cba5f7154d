//! The tasks: what each reads and trains, and the keys that belong to only some of them.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::choices::choices;

choices! {
    pub enum Task {
        Sft, Orpo, Dpo, Kto, Grpo, Distill, Reward, Classify, Regress, MultiLabel, TokenClassify, Embed
    }

    /// How GRPO averages its tokens' losses.
    pub enum LossType { Dapo, Grpo, DrGrpo }

    pub enum RatioLevel { Token, Sequence }
}

/// The standard deviation that GRPO's advantages are divided by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", rename_all = "snake_case")]
pub enum RewardScaling {
    Group,
    Batch,
    None,
}

impl TryFrom<Value> for RewardScaling {
    type Error = &'static str;

    /// TRL also takes a truth value.
    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match (value.as_str(), value.as_bool()) {
            (Some("group"), _) | (_, Some(true)) => Ok(Self::Group),
            (Some("batch"), _) => Ok(Self::Batch),
            (Some("none"), _) | (_, Some(false)) => Ok(Self::None),
            _ => Err("expected \"group\", \"batch\" or \"none\""),
        }
    }
}

/// What a row of the data holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum RowKind {
    /// Text to learn, usually after a prompt.
    Answers,
    /// A prompt, which the model answers itself. The row's own answer is at most a reference.
    Prompts,
    /// A chosen and a rejected answer.
    Pairs,
    /// One or two texts, or a page, with a label for the whole.
    Texts,
    /// Words, each with a tag.
    Words,
    /// An anchor, a text that matches it, and perhaps some that do not.
    Matches,
}

impl Task {
    /// Whether it trains a language model, and not a head or embeddings.
    pub fn writes_text(self) -> bool {
        matches!(self, Self::Sft | Self::Orpo | Self::Dpo | Self::Kto | Self::Grpo | Self::Distill)
    }

    /// Whether its head has an output for each of the data's labels.
    pub fn has_classes(self) -> bool {
        matches!(self, Self::Classify | Self::MultiLabel | Self::TokenClassify)
    }

    /// TRL turns dropout off for these, or else the model would differ from the one that it is compared with.
    pub fn has_dropout(self) -> bool {
        !matches!(self, Self::Orpo | Self::Dpo | Self::Kto | Self::Grpo | Self::Reward)
    }

    /// The names of `tasks`, as in `"orpo" or "dpo"`.
    pub fn any_of(tasks: &[Self]) -> String {
        let names = Vec::from_iter(tasks.iter().map(Self::to_string));
        match names.split_last() {
            Some((last, others @ [_, ..])) => format!("{} or {last}", others.join(", ")),
            _ => names.concat(),
        }
    }
}

/// Its name in a recipe, in quotes.
impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        json!(self).fmt(f)
    }
}

const SAMPLING: &[Task] = &[Task::Grpo, Task::Distill];

/// The keys that only some tasks have. Others refuse them, and leave them out of their runs' recipes.
pub(super) const KEYS_OF_TASKS: [(&str, &[Task]); 25] = [
    ("train.beta", &[Task::Orpo, Task::Dpo, Task::Kto, Task::Grpo, Task::Distill]),
    ("train.class_weights", &[Task::Classify]),
    ("train.desirable_weight", &[Task::Kto]),
    ("train.undesirable_weight", &[Task::Kto]),
    ("train.center_rewards_coefficient", &[Task::Reward]),
    ("train.scale", &[Task::Embed]),
    ("train.teacher", &[Task::Distill]),
    ("train.teacher_revision", &[Task::Distill]),
    ("train.teacher_quant", &[Task::Distill]),
    ("train.lmbda", &[Task::Distill]),
    ("train.temperature", SAMPLING),
    ("train.top_k", SAMPLING),
    ("train.top_p", SAMPLING),
    ("train.min_p", SAMPLING),
    ("train.repetition_penalty", SAMPLING),
    ("train.num_generations", &[Task::Grpo]),
    ("train.num_iterations", &[Task::Grpo]),
    ("train.loss_type", &[Task::Grpo]),
    ("train.epsilon", &[Task::Grpo]),
    ("train.epsilon_high", &[Task::Grpo]),
    ("train.scale_rewards", &[Task::Grpo]),
    ("train.importance_sampling_level", &[Task::Grpo]),
    ("train.mask_truncated_completions", &[Task::Grpo]),
    ("train.use_bias_correction_kl", &[Task::Grpo]),
    ("score.weights", &[Task::Grpo]),
];
