//! Which rows are held out together.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Loaded, chat, load, load_file};
use crate::data::Dataset;

const FIFTH: &str = "data.eval_fraction=0.2";

/// Each row's place in the file, from 0.
fn numbers(set: &Dataset) -> BTreeSet<usize> {
    set.examples.iter().map(|row| row.location.position.item as usize - 1).collect()
}

#[test]
fn rows_with_one_prompt_stay_on_one_side() {
    let pair = |asked: &str, said: &str| json!({ "prompt": asked, "chosen": said, "rejected": "no" });
    type MakeRow<'a> = &'a dyn Fn(&str, &str) -> Value;
    let layouts: [(MakeRow, &str); 7] = [
        (&|asked, said| json!({ "question": asked, "answer": said }), "train.task=sft"),
        // The prompt's last token depends on the answer.
        (&|asked, said| json!({ "prompt": format!("{asked} th"), "completion": said }), "train.task=sft"),
        (&|asked, said| chat(&[asked, said, said, "Yes"]), "train.task=sft"),
        (&|asked, said| chat(&["Hello", "Hi", asked, said]), "train.task=sft"),
        (&|asked, _| json!({ "text": asked.repeat(9) }), "data.max_length=16"),
        (&pair, "train.task=dpo"),
        (&|asked, said| json!({ "text": asked, "label": said }), "train.task=classify"),
    ];
    for (row, setting) in layouts {
        let answers = ["e tea", "!", "at", "?"];
        let rows: Vec<Value> =
            (0..80).map(|at| row(&format!("Is {} odd", at % 20), answers[at / 20])).collect();
        let Loaded { train, eval, .. } = load(&rows, &[FIFTH, setting]);
        let prompts = |set| numbers(set).iter().map(|at| at % 20).collect::<BTreeSet<_>>();
        assert!(prompts(&train).is_disjoint(&prompts(&eval)), "{}", rows[0]);
        assert_eq!((numbers(&train).len(), numbers(&eval).len()), (64, 16), "{}", rows[0]);

        let Loaded { train, eval, .. } = load(&rows, &[FIFTH, setting, "data.hold_out_by=row"]);
        assert!(numbers(&train).is_disjoint(&numbers(&eval)));
        assert!(!prompts(&train).is_disjoint(&prompts(&eval)));
    }
}

#[test]
fn where_no_prompt_repeats_the_rows_are_those_of_a_split_by_row() {
    let rows: Vec<Value> = (0..53).map(|at| chat(&[&at.to_string(), "Yes"])).collect();
    let [by_prompt, by_row] =
        ["prompt", "row"].map(|by| numbers(&load(&rows, &[FIFTH, &format!("data.hold_out_by={by}")]).eval));
    assert_eq!((by_prompt.len(), by_prompt), (11, by_row));
}

#[test]
fn large_groups_come_as_near_the_fraction_as_they_can() {
    let rows = |sizes: &[usize]| -> Vec<Value> {
        let group = |(prompt, size): (usize, &usize)| {
            (0..*size).map(move |at| chat(&[&prompt.to_string(), &at.to_string()]))
        };
        sizes.iter().enumerate().flat_map(group).collect()
    };
    for (sizes, held_out) in
        [(&[40, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1][..], 10), (&[30, 25], 25), (&[9, 9, 9, 9, 9, 9], 9)]
    {
        assert_eq!(load(&rows(sizes), &[FIFTH]).eval.examples.len(), held_out, "{sizes:?}");
    }
    let refusal = load_file(json!(rows(&[20])).to_string().as_bytes(), None, &[FIFTH]).err().unwrap();
    assert!(refusal.cause().contains("all 20 rows have the same prompt"), "{refusal}");
}
