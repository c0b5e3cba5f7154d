//! `peft init`

use std::path::Path;

use super::console::print;
use crate::error::{Error, Result};
use crate::files;
use crate::files::shell_word;

const FILES: [(&str, &str); 3] = [
    ("lora.toml", include_str!("../../adapters/lora.toml")),
    ("data/sample-train.jsonl", include_str!("../../data/sample-train.jsonl")),
    ("data/sample-eval.jsonl", include_str!("../../data/sample-eval.jsonl")),
];

pub fn run(folder: &Path) -> Result<()> {
    for (name, contents) in FILES {
        let path = folder.join(name);
        if path.exists() && std::fs::read(&path).ok().as_deref() != Some(contents.as_bytes()) {
            let cause = format!("{} exists already, with other contents", path.display());
            return Err(Error::input(cause, "move it away, or give another folder: `peft init DIR`"));
        }
    }
    if folder.exists() && !folder.is_dir() {
        return Err(Error::input(format!("{} is a file", folder.display()), "give a folder"));
    }
    files::create_folder(&folder.join("data"))?;
    for (name, contents) in FILES {
        files::write(&folder.join(name), contents)?;
        print(format_args!("wrote {}\n", folder.join(name).display()))?;
    }
    let enter =
        if folder == Path::new(".") { String::new() } else { format!("cd {} && ", shell_word(folder)) };
    print(format_args!("next: {enter}peft train --adapter lora.toml\n"))
}
