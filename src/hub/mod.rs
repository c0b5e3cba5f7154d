//! Models and data sets from the Hugging Face Hub, through the cache that Python's `huggingface_hub` keeps,
//! and uploads to it.
//!
//! `hf-hub` lists a repository's files and streams their bytes. Its `download_file` is not used, because it
//! neither resumes nor checks a file before it enters the shared cache. `tests/cli/hf_hub_limits.rs` shows that,
//! and the library's other limits that this module makes up for.

mod absence;
mod cache;
mod client;
mod dataset;
mod destination;
mod environment;
mod model;
mod progress;
mod read_options;
mod repo_id;
mod repository;
mod retry;
mod snapshot;
mod splits;
mod transfer;
mod upload;
mod upload_errors;

pub use self::dataset::{HubSplit, is_first_mention};
pub use self::destination::{Destination, check_destination_id};
pub use self::model::ModelFiles;
pub use self::read_options::ReadOptions;
pub use self::repo_id::{is_hash, is_hub_id, name_in_bare_id};
pub use self::snapshot::Snapshot;
pub use self::upload::Upload;
pub use crate::files::MODEL_CONFIG as CONFIG;
