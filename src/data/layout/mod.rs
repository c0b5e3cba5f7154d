//! What a row's columns mean: by the recipe's templates, or else by the columns' names.

mod api_rows;
mod chat;
mod class;
mod classes;
pub mod columns;
mod content;
mod extras;
mod fields;
mod keys;
mod kind;
pub mod labels;
mod messages;
pub mod names;
mod padding;
mod page;
mod pair;
mod python;
mod reader;
mod recognize;
mod row_marks;
mod supervised;
mod tools;

pub use self::chat::{Chat, calls_tools, common_len, common_prefix, is_muted, turn};
pub use self::class::{ClassifierInput, Tokens};
pub use self::classes::{Classes, discover_classes};
pub use self::content::Content;
pub use self::fields::{check_numbers, present};
pub use self::keys::is_empty;
pub use self::kind::Layout;
pub use self::labels::Label;
pub use self::messages::{REASONING, holds_messages};
pub use self::python::parse_literal;
pub use self::reader::RowReader;
