//! The keys of `[train]` that only some tasks have, and their limits.

use super::check::is_positive;
use super::recipe::{Recipe, Train};
use super::task::{KEYS_OF_TASKS, Task};
use crate::error::Result;

/// These bound what a step holds in memory, and are far beyond any use.
const MAX_ROWS_A_STEP: usize = 1 << 20;
const MAX_ITERATIONS: usize = 1024;

impl Recipe {
    pub(super) fn check_task(&self) -> Result<()> {
        let train = &self.train;
        for (key, tasks) in KEYS_OF_TASKS {
            // The stored recipes of release 0.1.0 have the default `beta` whatever their task.
            let is_unused_beta = key == "train.beta" && train.beta == Train::default().beta;
            self.require_task(self.is_set(key) && !is_unused_beta, key, tasks)?;
        }
        match train.task {
            Task::Orpo | Task::Dpo => self.require(is_positive(train.beta), "train.beta", "a number above 0"),
            Task::Kto => self.check_kto(),
            Task::Grpo => self.check_grpo(),
            Task::Distill => self.check_distill(),
            Task::Reward => self
                .require_not_negative("train.center_rewards_coefficient", train.center_rewards_coefficient),
            Task::Embed => self.require(is_positive(train.scale), "train.scale", "a number above 0"),
            _ => Ok(()),
        }
    }

    /// Refuses a `key` that `is_given`, unless the task is one of `tasks`.
    pub(super) fn require_task(&self, is_given: bool, key: &str, tasks: &[Task]) -> Result<()> {
        if !is_given || tasks.contains(&self.train.task) {
            return Ok(());
        }
        let hint = format!("remove it, or set `train.task` to {}", Task::any_of(tasks));
        Err(self.error(key, "has no meaning for this task", hint))
    }

    fn require_not_negative(&self, key: &str, value: f64) -> Result<()> {
        self.require(value == 0.0 || is_positive(value), key, "a number that is not negative")
    }

    fn check_kto(&self) -> Result<()> {
        let train = &self.train;
        for (key, value) in [
            ("train.beta", train.beta),
            ("train.desirable_weight", train.desirable_weight),
            ("train.undesirable_weight", train.undesirable_weight),
        ] {
            self.require(is_positive(value), key, "a number above 0")?;
        }
        let why = "2 or more: KTO estimates its KL term from the other rows of a step";
        self.require(train.rows_a_step() > 1 || train.packing, "train.per_device_train_batch_size", why)
    }

    fn check_grpo(&self) -> Result<()> {
        let train = &self.train;
        self.require(train.num_generations > 1, "train.num_generations", "2 or more: answers are compared")?;
        let iterations = format!("a number from 1 to {MAX_ITERATIONS}");
        self.require(
            (1..=MAX_ITERATIONS).contains(&train.num_iterations),
            "train.num_iterations",
            &iterations,
        )?;
        self.require_not_negative("train.beta", train.beta)?;
        self.require_not_negative("train.epsilon", train.epsilon)?;
        self.require_not_negative("train.epsilon_high", train.epsilon_high.unwrap_or(0.0))?;
        self.check_sampling()?;

        let answers = train.rows_a_step();
        let sizes = "`train.per_device_train_batch_size` × `train.gradient_accumulation_steps`";
        if answers > MAX_ROWS_A_STEP {
            let cause = format!("makes a step of {answers} answers, and the limit is {MAX_ROWS_A_STEP}");
            return Err(self.error("train.num_generations", cause, format!("lower it, or {sizes}")));
        }
        if !answers.is_multiple_of(train.num_generations) {
            let cause = format!(
                "is {}, which does not divide the {answers} answers of a step",
                train.num_generations
            );
            let hint = format!("as in TRL, a batch counts answers: make {sizes} a multiple of it");
            return Err(self.error("train.num_generations", cause, hint));
        }
        if !self.score.has_graders() {
            let hint = "under [score], give metrics = [\"number\"], or your own program: command = [\"python3\", \"grade.py\"]";
            return Err(self.error("train.task", "is \"grpo\", but nothing gives a reward", hint));
        }
        let weights = || self.score.weights.values();
        let has_weight = self.score.weights.is_empty() || weights().any(|weight| *weight != 0.0);
        let is_valid = has_weight && weights().all(|weight| weight.abs() < 1e100);
        self.require(is_valid, "score.weights", "finite numbers, of which at least one is not 0")
    }

    fn check_distill(&self) -> Result<()> {
        let train = &self.train;
        if train.teacher.as_ref().is_none_or(|name| name.trim().is_empty()) {
            let hint =
                "under [train], give a Hub id or a folder: teacher = \"HuggingFaceTB/SmolLM2-360M-Instruct\"";
            return Err(self.error("train.teacher", "is missing", hint));
        }
        for (key, value) in [("train.lmbda", train.lmbda), ("train.beta", train.beta)] {
            self.require((0.0..=1.0).contains(&value), key, "a number from 0 to 1")?;
        }
        self.check_sampling()
    }

    fn check_sampling(&self) -> Result<()> {
        let train = &self.train;
        let factors = 0.01..=100.0;
        for (key, value) in
            [("train.temperature", train.temperature), ("train.repetition_penalty", train.repetition_penalty)]
        {
            self.require(factors.contains(&value), key, "a number from 0.01 to 100")?;
        }
        self.require(
            train.top_p > 0.0 && train.top_p <= 1.0,
            "train.top_p",
            "a number above 0, and at most 1",
        )?;
        self.require((0.0..=1.0).contains(&train.min_p), "train.min_p", "a number from 0 to 1")?;
        if train.packing && train.samples_answers() {
            let cause = "is set, but the answers' lengths are not known before they are sampled";
            return Err(self.error("train.packing", cause, "remove it"));
        }
        Ok(())
    }
}
