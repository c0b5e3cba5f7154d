//! Splits a page of the manual into its prose and its fenced blocks.

use std::fs;
use std::path::{Path, PathBuf};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The files under the repository's root that match a glob.
pub fn pages(pattern: &str) -> Vec<PathBuf> {
    let root = glob::Pattern::escape(root().to_str().unwrap());
    glob::glob(&format!("{root}/{pattern}")).unwrap().map(Result::unwrap).collect()
}

pub struct Block {
    /// What follows the opening fence, such as `sh` or `toml title="lora.toml"`.
    pub info: String,
    pub text: String,
}

pub struct Page {
    pub prose: String,
    pub blocks: Vec<Block>,
}

impl Page {
    pub fn read(path: &Path) -> Self {
        let mut page = Self { prose: String::new(), blocks: Vec::new() };
        let mut open: Option<Block> = None;
        for line in fs::read_to_string(path).unwrap().lines() {
            let fence = line.trim_start().strip_prefix("```");
            match (&mut open, fence) {
                (None, None) => page.prose += &format!("{line}\n"),
                (None, Some(info)) => open = Some(Block { info: info.to_owned(), text: String::new() }),
                (Some(block), None) => block.text += &format!("{line}\n"),
                (Some(_), Some(_)) => page.blocks.extend(open.take()),
            }
        }
        assert!(open.is_none(), "{} ends inside a fenced block", path.display());
        page
    }
}
