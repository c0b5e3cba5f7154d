//! The spellings of APIs and public data sets, each of which must come to the same chat.

use std::path::Path;

use serde_json::{Value, json};

use crate::config::{Layers, Task};
use crate::data::layout::{Chat, Content, RowReader, turn};
use crate::data::source::{Location, Row};
use crate::error::Result;

/// What a row is read as: one content, or a pair's two.
pub(super) fn contents(row: &Value, settings: &[&str]) -> Result<Vec<Content>> {
    let mut layers = Layers::default();
    settings.iter().try_for_each(|setting| layers.set(setting))?;
    let reader = RowReader::new(&layers.resolve()?, false)?;
    let columns = reader.normalize_names(row.as_object().unwrap().clone())?;
    let row = Row { location: Location::on_line(&Path::new("rows").into(), 1), columns };
    let layout = reader.recognize(&row)?;
    if reader.task == Task::Sft {
        return Ok(vec![reader.read(layout, &row.columns)?]);
    }
    Ok(reader.read_pair(layout, &row.columns)?.into())
}

pub(super) fn chats(row: &Value, settings: &[&str]) -> Vec<Chat> {
    let chat = |content| if let Content::Chat(chat) = content { chat } else { panic!("no chat: {row}") };
    contents(row, settings).unwrap_or_else(|error| panic!("{error}\n{row}")).into_iter().map(chat).collect()
}

pub(super) fn messages(row: &Value, settings: &[&str]) -> Value {
    chats(row, settings).remove(0).messages.into()
}

/// Asserts that the row is refused as bad input, in words that have `named`.
pub(super) fn assert_refused(row: &Value, settings: &[&str], named: &str) {
    let Err(error) = contents(row, settings) else { panic!("not refused: {row}") };
    assert!(error.is_bad_input() && error.to_string().contains(named), "{named} is not in: {error}");
}

/// A chat of the question `Q` and these turns.
pub(super) fn asked(turns: Value) -> Value {
    let turns = turns.as_array().cloned().unwrap_or(vec![turns]);
    json!({ "messages": ([vec![turn("user", "Q")], turns].concat()) })
}

fn reasoned() -> Value {
    json!([turn("user", "Q"), { "role": "assistant", "content": "A", "reasoning_content": "R" }])
}

fn schema() -> Value {
    json!({ "type": "object", "properties": { "port": { "type": "string" } } })
}

fn tide() -> Value {
    json!({ "type": "function", "function": { "name": "tide", "parameters": schema() } })
}

fn call(id: &str, port: &str) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": "tide", "arguments": { "port": port } } })
}

const BY_TEMPLATES: [&str; 2] = ["data.user={{ q }}", "data.assistant={{ a }}"];

#[test]
fn reasoning_reads_alike_in_every_spelling() {
    let text = |text: &str| json!({ "type": "text", "text": text });
    let keyed = |key: &str, value: Value| json!({ "role": "assistant", "content": "A", key: value });
    let in_parts = |parts: Value| json!({ "role": "assistant", "content": parts });
    for answer in [
        keyed("thinking", "R".into()),
        keyed("reasoning", "R".into()),
        keyed("Thought", "R".into()),
        keyed("reasoningContent", "R".into()),
        keyed("thinking_blocks", json!([{ "type": "thinking", "thinking": "R", "signature": "x" }])),
        json!({ "role": "assistant", "content": "A", "reasoning": "R", "thinking": "", "reasoning_details":
            [{ "type": "reasoning.text", "text": "R", "format": "unknown", "index": 0 }] }),
        in_parts(json!([{ "type": "reasoning", "value": "R" }, { "type": "text", "value": "A" }])),
        in_parts(json!([{ "type": "thinking", "thinking": "R", "text": null }, text("A")])),
        in_parts(json!([{ "type": "thinking", "thinking": [text("R")], "closed": true }, text("A")])),
        in_parts(
            json!([{ "reasoningContent": { "reasoningText": { "text": "R", "signature": "x" } } }, { "text": "A" }]),
        ),
        json!({ "role": "model", "parts": [{ "text": "R", "thought": true }, { "text": "A", "thoughtSignature": "x" }] }),
        json!([
            { "role": "assistant", "channel": "analysis", "content": [text("R")] },
            { "role": "assistant", "channel": "final", "content": [text("A")] },
        ]),
        json!([
            { "type": "reasoning", "id": "rs_1", "summary": [{ "type": "summary_text", "text": "R" }] },
            { "type": "message", "role": "assistant", "id": "msg_1", "status": "completed",
              "content": [{ "type": "output_text", "text": "A", "annotations": [] }] },
        ]),
    ] {
        let row = asked(answer);
        assert_eq!(messages(&row, &[]), reasoned(), "{row}");
        let in_cell = json!({ "messages": row["messages"].to_string() });
        assert_eq!(messages(&in_cell, &[]), reasoned(), "{in_cell}");
        let without = messages(&row, &["data.ignored_keys=['reasoning_content']"]);
        assert_eq!(without, json!([turn("user", "Q"), turn("assistant", "A")]), "{row}");
    }
}

#[test]
fn a_column_of_reasoning_is_the_answers() {
    let plain = json!([turn("user", "Q"), turn("assistant", "A")]);
    for (row, settings) in [
        (json!({ "question": "Q", "reasoning": "R", "answer": "A" }), &[][..]),
        (json!({ "Question": "Q", "Complex_CoT": "R", "Response": "A" }), &[]),
        (json!({ "messages": plain, "thinking": "R" }), &[]),
        (json!({ "messages": reasoned(), "reasoning": "R" }), &[]),
        (json!({ "q": "Q", "a": "A", "thought": "R" }), &BY_TEMPLATES),
        (json!({ "prompt": "Q", "completion": "A", "reasoning": "R" }), &["data.as_chat=true"]),
        (
            json!({ "question": "Q", "chosen": "A", "rejected": "B", "chosen_reasoning": "R" }),
            &["train.task=dpo"],
        ),
    ] {
        assert_eq!(messages(&row, settings), reasoned(), "{row}");
    }
    assert_eq!(messages(&json!({ "input": "Q", "output": "A", "reasoning": "off" }), &[]), plain);
    let read_by_template = ["data.user={{ q }}", "data.assistant={{ reasoning }}"];
    assert_eq!(messages(&json!({ "q": "Q", "reasoning": "A" }), &read_by_template), plain);

    let mut two_answers = super::chat(&["a", "b", "c", "d"]);
    two_answers["reasoning"] = "R".into();
    assert_refused(&two_answers, &[], "has 2 answers");
    assert_refused(&json!({ "messages": reasoned(), "reasoning": "other" }), &[], "`reasoning` differs");
    assert_refused(
        &json!({ "prompt": "Q", "completion": "A", "reasoning": "R" }),
        &[],
        "no place for `reasoning`",
    );
    let pair = json!({ "question": "Q", "chosen": "A", "rejected": "B", "reasoning": "R" });
    assert_refused(&pair, &["train.task=dpo"], "which side's");
}

#[test]
fn parallel_calls_and_their_results_read_alike_from_every_api() {
    let result = |id: &str, text: &str| json!({ "role": "tool", "content": text, "tool_call_id": id });
    let want = json!([
        turn("system", "S"),
        turn("user", "Q"),
        { "role": "assistant", "content": "So", "tool_calls": [call("a", "Brest"), call("b", "Cork")] },
        result("a", r#"{"m": 4}"#),
        result("b", "3"),
        turn("assistant", "A"),
    ]);
    let [brest, cork] = [json!({ "port": "Brest" }), json!({ "port": "Cork" })];
    let quoted = |id: &str, arguments: &Value| json!({ "index": 0, "id": id, "type": "function", "function": { "name": "tide", "arguments": arguments.to_string() } });
    let openai = json!({ "tools": [tide().to_string()], "messages": [
        turn("system", "S"),
        turn("user", "Q"),
        { "role": "assistant", "content": "So", "refusal": null, "annotations": [],
          "tool_calls": [quoted("a", &brest), quoted("b", &cork)] },
        { "role": "tool", "content": { "m": 4 }, "tool_call_id": "a" },
        { "role": "tool", "content": [{ "type": "text", "text": "3" }], "tool_call_id": "b" },
        turn("assistant", "A"),
    ] });
    let item = |id: &str, arguments: &Value| json!({ "type": "function_call", "id": "fc_1", "call_id": id, "name": "tide", "arguments": arguments.to_string() });
    let responses = json!({
        "instructions": "S",
        "tools": [{ "type": "function", "name": "tide", "parameters": schema() }],
        "input": [
            { "role": "user", "content": [{ "type": "input_text", "text": "Q" }] },
            turn("assistant", "So"),
            item("a", &brest),
            item("b", &cork),
            { "type": "function_call_output", "call_id": "a", "output": r#"{"m": 4}"# },
            { "type": "function_call_output", "call_id": "b", "output": "3" },
        ],
        "output": [{ "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": "A" }] }],
    });
    let anthropic = json!({
        "system": [{ "type": "text", "text": "S", "cache_control": { "type": "ephemeral" } }],
        "tools": [{ "name": "tide", "input_schema": schema(), "cache_control": { "type": "ephemeral" } }],
        "messages": [
            turn("user", "Q"),
            { "role": "assistant", "content": [
                { "type": "text", "text": "So" },
                { "type": "tool_use", "id": "a", "name": "tide", "input": brest },
                { "type": "tool_use", "id": "b", "name": "tide", "input": cork },
            ] },
            { "role": "user", "content": [
                { "type": "tool_result", "tool_use_id": "a", "content": r#"{"m": 4}"#, "is_error": false },
                { "type": "tool_result", "tool_use_id": "b", "content": [{ "type": "text", "text": "3" }] },
            ] },
            turn("assistant", "A"),
        ],
    });
    let bedrock = json!({
        "system": [{ "text": "S" }, { "cachePoint": { "type": "default" } }],
        "toolConfig": { "tools": [{ "toolSpec": { "name": "tide", "inputSchema": { "json": schema() } } }] },
        "messages": [
            { "role": "user", "content": [{ "text": "Q" }] },
            { "role": "assistant", "content": [
                { "text": "So" },
                { "toolUse": { "toolUseId": "a", "name": "tide", "input": brest } },
                { "toolUse": { "toolUseId": "b", "name": "tide", "input": cork } },
            ] },
            { "role": "user", "content": [
                { "toolResult": { "toolUseId": "a", "content": [{ "json": { "m": 4 } }], "status": "success" } },
                { "toolResult": { "toolUseId": "b", "content": [{ "text": "3" }] } },
            ] },
            { "role": "assistant", "content": [{ "text": "A" }] },
        ],
    });
    let gemini = json!({
        "systemInstruction": { "role": "system", "parts": [{ "text": "S" }] },
        "tools": [{ "functionDeclarations": [{ "name": "tide", "parameters": schema() }] }],
        "contents": [
            { "parts": [{ "text": "Q" }] },
            { "role": "model", "parts": [
                { "text": "So" },
                { "functionCall": { "id": "a", "name": "tide", "args": brest }, "thoughtSignature": "x" },
                { "function_call": { "id": "b", "name": "tide", "args": cork } },
            ] },
            { "role": "user", "parts": [
                { "functionResponse": { "id": "a", "name": "tide", "response": { "m": 4 } } },
                { "functionResponse": { "id": "b", "name": "tide", "response": 3 } },
            ] },
            { "role": "model", "parts": [{ "text": "A" }] },
        ],
    });
    for row in [openai, responses, anthropic, bedrock, gemini] {
        // Only Gemini's results name their tool.
        let chat = chats(&row, &["data.ignored_keys=['name']"]).remove(0);
        assert_eq!(json!(chat.messages), want, "{row}");
        assert_eq!(chat.variables["tools"], json!([tide()]), "{row}");
    }
}

#[test]
fn the_calls_of_training_sets_make_one_answer() {
    let function = |port: &str| json!({ "name": "tide", "arguments": { "port": port } });
    let both = json!([function("Brest"), function("Cork")]);
    let calls = ["Brest", "Cork"].map(|port| json!({ "type": "function", "function": function(port) }));
    let want = json!([turn("user", "Q"), { "role": "assistant", "content": "", "tool_calls": calls }]);
    let bare = json!([tide()["function"]]).to_string();
    let harmony = |port: &str| {
        json!({ "role": "assistant", "channel": "commentary", "recipient": "functions.tide",
                "content_type": "json", "content": json!({ "port": port }).to_string() })
    };
    let with_tools = |mut row: Value| {
        row["tools"] = json!([tide()]);
        row
    };
    for row in [
        json!({ "query": "Q", "answers": both.to_string(), "tools": bare }),
        json!({ "conversations": [{ "from": "human", "value": "Q" }, { "from": "function_call", "value": both.to_string() }], "tools": bare }),
        with_tools(asked(json!(
            ["Brest", "Cork"].map(|port| turn("tool_call", &function(port).to_string()))
        ))),
        with_tools(asked(json!([harmony("Brest"), harmony("Cork")]))),
        with_tools(asked(
            json!({ "role": "assistant", "tool_calls": [{ "name": "tide", "parameters": { "port": "Brest" } }],
                                 "function_call": function("Cork") }),
        )),
        json!({ "messages": [{ "role": "user", "content": "Q", "tools": bare }, want[1]] }),
    ] {
        let chat = chats(&row, &[]).remove(0);
        assert_eq!(
            (json!(chat.messages), &chat.variables["tools"]),
            (want.clone(), &json!([tide()])),
            "{row}"
        );
    }
}

#[test]
fn a_call_keeps_the_order_of_its_keys() {
    let given = r#"{"function":{"arguments":{"z":1,"a":null},"name":"f"},"id":"a","type":"function"}"#;
    let calls: Value = serde_json::from_str(given).unwrap();
    let read = messages(&asked(json!({ "role": "assistant", "tool_calls": [calls] })), &[]);
    assert_eq!(read[1]["tool_calls"][0].to_string(), given);
}

#[test]
fn the_nulls_that_arrow_adds_are_dropped_and_a_users_own_are_kept() {
    let calling = |arguments: Value| {
        let call =
            json!({ "id": null, "type": "function", "function": { "name": "tide", "arguments": arguments } });
        json!({ "role": "assistant", "content": null, "tool_calls": [call] })
    };
    let read = |arguments: Value, tool: Value, question: Value| {
        let chat =
            chats(&json!({ "messages": [question, calling(arguments)], "tools": [tool] }), &[]).remove(0);
        (
            chat.messages[1]["tool_calls"][0]["function"]["arguments"].clone(),
            chat.variables["tools"][0].clone(),
        )
    };
    let arguments = json!({ "port": "Brest", "day": null });
    let clean = json!({ "port": "Brest" });
    let mut with_default = tide();
    with_default["function"]["parameters"]["properties"]["port"]["default"] = Value::Null;
    let mut padded = with_default.clone();
    padded["function"]["parameters"]["properties"]["day"] = Value::Null;
    let padded_question = json!({ "role": "user", "content": "Q", "tool_calls": null });

    assert_eq!(read(arguments.clone(), padded.clone(), turn("user", "Q")), (clean.clone(), tide()));
    assert_eq!(read(arguments.clone(), tide(), padded_question.clone()), (clean, tide()));
    assert_eq!(read(arguments.to_string().into(), padded, padded_question), (arguments.clone(), tide()));
    assert_eq!(read(arguments.clone(), with_default.clone(), turn("user", "Q")), (arguments, with_default));
}

#[test]
fn what_cannot_be_trained_is_refused_by_name() {
    let with_part = |part: Value| {
        asked(json!({ "role": "assistant", "content": [part, { "type": "text", "text": "A" }] }))
    };
    for (part, name) in [
        (json!({ "type": "image_url", "image_url": { "url": "x" } }), "image_url"),
        (json!({ "type": "input_audio", "input_audio": { "data": "x" } }), "input_audio"),
        (json!({ "type": "redacted_thinking", "data": "x" }), "redacted_thinking"),
        (json!({ "inlineData": { "data": "x" } }), "inlineData"),
        (json!({ "executableCode": { "code": "x" } }), "executableCode"),
        (json!({ "reasoningContent": { "redactedContent": "x" } }), "redactedContent"),
        (json!({ "type": "reasoning", "summary": [], "encrypted_content": "x" }), "encrypted_content"),
        (json!({ "type": "text", "text": "", "citations": [{ "url": "x" }] }), "citations"),
        (json!({ "type": "text", "text": "", "train": false }), "train"),
    ] {
        let row = with_part(part);
        assert_refused(&row, &[], &format!("add \"{name}\" to `data.ignored_keys`"));
        assert_eq!(messages(&row, &[&format!("data.ignored_keys=['{name}']")])[1], turn("assistant", "A"));
    }
    let calling = |call: Value| asked(json!({ "role": "assistant", "tool_calls": [call] }));
    assert_refused(&calling(json!({ "name": "f", "inputs": { "x": 1 } })), &[], "`inputs`");
    assert_refused(&calling(json!({ "name": "f", "arguments": "{\"x\": " })), &[], "is not valid");
    assert_refused(&asked(turn("narrator", "A")), &[], "narrator");
    assert_refused(&asked(json!({ "role": "user", "content": "A", "thinking": "R" })), &[], "has reasoning");
    assert_refused(&json!({ "question": "Q", "answer": "A", "images": ["1.png"] }), &[], "`images`");
}

#[test]
fn two_spellings_that_differ_are_refused() {
    for (key, value) in
        [("value", "B"), ("refusal", "B"), ("from", "human"), ("thinking", "other"), ("Content", "B")]
    {
        let mut answer = reasoned()[1].clone();
        answer[key] = value.into();
        assert_refused(&asked(answer), &[], &format!("`messages[1].{key}` stand for the same thing"));
    }
    let parts = json!([{ "type": "thinking", "thinking": "R" }]);
    assert_refused(
        &asked(json!({ "role": "assistant", "content": parts, "reasoning": "other" })),
        &[],
        "differ",
    );
}

#[test]
fn an_unknown_key_stays_on_its_message_unless_it_is_ignored() {
    let answer = json!({ "role": "assistant", "content": "A", "name": "Ada", "mood": "calm" });
    let row = asked(answer.clone());
    assert_eq!(messages(&row, &[])[1], answer);
    assert_eq!(messages(&row, &["data.ignored_keys=['mood', 'name']"])[1], turn("assistant", "A"));
    let failed =
        json!({ "role": "user", "content": [{ "type": "tool_result", "content": "x", "is_error": true }] });
    assert_eq!(messages(&asked(failed), &[])[1], json!({ "role": "tool", "content": "x", "is_error": true }));
}

#[test]
fn no_system_message_and_no_tool_of_a_row_is_lost() {
    let turns = json!([turn("system", "S"), turn("user", "Q"), turn("assistant", "A")]);
    assert_eq!(messages(&json!({ "messages": turns, "system": "S" }), &[]), turns);
    let differing = json!({ "messages": turns, "system": "other" });
    assert_refused(&differing, &[], "`system` differs");
    assert_eq!(messages(&differing, &["data.ignored_keys=['system']"]), turns);
    assert_refused(
        &json!({ "input": "Q", "output": "A", "system": "S", "system_prompt": "T" }),
        &[],
        "`system_prompt`",
    );
    assert_refused(&json!({ "prompt": "Q", "completion": "A", "system": "S" }), &[], "no place for `system`");
    let pair = json!({ "prompt": "Q", "chosen": "A", "rejected": "B", "system": "S" });
    assert_refused(&pair, &["train.task=dpo"], "no place for `system`");
    assert_eq!(messages(&pair, &["train.task=dpo", "data.as_chat=true"]), turns);

    let functions = json!([tide()["function"], { "name": "moon" }]);
    let row = json!({ "q": "Q", "a": "A", "system": "S", "tools": [tide()], "functions": functions });
    let chat = chats(&row, &BY_TEMPLATES).remove(0);
    assert_eq!(json!(chat.messages), turns);
    assert_eq!(
        chat.variables["tools"],
        json!([tide(), { "type": "function", "function": { "name": "moon" } }])
    );
}

#[test]
fn openais_pairs_are_read() {
    let row = json!({
        "input": { "messages": [turn("user", "Q")], "tools": [tide()], "parallel_tool_calls": true },
        "preferred_output": [turn("assistant", "A")],
        "non_preferred_output": [{ "role": "assistant", "content": "B", "thinking": "R" }],
    });
    let sides = chats(&row, &["train.task=dpo"]);
    assert_eq!(sides[0].messages, [turn("user", "Q"), turn("assistant", "A")]);
    assert_eq!(
        sides[1].messages[1],
        json!({ "role": "assistant", "content": "B", "reasoning_content": "R" })
    );
    assert_eq!(sides[1].variables["tools"], json!([tide()]));
}

#[test]
fn a_rows_template_arguments_come_before_the_recipes() {
    let recipe = "data.chat_template_kwargs={ enable_thinking = true, Tone = 'dry' }";
    let row = |extras: Value| {
        let mut row =
            json!({ "question": "Q", "answer": "A", "q": "Q", "a": "A", "chosen": "A", "rejected": "B" });
        row.as_object_mut().unwrap().extend(extras.as_object().unwrap().clone());
        row
    };
    for (extras, thinks) in [
        (json!({}), true),
        (json!({ "chat_template_kwargs": { "enable_thinking": null }, "enable_thinking": "" }), true),
        (json!({ "chat_template_kwargs": "{\"enable_thinking\": false}" }), false),
        (json!({ "enable_thinking": "False" }), false),
    ] {
        for settings in [&[][..], &BY_TEMPLATES, &["train.task=dpo"]] {
            for chat in chats(&row(extras.clone()), &[settings, &[recipe]].concat()) {
                assert_eq!(
                    json!(chat.variables),
                    json!({ "tools": null, "enable_thinking": thinks, "Tone": "dry" })
                );
            }
        }
    }
    assert_eq!(
        chats(&row(json!({ "reasoning_effort": "low" })), &[])[0].variables["reasoning_effort"],
        "low"
    );
    assert_refused(&row(json!({ "chat_template_kwargs": { "messages": [] } })), &[], "sets `messages`");
    let both = json!({ "chat_template_kwargs": { "enable_thinking": true }, "enable_thinking": false });
    assert_refused(&row(both), &[], "differ");
}

#[test]
fn llama_factorys_call_may_start_with_its_reasoning() {
    let read = messages(&asked(turn("function_call", "<think>\nR\n</think>\n\n{\"name\": \"f\"}")), &[]);
    let call = json!({ "type": "function", "function": { "name": "f", "arguments": {} } });
    assert_eq!(
        read[1],
        json!({ "role": "assistant", "content": "", "reasoning_content": "R", "tool_calls": [call] })
    );
}

#[test]
fn a_column_that_has_no_place_beside_the_messages_is_refused() {
    let side = |answer: &str| json!([turn("user", "Q"), turn("assistant", answer)]);
    let pair = |prompt: &str| json!({ "prompt": prompt, "chosen": side("A"), "rejected": side("B") });
    assert_eq!(messages(&pair("Human: Q"), &["train.task=dpo"]), side("A"));
    assert_refused(&pair("other"), &["train.task=dpo"], "`prompt` is none of the questions");
    assert_eq!(messages(&pair("other"), &["train.task=dpo", "data.ignored_keys=['prompt']"]), side("A"));
    assert_refused(
        &json!({ "question": [turn("user", "Q")], "context": "C", "answer": "A" }),
        &[],
        "`context`",
    );
    assert_refused(
        &json!({ "question": "Q", "answer": "A", "tool_calls": [call("a", "Brest")] }),
        &[],
        "`tool_calls`",
    );
}
