//! `peft report`

use std::path::Path;

use super::console::print;
use crate::error::Result;

pub fn run(folder: &Path) -> Result<()> {
    print(format_args!("{}\n", crate::report::write(folder)?.display()))
}
