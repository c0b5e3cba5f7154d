//! A split of a data set on the Hub, as the published files that hold it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cache::Listing;
use super::repo_id::{RepoId, is_hub_id, stays_inside};
use super::repository::Repository;
use super::splits::{self, Configuration, FORMATS, Shard, format_of, one_or_more};
use crate::error::{Error, Result, quoted};

/// The branch on which the Hub keeps a Parquet copy of a data set.
const CONVERTED: &str = "refs/convert/parquet";

/// The keys are the arguments of Python's `load_dataset`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HubSplit {
    pub path: String,
    name: Option<String>,
    split: Option<String>,
    revision: Option<String>,
}

/// The commit, the configuration, the split and the files that a [`HubSplit`] resolves to.
struct Choice {
    repository: Repository,
    commit: String,
    name: String,
    split: String,
    files: Vec<String>,
}

impl HubSplit {
    /// `owner/name`, unless it looks like a path: `owner` is a folder here, or `name` ends as a data file does.
    pub fn from_bare(given: &str) -> Option<Self> {
        let (owner, name) = given.split_once('/')?;
        let is_id = is_hub_id(given) && !Path::new(owner).exists() && format_of(name).is_none();
        is_id.then(|| Self { path: given.to_owned(), ..Self::default() })
    }

    /// The same split with its configuration and its commit named. `key` is the recipe's, and decides the split if none is named.
    pub fn pinned(&self, key: &str) -> Result<Self> {
        let Choice { commit, name, split, .. } = self.choose(key)?;
        Ok(Self { path: self.path.clone(), name: Some(name), split: Some(split), revision: Some(commit) })
    }

    /// The split's files in the cache, under their published names. Those that are missing are downloaded.
    pub fn files(&self, key: &str) -> Result<Vec<PathBuf>> {
        let Choice { repository, commit, files, .. } = self.choose(key)?;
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
        Ok(paths)
    }

    fn choose(&self, key: &str) -> Result<Choice> {
        let revision = self.revision.as_deref().unwrap_or("main");
        if !is_hub_id(&self.path) || !stays_inside(revision) || Path::new(&self.path).is_file() {
            let cause = format!("`{}` at the revision `{revision}` is not a data set of the Hub", self.path);
            return Err(Error::input(
                cause,
                "give an id such as `owner/name`; a file needs no table, only its path",
            ));
        }
        let repository = Repository::new(RepoId::dataset(&self.path));
        let (commit, listing) = repository.dataset_listing(revision)?;
        let configuration = self.configuration(configurations(&repository.id, &listing)?)?;
        let title = format!("{}, configuration `{}`", repository.id, configuration.name);
        let split = self.split(&configuration, key).map_err(|error| error.at(&title))?;
        let title = format!("{title}, split `{split}`");
        let (files, others) =
            of_one_format(&configuration.splits[&split]).map_err(|error| error.at(&title))?;
        if let Err(error) = check_shards(&files, &listing) {
            // A mirror may have listed too little, so the next run asks again.
            repository.cache.remove_listing(&commit)?;
            return Err(error.at(&title));
        }
        if is_first_mention(format!("{key} {title} {commit}")) {
            tracing::info!("`{key}` is {title}, at the commit {commit:.7}");
            report(&configuration, &others, &listing.card);
        }
        Ok(Choice { repository, commit, name: configuration.name, split, files })
    }

    fn configuration(&self, mut all: Vec<Configuration>) -> Result<Configuration> {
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
        let names = quoted(all.iter().map(|one| &one.name));
        let example = format!("{{ path = \"{}\", name = \"{}\" }}", self.path, all[0].name);
        Err(Error::input(
            format!("the data set {} has {cause}", self.path),
            format!("name one of {names}, as in {example}"),
        ))
    }

    fn split(&self, configuration: &Configuration, key: &str) -> Result<String> {
        let wanted = match &self.split {
            Some(split) => vec![split.as_str()],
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
}

/// The data set's configurations, of which there is at least one.
fn configurations(repository: &RepoId, listing: &Listing) -> Result<Vec<Configuration>> {
    let mut files: Vec<_> = listing.files.iter().map(|file| file.name.as_str()).collect();
    files.sort_unstable();
    if let Some(name) = files.iter().find(|name| !stays_inside(name)) {
        let cause = format!("{repository} names the file `{name}`, which is outside its folder");
        return Err(Error::input(cause, "get the data from a source that you trust"));
    }
    let listed = splits::of_card(&listing.card, &files);
    let lists_files = listed.iter().any(|one| one.splits.values().any(|files| !files.is_empty()));
    let script = format!("{}.py", repository.name.rsplit('/').next().unwrap_or_default());
    match splits::of_converted(&files) {
        Some(converted) if !lists_files => Ok(converted),
        None if !lists_files && files.contains(&script.as_str()) => Err(Error::input(
            format!("{repository} is made by the script {script}, and no script is ever run"),
            format!(
                "if the Hub has a Parquet copy, {{ path = \"{}\", revision = \"{CONVERTED}\" }} reads it; else save the rows to a file",
                repository.name
            ),
        )),
        _ if listed.is_empty() => Ok(vec![splits::of_names(&files)]),
        _ => Ok(listed),
    }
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
        format!("no file is in one of the formats {}", quoted(FORMATS)),
        format!("try the Hub's Parquet copy, with revision = \"{CONVERTED}\""),
    )
}

/// The files of the format that most have, as Python takes them, and the others.
fn of_one_format(files: &[String]) -> Result<(Vec<String>, Vec<String>)> {
    // One reader of Python's takes both .json and .jsonl.
    let kind = |file: &String| {
        format_of(file).map(|format| if FORMATS[format] == "json" { format - 1 } else { format })
    };
    let count = |format| files.iter().filter(|file| kind(file) == Some(format)).count();
    let most =
        (0..FORMATS.len()).min_by_key(|format| Reverse(count(*format))).filter(|format| count(*format) > 0);
    let most = most.ok_or_else(no_files)?;
    Ok(files.iter().cloned().partition(|file| kind(file) == Some(most)))
}

/// A command looks for its files more than once, but says so once.
fn is_first_mention(message: String) -> bool {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    SAID.lock().unwrap_or_else(PoisonError::into_inner).insert(message)
}

fn report(configuration: &Configuration, left_out: &[String], card: &Value) {
    if let [first, ..] = left_out {
        tracing::warn!("its files of other formats are left out: {}, such as {first}", left_out.len());
    }
    if !configuration.options.is_empty() {
        tracing::warn!(
            "its card's {} is not followed; check the rows with `peft preview`",
            quoted(&configuration.options)
        );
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
