//! Keys that the recipe does not have, and what their writer may have meant.

use toml::Value;

use super::aliases;
use super::recipe::Recipe;
use super::setting::Setting;
use crate::error::{Error, Result, closest};

/// The keys whose value is a table, which a later layer replaces as a whole.
const TABLE_KEYS: [&str; 5] =
    ["lora.alpha_pattern", "lora.rank_pattern", "model.device_map", "model.max_memory", "score.weights"];

/// A misspelt key differs from the right one in at most this many letters.
const MOST_SLIPS: usize = 2;
const IMPORT: &str = "`peft import` translates the keys of Axolotl, LLaMA-Factory and TRL";

/// Fails with one error that names every unknown key.
pub fn check_keys(settings: &[Setting]) -> Result<()> {
    let entries = Recipe::default().entries();
    let known: Vec<&str> = entries.keys().map(String::as_str).collect();
    let mut errors = Vec::new();
    let mut meaningless = String::new();
    for Setting { key, origin, value, .. } in settings {
        if entries.contains_key(key) && !aliases::is_harmless(name_of(key), value) {
            continue;
        }
        match aliases::remedy(name_of(key), value) {
            Some(remedy) => meaningless += &format!("\n  {origin}: `{key}`: {remedy}"),
            None => {
                errors.push(Error::input(format!("unknown key `{key}`"), hint(key, value, &known)).at(origin))
            }
        }
    }
    if !meaningless.is_empty() {
        let cause = format!("these settings have no meaning here:{meaningless}");
        errors.push(Error::input(cause, "change or delete each, as its line says"));
    }
    errors.into_iter().reduce(Error::and).map_or(Ok(()), Err)
}

/// A key without its section.
fn name_of(key: &str) -> &str {
    key.rsplit('.').next().unwrap_or(key)
}

fn hint(key: &str, value: &Value, known: &[&str]) -> String {
    for outer in known {
        let Some(entry) = key.strip_prefix(outer).and_then(|rest| rest.strip_prefix('.')) else { continue };
        if !TABLE_KEYS.contains(outer) {
            return format!("`{outer}` takes one value, and has no keys of its own");
        }
        return format!("give the whole table, as in --set '{outer}={{\"{entry}\"={value}}}'");
    }
    let name = name_of(key);
    let section = key.strip_suffix(name).unwrap_or_default();
    if let Some(meant) = suggest(section, name, known) {
        return format!("did you mean `{meant}`?");
    }
    let neighbours: Vec<_> = known.iter().filter_map(|known| known.strip_prefix(section)).collect();
    if section.is_empty() || neighbours.is_empty() {
        return format!("keys go under [model], [lora], [data], [train] or [score]; {IMPORT}");
    }
    format!("the keys of this section are {}; {IMPORT}", neighbours.join(", "))
}

/// The known key that is most likely meant. `section` is empty or ends in a dot.
fn suggest<'a>(section: &str, name: &str, known: &[&'a str]) -> Option<&'a str> {
    // Of equally good names, those in the same section come first.
    let mut keys = known.to_vec();
    keys.sort_by_key(|key| !key.starts_with(section));
    let by_name = |name: &str| keys.iter().copied().find(|key| name_of(key) == name);
    let with_prefix = || by_name(&format!("lora_{name}")).filter(|_| section == "lora.");
    // Another trainer's key may look like one of ours, and mean something else.
    let is_slip = |known: &&str| strsim::damerau_levenshtein(name, known) <= MOST_SLIPS;
    let respelt = || by_name(closest(name, keys.iter().map(|key| name_of(key)).filter(is_slip))?);
    let lengthened = || keys.iter().copied().find(|key| name.len() > 3 && name_of(key).contains(name));
    aliases::our_key(name).or_else(with_prefix).or_else(respelt).or_else(lengthened)
}
