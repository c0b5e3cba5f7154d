//! What GRPO tells of its sampled answers: a warning where they teach nothing, and some groups for the report.

use super::job::Job;
use super::task::grpo::are_equal;
use crate::run::rollout::{Rollout, SampledGroup, ShownAnswer};

/// The warning is decided by a run's first groups, which are at least this many.
const WATCHED_GROUPS: usize = 12;
const NEARLY_ALL: f64 = 0.85;
/// Besides that of the first step, the report has a group from the end of each of so many parts of a run.
const SHOWN_PARTS: usize = 5;
/// A checkpoint holds the shown texts, so they are cut here.
const SHOWN_CHARACTERS: usize = 4000;

#[derive(Default)]
pub struct FirstGroups {
    groups: usize,
    equal_groups: usize,
    answers: usize,
    cut_answers: usize,
    reward: f64,
}

impl FirstGroups {
    /// Gives a warning at most once.
    pub fn watch(&mut self, rollout: &Rollout) -> Option<String> {
        if self.groups >= WATCHED_GROUPS {
            return None;
        }
        let rewards = rollout.totals();
        self.groups += rollout.rows.len();
        self.equal_groups += rewards.chunks(rollout.group_size()).filter(|group| are_equal(group)).count();
        self.answers += rewards.len();
        self.cut_answers += rollout.answers.iter().filter(|answer| answer.is_cut).count();
        self.reward += rewards.iter().sum::<f64>();
        if self.groups < WATCHED_GROUPS || (self.equal_groups as f64) < NEARLY_ALL * self.groups as f64 {
            return None;
        }

        let mut hint = String::new();
        if 2 * self.cut_answers > self.answers {
            let percent = 100 * self.cut_answers / self.answers;
            hint += &format!("{percent}% of the answers were cut, so raise `data.max_completion_length`. ");
        }
        hint += "If they all fail, give partial credit, use easier prompts, or first train with \"sft\". If they all \
                 pass, use harder prompts. A higher `train.temperature` or `train.num_generations` varies them more";
        Some(format!(
            "in {} of the first {} groups all answers have the same reward, so those teach nothing; the mean reward \
             is {:.3}\nhint: {hint}",
            self.equal_groups,
            self.groups,
            self.reward / self.answers as f64
        ))
    }
}

/// The group whose rewards differ most, if the report is to show one of the `rollout` that `step` has sampled.
pub fn shown_group(job: &Job, step: usize, rollout: &Rollout) -> Option<SampledGroup> {
    let part_after = |done: usize| done * SHOWN_PARTS / job.schedule().steps;
    if step > 1 && part_after(step - 1) == part_after(step - 1 + job.recipe.train.num_iterations) {
        return None;
    }
    let rewards = rollout.totals();
    let size = rollout.group_size();
    let extremes = |group: usize| {
        let mut answers = Vec::from_iter(group * size..(group + 1) * size);
        answers.sort_by(|a, b| rewards[*b].total_cmp(&rewards[*a]));
        [answers[0], answers[size - 1]]
    };
    let spread = |[best, worst]: &[usize; 2]| rewards[*best] - rewards[*worst];
    let widest = (0..rollout.rows.len()).map(extremes).max_by(|a, b| spread(a).total_cmp(&spread(b)))?;
    let shortened = |text: &str| text.chars().take(SHOWN_CHARACTERS).collect();
    Some(SampledGroup {
        step,
        prompt: shortened(job.train.row_questions[rollout.rows[widest[0] / size]].last_text()),
        answers: widest.map(|index| {
            let answer = &rollout.answers[index];
            ShownAnswer { text: shortened(&answer.text), is_cut: answer.is_cut, reward: rewards[index] }
        }),
    })
}
