//! Keeps the text of rows, file names and models from acting on a terminal.

/// Writes out the control characters that a terminal would obey, all but the newline and the tab.
///
/// The escapes are JSON's. There such characters occur only in strings, so printed JSON keeps its value.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown += &format!("\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}
