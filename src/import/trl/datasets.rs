//! TRL's data sets, and which of their tokens `sft` trains.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};
use toml::Table;

use super::tables::UNSUPPORTED_IN_MIXTURE;
use crate::files::data_names::{extension, is_description, is_held_out};
use crate::files::paths_in;
use crate::import::draft::Draft;
use crate::import::jinja::{column, print};
use crate::import::keys::Keys;
use crate::import::messages::SYSTEM_COLUMNS;
use crate::import::sources::{self, DatasetKeys};
use crate::import::training_arguments::eval_strategy;

/// With any of these columns, TRL does not read `dataset_text_field`.
const STRUCTURED: [&str; 4] = ["input_ids", "prompt", "messages", "conversations"];

/// A first row that is longer counts as not seen.
const MAX_ROW_BYTES: u64 = 4 << 20;

pub fn translate(keys: &mut Keys, draft: &mut Draft) {
    let (strategy_key, strategy) = eval_strategy(keys);
    draft.ignore(SYSTEM_COLUMNS);
    let mixture = keys.items("datasets");
    if mixture.is_empty() {
        draft.train = sources::read(keys, draft, &named("dataset_train_split"), "train", &Table::new());
        if strategy != "no" {
            draft.eval = sources::read(keys, draft, &named("dataset_test_split"), "test", &Table::new());
        }
        keys.no_effect("test_split_size", "it is for `datasets`");
        return;
    }
    for item in mixture {
        let sources = sources::read(keys, draft, &DatasetKeys::under(&item), "train", &Table::new());
        draft.train.extend(sources);
        keys.refuse_unsupported(&format!("{item}."), UNSUPPORTED_IN_MIXTURE);
        let difference = "all columns are read; `data.ignored_keys` leaves some out";
        if keys.take(&format!("{item}.columns")).is_some() {
            keys.differs(&format!("{item}.columns"), difference);
        }
    }
    for key in ["dataset_name", "dataset_config", "dataset_train_split"] {
        keys.no_effect(key, "`datasets` wins");
    }
    draft.hold_out(keys, "test_split_size");
    if strategy != "no" && !draft.has_eval() {
        keys.refuse(strategy_key, "needs `test_split_size` beside `datasets`");
    }
}

fn named(split: &str) -> DatasetKeys {
    DatasetKeys {
        path: "dataset_name".to_owned(),
        name: "dataset_config".to_owned(),
        split: split.to_owned(),
        ..DatasetKeys::under("dataset_name")
    }
}

/// The columns of the first training row, which TRL goes by, if that is in a local JSON file.
fn first_columns(draft: &Draft) -> Option<Vec<String>> {
    let source = &draft.train.first()?.table;
    if source.contains_key("split") {
        return None;
    }
    let mut path = Path::new(source["path"].as_str()?).to_owned();
    if path.is_dir() {
        let is_training = |name: &&String| {
            extension(name).starts_with("json") && !is_description(name) && !is_held_out(name)
        };
        path.push(paths_in(&path).ok()?.iter().find(is_training)?);
    }
    let mut start = Vec::new();
    File::open(path).ok()?.take(MAX_ROW_BYTES).read_to_end(&mut start).ok()?;
    let (text, ..) = encoding_rs::UTF_8.decode(&start);
    let rows = text.trim_start().trim_start_matches('[');
    let row: Map<String, Value> = serde_json::Deserializer::from_str(rows).into_iter().next()?.ok()?;
    Some(row.into_iter().map(|(name, _)| name).collect())
}

/// TRL trains the completion of a row that has a prompt, and otherwise every token.
pub fn trained_tokens(keys: &mut Keys, draft: &mut Draft) {
    let columns = first_columns(draft);
    let has = |name: &str| columns.as_ref().map(|columns| columns.iter().any(|column| column == name));

    let field_key = "dataset_text_field";
    let field = keys.text(field_key).unwrap_or_else(|| "text".to_owned());
    let is_text = match columns {
        Some(_) => STRUCTURED.iter().all(|name| has(name) == Some(false)),
        None => field != "text" && !STRUCTURED.contains(&field.as_str()),
    };
    if is_text {
        draft.set("data.text", print(&column(&field)), field_key);
    } else {
        keys.no_effect(field_key, "the rows' columns say their layout");
    }

    let key = "completion_only_loss";
    let completion_only = keys.flag(key);
    if keys.is_on("assistant_only_loss") {
        draft.set("data.train_on", "assistant", "assistant_only_loss");
        keys.no_effect(key, "`assistant_only_loss` wins");
        return;
    }
    let trains_completion = match has("prompt") {
        Some(has_prompt) => has_prompt && completion_only != Some(false),
        None => completion_only == Some(true),
    };
    draft.set("data.train_on", if trains_completion { "assistant" } else { "all" }, key);
    if columns.is_none() && completion_only.is_none() && !is_text {
        let difference = "the rows were not seen. Every token is trained, as TRL does with chats and text. If they have \
                          a `prompt` and a `completion`, set `data.train_on = \"assistant\"`";
        keys.differs(key, difference);
    }
}
