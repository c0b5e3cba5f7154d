//! What a row's columns mean.

pub mod class;
pub mod columns;
pub mod labels;
pub mod messages;
pub mod page;
pub mod pair;
pub mod reader;
pub mod recognize;
