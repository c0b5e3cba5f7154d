//! The values of a GGUF file's keys, with errors that name them.

use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::files::damaged;
use crate::files::gguf::GgufFile;

/// The keys that start with `prefix` and a dot.
#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub file: &'a GgufFile,
    pub prefix: &'a str,
}

impl Keys<'_> {
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.file.keys.get(&format!("{}.{key}", self.prefix)) else { return Ok(None) };
        T::deserialize(value).map(Some).map_err(|cause| self.damaged(key, &format!("is wrong: {cause}")))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        let hint = "get the file again, as llama.cpp's converter writes it; Ollama's own converter writes other keys";
        self.optional(key)?.ok_or_else(|| self.damaged(key, "is missing").with_hint(hint))
    }

    /// The number of the last blocks, which belong to a draft head.
    pub fn drafts(&self) -> Result<usize> {
        Ok(self.optional("nextn_predict_layers")?.unwrap_or(0))
    }

    /// A size that is one for all of `blocks`, or a list with one for each.
    pub fn by_block(&self, key: &str, blocks: usize) -> Result<Option<Vec<u32>>> {
        if let Ok(single) = self.optional::<u32>(key) {
            return Ok(single.map(|size| vec![size; blocks]));
        }
        let sizes: Vec<u32> = self.required(key)?;
        let own = sizes
            .get(..blocks)
            .ok_or_else(|| self.damaged(key, "has fewer entries than there are blocks"))?;
        Ok(Some(own.to_vec()))
    }

    pub fn damaged(&self, key: &str, fault: &str) -> Error {
        damaged(self.file.path(), format!("the key `{}.{key}` {fault}", self.prefix))
    }

    pub fn unsupported(&self, key: &str) -> Error {
        let key = format!("{}.{key}", self.prefix);
        let value = self.file.keys.get(&key).filter(|value| !value.is_array());
        let shown = value.map_or(String::new(), |value| format!(" = {value}"));
        let cause = format!("{}: `{key}`{shown} is not supported", self.file.path().display());
        Error::input(cause, "use the model's safetensors")
    }
}
