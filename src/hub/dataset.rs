//! A split of a data set on the Hub, as the published files that hold it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cache::Listing;
use super::read_options::ReadOptions;
use super::repo_id::{RepoId, is_hub_id, name_in_bare_id, stays_inside};
use super::repository::Repository;
use super::splits::{self, Configuration, FORMATS, Shard, format_of, one_or_more};
use crate::error::{Error, Result, quoted};
use crate::files::data_names::listed;

/// The branch on which the Hub keeps a Parquet copy of a data set.
const CONVERTED: &str = "refs/convert/parquet";

/// The keys are the arguments of Python's `load_dataset`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HubSplit {
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    split: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    revision: Option<String>,
    /// Names or globs of the repository's files, which replace those of the configuration.
    #[serde(skip_serializing_if = "Option::is_none")]
    data_files: Option<Value>,
}

/// The commit, the configuration, the split and the files that a [`HubSplit`] resolves to.
struct Choice {
    repository: Repository,
    commit: String,
    name: String,
    split: String,
    files: Vec<String>,
    options: ReadOptions,
}

impl HubSplit {
    /// `owner/name`, unless it looks like a path: `owner` is a folder here, or `name` ends as a data file does.
    pub fn from_bare(given: &str) -> Option<Self> {
        let is_id = format_of(name_in_bare_id(given)?).is_none();
        is_id.then(|| Self::named(given))
    }

    pub fn named(path: &str) -> Self {
        Self { path: path.to_owned(), ..Self::default() }
    }

    /// Whether a table with these keys means a data set of the Hub. As in `load_dataset`, a local path comes first.
    pub fn is_meant_by_table(&self) -> bool {
        let has_hub_keys = self.name.is_some()
            || self.split.is_some()
            || self.revision.is_some()
            || self.data_files.is_some();
        let may_be_id = is_hub_id(&self.path) && format_of(&self.path).is_none();
        has_hub_keys || (may_be_id && !Path::new(&self.path).exists())
    }

    /// The same split with its configuration and its commit named. `key` is the recipe's, and decides the split if none is named.
    pub fn pinned(&self, key: &str) -> Result<Self> {
        let Choice { commit, name, split, .. } = self.choose(key)?;
        Ok(Self { name: Some(name), split: Some(split), revision: Some(commit), ..self.clone() })
    }

    /// The split's files in the cache, under their published names, and how to read them. Those that are missing are downloaded.
    pub fn files(&self, key: &str) -> Result<(Vec<PathBuf>, ReadOptions)> {
        let Choice { repository, commit, files, options, .. } = self.choose(key)?;
        let mut paths = Vec::new();
        for name in &files {
            let path = repository.cache.snapshot(&commit).join(name);
            if !path.is_file() {
                repository.download(&commit, name)?;
            }
            if !path.is_file() {
                let cause = format!("{} lists {name}, but the Hub does not have it", repository.id);
                return Err(Error::failure(cause).with_hint("try another `revision`"));
            }
            paths.push(path);
        }
        Ok((paths, options))
    }

    fn choose(&self, key: &str) -> Result<Choice> {
        let revision = self.revision.as_deref().unwrap_or("main");
        if !is_hub_id(&self.path) || !stays_inside(revision) || Path::new(&self.path).is_file() {
            let cause = format!("`{}` at the revision `{revision}` is not a data set of the Hub", self.path);
            return Err(Error::input(
                cause,
                "give an id such as `owner/name`; a file has no `name`, `split`, `revision` or `data_files`",
            ));
        }
        let repository = Repository::new(RepoId::dataset(&self.path));
        let (commit, listing) = repository.dataset_listing(revision)?;
        let configuration = self.configuration(&repository.id, &listing)?;
        let title = format!("{}, configuration `{}`", repository.id, configuration.name);
        let split = self.split(&configuration, key).map_err(|error| error.at(&title))?;
        let title = format!("{title}, split `{split}`");
        let (companions, files): (Vec<_>, Vec<_>) =
            configuration.splits[&split].iter().cloned().partition(|file| splits::is_companion(file));
        if let Err(error) =
            check_missing(&configuration, &split).and_then(|()| check_shards(&files, &listing))
        {
            // A mirror may have listed too little, so the next run asks again.
            repository.cache.remove_listing(&commit)?;
            return Err(error.at(&title));
        }
        self.check_formats(&files).map_err(|error| error.at(&title))?;
        if key != "data.eval" && split == "train" {
            self.check_none_held_out(&configuration).map_err(|error| error.at(&title))?;
        }
        let hint = format!("{}; or download the files, and name them", self.try_converted());
        let options = ReadOptions::of(&configuration.entry, &hint).map_err(|error| error.at(&title))?;
        if is_first_mention(format!("{key} {title} {commit}")) {
            tracing::info!("`{key}` is {title}, at the commit {commit:.7}");
            report(&configuration, &companions, &listing.card);
        }
        Ok(Choice { repository, commit, name: configuration.name, split, files, options })
    }

    fn configuration(&self, repository: &RepoId, listing: &Listing) -> Result<Configuration> {
        let files = names_in(repository, listing)?;
        let Some(data_files) = &self.data_files else {
            return self.one_of(configurations(repository, &listing.card, &files)?);
        };
        let given = splits::of_patterns(data_files, &files);
        match self.one_of(splits::of_card(&listing.card, &files)) {
            Ok(Configuration { name, entry, .. }) => Ok(Configuration { name, entry, ..given }),
            Err(_) if self.name.as_ref().is_none_or(|name| *name == given.name) => Ok(given),
            Err(error) => Err(error),
        }
    }

    fn one_of(&self, mut all: Vec<Configuration>) -> Result<Configuration> {
        let is_meant = |one: &Configuration| match &self.name {
            Some(name) => *name == one.name,
            None => one.is_default || all.len() == 1,
        };
        let meant: Vec<usize> = (0..all.len()).filter(|index| is_meant(&all[*index])).collect();
        if let [only] = meant[..] {
            return Ok(all.swap_remove(only));
        }
        let cause = match &self.name {
            Some(name) => format!("no configuration `{name}`"),
            None => "several configurations".to_owned(),
        };
        let cause = format!("the data set {} has {cause}", self.path);
        let Some(first) = all.first() else { return Err(Error::input(cause, "remove `name`")) };
        let names = quoted(all.iter().map(|one| &one.name));
        let example = format!("{{ path = \"{}\", name = \"{}\" }}", self.path, first.name);
        Err(Error::input(cause, format!("name one of {names}, as in {example}")))
    }

    fn split(&self, configuration: &Configuration, key: &str) -> Result<String> {
        let wanted = match &self.split {
            Some(split) => vec![split.as_str()],
            // Files that are listed without a split are called `train`, whatever they are for.
            None if key == "data.eval"
                && self.data_files.as_ref().is_some_and(|files| !files.is_object()) =>
            {
                vec!["validation", "test", "train"]
            }
            None if key == "data.eval" => vec!["validation", "test"],
            None => vec!["train"],
        };
        if let Some(found) = wanted.iter().find(|split| configuration.splits.contains_key(**split)) {
            return Ok((*found).to_owned());
        }
        let Some(first) = configuration.splits.keys().next() else { return Err(no_files()) };
        let example =
            format!("{{ path = \"{}\", name = \"{}\", split = \"{first}\" }}", self.path, configuration.name);
        let hint = format!("name one of {}, as in {example}", quoted(configuration.splits.keys()));
        Err(Error::input(format!("there is no split `{}`", wanted.join("` or `")), hint))
    }

    /// Python would read the files of the commonest format and drop the rest, which may be rows or copies of them.
    fn check_formats(&self, files: &[String]) -> Result<()> {
        let (known, unknown): (Vec<_>, Vec<_>) = files.iter().partition(|file| format_of(file).is_some());
        if !unknown.is_empty() {
            let cause = format!("its files include formats that are not read: {}", listed(&unknown));
            let hint = match known.first() {
                Some(first) => format!("{}; or {}", self.try_converted(), self.name_files(first)),
                None => format!("{}; or download and unpack the files, and name them", self.try_converted()),
            };
            return Err(Error::input(cause, hint));
        }
        let first = files.first().ok_or_else(no_files)?;
        if let Some(other) = files.iter().find(|file| format_of(file) != format_of(first)) {
            let cause = format!("its files have several formats, such as {first} and {other}");
            return Err(Error::input(cause, self.name_files(first)));
        }
        Ok(())
    }

    fn check_none_held_out(&self, configuration: &Configuration) -> Result<()> {
        let doubtful = &configuration.doubtful;
        let Some(first) = doubtful.first() else { return Ok(()) };
        let example = configuration.splits["train"].iter().find(|file| !doubtful.contains(file));
        let cause =
            format!("its files include what is named as a test or validation set: {}", listed(doubtful));
        Err(Error::input(cause, self.name_files(example.unwrap_or(first))))
    }

    fn name_files(&self, example: &str) -> String {
        format!(
            "name the files to read, as in {{ path = \"{}\", data_files = [{}] }}",
            self.path,
            Value::from(example)
        )
    }

    fn try_converted(&self) -> String {
        format!("try the Hub's Parquet copy, with {{ path = \"{}\", revision = \"{CONVERTED}\" }}", self.path)
    }
}

/// The names of the repository's files, in sorted order.
fn names_in<'a>(repository: &RepoId, listing: &'a Listing) -> Result<Vec<&'a str>> {
    let mut files: Vec<_> = listing.files.iter().map(|file| file.name.as_str()).collect();
    files.sort_unstable();
    if let Some(name) = files.iter().find(|name| !stays_inside(name)) {
        let cause = format!("{repository} names the file `{name}`, which is outside its folder");
        return Err(Error::input(cause, "get the data from a source that you trust"));
    }
    Ok(files)
}

/// The data set's configurations, of which there is at least one.
fn configurations(repository: &RepoId, card: &Value, files: &[&str]) -> Result<Vec<Configuration>> {
    let listed = splits::of_card(card, files);
    let lists_files = listed.iter().any(|one| one.splits.values().any(|files| !files.is_empty()));
    let script = format!("{}.py", repository.name.rsplit('/').next().unwrap_or_default());
    match splits::of_converted(files) {
        Some(converted) if !lists_files => Ok(converted),
        None if !lists_files && files.contains(&script.as_str()) => Err(Error::input(
            format!("{repository} is made by the script {script}, and no script is ever run"),
            format!(
                "if the Hub has a Parquet copy, {{ path = \"{}\", revision = \"{CONVERTED}\" }} reads it; else save the rows to a file",
                repository.name
            ),
        )),
        _ if listed.is_empty() => Ok(vec![splits::of_names(files)]),
        _ => Ok(listed),
    }
}

fn check_missing(configuration: &Configuration, split: &str) -> Result<()> {
    let Some(missing) = configuration.missing.get(split) else { return Ok(()) };
    let cause = format!("`data_files` names files that the Hub does not list: {}", listed(missing));
    Err(Error::input(cause, "try again, try another `revision`, or name the files to read in `data_files`"))
}

/// Fails if one of `files` is named as a shard of a series that the listing does not hold in full.
fn check_shards(files: &[String], listing: &Listing) -> Result<()> {
    let mut indices = BTreeMap::<_, BTreeSet<usize>>::new();
    for shard in listing.files.iter().filter_map(|file| Shard::parse(&file.name)) {
        indices.entry((shard.stem, shard.count)).or_default().insert(shard.index);
    }
    for Shard { stem, count, .. } in files.iter().filter_map(|file| Shard::parse(file)) {
        let found = indices.get(&(stem, count)).map_or(0, BTreeSet::len);
        if found < count {
            let cause = format!("the Hub lists only {found} of the {count} shards {stem}-*-of-{count:05}");
            let hint =
                "try again, or try another `revision`; to train on a part, download it and give its files";
            return Err(Error::failure(cause).with_hint(hint));
        }
    }
    Ok(())
}

fn no_files() -> Error {
    Error::input(
        format!("no file is in one of the formats {}", quoted(FORMATS.map(|(extension, _)| extension))),
        format!("try the Hub's Parquet copy, with revision = \"{CONVERTED}\""),
    )
}

/// A command looks for its files more than once, but says so once.
pub fn is_first_mention(message: String) -> bool {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    SAID.lock().unwrap_or_else(PoisonError::into_inner).insert(message)
}

fn report(configuration: &Configuration, companions: &[String], card: &Value) {
    if !companions.is_empty() {
        tracing::info!("its code, notes and images are left out: {}", listed(companions));
    }
    if !configuration.unused.is_empty() {
        tracing::info!("its files that are in no split are left out: {}", listed(&configuration.unused));
    }
    let is_ours = |info: &&Value| info["config_name"].as_str().unwrap_or("default") == configuration.name;
    for column in one_or_more(&card["dataset_info"])
        .iter()
        .filter(is_ours)
        .flat_map(|info| one_or_more(&info["features"]))
    {
        if let Some(names) = class_names(&column["dtype"]["class_label"]["names"]) {
            let column = column["name"].as_str().unwrap_or_default();
            let names = Value::from(names).to_string();
            tracing::info!("its column `{column}` numbers the classes {names:.300}");
        }
    }
}

/// A `ClassLabel`'s names: a list, or a table by their numbers.
fn class_names(names: &Value) -> Option<Vec<Value>> {
    let by_number =
        || (0..names.as_object()?.len()).map(|index| names.get(index.to_string()).cloned()).collect();
    names.as_array().cloned().or_else(by_number)
}
