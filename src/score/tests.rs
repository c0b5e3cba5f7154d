use serde_json::{Value, json};

use super::comparison::interval;
use super::grades::Column;
use super::number::final_number;
use super::rouge::rouge_l;
use super::{bleu, json};
use crate::testing::Expected;

#[track_caller]
fn assert_near(got: f64, want: &Value, case: &Value) {
    assert!((got - want.as_f64().unwrap()).abs() <= 1e-9, "got {got}, want {want}: {case}");
}

#[test]
fn bleu_and_rouge_l_agree_with_sacrebleu_and_rouge_score() {
    let expected = Expected::json("scores");
    let mut counts = Vec::new();
    for row in expected["rows"].as_array().unwrap() {
        let answer = row["answer"].as_str().unwrap();
        let references: Vec<String> = serde_json::from_value(row["references"].clone()).unwrap();
        counts.push(bleu::Counts::of(answer, &references));
        assert_near(counts[counts.len() - 1].sentence_score(), &row["bleu"], row);
        let best = references.iter().map(|reference| rouge_l(answer, reference)).fold(0.0, f64::max);
        assert_near(best, &row["rouge_l"], row);
    }
    let column = Column::Bleu(counts);
    let corpora = expected["corpora"].as_array().unwrap();
    assert!(corpora.len() > 10);
    for corpus in corpora {
        let [start, end] = ["start", "end"].map(|key| corpus[key].as_u64().unwrap() as usize);
        assert_near(column.over(start..end), &corpus["bleu"], corpus);
    }
}

#[test]
fn the_final_number_is_read_by_its_value() {
    for (text, same) in [
        ("48/2 = <<48/2=24>>24 clips.\n#### 72", "72"),
        ("She pays $1,250.00.", "1250"),
        ("It is 1{,}250", "1250"),
        ("1,2,3", "3"),
        ("12,3456", "3456"),
        ("a loss of -$5", "-5"),
        ("so x = −3.50", "-3.5"),
        ("8-3", "3"),
        ("COVID-19", "19"),
        ("about .5", "0.50"),
        ("The end.5", "5"),
        ("3/2 cups", "1.5"),
        (r"$\boxed{-\dfrac{3}{2}}$", "-1.5"),
        ("1,500kg", "1500"),
        ("1e3", "1000"),
        ("-0", "0.0"),
        ("007", "7"),
    ] {
        assert!(final_number(text).is_some(), "{text}");
        assert_eq!(final_number(text), final_number(same), "{text}");
    }
    let different =
        ["10", "1", "100", "-1", "0.1", "0.01", "0", "1/3", "9007199254740993", "9007199254740992"];
    assert_eq!(std::collections::BTreeSet::from_iter(different.map(final_number)).len(), different.len());
    assert_eq!(final_number("none at all."), None);
}

#[test]
fn json_is_compared_by_value_and_field_by_field() {
    let reference = json!({ "a": 1, "b": { "c": [true, null], "d": {} } });
    for (answer, share) in [
        (json!({ "b": { "d": {}, "c": [true, null] }, "a": 1.0 }), 1.0),
        (json!({ "a": "1", "b": { "c": [true, null], "d": {} } }), 0.75),
        (json!({ "a": 1, "b": { "c": [true, null], "d": {} }, "e": 0 }), 0.8),
        (json!({ "a": 1, "b": { "c": [null, true], "d": [] } }), 0.25),
        (json!({ "a": 1 }), 0.25),
        (json!([1]), 0.0),
    ] {
        assert_eq!(json::share_of_fields(&answer, &reference), share, "{answer}");
    }
    assert!(!json::are_equal(&json!(9_007_199_254_740_993_u64), &json!(9_007_199_254_740_992_u64)));
    assert!(!json::are_equal(&json!(1.5), &json!("1.5")));
}

#[test]
fn intervals_agree_with_their_formulas() {
    // Of 98 rows, 20 become right and 5 wrong. With half a row more in each cell, the error is √(26 − 2.25) / 100.
    let right_in = |rows: std::ops::Range<usize>| {
        Column::Values((0..98).map(|row| rows.contains(&row).into()).collect())
    };
    let [low, high] = interval([&right_in(0..30), &right_in(5..50)], 98);
    assert!((low - 0.054_483).abs() < 1e-5 && (high - 0.245_517).abs() < 1e-5, "{low} {high}");
    let [low, high] = interval([&right_in(0..0), &right_in(0..0)], 98);
    assert!(low < 0.0 && high > 0.0);

    // The differences are uniform from 0 to 1, and so have a variance of 1/12, however much the rows differ.
    let count = 1200;
    let before = Vec::from_iter((0..count).map(|row| (row * 37 % 101) as f64));
    let after =
        before.iter().enumerate().map(|(row, value)| value + (row as f64 + 0.5) / count as f64).collect();
    let [low, high] = interval([&Column::Values(before), &Column::Values(after)], count);
    let margin = 1.96 / 120.0;
    assert!(
        (low - 0.5 + margin).abs() < 0.15 * margin && (high - 0.5 - margin).abs() < 0.15 * margin,
        "{low} {high}"
    );
}
