//! LoRA weights, and the files in which PEFT keeps them.

mod delta;
mod experts;
mod files;
mod filters;
mod init;
mod module;
mod part;
mod settings;
mod spectrum;
mod sum;
mod svd;
mod targets;
mod truncation;
mod weights;

pub use self::delta::InitDeltas;
pub use self::files::WEIGHTS_FILE;
pub use self::init::{as_quantized, new_classifier_weights};
pub use self::module::{Experts, Kind, Module};
pub use self::settings::{CONFIG_FILE, INIT_FILE, Settings};
pub use self::spectrum::{Spectrum, spectra};
pub use self::sum::{Sum, Term};
pub use self::targets::TEXT_TOWER;
pub use self::truncation::Residual;
pub use self::weights::Adapter;
