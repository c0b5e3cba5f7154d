//! The names of the tags that Python's `datasets` stores as lists of numbers.

use parquet::file::metadata::FileMetaData;
use serde_json::Value;

use crate::data::source::row::Columns;

/// Each column of lists of a `ClassLabel`, with its names.
pub struct ClassNames(Vec<(String, Vec<Value>)>);

impl ClassNames {
    pub fn of(metadata: &FileMetaData) -> Self {
        let entry =
            metadata.key_value_metadata().into_iter().flatten().find(|entry| entry.key == "huggingface");
        let text = entry.and_then(|entry| entry.value.as_deref()).unwrap_or_default();
        let stored: Value = serde_json::from_str(text).unwrap_or_default();
        let features = stored["info"]["features"].as_object().into_iter().flatten();
        let named = features.filter_map(|(column, feature)| {
            let inner = feature.get("feature").or(feature.get(0))?;
            Some((column.clone(), inner["names"].as_array()?.clone()))
        });
        Self(named.collect())
    }

    /// A number that has no name stays, and is refused where the tags are read.
    pub fn apply(&self, columns: &mut Columns) {
        for (column, names) in &self.0 {
            for tag in columns.get_mut(column).and_then(Value::as_array_mut).into_iter().flatten() {
                if let Some(name) = tag.as_u64().and_then(|index| names.get(index as usize)) {
                    *tag = name.clone();
                }
            }
        }
    }
}
