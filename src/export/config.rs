//! The merged model's `config.json`.

use candle_core::DType;
use serde_json::{Map, Value};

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
    if !bundle.classes.is_empty() {
        let class_prefix = shape.wrapper.map_or(shape.family.class_prefix, |wrapper| wrapper.class_prefix);
        describe_classifier(&mut config, class_prefix, &bundle.classes);
    }
    config
}

fn describe_classifier(config: &mut Value, class_prefix: &str, classes: &[String]) {
    let labels = || classes.iter().cloned().enumerate();
    config["architectures"] = [format!("{class_prefix}ForSequenceClassification")].as_slice().into();
    config["problem_type"] = "single_label_classification".into();
    config["id2label"] =
        labels().map(|(id, name)| (id.to_string(), name.into())).collect::<Map<_, _>>().into();
    config["label2id"] = labels().map(|(id, name)| (name, id.into())).collect::<Map<_, _>>().into();
    remove(config, &["num_labels", "_num_labels"]);
}

fn remove(config: &mut Value, keys: &[&str]) {
    if let Value::Object(entries) = config {
        entries.retain(|key, _| !keys.contains(&key.as_str()));
    }
}
