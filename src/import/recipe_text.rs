//! Writes the recipe, with comments that say where each setting comes from and what was not carried over.

use super::draft::{Draft, Source};
use super::keys::{Keys, Remark};
use crate::config::SECTIONS;

const COMMENT_COLUMN: usize = 44;
const WIDTH: usize = 110;

/// The differences and the keys without effect, as lines for the recipe's head and for the terminal.
pub fn remarks(keys: &Keys, trainer: &str) -> Vec<String> {
    let mut lines = Vec::new();
    if !keys.differences.is_empty() {
        lines.push(format!("Differs from {trainer}:"));
    }
    for Remark { key, text, .. } in &keys.differences {
        let wrapped = wrap(&format!("{key}: {text}"));
        // Training and evaluation may both remark on one data set.
        if !lines.contains(&wrapped[0]) {
            lines.extend(wrapped);
        }
    }
    let mut groups: Vec<(&str, Vec<&str>)> = Vec::new();
    for Remark { key, text, .. } in &keys.without_effect {
        match groups.iter_mut().find(|(reason, _)| reason == text) {
            Some((_, names)) => names.push(key),
            None => groups.push((text, vec![key])),
        }
    }
    if !groups.is_empty() {
        lines.push("No effect here:".to_owned());
    }
    for (reason, names) in groups {
        lines.extend(wrap(&format!("{} ({reason})", names.join(", "))));
    }
    lines
}

/// The lines of an item of a list.
fn wrap(text: &str) -> Vec<String> {
    let mut lines = Vec::new();
    let mut line = "  -".to_owned();
    for word in text.split_whitespace() {
        if line.len() + word.len() >= WIDTH && line.len() > 3 {
            lines.push(std::mem::replace(&mut line, "   ".to_owned()));
        }
        line += " ";
        line += word;
    }
    lines.push(line);
    lines
}

/// Names from the user's file must not end a comment, and TOML allows no control character in one.
fn comment(text: &str) -> String {
    format!("# {}", text.replace(char::is_control, "\u{fffd}"))
}

pub fn render(draft: &Draft, keys: &Keys, trainer: &str) -> String {
    let name = draft.file.file_name().unwrap_or_default().display();
    let mut text = comment(&format!("Imported from {name}, a config of {trainer}.")) + "\n";
    text += &comment(&format!(
        "Beside each setting is the key that it comes from, or \"default\" for {trainer}'s default."
    ));
    text += "\n";
    for line in remarks(keys, trainer) {
        if !line.starts_with(' ') {
            text += "#\n";
        }
        text += &(comment(&line) + "\n");
    }
    for section in SECTIONS {
        let mut lines = String::new();
        for setting in &draft.settings {
            if let Some(name) = setting.key.strip_prefix(section).and_then(|rest| rest.strip_prefix('.')) {
                let is_given = keys.peek(&setting.from).is_some() || setting.from.starts_with("--");
                let origin = if is_given { &setting.from } else { "default" };
                lines += &commented(&format!("{name} = {}", setting.value), origin);
            }
        }
        if section == "data" {
            lines += &sources("train", &draft.train);
            lines += &sources("eval", &draft.eval);
        }
        if !lines.is_empty() {
            text += &format!("\n[{section}]\n{lines}");
        }
    }
    text
}

fn commented(line: &str, origin: &str) -> String {
    format!("{line:COMMENT_COLUMN$}  {}\n", comment(origin))
}

fn sources(name: &str, sources: &[Source]) -> String {
    let mut text = String::new();
    for Source { table, origin, .. } in sources {
        text += "\n";
        text += &commented(&format!("[[data.{name}]]"), origin);
        for (key, value) in table {
            text += &format!("{key} = {value}\n");
        }
    }
    text
}
