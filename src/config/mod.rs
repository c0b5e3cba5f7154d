//! The recipe: layers of settings, checked once into types.

mod aliases;
mod automatic;
mod check;
mod check_columns;
mod check_task;
mod choices;
mod data;
mod devices;
mod grid;
mod inherited;
mod layers;
mod paths;
mod recipe;
mod reference;
mod schema;
mod score;
mod setting;
mod source_layouts;
mod sources;
mod spelling;
mod task;
mod template_arguments;
#[cfg(test)]
mod tests;
mod trackers;
mod unknown;
mod values;
mod variants;

pub use self::check::MAX_RANK;
pub use self::choices::{ComputeDtype, Kernels, Optim, Quant, Scheduler, Strategy, TrainOn};
pub use self::data::{BoxUnits, Data, HoldOutBy, Overlong, RESERVED_TEMPLATE_ARGUMENTS, SampleBy};
pub use self::devices::{Bytes, DeviceMap, DeviceName, Replicas};
pub use self::grid::{Grid, Variant};
pub use self::inherited::ChatSettings;
pub use self::layers::Layers;
pub use self::recipe::{Lora, Model, Recipe, Train};
pub use self::schema::schema;
pub use self::score::{Metric, Score};
pub use self::setting::{BASE_KEYS, HARDWARE_KEYS, NAMING_KEYS, QUANT_KEY, SECTIONS};
pub use self::sources::{Files, Source};
pub use self::task::{LossType, RatioLevel, RewardScaling, RowKind, Task};
pub use self::trackers::{ReportTo, Tracker};
pub use self::values::{ClassWeights, GradientCheckpointing, Steps, Targets};
pub use self::variants::{Init, Patterns};
