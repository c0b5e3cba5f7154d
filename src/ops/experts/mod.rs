//! A mixture of experts: tokens are routed, sorted by expert, multiplied by their experts' matrices, and summed again.

mod grouped;
mod project;
mod routing;

pub use self::project::{ExpertLayer, project_experts};
pub use self::routing::{Routed, collect, dispatch, route};
