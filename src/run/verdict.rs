//! Whether a run has made the model better than it was at the start.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::metrics::Evaluation;
use super::names::SUMMARY_FILE;
use crate::config::{Scheduler, Task, Train};
use crate::error::{Error, Result};
use crate::files::read_json;

pub const VERDICT_KEY: &str = "verdict";

/// A loss must fall by this share to have fallen at all.
const LEAST_GAIN: f64 = 0.005;
/// A loss that grows by both this factor and this amount is clearly worse. A tiny loss doubles by noise alone.
const WORSE_FACTOR: f64 = 1.25;
const WORSE_AMOUNT: f64 = 0.05;
/// So is a loss that grows by this much, however high it was.
const FAR_WORSE_AMOUNT: f64 = 0.5;
/// DPO's loss can fall while the model unlearns the language. The chosen answers' own loss then grows by this factor,
/// and by this much for each token. Sound runs raise it a little too.
const COLLAPSE_FACTOR: f64 = 3.0;
const COLLAPSE_A_TOKEN: f64 = 1.0;
/// A reward that falls by so many standard errors is clearly worse.
const WORSE_ERRORS: f64 = 3.0;
/// A Matthews correlation this high is not taken for chance, however few the rows.
const CLEAR_CORRELATION: f64 = 0.3;
/// A run that is smaller than these is likely to have failed for that reason.
pub const FEW_STEPS: usize = 10;
const FEW_ROWS: usize = 50;

/// How the model that a run starts from does on a sample of rows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Baseline {
    /// Whether the rows are from the evaluation set, or else from the training set.
    pub is_held_out: bool,
    pub rows: usize,
    /// The mean number of trained tokens in a row, or in a pair's chosen answer.
    pub answer_tokens: f64,
    pub evaluation: Evaluation,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Better,
    NoBetter,
    Worse,
}

/// The `verdict` of `summary.json`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Verdict {
    pub change: Change,
    /// The figures that decided it, as a sentence.
    pub evidence: String,
    pub start_loss: f64,
    pub end_loss: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
}

impl Verdict {
    /// `end` is the evaluation of the finished adapter on the baseline's rows.
    pub fn of(baseline: &Baseline, end: &Evaluation) -> Self {
        let both = |name: &str| Some((baseline.evaluation.get(name)?, end.get(name)?));
        let (start_loss, end_loss) = both("loss").unwrap_or((f64::NAN, f64::NAN));
        let kind = if baseline.is_held_out { "held-out" } else { "training" };
        let mut evidence =
            format!("on {} {kind} rows, the loss went from {start_loss:.4} to {end_loss:.4}", baseline.rows);

        let mut allowance = (WORSE_FACTOR - 1.0) * start_loss;
        // A squared error has the units of its targets, so no fixed amount suits it.
        if both("mse").is_none() {
            allowance = allowance.clamp(WORSE_AMOUNT, FAR_WORSE_AMOUNT);
        }
        let mut change = Change::Worse;
        if end_loss < (1.0 - LEAST_GAIN) * start_loss {
            change = Change::Better;
        } else if end_loss - start_loss <= allowance {
            change = Change::NoBetter;
        }

        if let Some((start, end)) = both("matthews_correlation") {
            // Guessing gives a correlation of 0, with a standard error of 1 / √rows.
            let chance = (2.0 / (baseline.rows as f64).sqrt()).min(CLEAR_CORRELATION);
            evidence += &format!(", and the Matthews correlation from {start:.2} to {end:.2}");
            if end > chance && end > start {
                // A classifier that is right more often has learnt, also if it is too sure of itself when wrong.
                change = Change::Better;
            } else if end <= chance && change == Change::Better {
                change = Change::NoBetter;
                evidence += ", which guessing also reaches";
            } else if end > chance && end >= start - chance && change == Change::Worse {
                change = Change::NoBetter;
            }
        }
        if let Some((start, end)) = both("logps/chosen")
            && end < COLLAPSE_FACTOR * start
            && start - end > COLLAPSE_A_TOKEN * baseline.answer_tokens
        {
            change = Change::Worse;
            evidence += &format!(", and the chosen answers' log-probability from {start:.1} to {end:.1}");
        }
        if let (Some((start, end)), Some((start_std, end_std))) = (both("reward"), both("reward_std")) {
            // The answers are sampled, so a change counts only beyond its standard error.
            let error = start_std.hypot(end_std) / (baseline.rows as f64).sqrt();
            evidence =
                format!("on {} {kind} prompts, the reward went from {start:.4} to {end:.4}", baseline.rows);
            change = match end - start {
                gain if gain > error => Change::Better,
                gain if gain >= -WORSE_ERRORS * error => Change::NoBetter,
                _ => Change::Worse,
            };
            if change == Change::NoBetter {
                evidence += ", which is within the noise of sampling";
            }
        }
        Self { change, evidence, start_loss, end_loss, remedy: None }
    }

    /// The verdict of the finished run in `run`, if it has one.
    pub fn read(run: &Path) -> Option<Self> {
        let summary: serde_json::Value = read_json(&run.join(SUMMARY_FILE)).ok()?;
        serde_json::from_value(summary[VERDICT_KEY].clone()).ok()
    }

    /// Says so if the run in `run` has not beaten its start, and fails if it has clearly made the model worse.
    pub fn announce(&self, run: &Path) -> Result<()> {
        let evidence = &self.evidence;
        let hint = self.remedy.as_deref().unwrap_or(self.usual_remedy());
        match self.change {
            Change::Better => Ok(()),
            Change::NoBetter => {
                tracing::warn!("the run did not beat its start: {evidence}\nhint: {hint}");
                Ok(())
            }
            Change::Worse => Err(Error::failure(format!("the run has made the model worse: {evidence}"))
                .with_hint(format!("{hint}; the adapter is kept in {}", run.display()))),
        }
    }

    fn usual_remedy(&self) -> &'static str {
        match self.change {
            Change::Worse => "lower `train.learning_rate`, or train for fewer steps",
            _ if self.end_loss > self.start_loss => "try a lower `train.learning_rate`, or more rows",
            _ => "try more rows, more epochs or another `train.learning_rate`; `peft sweep` compares them",
        }
    }

    /// Notes the remedy, where the `settings` or the run's size show why it is no better.
    pub fn explained_by(mut self, settings: &Train, steps: usize, rows: usize) -> Self {
        let warms_up = settings.lr_scheduler_type != Scheduler::Constant && !settings.warmup_steps.is_zero();
        let remedy = match self.change {
            Change::Better => return self,
            Change::NoBetter if settings.learning_rate == 0.0 => "give `train.learning_rate` a value above 0",
            Change::NoBetter if steps < FEW_STEPS => more_steps(settings),
            Change::NoBetter if warms_up && steps <= settings.warmup_steps.of(steps) => {
                "give it more steps than `train.warmup_steps`"
            }
            Change::Worse if rows < FEW_ROWS => {
                "add rows, since a model learns so few by heart; or lower `train.learning_rate`"
            }
            Change::NoBetter if settings.task == Task::Grpo => {
                "look at the sampled answers in the report: a group whose rewards are all equal teaches nothing"
            }
            _ => return self,
        };
        self.remedy = Some(remedy.to_owned());
        self
    }
}

/// What gives a run of these `settings` more steps.
pub fn more_steps(settings: &Train) -> &'static str {
    if settings.max_steps > 0 {
        "raise `train.max_steps`"
    } else if settings.packing {
        "for more steps, add --set train.packing=false, or raise `train.num_train_epochs`"
    } else {
        "for more steps, raise `train.num_train_epochs`, make the batch smaller, or add rows"
    }
}

/// Does what [`Verdict::announce`] does, for a finished run's folder.
pub fn announce_stored(run: &Path) -> Result<()> {
    Verdict::read(run).map_or(Ok(()), |verdict| verdict.announce(run))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Change::{Better, NoBetter, Worse};
    use super::*;

    fn change(metric: &str, [start_loss, start]: [f64; 2], [end_loss, end]: [f64; 2]) -> Change {
        let evaluation = |loss: f64, value: f64| {
            serde_json::from_value(json!({ "eval_loss": loss, format!("eval_{metric}"): value })).unwrap()
        };
        let baseline = Baseline {
            is_held_out: true,
            rows: 300,
            answer_tokens: 20.0,
            evaluation: evaluation(start_loss, start),
        };
        Verdict::of(&baseline, &evaluation(end_loss, end)).change
    }

    #[test]
    fn a_language_model_is_judged_by_its_loss() {
        let ends = [(0.5, Better), (0.84, NoBetter), (0.9, NoBetter), (5.77, Worse), (f64::NAN, Worse)];
        for (end, want) in ends {
            assert_eq!(change("perplexity", [0.84, 0.0], [end, 0.0]), want, "{end}");
        }
        assert_eq!(change("perplexity", [0.01, 0.0], [0.03, 0.0]), NoBetter);
        assert_eq!(change("perplexity", [4.74, 0.0], [5.77, 0.0]), Worse);
    }

    #[test]
    fn the_remedy_suits_the_run() {
        let remedy = |change, settings: &Train, steps, rows| {
            let verdict =
                Verdict { change, evidence: String::new(), start_loss: 1.0, end_loss: 1.0, remedy: None };
            verdict.explained_by(settings, steps, rows).remedy.unwrap_or_default()
        };
        let usual = Train::default();
        let warming_up = Train { warmup_steps: crate::config::Steps::whole(50), ..Train::default() };
        assert!(
            remedy(NoBetter, &Train { learning_rate: 0.0, ..Train::default() }, 99, 999).contains("above 0")
        );
        assert!(remedy(NoBetter, &warming_up, 20, 999).contains("warmup_steps"));
        assert!(remedy(NoBetter, &usual, 1, 8).contains("num_train_epochs"));
        assert!(remedy(NoBetter, &Train { max_steps: 1, ..Train::default() }, 1, 999).contains("max_steps"));
        assert!(remedy(Worse, &usual, 40, 8).starts_with("add rows"));
        assert_eq!(remedy(Worse, &usual, 40, 999), "");
    }

    #[test]
    fn a_classifier_is_judged_by_its_answers_too() {
        let change = |start, end| change("matthews_correlation", start, end);
        assert_eq!(change([1.80, 0.0], [1.77, 0.08]), NoBetter);
        assert_eq!(change([0.69, 0.0], [1.20, 0.45]), Better);
        assert_eq!(change([0.69, 0.0], [9.00, 0.00]), Worse);
        assert_eq!(change([0.20, 0.9], [0.60, 0.40]), Worse);
        assert_eq!(change([0.20, 0.9], [0.30, 0.88]), NoBetter);
    }

    #[test]
    fn a_preference_run_that_unlearns_its_answers_is_worse_though_its_loss_falls() {
        assert_eq!(change("logps/chosen", [0.69, -18.0], [0.2, -25.0]), Better);
        assert_eq!(change("logps/chosen", [0.69, -18.0], [0.2, -180.0]), Worse);
        assert_eq!(change("logps/chosen", [0.69, -1.0], [0.2, -6.0]), Better);
    }
}
