//! A run's way from a recipe to training. Each stage is a type that is made from the one before:
//!
//! | Stage | What it adds |
//! |---|---|
//! | [`CheckedJob`] | The base's config, the data and the adapter's shapes |
//! | [`PlacedJob`] | Each replica's devices |
//! | [`InitializedJob`] | The adapter's first weights |
//! | [`ClaimedJob`] | The folder, and the checkpoint to resume |
//! | [`RunningJob`] | The loaded models, with a copy of the adapter on each |

mod checked;
mod claimed;
mod fitted;
mod initialized;
mod placed;
mod running;

pub use self::checked::CheckedJob;
pub use self::claimed::{Claim, ClaimedJob};
pub use self::fitted::fit;
pub use self::initialized::InitializedJob;
pub use self::placed::PlacedJob;
pub use self::running::{Finished, Outcome, RunningJob};
use super::corpus::Corpora;
use super::distributed::LaunchedGroup;
use super::resume;
use crate::config::Recipe;
use crate::error::Result;
use crate::run::recipe::is_of_first_release;
use crate::run::{Existing, guard};

/// Takes a single run through all stages that load no model. `ranks` are the processes that a launcher
/// started, if one did.
pub fn prepare(mut recipe: Recipe, existing: Existing, ranks: Option<&dyn LaunchedGroup>) -> Result<Claim> {
    recipe.check()?;
    recipe.warn_of_overridden();
    let existing = existing.under(&recipe);
    let is_leader = ranks.is_none_or(|ranks| ranks.rank() == 0);
    if is_leader {
        guard::check_unclaimed(&recipe.train.output_dir)?;
    }
    guard::check(&recipe, existing)?;
    let mut is_old = false;
    if existing == Existing::Resume {
        is_old = resume::keep_defaults(&mut recipe)?.is_some_and(|begun| is_of_first_release(&begun));
    }

    let corpora = Corpora::default();
    let checked = resume::read_inputs(recipe, is_old, |recipe| CheckedJob::new(recipe, &corpora))?;
    let placed = PlacedJob::new(checked, &corpora, ranks)?;
    placed.check_memory()?;
    let initialized = InitializedJob::new(placed)?;
    ClaimedJob::for_run(initialized, existing, is_leader)
}
