//! Models and data sets from the Hugging Face Hub, through the cache that Python's `huggingface_hub` keeps.

mod dataset;
mod model;
mod repository;
mod splits;
mod transfer;

pub use self::dataset::HubSplit;
pub use self::model::ModelFiles;
pub use crate::files::MODEL_CONFIG as CONFIG;
