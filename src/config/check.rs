//! The limits of single settings, and the rules between them.

use super::choices::ComputeDtype::{Bf16, F16};
use super::choices::{Quant, Scheduler, Strategy};
use super::recipe::{Recipe, Train};
use super::score::Score;
use super::spelling::has_drive;
use super::task::Task;
use super::trackers::Tracker;
use super::values::ClassWeights;
use super::values::GradientCheckpointing;
use super::variants::Init;
use crate::error::Result;

impl Recipe {
    /// Checks what every command needs.
    pub fn check_model(&self) -> Result<()> {
        let model = &self.model;
        if model.name_or_path.trim().is_empty() {
            let hint = "under [model], give a Hub id or a folder: name_or_path = \"HuggingFaceTB/SmolLM2-135M-Instruct\"";
            return Err(self.error("model.name_or_path", "is missing", hint));
        }
        let (asking_key, asked) = self.compute_dtype();
        for (key, is_on, dtype) in
            [("train.bf16", self.train.bf16, Bf16), ("train.fp16", self.train.fp16, F16)]
        {
            if is_on && asked != dtype {
                return Err(self.error(key, format!("contradicts `{asking_key}`"), "keep one of them"));
            }
        }
        self.require(model.dropout.is_none_or(is_rate), "model.dropout", RATE)
    }

    pub fn check(&self) -> Result<()> {
        self.check_settings(true)
    }

    /// Like [`Self::check`], but it asks for training rows only where the evaluation reads them.
    pub fn check_for_evaluation(&self) -> Result<()> {
        self.check_settings(self.train.balances_classes() || self.data.eval_fraction.is_some())
    }

    fn check_settings(&self, needs_training_rows: bool) -> Result<()> {
        self.check_model()?;
        let Self { lora, train, .. } = self;
        self.require((1..=MAX_RANK).contains(&lora.r), "lora.r", &format!("a rank from 1 to {MAX_RANK}"))?;
        self.check_variants()?;
        self.check_drive()?;
        for (key, value) in [
            ("lora.lora_alpha", lora.lora_alpha),
            ("train.adam_epsilon", train.adam_epsilon),
            ("train.num_train_epochs", train.num_train_epochs),
            ("train.per_device_train_batch_size", train.per_device_train_batch_size as f64),
            ("train.per_device_eval_batch_size", train.per_device_eval_batch_size as f64),
            ("train.gradient_accumulation_steps", train.gradient_accumulation_steps as f64),
            ("train.save_total_limit", train.save_total_limit.unwrap_or(1) as f64),
        ] {
            self.require(is_positive(value), key, "a number above 0")?;
        }
        for (key, value) in [
            ("train.learning_rate", train.learning_rate),
            ("train.weight_decay", train.weight_decay),
            ("train.l1_coef", train.l1_coef),
            ("train.router_aux_loss_coef", train.router_aux_loss_coef.unwrap_or(0.0)),
            ("train.early_stopping_threshold", train.early_stopping_threshold),
            ("train.max_grad_norm", train.max_grad_norm),
        ] {
            self.require(value == 0.0 || is_positive(value), key, "a number that is not negative")?;
        }
        for (key, value) in [
            ("lora.lora_dropout", lora.lora_dropout),
            ("train.adam_beta1", train.adam_beta1),
            ("train.adam_beta2", train.adam_beta2),
        ] {
            self.require(is_rate(value), key, RATE)?;
        }
        for (key, steps) in [
            ("train.logging_steps", Some(train.logging_steps)),
            ("train.eval_steps", train.eval_steps),
            ("train.save_steps", train.save_steps),
        ] {
            self.require(!steps.is_some_and(|steps| steps.is_zero()), key, "a number above 0")?;
        }
        self.require(
            train.max_steps > 0 || train.max_steps == -1,
            "train.max_steps",
            "a number above 0, or -1 for none",
        )?;
        self.require(
            !train.output_dir.as_os_str().is_empty(),
            "train.output_dir",
            "a folder, as in --set train.output_dir=runs/lora",
        )?;
        let has_folder = train.logging_dir.as_ref().is_none_or(|folder| !folder.as_os_str().is_empty());
        self.require(has_folder, "train.logging_dir", "a folder")?;
        let has_name = train.run_name.as_ref().is_none_or(|name| !name.trim().is_empty());
        self.require(has_name, "train.run_name", "a name")?;
        if let Some(ClassWeights::Given(weights)) = &train.class_weights {
            self.require(
                weights.iter().all(|weight| is_positive(*weight)),
                "train.class_weights",
                "weights above 0",
            )?;
        }
        self.check_task()?;
        self.check_evaluation()?;
        self.check_score()?;
        self.check_data(needs_training_rows)
    }

    fn check_variants(&self) -> Result<()> {
        let lora = &self.lora;
        self.require(
            lora.rank_pattern.values().all(|rank| (1..=MAX_RANK).contains(&rank)),
            "lora.rank_pattern",
            &format!("ranks from 1 to {MAX_RANK}"),
        )?;
        self.require(lora.alpha_pattern.values().all(is_positive), "lora.alpha_pattern", "numbers above 0")?;
        self.require(is_positive(lora.loraplus_lr_ratio), "lora.loraplus_lr_ratio", "a number above 0")?;
        let makes_loftq = lora.init_lora_weights == Init::Loftq && lora.init_from.is_none();
        if makes_loftq && self.model.quant == Quant::None {
            return Err(self.error(
                "lora.init_lora_weights",
                "is \"loftq\", which makes up for quantization, but `model.quant` is \"none\"",
                "quantize the model, or remove the key",
            ));
        }
        Ok(())
    }

    /// Other systems than Windows would make a folder named `C:` in the current one.
    fn check_drive(&self) -> Result<()> {
        for (key, folder) in [
            ("train.output_dir", Some(&self.train.output_dir)),
            ("train.logging_dir", self.train.logging_dir.as_ref()),
        ] {
            let is_foreign = !cfg!(windows) && folder.is_some_and(|path| has_drive(&path.to_string_lossy()));
            self.require(!is_foreign, key, "a folder of this machine, which has no Windows drives")?;
        }
        Ok(())
    }

    fn check_evaluation(&self) -> Result<()> {
        let train = &self.train;
        let evaluates_during_run = match train.eval_strategy {
            Strategy::No => false,
            Strategy::Steps => self.data.has_eval() && train.eval_steps.is_some(),
            Strategy::Epoch => self.data.has_eval(),
        };
        for (key, is_on) in [
            ("train.load_best_model_at_end", train.load_best_model_at_end),
            ("train.early_stopping_patience", train.early_stopping_patience.is_some()),
        ] {
            if is_on && !evaluates_during_run {
                let hint = "give `data.eval`, and `train.eval_steps` or `train.eval_strategy = \"epoch\"`";
                return Err(self.error(key, "needs evaluations during the run", hint));
            }
        }
        Ok(())
    }

    fn check_score(&self) -> Result<()> {
        let score = &self.score;
        self.require(score.max_new_tokens > 0, "score.max_new_tokens", "a number above 0")?;
        let is_valid = is_positive(score.timeout) && score.timeout <= MAX_TIMEOUT;
        self.require(is_valid, "score.timeout", &format!("seconds above 0, and at most {MAX_TIMEOUT}"))?;
        self.require(!score.stop.iter().any(String::is_empty), "score.stop", "texts that are not empty")?;
        let has_program = score.command.first().is_none_or(|program| !program.trim().is_empty());
        self.require(
            has_program,
            "score.command",
            "a program and its arguments, such as [\"python3\", \"grade.py\"]",
        )?;
        let repeats = (1..score.metrics.len()).any(|at| score.metrics[..at].contains(&score.metrics[at]));
        self.require(!repeats, "score.metrics", "each metric once")
    }

    fn check_data(&self, needs_training_rows: bool) -> Result<()> {
        let Self { data, train, .. } = self;
        if needs_training_rows && data.train.0.is_empty() {
            return Err(self.error(
                "data.train",
                "is missing",
                "under [data], give a file: train = \"train.jsonl\"",
            ));
        }
        if let Some(fraction) = data.eval_fraction {
            self.require(fraction > 0.0 && fraction < 1.0, "data.eval_fraction", "a share between 0 and 1")?;
            if !data.eval.0.is_empty() {
                return Err(self.error(
                    "data.eval_fraction",
                    "is set beside `data.eval`",
                    "keep one of them",
                ));
            }
        }
        let asks_for_eval = [
            ("train.eval_steps", train.eval_steps.is_some()),
            ("train.eval_strategy", train.eval_strategy == Strategy::Epoch),
        ];
        if let Some((key, _)) = asks_for_eval.iter().find(|(_, asks)| *asks && !data.has_eval()) {
            return Err(self.error(
                key,
                "is set, but there is nothing to evaluate on",
                "set `data.eval` or `data.eval_fraction`",
            ));
        }
        self.check_columns()?;
        self.check_sources()
    }

    /// Warns of the settings of `[score]` that a run will not use.
    fn warn_of_idle_scores(&self) {
        let Self { score, data, train, .. } = self;
        let usual = Score::default();
        let reason = if train.task == Task::Grpo {
            return;
        } else if !score.has_graders() {
            "neither `score.metrics` nor `score.command` names a grader"
        } else if !train.task.writes_text() {
            "this task's model writes no answers"
        } else if !data.has_eval() || train.eval_strategy == Strategy::No {
            "nothing is evaluated"
        } else {
            return;
        };
        let limits_answers = !score.stop.is_empty() || score.max_new_tokens != usual.max_new_tokens;
        let has_settings = score.reference.is_some() || (limits_answers && !train.samples_answers());
        if score.has_graders() || has_settings {
            tracing::warn!("[score] has no effect: {reason}");
        }
    }

    /// Warns of settings that, as in transformers, another one switches off.
    pub fn warn_of_overridden(&self) {
        self.warn_of_idle_scores();
        let train = &self.train;
        let usual = Train::default();
        let is_unsampled = !train.samples_answers();
        let unsampled = "no answer is sampled while `train.lmbda` is 0";
        for (key, overridden, reason) in [
            (
                "train.warmup_steps",
                train.lr_scheduler_type == Scheduler::Constant && !train.warmup_steps.is_zero(),
                "the `constant` schedule has no warm-up; `constant_with_warmup` has",
            ),
            (
                "lora.lora_dropout",
                self.lora.lora_dropout > 0.0 && !train.task.has_dropout(),
                "this task turns dropout off",
            ),
            (
                "model.dropout",
                self.model.dropout > Some(0.0) && !train.task.has_dropout(),
                "this task turns dropout off",
            ),
            (
                "train.early_stopping_threshold",
                train.early_stopping_threshold > 0.0 && train.early_stopping_patience.is_none(),
                "`train.early_stopping_patience` is not set",
            ),
            (
                "train.activation_offloading",
                train.activation_offloading && train.gradient_checkpointing == GradientCheckpointing::Off,
                "it moves checkpointed activations, and `train.gradient_checkpointing` is off",
            ),
            (
                "train.eval_steps",
                train.eval_strategy != Strategy::Steps,
                "`train.eval_strategy` is not \"steps\"",
            ),
            (
                "train.save_steps",
                train.save_strategy != Strategy::Steps,
                "`train.save_strategy` is not \"steps\"",
            ),
            ("train.top_k", is_unsampled && train.top_k != usual.top_k, unsampled),
            ("train.top_p", is_unsampled && train.top_p != usual.top_p, unsampled),
            ("train.min_p", is_unsampled && train.min_p != usual.min_p, unsampled),
            (
                "train.repetition_penalty",
                is_unsampled && train.repetition_penalty != usual.repetition_penalty,
                unsampled,
            ),
            ("train.run_name", train.report_to.trackers().is_empty(), "`train.report_to` names no tracker"),
            (
                "train.logging_dir",
                !train.report_to.trackers().contains(&Tracker::Tensorboard),
                "`train.report_to` does not name \"tensorboard\"",
            ),
        ] {
            if overridden && self.is_set(key) {
                tracing::warn!("{} has no effect: {reason}", self.place_of(key));
            }
        }
    }
}

/// This is wider than any layer that an adapter would be put on.
pub const MAX_RANK: usize = 8192;
const MAX_TIMEOUT: f64 = 86_400.0;
const RATE: &str = "a number from 0 up to, but not including, 1";

pub(super) fn is_positive(value: f64) -> bool {
    value > 0.0 && value.is_finite()
}

fn is_rate(value: f64) -> bool {
    (0.0..1.0).contains(&value)
}
