//! A base model's files, and reading its weights from them.

mod base;
mod bitsandbytes;
mod growth;
mod loader;
mod stored;
mod weights;

pub use self::base::{Base, INDEX_FILE, WEIGHTS_FILE};
pub use self::bitsandbytes::CONFIG_KEY;
pub use self::growth::NewRows;
pub use self::loader::Loader;
pub use self::stored::StoredTensors;
