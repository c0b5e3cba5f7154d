//! A sweep's folder, which its workers share. File locks order them: the system lifts those of a process
//! that dies, so its trial is free for the next, and no worker needs to know of another.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use super::manifest::{self, Manifest};
use super::record::{ERROR_FILE, RUNGS_FILE};
use super::results;
use super::trial::Trial;
use crate::adapter;
use crate::config::Recipe;
use crate::error::{Error, Result};
use crate::files::{self, Owned};
use crate::hub;
use crate::report::standings;
use crate::run::unrecorded::KnownFiles;
use crate::run::{self, Existing, HTML_FILE, METRICS_FILE, guard, unrecorded};

const LOCKS: &str = ".locks";
/// Held while the sweep's own files are written. A trial's lock has its name, which starts with a digit.
const GATE: &str = "gate";
/// Every process at work has a share in it.
const PRESENCE: &str = "presence";

pub struct Lock(File);

impl Drop for Lock {
    /// Closing is not enough while a child process is being started, which shares the file.
    fn drop(&mut self) {
        self.0.unlock().ok();
    }
}

pub struct Folder {
    pub path: PathBuf,
    /// A single worker can do without locks.
    is_sole_worker: bool,
    presence: Option<Lock>,
}

/// Refuses a folder in which a sweep with trials of these `names` would destroy something unasked. Returns
/// the manifest of the sweep that is there.
pub fn check(recipe: &Recipe, names: &[String], existing: Existing) -> Result<Option<Manifest>> {
    let path = &recipe.train.output_dir;
    let refuse = |cause: String, hint: &str| {
        Err(recipe.error("train.output_dir", format!("is {}, {cause}", path.display()), hint))
    };
    let elsewhere = "give the sweep a folder of its own, such as --output runs/sweep";
    if let Some(file) = files::obstacle(path) {
        return refuse(format!("but {} is a file", file.display()), elsewhere);
    }
    // Before the manifest is looked for: another process writes that first, and these after it.
    let mut present: Vec<&str> = [results::BEST_LINK].into_iter().chain(results::FILES).collect();
    present.retain(|name| path.join(name).symlink_metadata().is_ok());
    present.extend(names.iter().map(String::as_str).filter(|name| is_taken(&path.join(name))));
    let begun = Manifest::read(path)?;
    let is_own = |name: &str| {
        let is_trial = names.iter().any(|trial| trial == name);
        begun.as_ref().is_some_and(|begun| !is_trial || begun.names().any(|own| own == name))
    };
    let holds = |name: &str| begun.is_none() && path.join(name).exists();
    match present.into_iter().find(|name| !is_own(name)) {
        _ if holds(hub::CONFIG) => refuse("which holds a model".to_owned(), elsewhere),
        _ if holds(adapter::CONFIG_FILE) || holds(METRICS_FILE) => {
            refuse("which holds a single run".to_owned(), elsewhere)
        }
        Some(name) => refuse(format!("where a sweep would replace {}", path.join(name).display()), elsewhere),
        None if begun.is_some() && existing == Existing::Refuse => refuse(
            "which holds a sweep already".to_owned(),
            "carry it on with --resume, replace it with --overwrite, or choose another folder",
        ),
        None => Ok(begun),
    }
}

/// Whether a trial in this folder would replace something. A folder that stays for the user's own files is free.
fn is_taken(trial: &Path) -> bool {
    files::obstacle(trial).is_some()
        || trial.join(hub::CONFIG).exists()
        || trial.join(ERROR_FILE).exists()
        || guard::holds_run(trial)
        || guard::foreign_output(trial).is_some()
}

/// Refuses to overwrite a sweep if that would take away an input of `recipe`.
pub fn check_spared(folder: &Path, recipe: &Recipe) -> Result<()> {
    let Some(begun) = Manifest::read(folder)? else { return Ok(()) };
    let cause = format!("lies in the sweep in {}, which would be replaced", folder.display());
    for trial in begun.names().map(|name| folder.join(name)) {
        if guard::holds_start(recipe, &trial) {
            return Err(recipe.error("lora.init_from", cause, "choose another `train.output_dir`"));
        }
        if guard::holds_template(recipe, &trial) {
            return Err(recipe.error("data.chat_template", cause, "copy it out of there, and name the copy"));
        }
    }

    let mut inputs = vec![("model.name_or_path", Path::new(&recipe.model.name_or_path))];
    inputs.extend(recipe.lora.init_from.as_deref().map(|path| ("lora.init_from", path)));
    inputs.extend(recipe.data.chat_template.as_deref().map(|path| ("data.chat_template", path)));
    inputs.extend(recipe.data.train.0.iter().map(|source| ("data.train", Path::new(source.path()))));
    inputs.extend(recipe.data.eval.0.iter().map(|source| ("data.eval", Path::new(source.path()))));
    let is_link = |path: &Path| {
        let above = path.parent().and_then(|parent| Path::new(".").join(parent).canonicalize().ok());
        path.ends_with(results::BEST_LINK) && above == folder.canonicalize().ok()
    };
    match inputs.into_iter().find(|(_, path)| path.ancestors().any(is_link)) {
        Some((key, _)) => Err(recipe.error(
            key,
            "goes through the link `best`, which the new sweep would replace",
            "name the trial's own folder, which keeps your files",
        )),
        None => Ok(()),
    }
}

/// Refuses to overwrite the sweep in `folder` if the disk has no room for the largest of the new `trials`.
pub fn check_space(folder: &Path, trials: &[Trial]) -> Result<()> {
    let Some(begun) = Manifest::read(folder)? else { return Ok(()) };
    let Some(largest) = trials.iter().max_by_key(|trial| trial.space.total()) else { return Ok(()) };
    let replaced: Vec<PathBuf> = begun.names().map(|name| folder.join(name)).collect();
    largest.space.check(folder, &Vec::from_iter(replaced.iter().map(PathBuf::as_path)))
}

/// Gives a record to a sweep that has none, and to its trials.
fn adopt(folder: &Path, begun: &Manifest, known: KnownFiles) -> Result<()> {
    let mut owned = Owned::open(folder)?;
    if owned.is_recorded() {
        return Ok(());
    }
    let mut trials: Vec<PathBuf> = begun.names().map(|name| folder.join(name)).collect();
    trials.retain(|trial| trial.is_dir() && !trial.is_symlink());
    unrecorded::adopt(&Vec::from_iter(trials.iter().map(PathBuf::as_path)), known)?;
    for trial in &trials {
        Owned::open(trial)?.adopt(&[RUNGS_FILE, ERROR_FILE])?;
    }
    let mut names = vec![manifest::FILE, standings::FILE];
    if results::has_own_table(folder) {
        names.push(results::CSV_FILE);
    }
    if unrecorded::has_report(folder) {
        names.push(HTML_FILE);
    }
    owned.adopt(&names)
}

impl Folder {
    /// Begins the sweep, or joins it.
    pub fn enter(
        recipe: &Recipe,
        manifest: &Manifest,
        trials: &[Trial],
        existing: Existing,
        is_sole_worker: bool,
    ) -> Result<Self> {
        let path = &recipe.train.output_dir;
        let mut folder = Self { path: path.clone(), is_sole_worker, presence: None };
        files::create_folder(&path.join(LOCKS))?;
        let _gate = folder.gate()?;
        // Another process may have come while the trials were checked.
        let begun = check(recipe, &Vec::from_iter(manifest.names().map(str::to_owned)), existing)?;
        if let Some(begun) = &begun {
            adopt(path, begun, trials.iter().flat_map(|trial| trial.known_files.clone()).collect())?;
        }
        match begun {
            Some(begun) if existing == Existing::Resume => folder.check_same(&begun, manifest)?,
            begun => {
                begun.iter().try_for_each(|begun| folder.clear(begun))?;
                manifest.write(path)?;
            }
        }
        folder.presence = folder.lock(PRESENCE, File::try_lock_shared)?;
        Ok(folder)
    }

    fn check_same(&self, begun: &Manifest, asked: &Manifest) -> Result<()> {
        let (differences, path) = (begun.differences(asked), self.path.display());
        if differences.is_empty() {
            return Ok(());
        }
        Err(Error::input(
            format!(
                "cannot carry on the sweep in {path}, because these have changed:\n  {}",
                differences.join("\n  ")
            ),
            "undo the changes, or choose another `train.output_dir`",
        ))
    }

    /// The manifest stays, so that the folder is still known for a sweep's if this is cut short.
    fn clear(&self, begun: &Manifest) -> Result<()> {
        if self.claim(PRESENCE)?.is_none() {
            let cause = format!("another sweep is at work in {}", self.path.display());
            return Err(Error::input(cause, "wait for it, join it with --resume, or choose another folder"));
        }
        files::remove_abandoned(&self.path, true);
        results::remove_link(&self.path, |target| begun.names().any(|name| name == target))?;
        Owned::open(&self.path)?.remove(&results::FILES)?;
        for trial in begun.names().map(|name| self.path.join(name)) {
            if trial.is_symlink() {
                // A link may lead to a run that is no part of this sweep.
                files::owned::keep_aside(&trial)?;
            } else if trial.is_dir() {
                Owned::open(&trial)?.remove(&[RUNGS_FILE, ERROR_FILE])?;
                run::folder::discard(&trial)?;
            }
        }
        Ok(())
    }

    /// Waits until no other process is writing the sweep's own files.
    pub fn gate(&self) -> Result<Option<Lock>> {
        self.lock(GATE, |file| file.lock().map_err(TryLockError::Error))
    }

    /// `None` while another worker has it.
    pub fn claim(&self, name: &str) -> Result<Option<Lock>> {
        self.lock(name, File::try_lock)
    }

    fn lock(&self, name: &str, take: fn(&File) -> Result<(), TryLockError>) -> Result<Option<Lock>> {
        let path = self.path.join(LOCKS).join(name);
        let file = File::options().create(true).read(true).append(true).open(&path);
        let file = file.map_err(|cause| Error::unwritable(&path, cause))?;
        match take(&file) {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(cause)) if self.is_sole_worker => {
                let folder = self.path.display();
                tracing::warn!("cannot lock {folder}, so a second sweep there would go unnoticed: {cause}");
            }
            Err(TryLockError::Error(cause)) => {
                return Err(Error::failure(format!("cannot lock {}: {cause}", path.display())).with_hint(
                    "workers share trials by file locks; choose a folder on a file system that has them",
                ));
            }
        }
        Ok(Some(Lock(file)))
    }
}
