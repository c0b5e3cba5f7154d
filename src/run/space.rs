//! Whether the disk has room for what a run must write.

use std::io::ErrorKind;
use std::path::Path;

use super::checkpoint::{self, OPTIMIZER_FILE};
use super::provenance::Provenance;
use super::save;
use crate::adapter::{self, Adapter};
use crate::config::{Bytes, Strategy};
use crate::error::{Error, Result};
use crate::files;

/// The files of the finished adapter, and of one checkpoint if the run saves any.
pub struct Space {
    sizes: Vec<usize>,
    has_checkpoint: bool,
}

impl Space {
    pub fn needed(provenance: Provenance, adapter: &Adapter) -> Result<Self> {
        let settings = &provenance.recipe.train;
        let mut sizes = save::bundle_sizes(provenance, adapter)?;
        let has_checkpoint = settings.save_strategy != Strategy::No || settings.load_best_model_at_end;
        if has_checkpoint {
            sizes.extend_from_within(..);
            sizes.push(adapter.trained_weights() * settings.optim.bytes_a_weight());
        }
        Ok(Self { sizes, has_checkpoint })
    }

    pub fn total(&self) -> usize {
        self.sizes.iter().sum()
    }

    /// Fails unless the files fit into `folder`, once the runs that are `replaced` have gone.
    pub fn check(&self, folder: &Path, replaced: &[&Path]) -> Result<()> {
        let Err(cause) = files::try_writing(folder, &self.sizes) else { return Ok(()) };
        let freed: usize = replaced.iter().map(|run| stored_bytes(run)).sum();
        if cause.kind() != ErrorKind::FileTooLarge && freed >= self.total() {
            return Ok(());
        }
        let what = if self.has_checkpoint {
            "the adapter and a checkpoint, which take"
        } else {
            "the adapter, which takes"
        };
        let cause =
            format!("{} has no room for {what} about {}: {cause}", folder.display(), Bytes(self.total()));
        Err(Error::failure(cause).with_hint("free some space there, or choose another `train.output_dir`"))
    }
}

/// The size of a run's tensor files.
fn stored_bytes(run: &Path) -> usize {
    let mut paths = vec![run.join(adapter::WEIGHTS_FILE)];
    for (_, folder) in checkpoint::list(run) {
        paths.extend([adapter::WEIGHTS_FILE, OPTIMIZER_FILE].map(|name| folder.join(name)));
    }
    paths.iter().filter_map(|path| path.metadata().ok()).map(|file| file.len() as usize).sum()
}
