//! Many trials of one recipe, trained in turn or side by side, and compared.

mod comparability;
mod devices;
mod folder;
mod halving;
mod manifest;
mod record;
mod results;
mod trial;
mod worker;

use std::path::Path;
use std::sync::atomic::AtomicBool;

use self::folder::Folder;
use self::halving::{Due, Halving};
use self::manifest::Manifest;
use self::record::Record;
pub use self::results::CSV_FILE;
use self::trial::Trial;
use self::worker::Worker;
use crate::config::Grid;
use crate::error::{Error, Result};
use crate::report;
use crate::report::standings::Standings;
use crate::run::report_inputs::HTML_FILE;
use crate::run::{METRICS_FILE, Merit};
use crate::threads;
use crate::train::distributed::LaunchInfo;
use crate::train::trial::TrialDevice;
use crate::train::{Corpora, Existing, Listener};

/// Makes the listener for a stage of the trial of some name.
pub type Displays<'a> = &'a (dyn Fn(&str) -> Box<dyn Listener + Send> + Sync);

/// A sweep whose trials have all been checked. Other processes may be at work on it too.
pub struct Sweep {
    keys: Vec<String>,
    trials: Vec<Trial>,
    merit: Merit,
    halving: Halving,
    corpora: Corpora,
    trial_devices: Vec<TrialDevice>,
    launch: LaunchInfo,
    folder: Folder,
}

impl Sweep {
    /// Nothing is written or removed until every trial has passed its checks.
    pub fn prepare(grid: &Grid, existing: Existing, launch: LaunchInfo) -> Result<Self> {
        let (mut variants, common) = (grid.variants()?, grid.common()?);
        let (path, keys) = (&common.train.output_dir, grid.keys());
        let existing = shared(existing, common.train.overwrite_output_dir, launch)?;
        let names = trial::names(&variants);
        trial::complete(&mut variants, &names)?;
        if let Some(begun) =
            folder::check(&common, &names, existing)?.filter(|_| existing == Existing::Resume)
        {
            begun.pin_dates(&mut variants);
        }
        if existing == Existing::Overwrite {
            variants.iter().try_for_each(|variant| folder::check_spared(path, &variant.recipe))?;
        }

        let (corpora, named) = (Corpora::default(), devices::named(grid, &variants, launch.local_rank)?);
        let checked_at =
            named.first().copied().unwrap_or(TrialDevice { device: None, local_rank: launch.local_rank });
        let check = |(name, variant): (&String, _)| Trial::check(name, variant, &corpora, checked_at);
        let trials = names.iter().zip(variants).map(check).collect::<Result<Vec<_>>>()?;
        let trial_devices = if named.is_empty() { devices::found(&trials, launch.local_rank) } else { named };
        let (merit, halving) = (Merit::new(&common.train), Halving::new(trials.len(), grid.prunes));
        comparability::warn_of_changes(&merit.metric, &keys, &trials);

        let manifest = Manifest::new(&trials, &merit, &halving);
        let folder =
            Folder::enter(&common, &manifest, existing, launch.is_alone() && trial_devices.len() == 1)?;
        let sweep = Self { keys, trials, merit, halving, corpora, trial_devices, launch, folder };
        sweep.introduce();
        Ok(sweep)
    }

    fn introduce(&self) {
        let (count, folder, metric) = (self.trials.len(), self.folder.path.display(), &self.merit.metric);
        tracing::info!("{count} trials in {folder}, ranked by {metric}");
        self.halving.describe().iter().for_each(|rungs| tracing::info!("pruning: {rungs}"));
        let devices: Vec<_> = self
            .trial_devices
            .iter()
            .filter_map(|trial_device| trial_device.device.map(String::from))
            .collect();
        if devices.len() > 1 {
            tracing::info!("a trial at a time on each of {}", devices.join(", "));
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder.path
    }

    /// Trains until there is nothing left for this process to do, or `stop` is set.
    pub fn work(&self, displays: Displays, stop: &AtomicBool) -> Result<()> {
        let work = |index: usize| Worker::new(self, self.trial_devices[index], displays, stop).run();
        threads::together(self.trial_devices.len(), work).map(drop)
    }

    fn records(&self) -> Result<Vec<Record>> {
        self.trials.iter().map(|trial| Record::read(trial.folder())).collect()
    }

    fn due(&self, records: &[Record]) -> Due {
        let entrant = |(trial, record): (&Trial, &Record)| record.entrant(trial, &self.merit);
        self.halving.due(&self.trials.iter().zip(records).map(entrant).collect::<Vec<_>>())
    }

    /// Writes the results, unless some trial has work left.
    pub fn conclude(&self) -> Result<Option<Standings>> {
        let (_gate, records) = (self.folder.gate()?, self.records()?);
        if !self.due(&records).trials.is_empty() {
            return Ok(None);
        }
        let standings = results::rank(&self.trials, &records, &self.keys, &self.merit);
        results::write(&self.folder.path, &standings)?;
        // Trials that were pruned or failed have no page yet, and the sweep's links to theirs.
        let lacks_page = |run: &&Path| run.join(METRICS_FILE).exists() && !run.join(HTML_FILE).exists();
        self.trials.iter().map(Trial::folder).filter(lacks_page).for_each(|run| drop(report::leave(run)));
        report::leave(self.folder()).iter().for_each(|page| tracing::info!("report: {}", page.display()));
        Ok(Some(standings))
    }
}

/// Of several processes, any may come first, so each joins what it finds.
fn shared(asked: Existing, recipe_overwrites: bool, launch: LaunchInfo) -> Result<Existing> {
    match if asked == Existing::Refuse && recipe_overwrites { Existing::Overwrite } else { asked } {
        existing if launch.is_alone() => Ok(existing),
        Existing::Overwrite => Err(Error::input(
            "a sweep of several processes cannot overwrite: a late one would remove the others' work",
            "drop --overwrite and `train.overwrite_output_dir`; delete the folder first, or choose another",
        )),
        _ => Ok(Existing::Resume),
    }
}
