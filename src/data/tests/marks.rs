//! Marks that keep a turn or a row from being trained.

use serde_json::{Value, json};

use super::load;
use super::spellings::{asked, assert_refused, chats, contents, messages};
use crate::data::layout::turn;

fn marked(role: &str, key: &str, value: &Value) -> Value {
    json!({ "role": role, "content": "WRONG", key: value })
}

#[test]
fn a_turn_with_any_mark_against_it_is_not_trained() {
    for (key, against, in_favour) in [
        ("weight", json!(0.0), json!(1)),
        ("weight", json!("0"), json!("1.0")),
        ("loss", json!(false), json!(true)),
        ("loss", json!("False"), json!("")),
        ("loss_mask", json!(0), json!(1)),
        ("loss_scale", json!(0), json!(null)),
        ("train", json!(false), json!(true)),
        ("Training", json!("no"), json!("yes")),
        ("masked", json!(true), json!(false)),
    ] {
        let row = |value| {
            asked(json!([marked("assistant", key, value), turn("user", "Again"), turn("assistant", "A")]))
        };
        assert_eq!(messages(&row(&against), &[])[1], marked("assistant", "weight", &json!(0)), "{key}");
        assert_eq!(messages(&row(&in_favour), &[])[1], turn("assistant", "WRONG"), "{key}");
        assert_eq!(load(&[row(&against)], &[]).trained(0), ["A<|im_end|>"], "{key}");
    }
}

#[test]
fn a_mark_holds_for_all_pieces_of_its_turn_and_in_pairs() {
    let muted = marked("assistant", "loss", &json!(false));
    let call = turn("tool_call", r#"{"name": "f"}"#);
    let read = messages(&asked(json!([muted, call])), &[]);
    assert_eq!((read.as_array().unwrap().len(), &read[1]["weight"]), (2, &json!(0)));

    let pair = json!({ "prompt": "Q", "chosen": [muted, turn("user", "Again"), turn("assistant", "A")],
                       "rejected": [turn("assistant", "B")] });
    assert_eq!(chats(&pair, &["train.task=dpo"])[0].messages[1]["weight"], 0);
}

#[test]
fn a_mark_that_cannot_be_honoured_is_refused() {
    let spans = json!([{ "begin_offset": 0, "end_offset": 2, "train": false }]);
    for (role, key, value) in [
        ("assistant", "weight", json!(0.5)),
        ("assistant", "loss_scale", json!("2")),
        ("assistant", "loss_mask", json!([0, 1])),
        ("assistant", "train_detail", spans),
        ("user", "train", json!(true)),
        ("tool", "masked", json!(false)),
    ] {
        assert_refused(&asked(marked(role, key, &value)), &[], &format!("`messages[1].{key}`"));
    }
    let question = asked(marked("user", "train", &json!(true)));
    assert_eq!(messages(&question, &["data.train_on=all"])[1], turn("user", "WRONG"));
    assert_refused(
        &asked(json!({ "role": "assistant", "content": "A", "weight": 1, "loss": false })),
        &[],
        "differ",
    );
}

#[test]
fn a_mark_against_a_row_is_refused_by_its_column() {
    let rows = [
        (asked(turn("assistant", "A")), &[][..]),
        (json!({ "instruction": "Q", "output": "A" }), &[]),
        (json!({ "prompt": "Q", "completion": "A" }), &[]),
        (json!({ "q": "Q", "a": "A" }), &["data.user={{ q }}", "data.assistant={{ a }}"]),
        (json!({ "prompt": "Q", "chosen": "A", "rejected": "B" }), &["train.task=dpo"]),
    ];
    for (column, against, in_favour) in [
        ("label", json!(false), json!(true)),
        ("label", json!("0"), json!("algebra")),
        ("kto_tag", json!("False"), json!("True")),
        ("is_correct", json!(0), json!(1)),
        ("weight", json!("0.5"), json!("1.0")),
        ("train", json!(false), json!(null)),
        ("loss_mask", json!("[1, 0]"), json!([1, 1])),
        ("masked", json!(true), json!(false)),
    ] {
        for (mut row, settings) in rows.clone() {
            row[column] = against.clone();
            assert_refused(&row, settings, &format!("`{column}` is "));
            let ignored = format!("data.ignored_keys=['{column}']");
            assert!(contents(&row, &[settings, &[&ignored]].concat()).is_ok(), "{row}");
            row[column] = in_favour.clone();
            assert!(contents(&row, settings).is_ok(), "{row}");
        }
    }
    assert_refused(&json!({ "input_ids": [1, 2], "loss_mask": [0, 1] }), &[], "`loss_mask`");
}

#[test]
fn a_label_that_is_a_class_keeps_training() {
    let row = json!({ "text": "Dull film", "label": 0 });
    assert_eq!(load(std::slice::from_ref(&row), &[]).trained(0), ["<s>Dull film</s>"]);
    let read = messages(&row, &["data.user={{ text }}", "data.assistant={{ ['bad', 'good'][label] }}"]);
    assert_eq!(read[1], turn("assistant", "bad"));
}
