//! LLaMA-Factory's data sets, which `dataset_info.json` describes.

use std::path::{Path, PathBuf};

use toml::Table;

use crate::config::Task;
use crate::import::draft::{Draft, Source};
use crate::import::jinja::{column, fixed, literal, print, when};
use crate::import::keys::{Keys, Reasons};
use crate::import::messages::{self, ASSISTANT, CONTENT_KEYS, ROLE_KEYS, SYSTEM, TOOL, USER};
use crate::import::sources::{self, DatasetKeys, NOT_FOUND, layout, locate};
use crate::import::yaml;

const INFO: &str = "dataset_info.json";

const TAGS: [(&str, &str); 7] = [
    ("role_tag", ROLE_KEYS),
    ("content_tag", CONTENT_KEYS),
    ("user_tag", USER),
    ("assistant_tag", ASSISTANT),
    ("observation_tag", TOOL),
    ("function_tag", "function_call tool_call"),
    ("system_tag", SYSTEM),
];

const UNSUPPORTED: Reasons = &[
    ("holds media, and `peft` trains on text", "columns.images columns.videos columns.audios"),
    ("names a folder on the Hub; remove it, and then give the source `data_files` in the recipe", "folder"),
];

const WITHOUT_EFFECT: Reasons = &[
    (
        "the rows come from another of the entry's keys",
        "ms_hub_url om_hub_url script_url cloud_file_name file_name",
    ),
    ("LLaMA-Factory does not read it either", "file_sha1"),
    (
        "this format and stage do not read it",
        "columns.prompt columns.query columns.response columns.history columns.messages
      columns.chosen columns.rejected columns.kto_tag columns.system columns.tools tags",
    ),
];

/// Columns that `peft` reads unasked, and LLaMA-Factory only where `columns` names them.
const OPTIONAL_COLUMNS: [&str; 2] = ["system", "tools"];

/// What the config says of all its data sets.
pub struct Stage {
    pub task: Task,
    /// The stage `pt` trains on plain text.
    pub is_text: bool,
    /// The system message of a chat that has none. It may be empty.
    pub usual_system: String,
}

pub fn translate(keys: &mut Keys, draft: &mut Draft, stage: &Stage) {
    let train = keys.names("dataset");
    let eval = keys.names("eval_dataset");
    let max_rows = keys.count("max_samples");
    if train.is_empty() {
        keys.refuse("dataset", "is missing");
    }
    let Some(folder) = read_info(keys, draft, [("dataset", &train), ("eval_dataset", &eval)]) else { return };
    for (list, names) in [("dataset", &train), ("eval_dataset", &eval)] {
        for name in names {
            let entry = format!("dataset_info.{name}");
            if !keys.open(&entry) {
                continue;
            }
            let mut layout = read_layout(keys, &entry, stage);
            let drawn = sources::drawn_rows(keys, &format!("{entry}.num_samples"));
            if let Some(max_rows) = max_rows.into_iter().chain(drawn).min() {
                layout.insert("max_rows".to_owned(), max_rows.into());
            }
            let mut sources = read_sources(keys, draft, &entry, &folder, layout);
            let others = ["dataset_dir", "max_samples"].into_iter().filter(|key| keys.peek(key).is_some());
            let origin = Vec::from_iter([list, &entry].into_iter().chain(others)).join(", ");
            for source in &mut sources {
                source.origin = origin.clone();
            }
            if list == "dataset" {
                draft.train.extend(sources);
            } else {
                draft.eval.extend(sources);
            }
            keys.refuse_unsupported(&format!("{entry}."), UNSUPPORTED);
            keys.list_without_effect(&format!("{entry}."), WITHOUT_EFFECT);
        }
    }
    if !stage.is_text {
        let entries = Vec::from_iter(train.iter().chain(&eval).map(|name| format!("dataset_info.{name}")));
        ignore_unnamed(keys, draft, &entries);
    }
}

/// Leaves out what `peft` would read in the data sets of these `entries`, and LLaMA-Factory does not.
fn ignore_unnamed(keys: &mut Keys, draft: &mut Draft, entries: &[String]) {
    for column in OPTIONAL_COLUMNS {
        let is_named = |entry: &&String| keys.peek(&format!("{entry}.columns.{column}")).is_some();
        match entries.iter().filter(is_named).count() {
            0 => draft.ignore([column]),
            count if count < entries.len() => keys.differs(
                "dataset",
                format!("a `{column}` column is read in every data set that has one, also where its entry does not name it"),
            ),
            _ => {}
        }
    }
    let text =
        |entry: &String, key: &str| keys.peek(&format!("{entry}.{key}")).and_then(|value| value.as_str());
    let chats = Vec::from_iter(entries.iter().filter(|entry| text(entry, "formatting") == Some("sharegpt")));
    if !chats.is_empty() {
        draft.ignore(messages::TRAINING_MARKS.split(' '));
    }
    if matches!(draft.task, Task::Dpo | Task::Reward) {
        let column = |entry: &&String| text(entry, "columns.messages").unwrap_or("conversations").to_owned();
        draft.ignore(messages::rival_prompts(&Vec::from_iter(chats.iter().map(column))));
    }
    let with_history =
        Vec::from_iter(entries.iter().filter(|entry| text(entry, "columns.history").is_some()));
    if !with_history.is_empty() && with_history.iter().all(|entry| text(entry, "columns.query").is_none()) {
        draft.ignore(["input"]);
    }
}

/// Adds the entries of the named data sets to `keys`, and returns the folder of their files.
fn read_info(keys: &mut Keys, draft: &Draft, lists: [(&str, &Vec<String>); 2]) -> Option<PathBuf> {
    let key = "dataset_dir";
    let folder = keys.text(key).unwrap_or_else(|| "data".to_owned());
    if folder == "ONLINE" || folder.starts_with("REMOTE:") {
        keys.refuse(key, format!("is on the Hub; give a local folder that has a {INFO}"));
        return None;
    }
    let given = Path::new(&folder).join(INFO).display().to_string();
    let Some(path) = locate(keys, draft, key, &given).map(PathBuf::from) else {
        keys.refuse(key, format!("leads to {given}, which {NOT_FOUND}"));
        return None;
    };
    let entries =
        yaml::read(&path).map_err(|error| keys.refuse(key, format!("leads to {}", error.cause()))).ok()?;
    for (key, names) in lists {
        for name in names {
            match entries.iter().find(|entry| entry.name == *name) {
                Some(_) if keys.has(&format!("dataset_info.{name}")) => {}
                Some(entry) => keys.add(&path, "dataset_info.", std::slice::from_ref(entry)),
                None => keys.refuse(key, format!("names `{name}`, which {} lacks", path.display())),
            }
        }
    }
    path.parent().map(Path::to_owned)
}

fn read_sources(keys: &mut Keys, draft: &Draft, entry: &str, folder: &Path, layout: Table) -> Vec<Source> {
    let hub_key = format!("{entry}.hf_hub_url");
    if keys.peek(&hub_key).is_some() {
        let names =
            DatasetKeys { path: hub_key, name: format!("{entry}.subset"), ..DatasetKeys::under(entry) };
        return sources::read(keys, draft, &names, "train", &layout);
    }
    let elsewhere =
        ["ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"].map(|key| format!("{entry}.{key}"));
    if let Some(key) = elsewhere.iter().find(|key| keys.peek(key).is_some()) {
        keys.refuse(
            key,
            "is a place that `peft` does not read; download the rows, and give their `file_name`",
        );
        return Vec::new();
    }
    keys.refuse_unsupported(&format!("{entry}."), &[("must be `train` for a file", "split=train")]);
    keys.no_effect(&format!("{entry}.subset"), "the data set is local");
    let key = format!("{entry}.file_name");
    let Some(path) = keys.text(&key).map(|name| folder.join(name)) else {
        keys.refuse(entry, "has neither `file_name` nor `hf_hub_url`");
        return Vec::new();
    };
    if !path.exists() {
        keys.refuse(&key, format!("leads to {}, which is not there", path.display()));
    }
    let mut table = sources::layout([("path", path.display().to_string())]);
    table.extend(layout);
    vec![Source::new(table, &key)]
}

/// The column that an entry has for `role`. The defaults hold only for an entry without `columns`.
fn column_for(keys: &mut Keys, entry: &str, role: &str, default: &str) -> Option<String> {
    if keys.peek(&format!("{entry}.columns")).is_some() {
        return keys.text(&format!("{entry}.columns.{role}"));
    }
    Some(default.to_owned()).filter(|default| !default.is_empty())
}

fn required_column(keys: &mut Keys, entry: &str, role: &str, default: &str) -> String {
    column_for(keys, entry, role, default).unwrap_or_else(|| {
        keys.refuse(&format!("{entry}.columns.{role}"), "is missing, and this stage needs it");
        String::new()
    })
}

fn read_layout(keys: &mut Keys, entry: &str, stage: &Stage) -> Table {
    keys.open(&format!("{entry}.columns"));
    let has_pairs = matches!(stage.task, Task::Dpo | Task::Reward);
    let ranking_key = format!("{entry}.ranking");
    if keys.flag(&ranking_key).unwrap_or(false) != has_pairs {
        keys.refuse(&ranking_key, format!("must be {has_pairs} for this stage"));
    }
    let format_key = format!("{entry}.formatting");
    let is_chat = keys.choice(&format_key, &[("alpaca", false), ("sharegpt", true)]) == Some(true);
    if stage.is_text {
        if is_chat {
            keys.refuse(&format_key, "must be `alpaca` for the stage `pt`");
        }
        return layout([("text", question(keys, entry))]);
    }
    let mut table = if is_chat { sharegpt(keys, entry, has_pairs) } else { alpaca(keys, entry, has_pairs) };
    if stage.task == Task::Kto {
        table.insert("label".to_owned(), required_column(keys, entry, "kto_tag", "").into());
    }
    // A column of the name `system` is read unasked.
    if let Some(system) = column_for(keys, entry, "system", "").filter(|name| name != "system") {
        table.insert(
            "system".to_owned(),
            print(&format!("{} or {}", column(&system), literal(&stage.usual_system))).into(),
        );
    } else if !stage.usual_system.is_empty() {
        table.insert("system".to_owned(), fixed(&stage.usual_system).into());
    }
    let tools_key = format!("{entry}.columns.tools");
    if keys.peek(&tools_key).is_some() {
        messages::expect(keys, &tools_key, "tools functions");
        keys.differs(&tools_key, "tools and calls are written as the chat template or `peft` writes them");
    }
    table
}

/// The instruction and the input, with a line break between them if a row has both.
fn question(keys: &mut Keys, entry: &str) -> String {
    let prompt = column(&required_column(keys, entry, "prompt", "instruction"));
    let Some(query) = column_for(keys, entry, "query", "input").map(|name| column(&name)) else {
        return print(&prompt);
    };
    let line_break = when(&format!("{prompt} and {query}"), &print(r#""\n""#));
    format!("{}{line_break}{}", print(&prompt), print(&format!("{query} or \"\"")))
}

fn alpaca(keys: &mut Keys, entry: &str, has_pairs: bool) -> Table {
    let history_key = format!("{entry}.columns.history");
    if !has_pairs && keys.peek(&history_key).is_some() {
        // Templates write one round, so these rows are left to Alpaca's own layout.
        for (role, name) in
            [("prompt", "instruction"), ("query", "input"), ("response", "output"), ("history", "history")]
        {
            messages::expect(keys, &format!("{entry}.columns.{role}"), name);
        }
        keys.differs(&history_key, "a blank line comes before a row's `input`, and not only a line break");
        return Table::new();
    }
    keys.refuse_unsupported(&format!("{entry}."), &[("is not read beside a pair", "columns.history")]);
    let mut table = layout([("user", question(keys, entry))]);
    let answers: &[_] = if has_pairs {
        &[("chosen", "chosen", ""), ("rejected", "rejected", "")]
    } else {
        &[("assistant", "response", "output")]
    };
    for (ours, role, default) in answers {
        table.insert((*ours).to_owned(), print(&column(&required_column(keys, entry, role, default))).into());
    }
    table
}

fn sharegpt(keys: &mut Keys, entry: &str, has_pairs: bool) -> Table {
    keys.open(&format!("{entry}.tags"));
    for (tag, known) in TAGS {
        messages::expect(keys, &format!("{entry}.tags.{tag}"), known);
    }
    if !has_pairs {
        return layout([("messages", required_column(keys, entry, "messages", "conversations"))]);
    }
    messages::expect_pair_columns(keys, &format!("{entry}.columns."));
    Table::new()
}
