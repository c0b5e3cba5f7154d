//! The entities that a row's tags mark, as seqeval's default mode finds them.

use std::ops::Range;

use super::objective::{metrics_of, share};
use crate::run::metrics::Metrics;

#[derive(Debug, PartialEq, Eq)]
pub struct Entity<'a> {
    pub kind: &'a str,
    pub words: Range<usize>,
}

/// A tag's prefix and its kind. A tag without a prefix, such as a part of speech, is an entity of one word.
fn parts_of(tag: &str) -> (&str, &str) {
    match tag.split_at_checked(1) {
        Some((prefix @ ("B" | "I"), "")) => (prefix, "_"),
        Some((prefix, rest)) if "BIESLU".contains(prefix) && rest.starts_with(['-', '_']) => {
            (prefix, &rest[1..])
        }
        _ => ("S", tag),
    }
}

pub fn entities<'a>(tags: impl IntoIterator<Item = &'a str>) -> Vec<Entity<'a>> {
    let mut entities: Vec<Entity> = Vec::new();
    let mut is_open = false;
    for (word, tag) in tags.into_iter().enumerate() {
        if tag == "O" {
            is_open = false;
            continue;
        }
        let (prefix, kind) = parts_of(tag);
        match entities.last_mut() {
            Some(last) if is_open && last.kind == kind && matches!(prefix, "I" | "E" | "L") => {
                last.words.end += 1
            }
            _ => entities.push(Entity { kind, words: word..word + 1 }),
        }
        is_open = matches!(prefix, "B" | "I");
    }
    entities
}

/// Each row has a true and a predicted tag for each word. An entity is right if its kind and all its words are.
pub(super) fn metrics(rows: &[Vec<[&str; 2]>]) -> Metrics {
    let mut right = 0.0;
    let mut actual = 0.0;
    let mut predicted = 0.0;
    for row in rows {
        let [truth, found] = [0, 1].map(|side| entities(row.iter().map(|tags| tags[side])));
        let is_true = |entity: &&Entity| {
            let place = truth.binary_search_by_key(&entity.words.start, |known| known.words.start);
            place.is_ok_and(|place| truth[place] == **entity)
        };
        right += found.iter().filter(is_true).count() as f64;
        actual += truth.len() as f64;
        predicted += found.len() as f64;
    }
    let words = || rows.iter().flatten();
    let right_words = words().filter(|[truth, found]| truth == found).count();
    metrics_of([
        ("f1", share(2.0 * right, actual + predicted)),
        ("precision", share(right, predicted)),
        ("recall", share(right, actual)),
        ("accuracy", share(right_words as f64, words().count() as f64)),
    ])
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::files::read_json;
    use crate::testing::fixture;

    #[test]
    fn the_metrics_are_those_of_seqeval() {
        let cases: Vec<Value> = read_json(&fixture("tasks/seqeval.json")).unwrap();
        assert!(cases.len() > 30);
        for case in &cases {
            let [truth, predicted] = ["truth", "predicted"].map(|side| case[side].as_array().unwrap());
            let rows = Vec::from_iter(truth.iter().zip(predicted).map(|(truth, predicted)| {
                let words = truth.as_array().unwrap().iter().zip(predicted.as_array().unwrap());
                words.map(|(a, b)| [a.as_str().unwrap(), b.as_str().unwrap()]).collect()
            }));
            for (name, value) in metrics(&rows) {
                assert!(
                    (value.as_f64().unwrap() - case[&name].as_f64().unwrap()).abs() <= 1e-9,
                    "{name}: {case}"
                );
            }
        }
    }

    #[test]
    fn a_tag_without_a_prefix_is_an_entity_of_one_word() {
        let found = entities(["NN", "NN", "O", "B", "I", "INTJ"]);
        let expected = [("NN", 0..1), ("NN", 1..2), ("_", 3..5), ("INTJ", 5..6)];
        assert_eq!(found, expected.map(|(kind, words)| Entity { kind, words }));
    }
}
