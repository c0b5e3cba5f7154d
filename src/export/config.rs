//! The merged model's `config.json`.

use candle_core::DType;
use serde_json::{Map, Value, json};

use crate::config::Task;
use crate::model::{QUANTIZATION_KEY, Wrapper};
use crate::run::bundle::Bundle;

/// `unties` says that the embedding and the head no longer hold the same table.
pub fn merged_config(bundle: &Bundle, dtype: DType, unties: bool) -> Value {
    let (mut config, shape) = (bundle.base.config.clone(), &bundle.base.architecture);
    let name = match dtype {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        _ => "float32",
    };
    let describe = |config: &mut Value| {
        // transformers 4 reads the first, and transformers 5 the second.
        config["torch_dtype"] = name.into();
        config["dtype"] = name.into();
        if unties {
            config["tie_word_embeddings"] = false.into();
        }
        remove(config, &[QUANTIZATION_KEY]);
    };
    describe(&mut config);
    let text = if shape.wrapper.is_some() { &mut config[Wrapper::CONFIG_KEY] } else { &mut config };
    describe(text);
    text["vocab_size"] = shape.vocabulary.into();
    // transformers records where the base lay, which is private.
    remove(&mut config, &["_name_or_path"]);
    // These name Python files, which are not copied. transformers has classes of its own for every family here.
    remove(&mut config, &["auto_map", "custom_pipelines"]);
    if !bundle.task.writes_text() {
        let class_prefix = shape.wrapper.map_or(shape.family.class_prefix, |wrapper| wrapper.class_prefix);
        config["architectures"] = json!([format!("{class_prefix}{}", shape.head.class_suffix())]);
        describe_labels(&mut config, bundle);
    }
    config
}

fn describe_labels(config: &mut Value, Bundle { task, classes, .. }: &Bundle) {
    remove(config, &["num_labels", "_num_labels", "problem_type"]);
    match task {
        Task::Embed => return,
        Task::Classify => config["problem_type"] = "single_label_classification".into(),
        Task::MultiLabel => config["problem_type"] = "multi_label_classification".into(),
        Task::Regress => config["problem_type"] = "regression".into(),
        _ => {}
    }
    let names = if classes.is_empty() { &["LABEL_0".to_owned()][..] } else { classes };
    let labels = || names.iter().cloned().enumerate();
    config["id2label"] =
        labels().map(|(id, name)| (id.to_string(), name.into())).collect::<Map<_, _>>().into();
    config["label2id"] = labels().map(|(id, name)| (name, id.into())).collect::<Map<_, _>>().into();
}

fn remove(config: &mut Value, keys: &[&str]) {
    if let Value::Object(entries) = config {
        entries.retain(|key, _| !keys.contains(&key.as_str()));
    }
}
