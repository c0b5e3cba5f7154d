//! Which of a data set's files make up each configuration and split, by the rules of Python's `datasets`.

use std::collections::{BTreeMap, BTreeSet};

use glob::{MatchOptions, Pattern};
use serde_json::{Map, Value};

use crate::files::data_names::{self, SPLIT_WORDS};

/// Each split's files, in order.
pub type Splits = BTreeMap<String, Vec<String>>;

#[derive(Default)]
pub struct Configuration {
    pub name: String,
    pub is_default: bool,
    pub splits: Splits,
    /// Its entry in the card, which has the options for Python's readers.
    pub entry: Map<String, Value>,
    /// The names that each split's `data_files` has, and the repository does not.
    pub missing: Splits,
    /// The files that their names put in `train`, though they also speak of a test or a validation set.
    pub doubtful: Vec<String>,
    /// The files that their names put in no split.
    pub unused: Vec<String>,
}

/// The extensions of data files, each with its format.
pub const FORMATS: [(&str, &str); 7] = [
    ("parquet", "Parquet"),
    ("jsonl", "JSON"),
    ("json", "JSON"),
    ("ndjson", "JSON"),
    ("csv", "CSV"),
    ("tsv", "TSV"),
    ("txt", "text"),
];
const NOT_DATA: [&str; 2] = ["config.json", "dummy_data.zip"];
/// A repository has code, settings and notes beside its data.
const COMPANIONS: [&str; 7] = ["py", "ipynb", "sh", "yaml", "yml", "toml", "md"];

/// Which of [`FORMATS`] a file has.
pub fn format_of(file: &str) -> Option<&'static str> {
    let file = file.to_lowercase();
    let plain = [".gz", ".gzip", ".zst", ".zstd"].iter().find_map(|end| file.strip_suffix(end));
    let extension = data_names::extension(plain.unwrap_or(&file));
    FORMATS.iter().find(|(known, _)| *known == extension).map(|(_, format)| *format)
}

/// Whether a file is of a kind that holds no rows.
pub fn is_companion(file: &str) -> bool {
    data_names::is_image(file) || COMPANIONS.contains(&data_names::extension(file).as_str())
}

/// The configurations that the card lists. `files` are sorted.
pub fn of_card(card: &Value, files: &[&str]) -> Vec<Configuration> {
    let configuration = |entry: &Value| {
        let name = text(&entry["config_name"])?;
        let folder =
            entry["data_dir"].as_str().map(|folder| folder.trim_start_matches("./").trim_matches('/'));
        let folder = folder
            .filter(|folder| !["", "."].contains(folder))
            .map_or(String::new(), |folder| format!("{folder}/"));
        let inside: Vec<_> = files.iter().filter_map(|file| file.strip_prefix(&folder)).collect();
        let mut found = match &entry["data_files"] {
            Value::Null => of_names(&inside),
            data_files => of_patterns(data_files, &inside),
        };
        let lists = found.splits.values_mut().chain(found.missing.values_mut());
        for file in lists.chain([&mut found.doubtful, &mut found.unused]).flatten() {
            file.insert_str(0, &folder);
        }
        let is_default = entry["default"] == true || name == "default";
        Some(Configuration { name, is_default, entry: entry.as_object()?.clone(), ..found })
    };
    one_or_more(&card["configs"]).iter().filter_map(configuration).collect()
}

/// The configurations of the Hub's own Parquet copy, all of whose files are `configuration/split/0000.parquet`.
pub fn of_converted(files: &[&str]) -> Option<Vec<Configuration>> {
    let mut found = BTreeMap::<_, Splits>::new();
    for file in files.iter().filter(|file| is_data(file)) {
        let [name, split, part] = file.split('/').collect::<Vec<_>>()[..] else { return None };
        part.strip_suffix(".parquet")?.parse::<u32>().ok()?;
        // A split of more than 10,000 files has several folders.
        let split = split
            .rsplit_once("-part")
            .filter(|(_, part)| part.parse::<u32>().is_ok())
            .map_or(split, |(split, _)| split);
        found.entry(name).or_default().entry(split.to_owned()).or_default().push((*file).to_owned());
    }
    Some(found.into_iter().map(|(name, splits)| plain(name, splits)).collect::<Vec<_>>())
        .filter(|found| !found.is_empty())
}

/// The one configuration of a data set whose card lists none.
pub fn of_names(files: &[&str]) -> Configuration {
    let splits = by_names(files);
    let train = splits.get("train").into_iter().flatten();
    let doubtful = train.filter(|file| data_names::is_held_out(file)).cloned().collect();
    let used: BTreeSet<&str> = splits.values().flatten().map(String::as_str).collect();
    let is_unused = |file: &&&str| !used.contains(**file) && !is_hidden(file) && !is_description(file);
    let unused = files.iter().filter(is_unused).map(|file| (*file).to_owned()).collect();
    Configuration { doubtful, unused, ..plain("default", splits) }
}

fn plain(name: &str, splits: Splits) -> Configuration {
    Configuration { name: name.to_owned(), is_default: name == "default", splits, ..Configuration::default() }
}

/// YAML makes a number of a name such as 2019.
fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned).or(value.as_number().map(ToString::to_string))
}

pub fn one_or_more(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// `data_files`: patterns, which are of the split `train`; a list of splits with their patterns; or a table of those.
pub fn of_patterns(data_files: &Value, files: &[&str]) -> Configuration {
    let mut found = plain("default", Splits::new());
    let mut add = |split: String, patterns: &Value| {
        for pattern in one_or_more(patterns).iter().filter_map(Value::as_str) {
            let matched = matching(pattern, files);
            // As in Python, only a pattern with wildcards may match nothing.
            let has_wildcards = pattern.contains(['*', '?', '[']) && Pattern::new(pattern).is_ok();
            if matched.is_empty() && !has_wildcards {
                found.missing.entry(split.clone()).or_default().push(pattern.to_owned());
            }
            found.splits.entry(split.clone()).or_default().extend(matched);
        }
    };
    for entry in one_or_more(data_files) {
        match (text(&entry["split"]), entry.as_object()) {
            (Some(split), _) => add(split, &entry["path"]),
            (None, Some(table)) => table.iter().for_each(|(split, patterns)| add(split.clone(), patterns)),
            (None, None) => add("train".to_owned(), entry),
        }
    }
    found
}

fn matching(pattern: &str, files: &[&str]) -> Vec<String> {
    let pattern = pattern.trim_start_matches("./");
    let options = MatchOptions {
        require_literal_separator: true,
        require_literal_leading_dot: true,
        case_sensitive: true,
    };
    let glob = Pattern::new(pattern).ok();
    let matches = |file: &&&str| {
        **file == pattern
            || (!is_description(file) && glob.as_ref().is_some_and(|glob| glob.matches_with(file, options)))
    };
    files.iter().filter(matches).map(|file| (*file).to_owned()).collect()
}

fn is_description(file: &str) -> bool {
    data_names::is_description(file) || NOT_DATA.contains(&data_names::file_name(file))
}

fn is_hidden(file: &str) -> bool {
    file.split('/').any(|part| part.starts_with('.') || part.starts_with("__"))
}

/// Whether a file may hold rows, even in a format that is not read.
fn is_data(file: &str) -> bool {
    !is_hidden(file) && !is_description(file) && !is_companion(file)
}

/// Sorts files into splits by the first rule that finds one:
/// shards in `data/`, words in folders' names, words in files' names.
fn by_names(files: &[&str]) -> Splits {
    let rules: [fn(&str) -> Vec<&str>; 4] = [
        |file| split_of_shard(file).into_iter().collect(),
        |file| splits_named_in(file.rsplit_once('/').map_or("", |(folders, _)| folders)),
        |file| splits_named_in(file.rsplit('/').next().unwrap_or(file)),
        |_| vec!["train"],
    ];
    let apply = |rule: fn(&str) -> Vec<&str>| {
        let mut splits = Splits::new();
        for file in files.iter().filter(|file| is_data(file)) {
            rule(file)
                .into_iter()
                .for_each(|split| splits.entry(split.to_owned()).or_default().push((*file).to_owned()));
        }
        splits
    };
    rules.into_iter().map(apply).find(|splits| !splits.is_empty()).unwrap_or_default()
}

/// The parts of a name such as `data/train-00000-of-00003.parquet`.
pub struct Shard<'a> {
    pub stem: &'a str,
    pub index: usize,
    pub count: usize,
}

impl<'a> Shard<'a> {
    pub fn parse(file: &'a str) -> Option<Self> {
        let number = |text: &str| {
            let has_five_digits = text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
            text.parse().ok().filter(|_| has_five_digits)
        };
        let (before, after) = file.rsplit_once("-of-")?;
        let (stem, index) = before.rsplit_once('-')?;
        Some(Self { stem, index: number(index)?, count: number(after.get(..5)?)? })
    }
}

/// The split that a shard directly in `data/` is named after.
fn split_of_shard(file: &str) -> Option<&str> {
    Shard::parse(file)?.stem.strip_prefix("data/").filter(|split| !split.contains('/'))
}

fn splits_named_in(name: &str) -> Vec<&'static str> {
    let words: Vec<_> = name.split(|c: char| "-._ /".contains(c) || c.is_ascii_digit()).collect();
    let is_named = |keywords: &[&str]| keywords.iter().any(|keyword| words.contains(keyword));
    SPLIT_WORDS.iter().filter(|(_, keywords)| is_named(keywords)).map(|(split, _)| *split).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fuzz::fuzz;
    use crate::testing::Expected;

    fn configurations(case: &Value) -> Vec<Configuration> {
        let files: Vec<_> = one_or_more(&case["files"]).iter().filter_map(Value::as_str).collect();
        if case["card"].is_null() { vec![of_names(&files)] } else { of_card(&case["card"], &files) }
    }

    #[test]
    fn splits_have_the_files_that_python_gives_them() {
        let cases = Expected::json("splits");
        assert!(cases.as_array().unwrap().len() > 10);
        for case in cases.as_array().unwrap() {
            let found: BTreeMap<_, _> =
                configurations(case).into_iter().map(|one| (one.name, one.splits)).collect();
            assert_eq!(json!(found), case["expected"], "{}", case["files"]);
        }
    }

    #[test]
    fn the_hubs_parquet_copy_keeps_its_configurations_apart() {
        let files = [
            ".gitattributes",
            "de/train-part0/9999.parquet",
            "de/train-part1/0000.parquet",
            "en/test/0000.parquet",
        ];
        let found: Vec<_> =
            of_converted(&files).unwrap().into_iter().map(|one| (one.name, one.splits)).collect();
        assert_eq!(json!(found), json!([["de", { "train": files[1..3] }], ["en", { "test": files[3..] }]]));
        assert!(of_converted(&["en/test/rows.parquet"]).is_none());
    }

    #[test]
    fn fuzzed_cards_name_only_files_that_exist() {
        let cases: Vec<_> = one_or_more(&Expected::json("splits")).iter().map(Value::to_string).collect();
        fuzz(&cases.iter().map(String::as_bytes).collect::<Vec<_>>(), |input| {
            let Ok(case) = serde_json::from_slice::<Value>(input) else { return };
            for file in configurations(&case).iter().flat_map(|one| one.splits.values().flatten()) {
                assert!(one_or_more(&case["files"]).contains(&json!(file)));
            }
        });
    }
}
