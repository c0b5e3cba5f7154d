//! The names of the files in a run's folder.

use crate::adapter;
use crate::data::tokenizer;
use crate::files::owned::README_FILE;
use crate::model::SENTENCE_FILES;

pub const RECIPE_FILE: &str = "recipe.toml";
pub const BASE_FILE: &str = "base.json";
pub const PROMPTING_FILE: &str = "prompting.json";
pub const LABELS_FILE: &str = "labels.json";
pub const TASK_FILE: &str = "peft_task.json";
pub const MODEL_CARD_FILE: &str = README_FILE;
pub const METRICS_FILE: &str = "metrics.jsonl";
pub const SUMMARY_FILE: &str = "summary.json";
pub const HTML_FILE: &str = "report.html";
pub const DATA_CHECK_FILE: &str = "data_check.json";
pub const SAMPLE_ANSWERS_FILE: &str = "sample_answers.json";
pub const SAMPLED_GROUPS_FILE: &str = "sampled_groups.json";
pub const SCORES_FILE: &str = "scores.json";
pub const TRACKERS_FILE: &str = "trackers.json";
/// Only a sweep's folder has this.
pub const SWEEP_FILE: &str = "sweep.json";

pub const STATE_FILE: &str = "state.json";
pub const CHECKSUMS_FILE: &str = "checksums.json";
pub const OPTIMIZER_FILE: &str = "optimizer.safetensors";

/// What a usable adapter's folder may hold. The config comes first, since it says that the rest is whole.
pub fn bundle_files() -> Vec<&'static str> {
    let of_adapter = [adapter::CONFIG_FILE, adapter::WEIGHTS_FILE, adapter::INIT_FILE];
    let of_run = [BASE_FILE, PROMPTING_FILE, LABELS_FILE, TASK_FILE, MODEL_CARD_FILE, RECIPE_FILE];
    [&of_adapter[..], &tokenizer::FILES, &SENTENCE_FILES, &of_run].concat()
}

/// What a run writes into its own folder, apart from its metrics and its trackers' files. The summary comes first,
/// since it says that the run is finished. The recipe comes last, since it says that the folder is a run's.
pub fn run_files() -> Vec<&'static str> {
    [
        vec![SUMMARY_FILE, HTML_FILE, SAMPLE_ANSWERS_FILE, SAMPLED_GROUPS_FILE, SCORES_FILE, DATA_CHECK_FILE],
        bundle_files(),
    ]
    .concat()
}

/// What a checkpoint may hold. The first two say that the folder is one.
pub fn checkpoint_files() -> Vec<&'static str> {
    [vec![CHECKSUMS_FILE, STATE_FILE, OPTIMIZER_FILE], bundle_files()].concat()
}
