//! The base model beside an adapter, on the same questions.

use std::fmt;

use peft_kernels::random::Key;
use serde::{Deserialize, Serialize};

use super::answers::Completion;
use super::grades::{Column, Grades};
use crate::config::Train;
use crate::data::Question;
use crate::error::counted;

const RESAMPLES: u64 = 1000;
/// 95% of a normal distribution lies within so many standard deviations.
const Z: f64 = 1.959_964;
/// So many of the rows that got better are kept, and of those that got worse.
const KEPT_ROWS: usize = 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Comparison {
    pub prompts: usize,
    pub scores: Vec<Difference>,
    /// The score by which a row got better or worse.
    pub judged_by: String,
    pub better: Changes,
    pub worse: Changes,
    /// How many of the base's answers were cut at the limit, and how many of the adapter's.
    pub cut: [usize; 2],
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Difference {
    /// With its `eval_`.
    pub name: String,
    pub base: f64,
    pub adapter: f64,
    /// The 95% confidence interval of the adapter's score less the base's.
    pub interval: [f64; 2],
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Changes {
    pub count: usize,
    /// Those that changed most.
    pub rows: Vec<Change>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Change {
    pub location: String,
    /// The text of the prompt, or of its last message.
    pub prompt: String,
    pub reference: String,
    /// The base's, and the adapter's.
    pub answers: [Completion; 2],
    pub scores: [f64; 2],
}

impl Comparison {
    /// Rows are judged by the metric of the best model if that is a score, and else by the first score.
    pub fn new(questions: &[Question], [base, adapter]: [&Grades; 2], settings: &Train) -> Self {
        let prompts = questions.len();
        let columns = Vec::from_iter(
            base.columns
                .iter()
                .zip(&adapter.columns)
                .map(|((name, before), (_, after))| (name, [before, after])),
        );
        let difference = |(name, [before, after]): &(&String, [&Column; 2])| Difference {
            name: format!("eval_{name}"),
            base: before.over(0..prompts),
            adapter: after.over(0..prompts),
            interval: interval([before, after], prompts),
        };

        let chosen = columns.iter().find(|(name, _)| *name == settings.best_metric());
        let (name, judging) = chosen.unwrap_or(&columns[0]);
        let rises = settings.prefers_greater(name);
        let changes = |is_rise: bool| {
            let gain = |row: usize| {
                (judging[1].of_one(row) - judging[0].of_one(row)) * if is_rise { 1.0 } else { -1.0 }
            };
            let mut rows = Vec::from_iter((0..prompts).filter(|row| gain(*row) > 0.0));
            rows.sort_by(|a, b| gain(*b).total_cmp(&gain(*a)));
            let change = |row: &usize| {
                let question = &questions[*row];
                Change {
                    location: question.location.to_string(),
                    prompt: question.last_text().to_owned(),
                    reference: question.references[0].clone(),
                    answers: [base, adapter].map(|grades| grades.completions[*row].clone()),
                    scores: judging.map(|column| column.of_one(*row)),
                }
            };
            Changes { count: rows.len(), rows: rows.iter().take(KEPT_ROWS).map(change).collect() }
        };
        Self {
            prompts,
            scores: columns.iter().map(difference).collect(),
            judged_by: format!("eval_{name}"),
            better: changes(rises),
            worse: changes(!rises),
            cut: [base, adapter].map(Grades::cut_count),
        }
    }
}

/// Both models answer the same questions, so the intervals are paired.
pub(super) fn interval([before, after]: [&Column; 2], count: usize) -> [f64; 2] {
    if before.is_binary() && after.is_binary() {
        // Agresti and Min's interval. A bootstrap would have no width where all rows change alike.
        let flips = |to: f64| {
            (0..count).filter(|row| after.of_one(*row) - before.of_one(*row) == to).count() as f64 + 0.5
        };
        let [gained, lost] = [1.0, -1.0].map(flips);
        let total = count as f64 + 2.0;
        let margin = Z * (gained + lost - (gained - lost).powi(2) / total).sqrt() / total;
        return [-margin, margin].map(|side| ((gained - lost) / total + side).clamp(-1.0, 1.0));
    }
    let resampled = |resample: u64| {
        let key = Key::new(0).named("bootstrap").with(resample);
        let rows = (0..count).map(|at| (key.with(at as u64).fraction() * count as f64) as usize);
        after.over(rows.clone()) - before.over(rows)
    };
    let mut differences = Vec::from_iter((0..RESAMPLES).map(resampled));
    differences.sort_by(f64::total_cmp);
    let tail = differences.len() / 40;
    [differences[tail], differences[differences.len() - 1 - tail]]
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let heading = format!("On {}", counted(self.prompts, "held-out prompt"));
        let width = self.scores.iter().map(|score| score.name.len()).fold(heading.len(), usize::max);
        writeln!(f, "{heading:width$}      base   adapter  difference  95% interval")?;
        for Difference { name, base, adapter, interval: [low, high] } in &self.scores {
            writeln!(
                f,
                "{name:width$}  {base:8.4}  {adapter:8.4}  {:+10.4}  {low:+.4} to {high:+.4}",
                adapter - base
            )?;
        }
        writeln!(
            f,
            "By {}, {} got better and {} worse.",
            self.judged_by, self.better.count, self.worse.count
        )?;
        let [base, adapter] = self.cut;
        if base + adapter > 0 {
            // A base model often runs on, and a higher limit does nothing for the adapter's score.
            let remedy = if adapter > 0 { "; raise `score.max_new_tokens`" } else { "" };
            writeln!(
                f,
                "Cut before their end: {base} of the base's answers and {adapter} of the adapter's{remedy}."
            )?;
        }
        Ok(())
    }
}
