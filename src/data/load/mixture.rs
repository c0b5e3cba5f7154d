//! The open sources of a data set, and the mixture that their weights make of their rows.

use super::prepare::Preparer;
use crate::data::source::DataFile;
use crate::data::store::Examples;
use peft_kernels::random::Key;

pub struct OpenSource<'a> {
    /// Its path, as the recipe has it.
    pub name: String,
    pub files: Vec<DataFile>,
    /// There is one where the source has a layout of its own.
    pub preparer: Option<Preparer<'a>>,
    pub max_rows: usize,
    pub weight: f64,
}

impl<'a> OpenSource<'a> {
    /// All rows of one file, read by the recipe's own settings.
    pub fn of_file(file: DataFile) -> Self {
        let name = file.path.display().to_string();
        Self { name, files: vec![file], preparer: None, max_rows: usize::MAX, weight: 1.0 }
    }

    pub fn preparer_or<'s>(&'s self, usual: &'s Preparer<'a>) -> &'s Preparer<'a> {
        self.preparer.as_ref().unwrap_or(usual)
    }
}

/// Each file with its source. A store numbers the files in this order.
pub fn files_of<'s, 'a>(
    sources: &'s [OpenSource<'a>],
) -> impl Iterator<Item = (&'s OpenSource<'a>, &'s DataFile)> {
    sources.iter().flat_map(|source| source.files.iter().map(move |file| (source, file)))
}

/// One epoch's rows. A source of weight 2.25 gives all its rows twice, and a quarter of them once more.
pub fn weighted(examples: Examples, sources: &[OpenSource], seed: u64) -> Examples {
    if sources.iter().all(|source| source.weight == 1.0) {
        return examples;
    }
    let mut starts: Vec<usize> = examples.row_starts().collect();
    let row_count = starts.len();
    starts.push(examples.len());

    let mut taken = Vec::new();
    let mut first_row = 0;
    let mut files_so_far = 0;
    for (number, source) in sources.iter().enumerate() {
        files_so_far += source.files.len();
        let is_so_far = |start: &usize| examples.file_number(*start) < files_so_far;
        let rows = starts[first_row..row_count].partition_point(is_so_far);
        if rows == 0 {
            continue;
        }
        let wanted = ((rows as f64 * source.weight).round() as usize).max(1);
        let ranks = Key::new(seed).named(&format!("source {number}")).permutation(rows);
        let whole_passes = (0..wanted / rows).flat_map(|_| 0..rows);
        let last_pass = (0..rows).filter(|row| ranks[*row] < wanted % rows);
        for row in whole_passes.chain(last_pass) {
            // The pieces of a split row stay together.
            taken.extend(starts[first_row + row]..starts[first_row + row + 1]);
        }
        if source.weight != 1.0 {
            tracing::info!("{}: a weight of {} makes {wanted} rows of {rows}", source.name, source.weight);
        }
        first_row += rows;
    }
    examples.select(&taken)
}
