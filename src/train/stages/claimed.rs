//! The fourth stage: the run takes its folder, and finds where to carry on.

use std::path::PathBuf;

use super::initialized::InitializedJob;
use crate::adapter::Adapter;
use crate::error::Result;
use crate::model::Model;
use crate::placement::Placement;
use crate::run::Existing;
use crate::run::checkpoint::{self, Checkpoint};
use crate::run::folder::{self, Folder};
use crate::run::load::load_adapter;
use crate::threads;
use crate::train::job::Job;
use crate::train::resume;

pub enum Claim {
    Ready(Box<ClaimedJob>),
    /// `--resume` has found this very run finished in this folder, with no step left to make.
    AlreadyFinished(PathBuf),
}

/// A job that has passed every check that needs no loaded model. Nothing in its folder has changed yet.
pub struct ClaimedJob {
    pub job: Job,
    pub placements: Vec<Placement>,
    /// The adapter of the checkpoint, or else the one that the run starts from.
    pub adapter: Adapter,
    pub resumed: Option<Checkpoint>,
    /// The adapter that a resumed run started from, if its checkpoint has no measurement of that which still holds.
    pub(super) unmeasured_start: Option<Adapter>,
    pub(super) reference: Option<Adapter>,
    pub(super) start_fingerprint: Option<u64>,
    /// Of a launcher's ranks, only the leader has the folder.
    pub(super) folder: Option<Folder>,
    pub(super) pause_at: Option<usize>,
}

impl ClaimedJob {
    /// Claims the folder of a single run. Only the leader locks it, and only the leader says whether the run
    /// is finished, since another machine may not have the folder.
    pub(super) fn for_run(initialized: InitializedJob, existing: Existing, is_leader: bool) -> Result<Claim> {
        let job = &initialized.job;
        let run = &job.recipe.train.output_dir;
        let folder = if is_leader { Some(Folder::claim(&job.recipe, existing)?) } else { None };
        let mut checkpoint = None;
        if existing == Existing::Resume {
            checkpoint = Checkpoint::latest(run)?;
            if checkpoint.is_none() {
                if is_leader && folder::is_finished(run) {
                    resume::check_same_as_finished(job)?;
                    return Ok(Claim::AlreadyFinished(run.clone()));
                }
                tracing::warn!("there is no checkpoint to resume; starting afresh");
            }
        }
        let claimed = Self::new(initialized, folder, checkpoint, None)?;
        if is_leader
            && let Some(checkpoint) = &claimed.resumed
            && resume::has_nothing_left(&claimed.job, checkpoint)?
        {
            return Ok(Claim::AlreadyFinished(claimed.job.recipe.train.output_dir.clone()));
        }
        Ok(Claim::Ready(Box::new(claimed)))
    }

    /// Claims the folder of a sweep's trial, to train from its newest checkpoint, if there is one, up to
    /// `pause_at` or else to the end.
    pub fn for_trial(initialized: InitializedJob, pause_at: Option<usize>) -> Result<Self> {
        let job = &initialized.job;
        let run = &job.recipe.train.output_dir;
        let has_checkpoint = !checkpoint::list(run).is_empty();
        let existing = if has_checkpoint { Existing::Resume } else { Existing::Overwrite };
        let folder = Folder::claim(&job.recipe, existing)?;
        let checkpoint = Checkpoint::latest(run)?;
        let pause_at = pause_at.filter(|step| *step < job.schedule().steps);
        Self::new(initialized, Some(folder), checkpoint, pause_at)
    }

    fn new(
        initialized: InitializedJob,
        folder: Option<Folder>,
        mut resumed: Option<Checkpoint>,
        pause_at: Option<usize>,
    ) -> Result<Self> {
        let InitializedJob { mut job, placements, mut adapter, reference, start_fingerprint } = initialized;
        let mut unmeasured_start = None;
        if let Some(checkpoint) = &mut resumed {
            resume::accept(&job, checkpoint, &adapter, start_fingerprint)?;
            let start = std::mem::replace(&mut adapter, load_adapter(&checkpoint.folder, &mut job.base)?);
            if folder.is_some() && checkpoint.state.progress.baseline.is_none() {
                unmeasured_start = Some(start);
            }
            tracing::info!("resuming {}", checkpoint.folder.display());
        }
        Ok(Self {
            job,
            placements,
            adapter,
            resumed,
            unmeasured_start,
            reference,
            start_fingerprint,
            folder,
            pause_at,
        })
    }

    /// Loads a model for each of this process's replicas.
    pub fn load_models(&self) -> Result<Vec<Model>> {
        let Self { job, placements, .. } = self;
        threads::together(placements.len(), |index| Model::load_checked(&job.base, &placements[index]))
    }
}
