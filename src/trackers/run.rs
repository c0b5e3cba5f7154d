//! What every tracker is told of a run, and the id by which a resumed run finds its own again.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::{Recipe, ReportTo};
use crate::error::{Error, Result};
use crate::files::{self, Owned};
use crate::run::TRACKERS_FILE;
use crate::run::checkpoint::hex;

const FORMAT_VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    format_version: u64,
    id: String,
}

pub struct Run {
    /// Hexadecimal, so it is safe in a path and in a query.
    pub id: String,
    pub recipe: Recipe,
}

impl Run {
    pub fn of(recipe: &Recipe) -> Self {
        let path = recipe.train.output_dir.join(TRACKERS_FILE);
        let id = stored_id(&path).unwrap_or_else(|| {
            // Not from the seed: two runs of one recipe are two runs.
            let id = hex(RandomState::new().hash_one(SystemTime::now()));
            if let Err(error) = store(&recipe.train.output_dir, &id) {
                tracing::warn!("{}; so each resumed run is a new one in the trackers", error.cause());
            }
            id
        });
        Self { id, recipe: recipe.clone() }
    }

    pub fn folder(&self) -> &Path {
        &self.recipe.train.output_dir
    }

    pub fn name(&self) -> String {
        self.recipe.train.run_name.clone().unwrap_or_else(|| self.folder().display().to_string())
    }

    /// Whether trackers that are not set up are passed over in silence.
    pub fn takes_what_there_is(&self) -> bool {
        self.recipe.train.report_to == ReportTo::All
    }

    /// The recipe's keys that have a value.
    pub fn parameters(&self) -> BTreeMap<String, Value> {
        self.recipe.entries().into_iter().filter(|(_, value)| !value.is_null()).collect()
    }
}

/// A parameter for a tracker that takes only text.
pub fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// A run that starts from step 0 is not the one that was in its folder before.
pub fn forget(folder: &Path) {
    if stored_id(&folder.join(TRACKERS_FILE)).is_none() {
        return;
    }
    let remove = |mut owned: Owned| {
        // The file holds an id and nothing else, so it is ours also where it has no record.
        owned.adopt(&[TRACKERS_FILE])?;
        owned.remove(&[TRACKERS_FILE])
    };
    if let Err(error) = Owned::open(folder).and_then(remove) {
        tracing::warn!("{}; so the trackers take this run for the one before", error.cause());
    }
}

fn stored_id(path: &Path) -> Option<String> {
    let Stored { format_version, id } = files::read_json(path).ok()?;
    let is_id = id.len() == hex(0).len() && id.bytes().all(|digit| digit.is_ascii_hexdigit());
    (format_version == FORMAT_VERSION && is_id).then_some(id)
}

fn store(folder: &Path, id: &str) -> Result<()> {
    let path = folder.join(TRACKERS_FILE);
    if path.exists() {
        return Err(Error::failure(format!("{} holds no run's id, and is left as it is", path.display())));
    }
    let stored = Stored { format_version: FORMAT_VERSION, id: id.to_owned() };
    Owned::open(folder)?.write_file(TRACKERS_FILE, files::json_text(&stored)?)
}
