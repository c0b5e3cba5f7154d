//! What a model makes of its final hidden states.

use serde::Serialize;

use crate::config::Task;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum HeadKind {
    /// The next token's logits.
    Language,
    /// Scores for a whole row.
    Sequence,
    /// Scores for each token.
    Token,
    /// The pooled states themselves.
    Embedding,
}

impl HeadKind {
    pub fn of(task: Task) -> Self {
        match task {
            Task::Sft | Task::Orpo | Task::Dpo | Task::Kto | Task::Grpo | Task::Distill => Self::Language,
            Task::Reward | Task::Classify | Task::Regress | Task::MultiLabel => Self::Sequence,
            Task::TokenClassify => Self::Token,
            Task::Embed => Self::Embedding,
        }
    }

    /// The `task_type` of PEFT's config.
    pub fn task_type(self) -> &'static str {
        match self {
            Self::Language => "CAUSAL_LM",
            Self::Sequence => "SEQ_CLS",
            Self::Token => "TOKEN_CLS",
            Self::Embedding => "FEATURE_EXTRACTION",
        }
    }

    /// How the name of transformers' class ends, after the family's prefix.
    pub fn class_suffix(self) -> &'static str {
        match self {
            Self::Language => "ForCausalLM",
            Self::Sequence => "ForSequenceClassification",
            Self::Token => "ForTokenClassification",
            Self::Embedding => "Model",
        }
    }
}
