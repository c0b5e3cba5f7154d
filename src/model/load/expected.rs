//! What an adapter records of its base.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// It does not depend on where the model lies, or on how its tensors are spread over files.
#[derive(Serialize, Deserialize)]
pub struct BaseIdentity {
    pub(super) config: Value,
    /// The XXH3 of each tensor's bytes.
    pub(super) tensors: BTreeMap<String, String>,
}

/// The base that an adapter was trained on.
pub enum Expected {
    Identity(BaseIdentity),
    /// A checkpoint's two fingerprints, which only loading the model gives.
    Fingerprints([String; 2]),
}

pub(super) struct Expectation {
    pub adapter: PathBuf,
    pub expected: Expected,
}
