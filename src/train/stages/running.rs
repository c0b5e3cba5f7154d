//! The last stage: the replicas train, and the leader writes what the run leaves.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::claimed::ClaimedJob;
use crate::adapter::Adapter;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::run::checkpoint::{self, Checkpoint};
use crate::run::folder::Folder;
use crate::run::metrics::joined;
use crate::run::verdict::{Change, VERDICT_KEY, Verdict};
use crate::run::{Progress, report_inputs};
use crate::score::{Comparison, unless_stopped};
use crate::threads;
use crate::trackers::Ending;
use crate::train::distributed::{GradientSums, ProcessGroup, Rendezvous};
use crate::train::events::Listener;
use crate::train::feed::Feed;
use crate::train::job::Job;
use crate::train::optimizer::Optimizer;
use crate::train::recomputation::Recomputation;
use crate::train::replica::{Replica, peak_memory_bytes};
use crate::train::scoring::Scoring;
use crate::train::trainer::{LoopEnd, Trainer};
use crate::train::{baseline, resume, start, untrained};

/// The models are borrowed, so that a sweep can keep them for its next trial.
pub struct RunningJob<'m> {
    pub job: Job,
    copies: Vec<ModelCopy<'m>>,
    resumed: Option<Checkpoint>,
    start_fingerprint: Option<u64>,
    folder: Option<Folder>,
    pause_at: Option<usize>,
}

/// A replica's model, and the adapters on that model's devices.
struct ModelCopy<'m> {
    model: &'m Model,
    adapter: Adapter,
    reference: Option<Adapter>,
}

pub enum Outcome<'a> {
    Finished(Box<Finished<'a>>),
    /// The run has stopped on request, after saving a checkpoint.
    Stopped,
}

/// A run whose adapter and summary are written.
pub struct Finished<'a> {
    pub replica: Replica<'a>,
    /// Its evaluation is that of the adapter that the run ends with.
    pub progress: Progress,
    /// The adapter that the run ends with, where that is not the replica's. It is in host memory.
    pub best: Option<Adapter>,
    /// Only the leader has one.
    pub verdict: Option<Verdict>,
    /// The leader has one, if answers are scored and no signal has come. Its failure leaves the run whole.
    pub comparison: Result<Option<Comparison>>,
    /// It is false for a resumed run that had no step left.
    pub has_trained: bool,
}

impl<'m> RunningJob<'m> {
    /// Puts a copy of the adapter on each of `models`, which must be loaded for the job's placements.
    pub fn new(claimed: ClaimedJob, models: &'m [Model]) -> Result<Self> {
        let ClaimedJob {
            job,
            adapter,
            reference,
            mut resumed,
            unmeasured_start,
            start_fingerprint,
            folder,
            pause_at,
            ..
        } = claimed;
        untrained::check_template_tokens(&job, &adapter)?;
        // Every save records the base, and must not be the first to read a part of it.
        job.base.identity()?;
        let (last, others) = models.split_last().ok_or_else(|| Error::failure("there is no replica"))?;
        let mut copies = Vec::new();
        for model in others {
            let reference = reference.as_ref().map(|reference| model.adopt(reference)).transpose()?;
            copies.push(ModelCopy { model, adapter: model.adopt(&adapter)?, reference });
        }
        let reference = reference.map(|reference| last.take(reference)).transpose()?;
        if let (Some(start), Some(checkpoint)) = (unmeasured_start, &mut resumed) {
            let start = last.take(start)?;
            let replica = Replica { job: &job, model: last, adapter: &start, reference: reference.as_ref() };
            checkpoint.state.progress.baseline = baseline::at_start(replica, &AtomicBool::new(false))?;
        }
        copies.push(ModelCopy { model: last, adapter: last.take(adapter)?, reference });
        Ok(Self { job, copies, resumed, start_fingerprint, folder, pause_at })
    }

    /// One of this process's replicas.
    pub fn replica(&self, index: usize) -> Replica<'_> {
        let ModelCopy { model, adapter, reference } = &self.copies[index];
        Replica { job: &self.job, model, adapter, reference: reference.as_ref() }
    }

    /// Trains this process's replicas: all there are, or else its own one among `ranks`. `listener` gets the
    /// leader's events.
    pub fn train(
        &self,
        ranks: Option<&dyn ProcessGroup>,
        listener: &mut (dyn Listener + Send),
        stop: &AtomicBool,
    ) -> Result<Outcome<'_>> {
        if let Some(group) = ranks {
            let listener = group.is_leader().then_some(listener as &mut dyn Listener);
            return self.train_replica(self.replica(0), group, listener, stop);
        }
        let rendezvous = Rendezvous::new(self.copies.len());
        // Only the leader's thread locks this. The mutex lets the threads share one closure.
        let listener = Mutex::new(listener);
        let outcomes = threads::together(self.copies.len(), |rank| {
            let group = rendezvous.member(rank);
            if rank > 0 {
                return self.train_replica(self.replica(rank), &group, None, stop);
            }
            let mut listener = listener.lock().unwrap_or_else(PoisonError::into_inner);
            self.train_replica(self.replica(rank), &group, Some(&mut **listener), stop)
        })?;
        outcomes.into_iter().next().ok_or_else(|| Error::failure("there is no replica"))
    }

    fn train_replica<'a>(
        &'a self,
        replica: Replica<'a>,
        group: &dyn ProcessGroup,
        listener: Option<&mut dyn Listener>,
        stop: &AtomicBool,
    ) -> Result<Outcome<'a>> {
        check_agreement(replica, group)?;
        let mut trainer = self.trainer(replica, group, listener.map(|listener| listener as _))?;
        let steps_before = trainer.progress.step;
        let end = trainer.run(stop, &Instant::now)?;
        // Any way out of here that does not end the trackers marks the run as failed in them.
        let trackers = trainer.trackers.take().unwrap_or_default();
        if end == LoopEnd::Stopped {
            trackers.end(Ending::Stopped);
            return Ok(Outcome::Stopped);
        }

        let mut progress = trainer.progress;
        let best = if group.is_leader() { self.load_best(&mut progress)? } else { None };
        let mut summary = self.summarize(replica, group, &progress)?;
        summary["recomputed_blocks"] =
            json!(group.gather(&trainer.recomputation.most_recomputed())?.iter().max());
        let mut verdict = None;
        if let Some(folder) = trainer.folder {
            match judge(replica, best.as_ref(), &progress, stop) {
                // A grader must not cost the run its adapter.
                Err(error) if self.job.recipe.train.samples_answers() => {
                    tracing::warn!("the run is not compared with its start: {}", error.cause());
                }
                judged => verdict = judged?,
            }
            summary[VERDICT_KEY] = json!(verdict);
            folder.finish(self.job.provenance(), best.as_ref().unwrap_or(replica.adapter), &summary)?;
        }
        let mut comparison = Ok(None);
        if let Some(scoring) = trainer.scoring {
            comparison = unless_stopped(compare(scoring, replica, best.as_ref(), &progress, stop), stop);
        }
        if group.is_leader() && !self.job.is_scored() {
            comparison = unless_stopped(self.job.graders.finish(), stop).map(|_| None);
        }
        let is_worse = verdict.as_ref().is_some_and(|verdict| verdict.change == Change::Worse);
        trackers.end(if is_worse { Ending::Failed } else { Ending::Finished });
        let has_trained = progress.step > steps_before;
        Ok(Outcome::Finished(Box::new(Finished {
            replica,
            progress,
            best,
            verdict,
            comparison,
            has_trained,
        })))
    }

    /// Makes a replica's trainer, with the optimizer's state and the progress of the checkpoint if there is one.
    pub(in crate::train) fn trainer<'a>(
        &'a self,
        replica: Replica<'a>,
        group: &'a dyn ProcessGroup,
        listener: Option<&'a mut dyn Listener>,
    ) -> Result<Trainer<'a>> {
        let folder = self.folder.as_ref().filter(|_| group.is_leader());
        // This comes first, since a paged optimizer may need the disk space.
        if let Some(folder) = folder {
            folder.remove_partial_files();
        }
        // A rank on another machine may not have the folder.
        let run = &self.job.recipe.train.output_dir;
        let paging_folder = if run.is_dir() { run.clone() } else { std::env::temp_dir() };
        let mut optimizer = Optimizer::new(&self.job.recipe, replica.adapter, &paging_folder)?;

        let mut progress = Progress::default();
        if let Some(resumed) = &self.resumed {
            resume::check_same_base(&self.job, resumed, replica.model)?;
            optimizer.load(&resumed.folder.join(checkpoint::OPTIMIZER_FILE))?;
            progress = resumed.state.progress.clone();
        }
        Ok(Trainer {
            replica,
            group,
            sums: GradientSums::new(group, replica.adapter)?,
            optimizer,
            feed: Feed::new(replica, group, &progress),
            progress,
            plan: replica.step_plan(),
            recomputation: Recomputation::new(&self.job, replica.adapter, &replica.model.placement),
            folder,
            trackers: None,
            listener,
            scoring: None,
            start_fingerprint: self.start_fingerprint,
            pause_at: self.pause_at,
        })
    }

    /// Loads the best adapter, if the run is to end with it and it is not the last. `progress` then gets its
    /// evaluation.
    fn load_best(&self, progress: &mut Progress) -> Result<Option<Adapter>> {
        let settings = &self.job.recipe.train;
        let Some(best) = &progress.best else { return Ok(None) };
        if !settings.load_best_model_at_end || best.step == progress.step {
            return Ok(None);
        }
        let folder = checkpoint::folder_of(&settings.output_dir, best.step);
        tracing::info!("the run ends with the best adapter, that of {}", folder.display());
        checkpoint::verify(&folder)?;
        progress.evaluation = Some(best.evaluation.clone());
        Adapter::load(&folder, &self.job.base.architecture.modules()).map(Some)
    }

    /// The contents of `summary.json`. Every replica must call this.
    fn summarize(
        &self,
        replica: Replica,
        group: &dyn ProcessGroup,
        progress: &Progress,
    ) -> Result<serde_json::Value> {
        let has_own_process = self.copies.len() == 1;
        // The devices of different processes may have the same name.
        let mut suffix = String::new();
        if has_own_process && !group.is_leader() {
            suffix = format!("@rank{}", group.rank());
        }
        let devices = replica.model.placement.devices.iter();
        let own_peaks: Vec<_> =
            devices.map(|device| (format!("{}{suffix}", device.name()), device.peak_bytes())).collect();
        let own_total = peak_memory_bytes(replica.model, has_own_process || group.is_leader());

        let mut peak_memory_bytes = 0;
        let mut peak_bytes_by_device = BTreeMap::new();
        for (peaks, total) in group.gather(&(own_peaks, own_total))? {
            peak_memory_bytes += total;
            peak_bytes_by_device.extend(peaks);
        }
        let mut summary = json!({
            "steps": progress.step,
            "tokens": progress.tokens,
            "train_seconds": progress.seconds,
            "tokens_per_second": progress.tokens as f64 / progress.seconds,
            "peak_memory_bytes": peak_memory_bytes,
            "peak_bytes_by_device": peak_bytes_by_device,
            "tokens_by_rank": progress.tokens_by_rank,
            "data_fingerprint": checkpoint::hex(self.job.train.fingerprint),
        });
        if let Some(best) = &progress.best {
            summary["best_step"] = best.step.into();
        }
        Ok(joined(summary, json!(progress.evaluation)))
    }
}

/// Compares the adapter that the run ends with, which is `best` or else the replica's, with the run's start.
fn judge(
    replica: Replica,
    best: Option<&Adapter>,
    progress: &Progress,
    stop: &AtomicBool,
) -> Result<Option<Verdict>> {
    let Some(start) = &progress.baseline else { return Ok(None) };
    let best = best.map(|best| replica.model.adopt(best)).transpose()?;
    let ending = Replica { adapter: best.as_ref().unwrap_or(replica.adapter), ..replica };
    let verdict = baseline::judge(ending, start, progress.evaluation.as_ref(), stop)?;
    let job = replica.job;
    Ok(verdict
        .map(|verdict| verdict.explained_by(&job.recipe.train, progress.step, job.train.examples.len())))
}

/// Scores the base beside the adapter that the run ends with, and keeps that for the report.
fn compare(
    scoring: Scoring,
    replica: Replica,
    best: Option<&Adapter>,
    progress: &Progress,
    stop: &AtomicBool,
) -> Result<Comparison> {
    let run = &replica.job.recipe.train.output_dir;
    let step = progress.best.as_ref().filter(|_| best.is_some()).map_or(progress.step, |best| best.step);
    let best = best.map(|best| replica.model.adopt(best)).transpose()?;
    let comparison = scoring.compare(best.as_ref().unwrap_or(replica.adapter), step, stop);
    let comparison = comparison.map_err(|error| {
        error.at(format!("the adapter is in {}, but it has no comparison with the base", run.display()))
    })?;
    report_inputs::write(run, &comparison)?;
    Ok(comparison)
}

/// Ranks on other machines read their own files, and must have found the same there.
fn check_agreement(replica: Replica, group: &dyn ProcessGroup) -> Result<()> {
    if group.size() == 1 {
        return Ok(());
    }
    let Replica { job, model, adapter, .. } = replica;
    let facts = [
        ("base model", model.fingerprint ^ model.table_fingerprint),
        ("`model.quant`, which each chooses by its memory unless it is set", job.base.quant as u64),
        ("teacher", model.teacher_fingerprint().unwrap_or(0)),
        ("training rows", job.train.fingerprint),
        ("evaluation rows", job.eval.fingerprint),
        ("[train] settings", xxh3_64(json!(job.recipe.train).to_string().as_bytes())),
        ("[score] settings", xxh3_64(json!(job.recipe.score).to_string().as_bytes())),
        ("starting adapter or checkpoint", start::fingerprint(adapter)?),
    ];
    let all = group.gather(&facts.map(|(_, hash)| hash))?;
    for (rank, hashes) in all.iter().enumerate() {
        if let Some(at) = (0..facts.len()).find(|at| hashes[*at] != all[0][*at]) {
            let cause = format!("rank {rank} and rank 0 differ in their {}", facts[at].0);
            return Err(Error::input(
                cause,
                "give all machines the same files; to resume, `train.output_dir` too",
            ));
        }
    }
    Ok(())
}
