//! Sorts runs into groups, within which their evaluations measure one thing.

use super::compared_run::ComparedRun;
use crate::config::BASE_KEYS;

/// These are a part of a task's loss or of its rewards.
const LOSS_KEYS: [&str; 18] = [
    "data.max_completion_length",
    "score.weights",
    "train.beta",
    "train.center_rewards_coefficient",
    "train.class_weights",
    "train.desirable_weight",
    "train.lmbda",
    "train.min_p",
    "train.num_generations",
    "train.repetition_penalty",
    "train.scale",
    "train.teacher",
    "train.teacher_quant",
    "train.teacher_revision",
    "train.temperature",
    "train.top_k",
    "train.top_p",
    "train.undesirable_weight",
];
const SCORE_KEYS: [&str; 4] = ["score.command", "score.max_new_tokens", "score.reference", "score.stop"];

pub struct Groups {
    /// The group of each run. One that has no evaluation has none.
    pub of_runs: Vec<Option<usize>>,
    pub count: usize,
    /// For each group but the first, what sets it apart.
    pub reasons: Vec<String>,
}

/// A, B and so on, and numbers after Z.
pub fn letter(group: usize) -> String {
    ('A'..='Z').nth(group).map_or((group + 1).to_string(), String::from)
}

impl Groups {
    pub fn of(runs: &[ComparedRun]) -> Self {
        let mut groups: Vec<Vec<&ComparedRun>> = Vec::new();
        let mut of_runs = Vec::new();
        let mut reasons = Vec::new();
        for run in runs {
            if run.evaluation.is_empty() {
                of_runs.push(None);
                continue;
            }
            let obstacle =
                |members: &Vec<&ComparedRun>| members.iter().find_map(|member| difference(member, run));
            if let Some(group) = groups.iter().position(|members| obstacle(members).is_none()) {
                groups[group].push(run);
                of_runs.push(Some(group));
                continue;
            }
            // Another task would hide what sets it apart from the runs of its own.
            let nearest = groups.iter().position(|members| members[0].task() == run.task()).unwrap_or(0);
            if let Some(reason) = groups.get(nearest).and_then(obstacle) {
                reasons.push(format!("{} differs from {}: {reason}.", letter(groups.len()), letter(nearest)));
            }
            of_runs.push(Some(groups.len()));
            groups.push(vec![run]);
        }
        Self { of_runs, count: groups.len(), reasons }
    }
}

/// Why the evaluations of two runs cannot be compared, if they cannot.
fn difference(first: &ComparedRun, second: &ComparedRun) -> Option<String> {
    if first.task() != second.task() {
        return Some(format!("its task is {}, not {}", second.task(), first.task()));
    }
    match (&first.eval_fingerprint, &second.eval_fingerprint) {
        (Some(first), Some(second)) if first == second => {}
        (Some(_), Some(_)) => {
            return Some("it is evaluated on other rows, or on other tokens of them".to_owned());
        }
        _ => return Some("one of them has not recorded its evaluation rows".to_owned()),
    }
    let differs = |key: &&str| first.settings.get(*key) != second.settings.get(*key);
    if let Some(key) = LOSS_KEYS.into_iter().find(differs) {
        return Some(format!("it has another {key}, on which the evaluation depends"));
    }
    let has_other_start = BASE_KEYS.iter().any(differs) || differs(&"lora.init_from");
    if ["dpo", "kto"].contains(&first.task()) && has_other_start {
        return Some("it starts as another model, from which DPO and KTO measure".to_owned());
    }
    let scores_answers = |run: &ComparedRun| {
        let is_filled =
            |key| run.settings.get(key).and_then(|list| list.as_array()).is_some_and(|list| !list.is_empty());
        is_filled("score.metrics") || is_filled("score.command")
    };
    if first.task() == "grpo" && differs(&"score.metrics") {
        return Some("it has other rewards".to_owned());
    }
    let key =
        SCORE_KEYS.into_iter().find(differs).filter(|_| scores_answers(first) && scores_answers(second))?;
    Some(format!("it has another {key}, by which answers are scored"))
}
