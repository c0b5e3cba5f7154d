//! The names of the files in a run's folder.

pub const RECIPE_FILE: &str = "recipe.toml";
pub const PROMPTING_FILE: &str = "prompting.json";
pub const LABELS_FILE: &str = "labels.json";
pub const MODEL_CARD_FILE: &str = "README.md";
pub const METRICS_FILE: &str = "metrics.jsonl";
pub const SUMMARY_FILE: &str = "summary.json";
pub const HTML_FILE: &str = "report.html";
