//! A split of a data set on the Hub, as the published files that hold it.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::repository::{DATA_SET, Repository, is_hub_id, stays_inside};
use super::splits::{self, Configuration, FORMATS, format_of, one_or_more};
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

/// What a [`HubSplit`] comes to.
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

    /// With nothing left open. `key` is the recipe's, and decides the split if none is named.
    pub fn pinned(&self, key: &str) -> Result<Self> {
        let Choice { commit, name, split, .. } = self.choose(key)?;
        Ok(Self { path: self.path.clone(), name: Some(name), split: Some(split), revision: Some(commit) })
    }

    /// The split's files in the cache, under their published names. Those that are missing are downloaded.
    pub fn files(&self, key: &str) -> Result<Vec<PathBuf>> {
        let Choice { repository, commit, files, .. } = self.choose(key)?;
        let fetch = |name: &String| {
            let path = repository.snapshot(&commit).join(name);
            if !path.is_file() {
                repository.download(&commit, name)?;
            }
            let lacking =
                || Error::failure(format!("{repository} lists {name}, but the Hub does not have it"));
            path.is_file().then_some(path).ok_or_else(|| lacking().with_hint("try another `revision`"))
        };
        files.iter().map(fetch).collect()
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
        let repository = Repository::new(DATA_SET, &self.path);
        let (commit, listing) = repository.listing(revision)?;
        let configuration = self.configuration(configurations(&repository, &listing)?)?;
        let title = format!("{repository}, configuration `{}`", configuration.name);
        let split = self.split(&configuration, key).map_err(|error| error.at(&title))?;
        let title = format!("{title}, split `{split}`");
        let (files, others) =
            of_one_format(&configuration.splits[&split]).map_err(|error| error.at(&title))?;
        if is_news(format!("{key} {title} {commit}")) {
            tracing::info!("`{key}` is {title}, at the commit {commit:.7}");
            report(&configuration, &others, &listing["cardData"]);
        }
        Ok(Choice { repository, commit, name: configuration.name, split, files })
    }

    fn configuration(&self, mut all: Vec<Configuration>) -> Result<Configuration> {
        let is_meant = |one: &Configuration| {
            self.name.as_ref().map_or(one.is_default || all.len() == 1, |name| *name == one.name)
        };
        if let [only] = (0..all.len()).filter(|index| is_meant(&all[*index])).collect::<Vec<_>>()[..] {
            return Ok(all.swap_remove(only));
        }
        let cause = self
            .name
            .as_ref()
            .map_or("several configurations".to_owned(), |name| format!("no configuration `{name}`"));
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

/// There is at least one.
fn configurations(repository: &Repository, listing: &Value) -> Result<Vec<Configuration>> {
    let mut files: Vec<_> =
        one_or_more(&listing["siblings"]).iter().filter_map(|file| file["rfilename"].as_str()).collect();
    files.sort_unstable();
    if let Some(name) = files.iter().find(|name| !stays_inside(name)) {
        let cause = format!("{repository} names the file `{name}`, which is outside its folder");
        return Err(Error::input(cause, "get the data from a source that you trust"));
    }
    let listed = splits::of_card(&listing["cardData"], &files);
    let lists_files = listed.iter().any(|one| one.splits.values().any(|files| !files.is_empty()));
    let script = format!("{}.py", repository.id.rsplit('/').next().unwrap_or_default());
    match splits::of_converted(&files) {
        Some(converted) if !lists_files => Ok(converted),
        None if !lists_files && files.contains(&script.as_str()) => Err(Error::input(
            format!("{repository} is made by the script {script}, and no script is ever run"),
            format!(
                "if the Hub has a Parquet copy, {{ path = \"{}\", revision = \"{CONVERTED}\" }} reads it; else save the rows to a file",
                repository.id
            ),
        )),
        _ if listed.is_empty() => Ok(vec![splits::of_names(&files)]),
        _ => Ok(listed),
    }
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
fn is_news(message: String) -> bool {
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
            let (column, names) =
                (column["name"].as_str().unwrap_or_default(), Value::from(names).to_string());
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
