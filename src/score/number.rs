//! The number with which a text ends.

use std::sync::LazyLock;

use fancy_regex::Regex;

/// A sign, then digits with or without commas between thousands, and then an exponent or a denominator.
const NUMBER: &str = r"([-−][$€£]?)?((?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\B\.[0-9]+)(?:([eE][-+]?[0-9]{1,3}\b)|/([1-9][0-9]*))?";
const LATEX_FRACTION: &str = r"\\[dt]?frac\{(-?[0-9.,]+)\}\{([0-9]+)\}";

/// The last number, in one spelling for each value.
pub fn final_number(text: &str) -> Option<String> {
    static PATTERN: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(NUMBER).ok());
    static FRACTION: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(LATEX_FRACTION).ok());
    // LaTeX has a comma between thousands in braces.
    let text = text.replace("{,}", ",");
    let text = FRACTION.as_ref()?.try_replacen(&text, 0, "$1/$2").ok()?;
    let found = PATTERN.as_ref()?.captures_iter(&text).flatten().last()?;
    let part = |group: usize| found.get(group).map_or("", |part| part.as_str());

    let digits = part(2).replace(',', "");
    let digits =
        if digits.contains('.') { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits };
    let mut spelt = format!("0{digits}");
    if !part(3).is_empty() || !part(4).is_empty() {
        let value: f64 = format!("{spelt}{}", part(3)).parse().ok()?;
        spelt = (value / part(4).parse().unwrap_or(1.0)).to_string();
    }
    let spelt = spelt.trim_start_matches('0');
    // In "5-3" and "COVID-19", the dash is no sign.
    let follows_a_term = text[..found.get(0)?.start()].ends_with(|c: char| c.is_alphanumeric() || c == ')');
    let is_negative = !part(1).is_empty() && !follows_a_term && !spelt.is_empty();
    Some(format!("{}{spelt}", if is_negative { "-" } else { "" }))
}
