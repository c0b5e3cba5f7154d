//! Files as people, Windows and spreadsheets save them.

use serde_json::{Value, json};

use crate::workspace::{Workspace, log_of};

/// The tokens of each row that `preview --json` printed.
pub fn token_ids(printed: &str) -> Vec<Value> {
    let rows = printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let ids: Vec<_> = rows.map(|row| row["input_ids"].clone()).collect();
    assert!(!ids.is_empty() && ids.iter().all(Value::is_array), "{printed}");
    ids
}

#[track_caller]
fn assert_rows(workspace: &Workspace, settings: &str, want: Value) {
    workspace.write("want.json", want.to_string());
    let preview = |settings| {
        token_ids(&workspace.run(&format!("preview --adapter lora.toml --json --rows 9 {settings}")))
    };
    assert_eq!(preview(settings), preview("data.train=want.json"));
}

#[test]
fn a_code_page_is_refused_until_it_is_named() {
    let workspace = Workspace::new();
    workspace.write("a.csv", b"question,answer\nCo?,\xd8eka te\xe8e.\n");
    let message = workspace.refuses("train --adapter lora.toml data.train=a.csv");
    assert!(
        message.contains("a.csv:2: this is not UTF-8") && message.contains("`data.encoding`"),
        "{message}"
    );
    let want = json!([{ "question": "Co?", "answer": "Řeka teče." }]);
    assert_rows(&workspace, "data.train=a.csv data.encoding=windows-1250", want);
}

#[test]
fn a_recipe_or_a_template_that_is_not_utf_8_is_refused_with_its_line() {
    let workspace = Workspace::new();
    workspace.write("more.toml", b"[data]\r\nsystem = \"Caf\xe9\"\r\n");
    workspace.write("wide.toml", "[data]".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    workspace.write("chat.jinja", b"{{ messages }}\n\n\xe9");
    for (more, want) in [
        ("--config more.toml", "more.toml:2: this is not UTF-8 text"),
        ("--config wide.toml", "wide.toml:1: this line has a NUL byte, as UTF-16"),
        ("data.chat_template=chat.jinja", "chat.jinja:3: this is not UTF-8 text"),
    ] {
        let message = workspace.refuses(&format!("train --adapter lora.toml {more}"));
        assert!(message.contains(want) && message.contains("save the file as UTF-8"), "{message}");
    }
}

#[test]
fn a_comma_in_the_last_cell_is_a_broken_row_though_the_header_ends_with_one() {
    let workspace = Workspace::new();
    workspace.write("a.csv", "question,answer,\nHow much?,It costs 1,000 dollars\nTea?,Yes.,\n");
    let message = workspace.refuses("train --adapter lora.toml data.train=a.csv");
    assert!(
        message.contains("a.csv:2: this row has 3 cells, but the columns are `question`, `answer`\n"),
        "{message}"
    );
    let want = json!([{ "question": "Tea?", "answer": "Yes." }]);
    assert_rows(&workspace, "data.train=a.csv data.skip_bad_rows=true", want);
}

#[test]
fn a_title_with_a_comma_is_no_header() {
    let workspace = Workspace::new();
    workspace.write("a.csv", "Our rows, in May\n\nprompt,completion\nRoom?,007\n");
    assert_rows(&workspace, "data.train=a.csv", json!([{ "prompt": "Room?", "completion": "007" }]));
}

#[test]
fn a_folders_test_set_is_not_trained_and_the_log_says_so_once() {
    let workspace = Workspace::new();
    workspace.write("set/train.jsonl", r#"{"text": "hot tea"}"#);
    workspace.write("set/test.jsonl", r#"{"text": "a latte"}"#);
    assert_rows(&workspace, "data.train=set", json!([{ "text": "hot tea" }]));
    let log = log_of(&mut workspace.command("train --adapter lora.toml data.train=set data.eval=set"));
    for (key, name) in [("data.train", "test.jsonl"), ("data.eval", "train.jsonl")] {
        let said = format!("`{key}` leaves out the files of other splits in set: {name}");
        assert_eq!(log.matches(&said).count(), 1, "{log}");
    }
}
