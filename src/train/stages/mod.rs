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
mod initialized;
mod placed;
mod running;

pub use self::checked::CheckedJob;
pub use self::claimed::{Claim, ClaimedJob};
pub use self::initialized::InitializedJob;
pub use self::placed::PlacedJob;
pub use self::running::{Finished, Outcome, RunningJob};
use super::corpus::Corpora;
use super::distributed::LaunchedGroup;
use crate::config::Recipe;
use crate::error::Result;
use crate::run::load::stored_recipe;
use crate::run::{Existing, folder};

/// Takes a single run through all stages that load no model. `ranks` are the processes that a launcher
/// started, if one did.
pub fn prepare(mut recipe: Recipe, existing: Existing, ranks: Option<&dyn LaunchedGroup>) -> Result<Claim> {
    recipe.check()?;
    recipe.warn_of_overridden();
    let existing = existing.under(&recipe);
    let is_leader = ranks.is_none_or(|ranks| ranks.rank() == 0);
    if is_leader {
        folder::check_unclaimed(&recipe.train.output_dir)?;
    }
    folder::check(&recipe, existing)?;
    // Today's date would change the rows of a run that began on another day.
    if existing == Existing::Resume
        && recipe.data.template_date.is_none()
        && let Ok(begun) = stored_recipe(&recipe.train.output_dir)
    {
        recipe.data.template_date = begun.data.template_date;
    }

    let checked = CheckedJob::new(recipe, &Corpora::default())?;
    let placed = PlacedJob::new(checked, ranks)?;
    placed.check_memory()?;
    let initialized = InitializedJob::new(placed)?;
    ClaimedJob::for_run(initialized, existing, is_leader)
}
