//! What LayoutLMv2 adds to BERT: where each word lies, and tokens made of the page's image.
//!
//! All of it is frozen and comes before the first block, so it is computed on the host.

mod backbone;
mod encoder;
mod page_image;
mod pass;
mod reader;
mod relative;
mod resnet;
mod shape;
#[cfg(test)]
mod tests;

pub use self::encoder::PageEncoder;
pub use self::page_image::check_preprocessor;
pub use self::pass::PagePass;
pub use self::shape::{PageShape, fused_biases};
