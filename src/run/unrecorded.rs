//! Gives a record to folders that have none: those of release 0.1.0, and copies that lost theirs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::checkpoint;
use super::names::{
    CHECKSUMS_FILE, DATA_CHECK_FILE, HTML_FILE, OPTIMIZER_FILE, SAMPLE_ANSWERS_FILE, STATE_FILE,
    SUMMARY_FILE, bundle_files,
};
use super::recipe::has_stored_recipe;
use crate::adapter;
use crate::error::Result;
use crate::files::owned::checksum_of;
use crate::files::{Owned, read_json};

/// Nobody edits these, so in a run's folder their names are proof enough.
const KNOWN_BY_NAME: [&str; 8] = [
    adapter::WEIGHTS_FILE,
    adapter::INIT_FILE,
    SUMMARY_FILE,
    DATA_CHECK_FILE,
    SAMPLE_ANSWERS_FILE,
    STATE_FILE,
    CHECKSUMS_FILE,
    OPTIMIZER_FILE,
];

/// The pages of every release have this, so that they can be told from a user's own.
const REPORT_SIGNATURE: &str = r#"<meta name="generator" content="peft "#;

pub fn has_report(folder: &Path) -> bool {
    let page = std::fs::read(folder.join(HTML_FILE)).unwrap_or_default();
    String::from_utf8_lossy(&page).contains(REPORT_SIGNATURE)
}

/// Records the files of `runs` and of their checkpoints that are provably as `peft` wrote them.
///
/// A file that people edit is so if it matches its checkpoint's checksum, or if it has a twin: in another of these
/// folders, or among the `current` files, which are names with their contents.
pub fn adopt(runs: &[&Path], current: &[(&str, &[u8])]) -> Result<()> {
    let mut folders: Vec<PathBuf> = Vec::new();
    for run in runs {
        if has_stored_recipe(run) {
            folders.push(run.to_path_buf());
        }
        folders.extend(checkpoint::list(run).into_iter().map(|(_, folder)| folder));
    }
    let mut unrecorded = Vec::new();
    for folder in &folders {
        let owned = Owned::open(folder)?;
        if !owned.is_recorded() && !folder.is_symlink() {
            unrecorded.push((folder, owned));
        }
    }
    if unrecorded.is_empty() {
        return Ok(());
    }

    let mut editable = bundle_files();
    editable.retain(|name| !KNOWN_BY_NAME.contains(name));
    let mut copies: BTreeMap<(&str, String), usize> = BTreeMap::new();
    for (name, contents) in current {
        copies.insert((name, checkpoint::hex(xxhash_rust::xxh3::xxh3_64(contents))), 1);
    }
    for folder in &folders {
        for name in &editable {
            if let Some(checksum) = checksum_of(&folder.join(name)) {
                *copies.entry((name, checksum)).or_default() += 1;
            }
        }
    }

    for (folder, mut owned) in unrecorded {
        let listed: BTreeMap<String, String> = read_json(&folder.join(CHECKSUMS_FILE)).unwrap_or_default();
        let mut names = KNOWN_BY_NAME.to_vec();
        for name in &editable {
            let Some(checksum) = checksum_of(&folder.join(name)) else { continue };
            let is_listed = listed.get(*name) == Some(&checksum);
            if is_listed || copies.get(&(*name, checksum)).is_some_and(|count| *count > 1) {
                names.push(name);
            }
        }
        if has_report(folder) {
            names.push(HTML_FILE);
        }
        owned.adopt(&names)?;
    }
    Ok(())
}
