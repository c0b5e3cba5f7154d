//! Scores a run's generated answers. The replicas share the questions, and the leader grades.

use std::sync::atomic::AtomicBool;

use super::distributed::ProcessGroup;
use super::job::Job;
use super::replica::Replica;
use super::task::{self, MetricSums, Objective};
use crate::adapter::Adapter;
use crate::config::{Recipe, Task};
use crate::data::Dataset;
use crate::error::Result;
use crate::run::best;
use crate::run::metrics::{Evaluation, Metrics};
use crate::score::{self, Answering, Comparison, Completion, Graders, Grades, unless_stopped};

/// The names of the task's own metrics, without `eval_`.
fn task_metrics(objective: &dyn Objective) -> Vec<String> {
    task::evaluation_of(objective, &MetricSums::default()).names()
}

/// The graders of some sets of rows. It refuses references and weights that are sure to fail.
pub fn graders_of(recipe: &Recipe, objective: &dyn Objective, sets: &[&Dataset]) -> Result<Graders> {
    let questions = || sets.iter().flat_map(|set| [&set.row_questions, &set.questions]);
    for questions in questions() {
        score::check_references(recipe, questions)?;
    }
    let mut taken = task_metrics(objective);
    if recipe.train.task == Task::Grpo {
        // That is the first name that people give their score.
        taken.retain(|name| name != "reward");
    }
    let graders = Graders::new(recipe, questions().flat_map(|questions| questions.iter()), taken);
    if recipe.score.command.is_empty() {
        graders.check_weights(&graders.known_names())?;
    }
    Ok(graders)
}

/// Refuses a best model's metric that no evaluation will give. Only its first answer shows which scores the user's
/// program gives.
pub fn check(job: &Job) -> Result<()> {
    let Job { recipe, eval, .. } = job;
    let mut names = task_metrics(&*job.objective);
    if eval.questions.is_empty() {
        return best::check(recipe, &names);
    }
    names.extend(job.graders.known_names());
    if recipe.score.command.is_empty() { best::check(recipe, &names) } else { Ok(()) }
}

/// Only the leader has one.
pub struct Scoring<'a> {
    replica: Replica<'a>,
    of_base: Option<Grades>,
    /// The grades of the latest evaluation, and its step.
    latest: Option<(usize, Grades)>,
}

impl<'a> Scoring<'a> {
    /// A run that `is_new` tries the user's program on the base model's answers, so that it fails before step 1.
    pub fn start(replica: Replica<'a>, is_new: bool, stop: &AtomicBool) -> Result<Option<Self>> {
        let job = replica.job;
        if !job.is_scored() {
            return Ok(None);
        }
        job.graders.start()?;
        let mut scoring = Self { replica, of_base: None, latest: None };
        if is_new && !job.recipe.score.command.is_empty() {
            scoring.of_base = unless_stopped(scoring.grade_base(stop), stop)?;
        }
        Ok(Some(scoring))
    }

    fn grade(&self, completions: Vec<Completion>, stop: &AtomicBool) -> Result<Grades> {
        let job = self.replica.job;
        let grades = job.graders.grade(&*job.eval.questions, completions, stop)?;
        best::check(
            &job.recipe,
            &[task_metrics(&*job.objective), Evaluation(grades.metrics()).names()].concat(),
        )?;
        Ok(grades)
    }

    fn grade_alone(&self, adapter: Option<&Adapter>, stop: &AtomicBool) -> Result<Grades> {
        let questions = Vec::from_iter(&*self.replica.job.eval.questions);
        let completions = answering(self.replica, stop).answer(adapter, &questions, || {})?;
        self.grade(completions, stop)
    }

    fn grade_base(&self, stop: &AtomicBool) -> Result<Grades> {
        let Replica { job, model, adapter, .. } = self.replica;
        tracing::info!("scoring the base model's answers to {} prompts", job.eval.questions.len());
        self.grade_alone(model.restoring(&job.base, adapter)?.as_ref(), stop)
    }

    /// Compares the base with the `adapter` that the run ends with, which is that of `step`.
    pub fn compare(mut self, adapter: &Adapter, step: usize, stop: &AtomicBool) -> Result<Comparison> {
        let job = self.replica.job;
        let before = match self.of_base.take() {
            Some(grades) => grades,
            None => self.grade_base(stop)?,
        };
        let after = match self.latest.take() {
            Some((graded_step, grades)) if graded_step == step => grades,
            _ => self.grade_alone(Some(adapter), stop)?,
        };
        job.graders.finish()?;
        Ok(Comparison::new(&job.eval.questions, [&before, &after], &job.recipe.train))
    }
}

fn answering<'a>(Replica { job, model, .. }: Replica<'a>, stop: &'a AtomicBool) -> Answering<'a> {
    Answering { model, tokenizer: &job.tokenizer, settings: &job.recipe.score, data: &job.eval, stop }
}

/// The scores of the replicas' adapter at `step`, unless any replica is asked to `stop` meanwhile. Every replica
/// must call this, and the leader has the `scoring`.
pub fn scores(
    replica: Replica,
    scoring: Option<&mut Scoring>,
    step: usize,
    group: &dyn ProcessGroup,
    stop: &AtomicBool,
) -> Result<Option<Metrics>> {
    let questions = &replica.job.eval.questions;
    let share = questions.len().div_ceil(group.size());
    let own = Vec::from_iter(questions.iter().skip(group.rank() * share).take(share));
    if scoring.is_some() {
        tracing::info!("scoring the answers to {} prompts", questions.len());
    }
    let answered = unless_stopped(answering(replica, stop).answer(Some(replica.adapter), &own, || {}), stop)?;
    let Some(shares) = Option::<Vec<_>>::from_iter(group.gather(&answered)?) else { return Ok(None) };
    let mut metrics = None;
    if let Some(scoring) = scoring
        && let Some(grades) = unless_stopped(scoring.grade(shares.concat(), stop), stop)?
    {
        metrics = Some(grades.metrics());
        scoring.latest = Some((step, grades));
    }
    Ok(group.gather(&metrics)?.swap_remove(0))
}
