//! A heat map. It is a table, so that its numbers can be read, copied and spoken.

use serde::Serialize;

#[derive(Serialize)]
pub struct Heat {
    pub row_title: String,
    pub column_title: String,
    pub columns: Vec<String>,
    pub rows: Vec<(String, Vec<Cell>)>,
}

#[derive(Default, Serialize)]
pub struct Cell {
    pub text: String,
    /// Smaller, under the text.
    pub detail: String,
    pub tip: String,
    /// From 0 to 1; `None` where there is no value to compare.
    pub shade: Option<f64>,
}
