//! The names of the files that belong to a model. No file of another name is published, or removed from the Hub.

use crate::adapter;
use crate::data::tokenizer;
use crate::hub;
use crate::model::{INDEX_FILE, SENTENCE_FILES, WEIGHTS_FILE};
use crate::run::names::{BASE_FILE, LABELS_FILE, PROMPTING_FILE, TASK_FILE};

/// An adapter's weights are in the first of these that it has.
pub const ADAPTER_WEIGHTS: [&str; 2] = [adapter::WEIGHTS_FILE, "adapter_model.bin"];
/// A whole model's weights are in the first of these that it has, or in the shards that this lists.
pub const MODEL_WEIGHTS: [&str; 4] =
    [WEIGHTS_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json"];

const OF_ADAPTER: [&str; 2] = [adapter::INIT_FILE, BASE_FILE];
const OF_TASK: [&str; 3] = [PROMPTING_FILE, LABELS_FILE, TASK_FILE];
/// transformers writes these for a tokenizer, besides those that a run writes.
const OF_OTHER_TOKENIZERS: [&str; 5] =
    ["tokenizer.model", "added_tokens.json", "vocab.json", "merges.txt", "chat_template.json"];
const OF_PROCESSOR: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];
const TEMPLATE_FOLDER: &str = "additional_chat_templates/";

/// Whether a file is published with an adapter's config and weights.
pub fn goes_with_adapter(name: &str) -> bool {
    OF_ADAPTER.contains(&name) || goes_with_any(name)
}

/// Whether a file is published with a whole model's weights.
pub fn goes_with_model(name: &str) -> bool {
    name == hub::CONFIG || goes_with_any(name)
}

fn goes_with_any(name: &str) -> bool {
    OF_TASK.contains(&name)
        || SENTENCE_FILES.contains(&name)
        || OF_PROCESSOR.contains(&name)
        || is_of_tokenizer(name)
}

pub fn is_of_tokenizer(name: &str) -> bool {
    let is_template = name.starts_with(TEMPLATE_FOLDER) && name.ends_with(".jinja");
    is_template || tokenizer::FILES.contains(&name) || OF_OTHER_TOKENIZERS.contains(&name)
}

/// Whether a folder of this name holds files that are published.
pub fn is_own_folder(name: &str) -> bool {
    let start = format!("{name}/");
    start == TEMPLATE_FOLDER || SENTENCE_FILES.iter().any(|file| file.starts_with(&start))
}

/// Whether a file that is published is JSON in which a program may have noted paths.
pub fn holds_settings(name: &str) -> bool {
    name.contains("config") || name.ends_with(".index.json") || name == "special_tokens_map.json"
}

/// Whether a name is one such as `model-00001-of-00002.safetensors`.
fn is_shard(name: &str) -> bool {
    let numbers_between = |(start, end): (&str, &str)| name.strip_prefix(start)?.strip_suffix(end);
    let numbers =
        [("model-", ".safetensors"), ("pytorch_model-", ".bin")].into_iter().find_map(numbers_between);
    let parts = numbers.and_then(|numbers| numbers.split_once("-of-"));
    parts.is_some_and(|(own, count)| own.parse::<u32>().is_ok() && count.parse::<u32>().is_ok())
}

/// Whether an earlier model's file would change how another model in the same folder loads.
pub fn is_loaded_with_model(name: &str) -> bool {
    let is_weights = ADAPTER_WEIGHTS.contains(&name) || MODEL_WEIGHTS.contains(&name) || is_shard(name);
    let is_settings = name == adapter::CONFIG_FILE || goes_with_adapter(name) || goes_with_model(name);
    is_weights || (is_settings && !OF_PROCESSOR.contains(&name))
}
