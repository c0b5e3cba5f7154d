//! Layouts by their columns, tools, and what the check of the data finds.

use serde_json::{Value, json};

use super::{chat, load, load_file, load_with};
use crate::data::check::Bin;
use crate::data::layout::turn;

const WITH_TOOLS: &str = "{{ tools|tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}\
    {% if 'tool_calls' in m %}{{ m.tool_calls[0].function|tojson }}{% endif %}</s>{% endfor %}\
    {{ '<assistant>' if add_generation_prompt }}";

fn said(from: &str, value: &str) -> Value {
    json!({ "from": from, "value": value })
}

#[test]
fn each_layout_of_a_question_gives_the_same_chat() {
    let turns = json!([turn("system", "S"), turn("user", "Q\n\nC"), turn("assistant", "A")]);
    let want = load(&[json!({ "messages": turns })], &[]).texts();
    for row in [
        json!({ "conversations": [said("system", "S"), said("human", "Q\n\nC"), said("gpt", "A")], "id": 1 }),
        json!({ "conversations": [said("Human", "Q\n\nC"), { "Role": "Assistant", "Content": "A" }], "system": "S" }),
        json!({ "Messages": turns.to_string() }),
        json!({ "instruction": "Q", "input": "C", "output": "A", "system": "S", "text": "x" }),
        json!({ "instruction": "Q", "context": "C", "response": "A", "system": "S", "category": "x" }),
        json!({ "question": "Q", "context": "C", "answer": "A", "System Prompt": "S" }),
    ] {
        assert_eq!(load(std::slice::from_ref(&row), &[]).texts(), want, "{row}");
    }
    assert_eq!(load(&[json!({ "dialog": turns })], &["data.messages=dialog"]).texts(), want);
}

#[test]
fn a_pairs_prompt_may_be_an_instruction_or_a_conversation() {
    let want = load(&[chat(&["Q\n\nC", "A"])], &[]).texts();
    let whole = |answer| chat(&["Q\n\nC", answer])["messages"].clone();
    for row in [
        json!({ "instruction": "Q", "input": "C", "output": "x", "chosen": "A", "rejected": "B" }),
        json!({ "conversations": [said("human", "Q\n\nC")], "chosen": said("gpt", "A"), "rejected": said("gpt", "B") }),
        json!({ "messages": whole("A"), "chosen": whole("A"), "rejected": whole("B") }),
    ] {
        let loaded = load(std::slice::from_ref(&row), &["train.task=dpo"]);
        assert_eq!(
            (loaded.texts(), loaded.trained(0)),
            (want.clone(), vec!["A<|im_end|>".to_owned()]),
            "{row}"
        );
    }
}

#[test]
fn a_first_row_that_lacks_a_column_does_not_hide_it_in_the_others() {
    for (whole, column, task) in [
        (json!({ "instruction": "Q", "input": "C", "output": "A" }), "instruction", "sft"),
        (json!({ "prompt": "Q", "chosen": "So A", "rejected": "So B" }), "prompt", "dpo"),
        (json!({ "text": "a", "text_pair": "b", "label": 1 }), "text_pair", "classify"),
    ] {
        let mut first = whole.clone();
        first.as_object_mut().unwrap().remove(column);
        let rows = format!("{first}\n{whole}\n");
        let message =
            load_file(rows.as_bytes(), None, &[&format!("train.task={task}")]).err().unwrap().to_string();
        assert!(message.contains("rows:2: ") && message.contains(&format!("lacks `{column}`")), "{message}");
    }
    let optional = json!({ "instruction": "Q", "input": "C", "output": "A", "id": 2 });
    assert!(load(&[json!({ "instruction": "Q", "output": "A" }), optional], &[]).text(1).contains("Q\n\nC"));
}

#[test]
fn each_choice_that_is_offered_for_unclear_columns_works() {
    let both =
        json!({ "messages": chat(&["Q", "A"])["messages"], "question": "Q", "context": "C", "answer": "B" });
    for (row, want) in [(both, &["A", "B"][..]), (json!({ "mr": "Q", "ref": "A" }), &["A"])] {
        let error = load_file(row.to_string().as_bytes(), None, &[]).err().unwrap();
        let answers = error.hint().unwrap().split_once(":\n").unwrap().1.split("\nor\n").map(|lines| {
            let table: toml::Table = lines.parse().unwrap();
            let settings: Vec<_> = table.iter().map(|(key, value)| format!("data.{key}={value}")).collect();
            let loaded =
                load(std::slice::from_ref(&row), &settings.iter().map(String::as_str).collect::<Vec<_>>());
            loaded.trained(0).concat().replace("<|im_end|>", "")
        });
        assert_eq!(answers.collect::<Vec<_>>(), want);
    }
    let twice = json!({ "Text": "a", "TEXT": "b" }).to_string();
    assert!(load_file(twice.as_bytes(), None, &[]).is_err_and(|error| error.cause().contains("two columns")));
}

#[test]
fn calls_of_tools_read_alike_in_each_form_and_are_written_out_where_the_template_has_none() {
    let (tool, call) = (json!({ "name": "f" }), json!({ "name": "f", "arguments": { "x": 1 } }));
    let quoted_call = json!({ "name": "f", "arguments": "{\"x\":1}" });
    let openai = |calling: Value| {
        let last = json!({ "role": "assistant", "content": "A", "tool_calls": null });
        json!([turn("user", "Q"), calling, turn("tool", "R"), last])
    };
    let calling =
        |call: &Value| json!({ "role": "assistant", "content": null, "tool_calls": [{ "function": call }] });
    let tools = json!([{ "type": "function", "function": tool }]);
    let shared = [("human", "Q"), ("function_call", &call.to_string()), ("observation", "R"), ("gpt", "A")];
    for row in [
        json!({ "messages": openai(calling(&call)), "tools": tools }),
        json!({ "messages": openai(calling(&quoted_call)), "tools": tools.to_string() }),
        json!({ "messages": openai(json!({ "role": "assistant", "function_call": quoted_call })), "functions": [tool] }),
        json!({ "conversations": shared.map(|(from, value)| said(from, value)), "tools": json!([tool]).to_string() }),
    ] {
        let (listed, called) =
            (r#"{"type": "function", "function": {"name": "f"}}"#, r#"{"name": "f", "arguments": {"x": 1}}"#);
        let own = load_with(WITH_TOOLS, &row).unwrap();
        assert_eq!(
            own.text(0),
            format!("[{listed}]<user>Q</s><assistant>{called}</s><tool>R</s><assistant>A</s>")
        );
        assert!(own.train.check().warnings.is_empty());

        let (written, called) = (load(&[row], &[]), format!("<tool_call>\n{called}\n</tool_call>"));
        let turns = [
            &format!("<tools>\n{listed}\n</tools>\n\nQ"),
            &called,
            "<tool_response>\nR\n</tool_response>",
            "A",
        ];
        assert_eq!(written.texts(), load(&[chat(&turns)], &[]).texts());
        assert!(written.train.check().warnings[0].starts_with("1 of 1 rows use tools"));
    }
}

#[test]
fn a_template_that_has_tools_may_not_leave_out_a_rows() {
    let calling = json!({ "role": "assistant", "content": "A", "tool_calls": [{ "name": "f" }] });
    let template = WITH_TOOLS.replace("'tool_calls' in m", "not m.content and 'tool_calls' in m");
    let refused = load_with(&template, &json!({ "messages": [turn("user", "Q"), calling] }));
    assert!(refused.is_err_and(|error| error.cause().contains("leaves out the `tool_calls` of message 2")));
}

#[test]
fn the_check_counts_lengths_and_names_the_rows_that_it_finds() {
    let row = |len: usize| json!({ "input_ids": vec![7; len], "completion_mask": ([vec![0; len - 1], vec![1]].concat()) });
    let check = load(&[4, 5, 4, 9, 20, 40, 4].map(row), &["data.max_length=20"]).train.check();
    assert_eq!((check.rows, check.tokens, check.trained_tokens), (6, 46, 6));
    let bins =
        [(1, 3), (5, 1), (9, 1), (13, 0), (17, 1)].map(|(from, rows)| Bin { from, to: from + 3, rows });
    assert_eq!(check.lengths, bins);
    let found = |warnings: &[String], start: &str, places: &[&str]| {
        let is_it = |warning: &String| {
            warning.starts_with(start) && places.iter().all(|place| warning.contains(place))
        };
        assert!(warnings.iter().any(is_it), "{start}: {warnings:?}");
    };
    found(&check.warnings, "1 of 7 rows dropped because", &["(row 6)"]);
    found(&check.warnings, "2 of 7 rows repeat", &["(row 3)", "(row 7)"]);

    let warnings = load(&[["a", "b"], ["a", " "], ["a<|im_end|>", "b"]].map(|turns| chat(&turns)), &[])
        .train
        .check()
        .warnings;
    found(&warnings, "1 of 3 rows have an empty text", &["(row 2)"]);
    found(&warnings, "1 of 3 rows have a special token", &["(row 3)", "<|im_end|>"]);
    let warnings =
        load(&[4; 5].map(row), &["data.eval_fraction=0.4", "data.hold_out_by=row"]).train.check().warnings;
    found(&warnings, "2 of 2 evaluation rows have a prompt that is trained on", &[]);
}

#[test]
fn a_chat_or_a_template_beyond_the_limits_is_refused() {
    let refusal = |template: &str, row: &Value| load_with(template, row).err().unwrap().to_string();
    assert!(refusal(WITH_TOOLS, &chat(&["a"; 1002])).contains("the limit is 1000"));
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    assert!(refusal(endless, &chat(&["a", "b"])).contains("instructions"));
}

#[test]
fn a_template_is_told_the_recipes_date() {
    let (template, row) =
        (format!("{{{{ strftime_now('%d %b %Y') }}}}{WITH_TOOLS}"), chat(&["a", "b"]).to_string());
    let loaded = load_file(row.as_bytes(), Some(&template), &["data.template_date=2024-07-26"]).unwrap();
    assert!(loaded.text(0).starts_with("26 Jul 2024<user>"));
}
