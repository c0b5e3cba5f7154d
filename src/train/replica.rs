//! Starts a job's replicas, and writes what the run leaves.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use serde_json::json;

use super::distributed::{GradientSums, ProcessGroup, Rendezvous};
use super::events::Listener;
use super::optimizer::Optimizer;
use super::trainer::{Progress, Trainer};
use super::{Job, start};
use crate::adapter::Adapter;
use crate::error::{Error, Result};
use crate::memory::host;
use crate::model::Model;
use crate::run::checkpoint;
use crate::run::folder::joined;
use crate::threads;
use crate::trackers::{Ending, Trackers};

/// One copy of the model and of the adapter.
pub struct Replica<'a> {
    pub job: &'a Job,
    pub model: &'a Model,
    pub adapter: Adapter,
    /// See [`Job::reference`].
    pub reference: Option<Adapter>,
}

pub enum Outcome {
    /// With the best adapter, where that is not the last. The progress then has its evaluation.
    Finished(Box<Progress>, Option<Box<Adapter>>),
    /// Stopped on request, after saving a checkpoint.
    Stopped,
}

impl Job {
    /// A model for each of this process's replicas.
    pub fn load_models(&self) -> Result<Vec<Model>> {
        threads::together(self.placements.len(), |index| {
            Model::load_checked(&self.base, &self.placements[index])
        })
    }

    /// Puts a copy of the adapter that the run starts from on each model.
    pub fn replicas<'a>(&'a self, models: &'a [Model], start: Adapter) -> Result<Vec<Replica<'a>>> {
        self.check_template_tokens(&start)?;
        let replica = |model: &'a Model| {
            let reference = self.reference.as_ref().map(|reference| model.adopt(reference)).transpose()?;
            Ok(Replica { job: self, model, adapter: model.adopt(&start)?, reference })
        };
        models.iter().map(replica).collect()
    }
}

/// Trains `replicas`, which are all of them unless there are other `ranks`. `listener` hears the leader.
pub fn train(
    replicas: &[Replica],
    ranks: Option<&dyn ProcessGroup>,
    listener: &mut (dyn Listener + Send),
    stop: &AtomicBool,
) -> Result<Outcome> {
    if let Some(group) = ranks {
        return replicas[0].run(group, group.is_leader().then_some(listener), stop);
    }
    let (rendezvous, listener) = (Rendezvous::new(replicas.len()), Mutex::new(listener));
    let outcomes = threads::together(replicas.len(), |rank| {
        let mut listener = (rank == 0).then(|| listener.lock().ok()).flatten();
        replicas[rank].run(
            &rendezvous.member(rank),
            listener.as_deref_mut().map(|listener| &mut **listener),
            stop,
        )
    })?;
    outcomes.into_iter().next().ok_or_else(|| Error::failure("there is no replica"))
}

impl Replica<'_> {
    fn run(
        &self,
        group: &dyn ProcessGroup,
        listener: Option<&mut (dyn Listener + Send + '_)>,
        stop: &AtomicBool,
    ) -> Result<Outcome> {
        let (job, run) = (self.job, &self.job.recipe.train.output_dir);
        let mut folder = job.folder.as_ref().filter(|_| group.is_leader());
        self.agree(group)?;
        // First, since the optimizer may need the space.
        folder.iter().try_for_each(|folder| folder.sweep())?;
        // Another machine may not have the folder.
        let paging = if run.is_dir() { run.clone() } else { std::env::temp_dir() };
        let mut optimizer = Optimizer::new(&job.recipe, &self.adapter, &paging)?;
        let progress = job.restore(self.model, &mut optimizer)?;
        let sums = GradientSums::new(group, &self.adapter)?;
        folder.iter().try_for_each(|folder| folder.begin(job, &progress))?;
        // Any way out of here that does not end them marks the run as failed.
        let trackers = folder.map_or_else(Trackers::default, |_| Trackers::start(&job.recipe, progress.step));

        let mut listeners: Vec<&mut dyn Listener> = Vec::new();
        listeners.extend(folder.as_mut().map(|folder| folder as &mut dyn Listener));
        listeners.extend(listener.map(|listener| listener as &mut dyn Listener));
        let mut trainer =
            Trainer { replica: self, group, sums, optimizer, progress, plan: self.plan(), listeners };
        if !trainer.run(stop, &Instant::now)? {
            trackers.end(Ending::Stopped);
            return Ok(Outcome::Stopped);
        }
        let (mut progress, mut best_adapter) = (trainer.progress, None);
        let best =
            progress.best.clone().filter(|_| job.recipe.train.load_best_model_at_end && group.is_leader());
        if let Some(best) = best.filter(|best| best.step != progress.step) {
            let folder = checkpoint::folder_of(run, best.step);
            tracing::info!("the run ends with the best adapter, that of {}", folder.display());
            checkpoint::verify(&folder)?;
            best_adapter = Some(Box::new(Adapter::load(&folder, &job.base.architecture.modules())?));
            progress.evaluation = Some(best.evaluation);
        }
        let summary = self.summarize(group, &progress)?;
        let adapter = best_adapter.as_deref().unwrap_or(&self.adapter);
        folder.iter().try_for_each(|folder| folder.finish(job, adapter, &summary))?;
        trackers.end(Ending::Finished);
        Ok(Outcome::Finished(Box::new(progress), best_adapter))
    }

    /// Ranks on other machines read their own files, and must have found the same there.
    fn agree(&self, group: &dyn ProcessGroup) -> Result<()> {
        if group.size() == 1 {
            return Ok(());
        }
        let (job, hash) = (self.job, |bytes: &[u8]| xxhash_rust::xxh3::xxh3_64(bytes));
        let facts = [
            ("base model", self.model.fingerprint ^ self.model.table_fingerprint),
            ("training rows", job.train.fingerprint),
            ("evaluation rows", job.eval.fingerprint),
            ("[train] settings", hash(json!(job.recipe.train).to_string().as_bytes())),
            ("starting adapter or checkpoint", start::fingerprint(&self.adapter)?),
        ];
        let all = group.gather(&facts.map(|(_, hash)| hash))?;
        for (rank, theirs) in all.iter().enumerate() {
            if let Some(at) = (0..facts.len()).find(|at| theirs[*at] != all[0][*at]) {
                let cause = format!("rank {rank} and rank 0 differ in their {}", facts[at].0);
                return Err(Error::input(
                    cause,
                    "give all machines the same files; to resume, `train.output_dir` too",
                ));
            }
        }
        Ok(())
    }

    fn summarize(&self, group: &dyn ProcessGroup, progress: &Progress) -> Result<serde_json::Value> {
        let devices = &self.model.placement.devices;
        let is_process = self.job.placements.len() == 1;
        let suffix =
            if is_process && !group.is_leader() { format!("@rank{}", group.rank()) } else { String::new() };
        let by_device: Vec<_> = devices
            .iter()
            .map(|device| (format!("{}{suffix}", device.name()), device.peak_bytes()))
            .collect();
        let peaks =
            group.gather(&(by_device, peak_memory_bytes(self.model, is_process || group.is_leader())))?;
        let Progress { step, tokens, tokens_by_rank, seconds, .. } = progress;
        let summary = json!({
            "steps": step,
            "tokens": tokens,
            "train_seconds": seconds,
            "tokens_per_second": *tokens as f64 / seconds,
            "peak_memory_bytes": peaks.iter().map(|(_, total)| total).sum::<usize>(),
            "peak_bytes_by_device": peaks.into_iter().flat_map(|(by_device, _)| by_device).collect::<BTreeMap<_, _>>(),
            "tokens_by_rank": tokens_by_rank,
            "data_fingerprint": checkpoint::hex(self.job.train.fingerprint),
        });
        let best = progress.best.as_ref().map(|best| json!({ "best_step": best.step }));
        Ok(joined(joined(summary, json!(best)), json!(progress.evaluation)))
    }
}

/// The GPUs' own accounts. For CPUs, the process's peak resident memory where the system tells it, which
/// is counted only `with_process`.
pub fn peak_memory_bytes(model: &Model, with_process: bool) -> usize {
    let [on_cpus, on_gpus] = [false, true].map(|is_gpu| {
        model
            .placement
            .devices
            .iter()
            .filter(|device| device.is_gpu() == is_gpu)
            .map(|device| device.peak_bytes())
            .sum::<usize>()
    });
    let resident = host::peak_resident_bytes().filter(|_| on_cpus > 0);
    on_gpus + resident.map_or(on_cpus, |bytes| usize::from(with_process) * bytes)
}
