//! What the check of the data counts, so that no row is changed or dropped in silence.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::data::source::{Location, Position};

/// How many rows are named for each finding.
pub const NAMED_ROWS: usize = 3;

/// The number of a file, and a place in it.
pub type RowId = (u32, Position);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Finding {
    Broken,
    Cut,
    TooLong,
    CutToNothing,
    NothingToTrain,
    /// The row may be neither split nor cut, which stops the run once all rows are counted.
    Unfit,
    Blank,
    Repeated,
    SameSides,
    TypedSpecial,
    ToolsAsText,
    TrailingTurns,
    /// It counts boxes, not rows.
    Clamped,
    Reasoning,
    Tools,
    UntrainedAnswers,
    DroppedReasoning,
    Sequences,
}

impl Finding {
    /// Whether it only says what the chats have, and is no reason to look at them.
    pub fn is_note(self) -> bool {
        matches!(
            self,
            Self::Reasoning | Self::Tools | Self::UntrainedAnswers | Self::DroppedReasoning | Self::Sequences
        )
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Broken => "skipped for being broken",
            Self::Cut => "cut to the length limits",
            Self::TooLong => "dropped for being over the length limits",
            Self::CutToNothing => "dropped because the length limits leave nothing of the answer",
            Self::NothingToTrain => "dropped for having no token to train",
            Self::Unfit => "are over the length limit",
            Self::Blank => "have an empty text",
            Self::Repeated => "repeat an earlier row",
            Self::SameSides => "have the same tokens on both sides, and so show no preference",
            Self::TypedSpecial => {
                "have a special token typed in their text, which the model reads as that token"
            }
            Self::ToolsAsText => {
                "use tools, which the chat template lacks, so they are written as text in <tools>, \
                                  <tool_call> and <tool_response> tags"
            }
            Self::TrailingTurns => "have turns after their last trained answer, which teach nothing",
            Self::Reasoning => "have reasoning",
            Self::Tools => "use tools",
            Self::UntrainedAnswers => "have turns of the assistant that are not trained",
            Self::DroppedReasoning => {
                "have reasoning in a turn that is not trained, which the chat template keeps out of prompts"
            }
            Self::Sequences => {
                "become several sequences, because history does not show an answer as it is trained"
            }
            Self::Clamped => "clamped to the page's edge (if they are many, check `data.box_units`)",
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Cases {
    count: usize,
    first: Vec<RowId>,
    /// This describes the first case.
    detail: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Findings(BTreeMap<Finding, Cases>);

impl Findings {
    pub fn note(&mut self, finding: Finding, row_id: RowId, detail: Option<String>) {
        let cases = self.0.entry(finding).or_insert_with(|| Cases { detail, ..Cases::default() });
        cases.count += 1;
        if cases.first.len() < NAMED_ROWS && cases.first.last() != Some(&row_id) {
            cases.first.push(row_id);
        }
    }

    pub fn count(&self, finding: Finding) -> usize {
        self.0.get(&finding).map_or(0, |cases| cases.count)
    }

    /// Names the first rows that have `finding`.
    pub fn locations(&self, finding: Finding, locate: impl Fn(RowId) -> Location) -> String {
        let first = self.0.get(&finding).into_iter().flat_map(|cases| &cases.first);
        list_locations(first.map(|row_id| locate(*row_id)), self.count(finding))
    }

    /// Gives each finding with its sentence. `rows` is the number of rows that were read.
    pub fn describe(&self, rows: usize, locate: impl Fn(RowId) -> Location) -> Vec<(Finding, String)> {
        let describe = |(finding, Cases { count, detail, .. }): (&Finding, &Cases)| {
            let counted =
                if *finding == Finding::Clamped { "boxes".to_owned() } else { format!("of {rows} rows") };
            let detail = detail.as_ref().map_or(String::new(), |detail| format!("; the first: {detail}"));
            let locations = self.locations(*finding, &locate);
            (*finding, format!("{count} {counted} {}, {locations}{detail}", finding.describe()))
        };
        self.0.iter().map(describe).collect()
    }
}

/// Names the `first` of `count` rows.
pub fn list_locations(first: impl Iterator<Item = Location>, count: usize) -> String {
    let first: Vec<String> = first.map(|location| location.to_string()).collect();
    format!("at {}{}", first.join(", "), if count > first.len() { " and on" } else { "" })
}
