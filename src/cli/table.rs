//! Tables in plain text.

use super::printable::printable;

/// A line for each row. The columns numbered in `numeric` are aligned to the right.
pub fn aligned(rows: &[impl AsRef<[String]>], numeric: std::ops::Range<usize>) -> Vec<String> {
    let on_one_line = |cell: &String| printable(cell).replace('\n', "\\n").replace('\t', "\\t");
    let rows: Vec<Vec<String>> =
        rows.iter().map(|row| row.as_ref().iter().map(on_one_line).collect()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, |row| row.len())).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
            if numeric.contains(&column) { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}
