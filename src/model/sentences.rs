//! How a model turns a text into one vector, as the files of sentence-transformers say.

use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::files::read_json;
use crate::hub::ModelFiles;

pub const MODULES_FILE: &str = "modules.json";
const POOLING_FILE: &str = "1_Pooling/config.json";
const TRANSFORMER_FILE: &str = "sentence_bert_config.json";
const SETTINGS_FILE: &str = "config_sentence_transformers.json";
pub const SENTENCE_FILES: [&str; 4] = [MODULES_FILE, POOLING_FILE, TRANSFORMER_FILE, SETTINGS_FILE];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Pooling {
    First,
    Mean,
    Last,
}

/// Each pooling's name, and the flag by which releases before 6 name it.
const POOLINGS: [(Pooling, &str, &str); 3] = [
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
];

#[derive(Debug, Clone, Serialize)]
pub struct Sentences {
    pub pooling: Pooling,
    /// Whether each vector gets the length 1.
    pub normalizes: bool,
    /// Longer texts are cut.
    pub max_length: Option<usize>,
    pub lowercases: bool,
    /// Whether the tokens of a prompt count in the pooling.
    includes_prompt: bool,
    /// The named prompts and the similarity, which are passed on.
    settings: Value,
}

impl Sentences {
    /// What sentence-transformers assumes of a model that has none of its files.
    pub fn usual(is_encoder: bool) -> Self {
        Self {
            pooling: if is_encoder { Pooling::Mean } else { Pooling::Last },
            normalizes: false,
            max_length: None,
            lowercases: false,
            includes_prompt: true,
            settings: json!({ "similarity_fn_name": "cosine" }),
        }
    }

    /// Gives `None` for a model that has no such files.
    pub fn read(files: &ModelFiles) -> Result<Option<Self>> {
        let Some(path) = files.optional(MODULES_FILE)? else { return Ok(None) };
        let unsupported = |what: String| {
            let hint = "use a model that pools by the first token, the last or the mean, and then at most normalizes";
            Error::input(format!("{}: {what} is not supported", path.display()), hint)
        };
        let modules: Vec<Value> = read_json(&path)?;
        let kinds = Vec::from_iter(modules.iter().map(|module| {
            module["type"].as_str().unwrap_or_default().rsplit('.').next().unwrap_or_default()
        }));
        if !matches!(kinds[..], ["Transformer", "Pooling"] | ["Transformer", "Pooling", "Normalize"]) {
            return Err(unsupported(format!("the list of modules {:.200}", json!(kinds).to_string())));
        }
        let folder = modules[1]["path"].as_str().unwrap_or_default();
        if format!("{folder}/config.json") != POOLING_FILE {
            return Err(unsupported(format!("a pooling in the folder {:.60}", json!(folder).to_string())));
        }

        let config: Value = read_json(&files.required(POOLING_FILE)?)?;
        let modes = modes_in(&config);
        let found = POOLINGS.into_iter().find(|(_, name, flag)| modes == [*name] || modes == [*flag]);
        let (pooling, ..) =
            found.ok_or_else(|| unsupported(format!("the pooling {:.200}", json!(modes).to_string())))?;

        let optional =
            |name: &str| files.optional(name)?.map_or(Ok(json!({})), |path| read_json::<Value>(&path));
        let transformer = optional(TRANSFORMER_FILE)?;
        let mut settings = optional(SETTINGS_FILE)?;
        if let Some(entries) = settings.as_object_mut() {
            entries.retain(|key, _| {
                ["prompts", "default_prompt_name", "similarity_fn_name"].contains(&key.as_str())
            });
        }
        let max_length = transformer["max_seq_length"].as_u64().filter(|length| *length > 0);
        let sentences = Self {
            pooling,
            normalizes: kinds.len() == 3,
            max_length: max_length.map(|length| length as usize),
            lowercases: transformer["do_lower_case"] == true,
            includes_prompt: config["include_prompt"] != false,
            settings,
        };
        if !sentences.includes_prompt && !sentences.default_prompt().is_empty() {
            return Err(unsupported("a default prompt that is left out of the pooling".to_owned()));
        }
        Ok(Some(sentences))
    }

    fn default_prompt(&self) -> &str {
        let name = self.settings["default_prompt_name"].as_str();
        name.and_then(|name| self.settings["prompts"][name].as_str()).unwrap_or_default()
    }

    /// The text that is tokenized.
    pub fn text_of(&self, text: &str) -> String {
        let text = format!("{}{text}", self.default_prompt());
        if self.lowercases { text.to_lowercase() } else { text }
    }

    /// The contents of [`SENTENCE_FILES`], in the form that old and new releases read.
    pub fn files(&self, hidden: usize) -> [(&'static str, Value); 4] {
        let mut modules = vec![("", "Transformer"), ("1_Pooling", "Pooling")];
        if self.normalizes {
            modules.push(("2_Normalize", "Normalize"));
        }
        let module = |(index, (path, kind)): (usize, (&str, &str))| {
            let class = format!("sentence_transformers.models.{kind}");
            json!({ "idx": index, "name": index.to_string(), "path": path, "type": class })
        };
        let mut pooling =
            json!({ "word_embedding_dimension": hidden, "include_prompt": self.includes_prompt });
        for (kind, _, flag) in POOLINGS {
            pooling[flag] = (kind == self.pooling).into();
        }
        [
            (MODULES_FILE, modules.into_iter().enumerate().map(module).collect()),
            (POOLING_FILE, pooling),
            (
                TRANSFORMER_FILE,
                json!({ "max_seq_length": self.max_length, "do_lower_case": self.lowercases }),
            ),
            (SETTINGS_FILE, self.settings.clone()),
        ]
    }
}

/// The poolings that a config turns on, each by its name or by its flag.
fn modes_in(config: &Value) -> Vec<&str> {
    match &config["pooling_mode"] {
        Value::String(name) => vec![name],
        Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
        _ => {
            let entries = config.as_object().into_iter().flatten();
            let flags = entries.filter(|(key, value)| key.starts_with("pooling_mode_") && **value == true);
            flags.map(|(key, _)| key.as_str()).collect()
        }
    }
}
