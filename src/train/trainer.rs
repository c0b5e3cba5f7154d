//! The one training loop. Every replica runs it, in step with the others.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use candle_core::DType;

use super::baseline;
use super::distributed::{GradientSums, ProcessGroup};
use super::events::{Done, Event, Listener};
use super::feed::Feed;
use super::oom_recovery::Recovery;
use super::optimizer::Optimizer;
use super::recomputation::Recomputation;
use super::replica::{Replica, Shard, read_all};
use super::scoring::{self, Scoring};
use super::step_rows::StepRows;
use super::task::Step;
use crate::config::{GradientCheckpointing, Strategy, Task, Train};
use crate::error::{Error, Result};
use crate::memory::StepPlan;
use crate::ops::Device;
use crate::run::best::Best;
use crate::run::checkpoint::{self, OPTIMIZER_FILE, State, hex};
use crate::run::folder::Folder;
use crate::run::metrics::{Evaluation, Metrics, StepReport};
use crate::run::report_inputs::{self, SampledGroups};
use crate::run::{Progress, save};
use crate::trackers::Trackers;

/// How many rows of a step that has diverged are named.
const NAMED_ROWS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LoopEnd {
    /// The last step is made, or the evaluations no longer improve.
    Finished,
    /// The loop was asked to stop or to pause, and has saved a checkpoint.
    Stopped,
}

/// What a step's passes have found, over all replicas.
struct StepResult {
    loss: f64,
    grad_norm: f64,
    metrics: Metrics,
}

pub struct Trainer<'a> {
    pub replica: Replica<'a>,
    pub group: &'a dyn ProcessGroup,
    pub sums: GradientSums<'a>,
    pub optimizer: Optimizer<'a>,
    pub progress: Progress,
    pub plan: StepPlan,
    pub recomputation: Recomputation,
    /// Only the leader has the folder, and so only it writes metrics and checkpoints.
    pub folder: Option<&'a Folder>,
    /// They start when the run has begun to write in its folder. Dropped, they mark it as failed.
    pub trackers: Option<Trackers>,
    pub listener: Option<&'a mut dyn Listener>,
    /// The leader has it from the start of a run whose answers are scored.
    pub scoring: Option<Scoring<'a>>,
    pub feed: Feed<'a>,
    /// The fingerprint of the adapter of `lora.init_from`, which checkpoints record.
    pub start_fingerprint: Option<u64>,
    /// The step, before the last, after which a sweep's trial evaluates, saves and stops.
    pub pause_at: Option<usize>,
}

impl<'a> Trainer<'a> {
    /// Trains to the last step, or until `stop` is set or the job pauses.
    pub fn run(&mut self, stop: &AtomicBool, clock: &dyn Fn() -> Instant) -> Result<LoopEnd> {
        let job = self.replica.job;
        let schedule = job.schedule();
        self.start(stop)?;
        let is_evaluated = self.progress.step == 0 || self.make_owed_evaluation(stop)?;

        let mut last_saved = clock();
        let mut is_pruning_due = true;
        let mut is_stopping = self.is_at_pause() || !is_evaluated;
        while !is_stopping && self.progress.step < schedule.steps && !self.is_out_of_patience() {
            let began = Instant::now();
            let shown_groups = self.progress.sampled_groups.len();
            let rows = self.feed.next(&mut self.progress, stop);
            let Some(rows) = rows.map_err(|error| self.save_despite(error))? else {
                // A signal has cut the sampling short.
                self.save_unless_saved()?;
                is_stopping = true;
                break;
            };
            let report = self.step(&rows, began)?;
            let step = report.step;
            // A run that is replaced goes only now that its successor has made a finite step.
            self.begin(&Progress::default())?;
            // Only now are the weights of the newest checkpoint known to give a finite loss.
            if is_pruning_due {
                self.prune_checkpoints()?;
                is_pruning_due = false;
            }
            if self.folder.is_some() && self.progress.sampled_groups.len() > shown_groups {
                let groups = self.progress.sampled_groups.clone();
                report_inputs::write(&self.settings().output_dir, &SampledGroups { groups })?;
            }
            self.emit(Event::Stepped(&report))?;
            if schedule.is_due(Strategy::Steps, Some(self.settings().logging_steps), step) {
                self.log(report)?;
            }
            let is_evaluated = self.evaluate_if_due(stop)?;

            let ends_early = step < schedule.steps && self.is_out_of_patience();
            let is_last = step == schedule.steps || ends_early;
            let is_asked_to_stop = self.sync_stop(stop.load(Ordering::Relaxed))?;
            is_stopping = self.is_at_pause() || (is_asked_to_stop && !is_last) || !is_evaluated;

            if let Some(folder) = self.folder {
                // An early end is saved as the last step would be.
                let scheduled_step = if ends_early { schedule.steps } else { step };
                let is_due = schedule.is_save_due(scheduled_step, clock() - last_saved);
                let saves = is_due || is_stopping || self.is_at_best();
                if saves || is_last {
                    self.check_weights(Some(&rows))?;
                }
                if saves {
                    self.save_checkpoint(folder)?;
                    last_saved = clock();
                    is_pruning_due = true;
                }
            }
            if ends_early {
                self.emit(Event::StoppedEarly)?;
            }
        }
        self.prune_checkpoints()?;
        Ok(if is_stopping { LoopEnd::Stopped } else { LoopEnd::Finished })
    }

    /// Agrees with the other replicas on the loss scale and the split, and makes sure that a step fits.
    fn start(&mut self, stop: &AtomicBool) -> Result<()> {
        // This comes first, so that a grader that does not work leaves no run in the folder.
        if self.group.is_leader() {
            self.scoring = Scoring::start(self.replica, self.progress.step == 0, stop)?;
            if self.settings().task == Task::Grpo {
                // The start's rewards are the first that the graders give.
                self.replica.job.graders.start()?;
                self.measure_start(stop)?;
            }
        }
        if let Some(folder) = self.folder {
            if self.progress.step < self.replica.job.schedule().steps {
                folder.check_space(self.replica.job.provenance(), self.replica.adapter, &self.progress)?;
            }
            if self.progress.step > 0 || !folder.holds_run() {
                self.begin(&self.progress.clone())?;
            }
        }
        let has_f16 = self.replica.model.placement.devices.iter().any(|device| device.dtype() == DType::F16);
        if self.group.gather(&has_f16)?.contains(&true) {
            self.progress.loss_scale.get_or_insert_default();
        } else {
            self.progress.loss_scale = None;
        }
        self.plan.max_tokens = self.progress.max_tokens;
        // Each process takes all of a GPU's free memory for its own.
        if self.shares_a_gpu()? || self.replica.model.placement.shares_gpus {
            self.plan = self.plan.keeping_nothing();
        }
        let rows_a_replica = self.settings().rows_a_step() / self.group.size();
        // The dry run comes last, so that step 1 finds the memory as the dry run has left it.
        let measured = self.measure_start(stop);
        self.recovery().dry_run_largest_batch(rows_a_replica)?;
        match measured {
            // The dry run may have made room.
            Err(error) if error.is_out_of_memory() => self.measure_start(stop)?,
            outcome => outcome?,
        }
        self.sync_stop(false)?;

        self.recomputation.forget_counts();
        if self.settings().gradient_checkpointing == GradientCheckpointing::Auto {
            let recomputed = self.recovery().most_recomputed_blocks(rows_a_replica);
            self.emit(Event::Recomputing { recomputed, blocks: self.replica.model.architecture.blocks() })?;
        }
        let progress = &self.progress;
        let done = Done { steps: progress.step, tokens: progress.tokens, seconds: progress.seconds };
        self.emit(Event::Started { done, steps: self.replica.job.schedule().steps })
    }

    /// A resumed run may owe an evaluation: its set has changed, or its scoring failed or was stopped. This is
    /// false if a signal cuts it short.
    fn make_owed_evaluation(&mut self, stop: &AtomicBool) -> Result<bool> {
        if self.progress.evaluation.is_some() {
            return Ok(true);
        }
        let is_evaluated = self.evaluate_if_due(stop)?;
        // A sweep reads a paused trial's evaluation from its checkpoint.
        if let Some(folder) = self.folder.filter(|_| is_evaluated && self.is_at_pause()) {
            self.save_checkpoint(folder)?;
        }
        Ok(is_evaluated)
    }

    /// Whether another replica is on one of this one's GPUs. Every replica must call this.
    fn shares_a_gpu(&self) -> Result<bool> {
        let gpus = self.replica.model.placement.devices.iter().filter_map(Device::gpu_info);
        let own: Vec<String> = gpus.map(|gpu| gpu.uuid.clone()).collect();
        let all = self.group.gather(&own)?.concat();
        Ok(all.iter().filter(|uuid| own.contains(uuid)).count() > own.len())
    }

    fn measure_start(&mut self, stop: &AtomicBool) -> Result<()> {
        if self.progress.step == 0 && self.group.is_leader() && self.progress.baseline.is_none() {
            self.progress.baseline = baseline::at_start(self.replica, stop)?;
        }
        Ok(())
    }

    /// Takes the folder back to `progress` and starts the trackers, unless that is done.
    fn begin(&mut self, progress: &Progress) -> Result<()> {
        if let Some(folder) = self.folder
            && self.trackers.is_none()
        {
            folder.begin(self.replica.job.provenance(), progress)?;
            self.trackers = Some(Trackers::start(&self.replica.job.recipe, progress.step));
        }
        Ok(())
    }

    /// Makes one update from `rows`. Its time counts from when it `began`, which was before any sampling.
    fn step(&mut self, rows: &StepRows, began: Instant) -> Result<StepReport> {
        let step = self.progress.step + 1;
        let examples = &rows.examples;
        let schedule = self.replica.job.schedule();
        let shards = rows.shards(self.group.size());
        let StepResult { loss, grad_norm, metrics } =
            self.gradients(step, rows, &shards[self.group.rank()])?;
        if !loss.is_finite() || !grad_norm.is_finite() {
            let cause = format!("step {step} has the loss {loss} and the gradient norm {grad_norm}");
            return Err(self.divergence(cause, Some(rows)));
        }
        let learning_rate = schedule.learning_rate(step - 1);
        self.optimizer.update(step, learning_rate, grad_norm, self.loss_scale())?;

        let progress = &mut self.progress;
        progress.step = step;
        progress.evaluation = None;
        progress.unlogged.push(loss);
        for (name, value) in &metrics {
            *progress.unlogged_metrics.entry(name.clone()).or_default() += value.as_f64().unwrap_or(0.0);
            if value.is_null() {
                *progress.unlogged_gaps.entry(name.clone()).or_default() += 1;
            }
        }
        if let Some(scale) = &mut progress.loss_scale {
            scale.note_success();
        }
        progress.tokens += examples.token_count(&shards.concat()) as u64;
        // A run that resumes on fewer replicas keeps the counts of the others.
        if progress.tokens_by_rank.len() < shards.len() {
            progress.tokens_by_rank.resize(shards.len(), 0);
        }
        for (tokens, shard) in progress.tokens_by_rank.iter_mut().zip(&shards) {
            *tokens += examples.token_count(shard) as u64;
        }
        progress.seconds += began.elapsed().as_secs_f64();
        Ok(StepReport {
            step,
            loss,
            grad_norm,
            learning_rate,
            epoch: step as f64 / schedule.steps_an_epoch as f64,
            tokens: progress.tokens,
            seconds: progress.seconds,
            metrics,
        })
    }

    /// Leaves the step's gradients in the adapter. After an overflow in f16 or a lack of memory, the same rows run
    /// again, so that none is skipped.
    fn gradients(&mut self, step: usize, rows: &StepRows, own_rows: &[usize]) -> Result<StepResult> {
        let replica = self.replica;
        let job = replica.job;
        let StepRows { examples, rows: all_rows, .. } = rows;
        let whole = rows.whole(replica, self.group, own_rows, step);
        let mut of_step = None;
        let mut was_one_batch = None;
        loop {
            let batches = &job.split(examples, own_rows, self.plan);
            // A lack of memory may split a step that was one batch.
            let is_one_batch = self.group.size() == 1 && batches.len() == 1;
            if was_one_batch.replace(is_one_batch) != Some(is_one_batch) {
                of_step = rows.objective().for_step(&Step { is_one_batch, ..whole })?;
            }
            let objective = of_step.as_deref().map_or(rows.objective(), |own| own);
            let loss_scale = self.loss_scale();
            let shard = Shard {
                step,
                objective,
                examples,
                batches,
                scales: replica.scales(examples, all_rows, loss_scale),
                row_scale: loss_scale / all_rows.len() as f64,
            };
            let pending = match replica.accumulate_gradients(&shard, self.plan, &self.recomputation) {
                Err(error) if error.is_out_of_memory() => {
                    self.recovery().make_room(examples, own_rows)?;
                    continue;
                }
                pending => pending?,
            };
            // This comes first: a replica that has failed is noticed here, where NCCL would wait for it.
            let totals = read_all(pending)?.over_replicas(self.group)?;
            self.sums.sum()?;
            let mut loss = objective.loss(&totals) + replica.penalize(loss_scale)?;
            let mut metrics = objective.training_metrics(&totals);
            if job.router_loss_coefficient() > 0.0 {
                let router_loss = totals.router_loss / all_rows.len() as f64;
                loss += job.router_loss_coefficient() * router_loss;
                metrics.insert("aux_loss".to_owned(), router_loss.into());
            }
            // The leader's norm serves all replicas, whose devices may round it differently.
            let norms = self.group.gather_floats(&[self.optimizer.gradient_norm()?])?;
            let grad_norm = norms[0][0] / loss_scale;

            let has_overflowed = loss.is_finite() && !grad_norm.is_finite();
            if has_overflowed
                && let Some(scale) = &mut self.progress.loss_scale
                && scale.shrink()
            {
                self.optimizer.clear_gradients()?;
                continue;
            }
            return Ok(StepResult { loss, grad_norm, metrics });
        }
    }

    /// Reports the means of the loss and the metrics since the last logged step.
    fn log(&mut self, mut report: StepReport) -> Result<()> {
        let losses = std::mem::take(&mut self.progress.unlogged);
        let sums = std::mem::take(&mut self.progress.unlogged_metrics);
        let steps = losses.len() as f64;
        report.loss = losses.iter().sum::<f64>() / steps;
        let gaps = std::mem::take(&mut self.progress.unlogged_gaps);
        for (name, value) in &mut report.metrics {
            *value = (sums[name] / (steps - gaps.get(name).copied().unwrap_or(0) as f64)).into();
        }
        report.metrics.retain(|_, value| !value.is_null());
        if let Some(folder) = self.folder {
            folder.log_step(&report)?;
        }
        self.emit(Event::Logged(&report))
    }

    /// It is false if a signal cuts the evaluation short.
    fn evaluate_if_due(&mut self, stop: &AtomicBool) -> Result<bool> {
        let job = self.replica.job;
        let settings = self.settings();
        let step = self.progress.step;
        let is_due = job.schedule().is_due(settings.eval_strategy, settings.eval_steps, step);
        if !(is_due || self.is_at_pause()) || job.eval.examples.is_empty() {
            return Ok(true);
        }
        let Some(evaluation) = self.evaluate(stop)? else { return Ok(false) };
        // An evaluation for a pause alone counts for neither the best adapter nor the patience.
        if is_due && (settings.load_best_model_at_end || settings.early_stopping_patience.is_some()) {
            self.progress.best = Some(Best::after(self.progress.best.take(), step, &evaluation, settings));
        }
        Ok(true)
    }

    fn evaluate(&mut self, stop: &AtomicBool) -> Result<Option<Evaluation>> {
        let step = self.progress.step;
        let eval = &self.replica.job.eval;
        let rows = Vec::from_iter(0..eval.examples.len());
        let batch_size = self.settings().per_device_eval_batch_size;
        let mut evaluated = self.replica.policy(eval, self.group).evaluate(&rows, batch_size, stop);
        if self.settings().task == Task::Grpo {
            evaluated = evaluated.map_err(|error| self.save_despite(error));
        }
        let Some(mut evaluation) = evaluated? else { return Ok(None) };
        let mut scores = Metrics::new();
        if self.replica.job.is_scored() {
            let scored = scoring::scores(self.replica, self.scoring.as_mut(), step, self.group, stop);
            let Some(scored) = scored.map_err(|error| self.save_despite(error))? else { return Ok(None) };
            scores = evaluation.add_scores(scored);
        }
        if let Some(folder) = self.folder {
            folder.log_evaluation(step, &evaluation)?;
        }
        self.emit(Event::Evaluated { step, evaluation: &evaluation, scores: &scores })?;
        self.progress.evaluation = Some(evaluation.clone());
        Ok(Some(evaluation))
    }

    /// A run that has made no step has nothing to save.
    fn save_unless_saved(&mut self) -> Result<()> {
        let step = self.progress.step;
        match self.folder {
            Some(folder)
                if step > 0 && !checkpoint::folder_of(&self.settings().output_dir, step).exists() =>
            {
                self.check_weights(None)?;
                self.save_checkpoint(folder)
            }
            _ => Ok(()),
        }
    }

    /// The weights are sound where only sampling or grading has failed, so no step is lost.
    fn save_despite(&mut self, error: Error) -> Error {
        if self.folder.is_none() || self.progress.step == 0 {
            return error;
        }
        if let Err(failure) = self.save_unless_saved() {
            return error.and(failure);
        }
        let remedy = error.hint().map_or(String::new(), |hint| format!("{hint}; "));
        error.with_hint(format!("{remedy}--resume then carries on from this step"))
    }

    /// When this returns, the checkpoint and the metrics up to it are on the disk.
    fn save_checkpoint(&mut self, folder: &Folder) -> Result<()> {
        let Replica { job, model, adapter, .. } = self.replica;
        let state = State {
            format_version: checkpoint::FORMAT_VERSION,
            progress: self.progress.clone(),
            total_steps: job.schedule().steps,
            rows: job.train.examples.len(),
            data_fingerprint: hex(job.train.fingerprint),
            eval_fingerprint: hex(job.eval.fingerprint),
            base_fingerprint: hex(model.fingerprint),
            table_fingerprint: hex(model.table_fingerprint),
            start_fingerprint: self.start_fingerprint.map(hex),
            teacher_fingerprint: model.teacher_fingerprint().map(hex),
        };
        folder.sync_metrics()?;
        let saved = checkpoint::save(&self.settings().output_dir, &state, |checkpoint| {
            save::write_bundle(job.provenance(), adapter, checkpoint)?;
            self.optimizer.save(&checkpoint.join(OPTIMIZER_FILE))
        })?;
        self.emit(Event::Saved(&saved))
    }

    fn prune_checkpoints(&self) -> Result<()> {
        if self.folder.is_some() {
            checkpoint::prune(self.settings(), &self.progress)?;
        }
        Ok(())
    }

    /// An update can overflow though its loss was finite. Such weights are never written.
    fn check_weights(&self, rows: Option<&StepRows>) -> Result<()> {
        for (name, parameter) in self.replica.adapter.parameters() {
            if !parameter.value.to_vec()?.iter().all(|weight| weight.is_finite()) {
                let step = self.progress.step;
                return Err(self.divergence(format!("after step {step}, `{name}` is not finite"), rows));
            }
        }
        Ok(())
    }

    fn divergence(&self, cause: String, rows: Option<&StepRows>) -> Error {
        let places =
            rows.iter().flat_map(|step| step.rows.iter().map(|row| step.examples.get(*row).location));
        let mut named = Vec::from_iter(places.map(|place| place.to_string()));
        // A prompt has several answers.
        named.dedup();
        if named.len() > NAMED_ROWS {
            let more = named.split_off(NAMED_ROWS).len();
            named.push(format!("and {more} more"));
        }
        let is_f16 = self.progress.loss_scale.is_some();
        let or_wider = if is_f16 { ", or use bf16 or f32: some models overflow f16" } else { "" };
        let remedy = if self.progress.step == 0 {
            "no update has been made yet, so check the base model, the starting adapter and those rows"
        } else {
            "lower `train.learning_rate`"
        };
        Error::failure(format!("{cause}; the step's rows: {}", named.join(", ")))
            .with_hint(format!("{remedy}{or_wider}; earlier checkpoints are intact"))
    }

    /// Returns whether any replica was asked to stop. All also take over the finest split of any.
    fn sync_stop(&mut self, stop: bool) -> Result<bool> {
        let all = self.group.gather(&(stop, self.plan.max_tokens))?;
        self.plan.max_tokens = all.iter().filter_map(|(_, max_tokens)| *max_tokens).min();
        self.progress.max_tokens = self.plan.max_tokens;
        Ok(all.iter().any(|(stop, _)| *stop))
    }

    fn emit(&mut self, event: Event) -> Result<()> {
        match &mut self.listener {
            Some(listener) => listener.on_event(event),
            None => Ok(()),
        }
    }

    fn recovery(&mut self) -> Recovery<'_, 'a> {
        Recovery {
            replica: self.replica,
            optimizer: &mut self.optimizer,
            plan: &mut self.plan,
            recomputation: &self.recomputation,
        }
    }

    fn settings(&self) -> &'a Train {
        &self.replica.job.recipe.train
    }

    fn loss_scale(&self) -> f64 {
        self.progress.loss_scale.map_or(1.0, |scale| scale.factor)
    }

    fn is_out_of_patience(&self) -> bool {
        self.progress.best.as_ref().is_some_and(|best| best.is_exhausted(self.settings()))
    }

    /// A trial that stops early at its pause is finished instead.
    fn is_at_pause(&self) -> bool {
        self.pause_at == Some(self.progress.step) && !self.is_out_of_patience()
    }

    /// Whether the run will end with the current weights unless better ones come.
    fn is_at_best(&self) -> bool {
        let is_best = self.progress.best.as_ref().is_some_and(|best| best.step == self.progress.step);
        is_best && self.settings().load_best_model_at_end
    }
}
