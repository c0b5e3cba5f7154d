//! A base model's files, and reading its weights from them.

mod base;
mod bitsandbytes;
mod encoding;
mod expected;
mod experts;
mod fp8;
mod growth;
mod heads;
mod identity;
mod loader;
mod locate;
mod mxfp4;
mod shards;
mod stored;
mod teacher;
mod weights;

pub use self::base::Base;
pub use self::bitsandbytes::CONFIG_KEY;
pub use self::expected::{BaseIdentity, Expected};
pub use self::experts::StoredExperts;
pub use self::growth::NewRows;
pub use self::identity::OTHER_BASE_KEY;
pub use self::loader::Loader;
pub use self::locate::{INDEX_FILE, WEIGHTS_FILE};
pub use self::stored::StoredTensors;
