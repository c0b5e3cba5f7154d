use std::path::Path;

use serde_json::{Map, Value, json};

use super::format::written_for;
use super::*;
use crate::config::Data;
use crate::data::Tokenizer;
use crate::hub::ModelFiles;
use crate::testing::fixture;

fn tokenizer_at(template: &Path) -> Tokenizer {
    let model = ModelFiles::locate(&fixture("llama").to_string_lossy(), "main").unwrap();
    Tokenizer::load(&model, &Data { chat_template: Some(template.to_owned()), ..Data::default() }).unwrap()
}

/// `answer` is the Jinja that writes the assistant's message `m` before its content, and `calls` that after it.
fn tokenizer_with(answer: &str, calls: &str) -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("chat.jinja");
    let source = "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}:\
        {% if m.role == 'assistant' %}ANSWER{% endif %}{{ m.content }}{% if m.tool_calls %}CALLS{% endif %}<|im_end|>\
        {% endfor %}{{ '<|im_start|>assistant:' if add_generation_prompt }}";
    std::fs::write(&path, source.replace("ANSWER", answer).replace("CALLS", calls)).unwrap();
    tokenizer_at(&path)
}

/// It also checks that what is streamed of each start is never taken back.
fn parsed(format: &AnswerFormat, answer: &str, tools: &[Value]) -> Parts {
    let parts = format.parse(answer, tools);
    for (end, _) in answer.char_indices() {
        let [reasoning, content] = format.settled(&answer[..end]);
        assert!(parts.reasoning.starts_with(reasoning), "{reasoning:?} of {answer:?}");
        assert!(parts.content.starts_with(content), "{content:?} of {answer:?}");
    }
    parts
}

#[test]
fn an_answer_loses_the_templates_markup_and_keeps_its_reasoning_apart() {
    let channels = "{% if m.reasoning_content %}[analysis]{{ m.reasoning_content }}[end]{% endif %}[final]";
    let tags = "<think>\n{{ m.reasoning_content }}\n</think>\n\n";
    for (template, answer, want) in [
        (channels, "[analysis]6 x 7[end][final]42", ["6 x 7", "42"]),
        (channels, "[final]42", ["", "42"]),
        (channels, "[analysis]cut sho", ["cut sho", ""]),
        (tags, "<think>\n6 < 7\n</think>\n\n42 ", ["6 < 7", "42 "]),
        (tags, "<think>\n\n</think>\n\n42", ["", "42"]),
        (tags, "<thin ice", ["", "<thin ice"]),
        ("", " <think>a</think> 42", ["", " <think>a</think> 42"]),
    ] {
        let format = AnswerFormat::of(&tokenizer_with(template, ""), &Map::new());
        let Parts { reasoning, content, calls } = parsed(&format, answer, &[]);
        assert_eq!([reasoning, content], want);
        assert_eq!(calls, []);
    }
    let format = AnswerFormat::of(&tokenizer_with(tags, ""), &Map::new());
    assert_eq!(format.settled("<think>\nsix times </th"), ["six times", ""]);
    assert_eq!(format.settled("<think>a</think>It is 4"), ["a", "It is 4"]);
}

fn tools() -> Vec<Value> {
    let properties = json!({
        "city": { "type": "string", "description": "d" },
        "code": { "type": "string", "description": "d" },
        "days": { "type": "integer", "description": "d" },
        "exact": { "type": "boolean", "description": "d" },
        "more": { "type": "object", "description": "d", "properties": {} },
    });
    let function = |name, properties| json!({ "name": name, "description": "d", "parameters": { "type": "object", "properties": properties } });
    [function("get_weather", properties), function("now", json!({}))]
        .map(|function| json!({ "type": "function", "function": function }))
        .into()
}

fn variables() -> Map<String, Value> {
    Map::from_iter([("tools".to_owned(), tools().into())])
}

fn calls() -> Vec<Call> {
    let more = json!({ "list": ["a, b", 2], "unit": "C" });
    let arguments =
        json!({ "city": " Oslo, (Norway)", "code": "150", "days": -3, "exact": true, "more": more });
    let weather = Call { name: "get_weather".to_owned(), arguments };
    vec![weather.clone(), Call { name: "now".to_owned(), arguments: json!({}) }, weather]
}

/// What is read from the text that training would teach for `calls`, unless the template refuses them.
fn round_trip(tokenizer: &Tokenizer, calls: &[Call]) -> Option<Parts> {
    let given = calls.iter().map(
        |call| json!({ "type": "function", "function": { "name": call.name, "arguments": call.arguments } }),
    );
    let message = json!({ "role": "assistant", "content": "", "tool_calls": Vec::from_iter(given) });
    let text = written_for(tokenizer, &variables(), message)?;
    Some(parsed(&AnswerFormat::of(tokenizer, &variables()), &text, &tools()))
}

#[test]
fn calls_are_read_back_in_each_way_that_templates_write_them() {
    let each =
        |call: &str| format!("{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}");
    let pairs = |pair: &str| format!("{{% for k, v in f.arguments.items() %}}{pair}{{% endfor %}}");
    let bare = "{% macro w(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ w(v[k]) }}\
        {{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[{% for i in v %}{{ w(i) }}{{ ',' if not loop.last }}{% endfor %}]\
        {% else %}{{ v | tojson }}{% endif %}{% endmacro %}";
    let templates = [
        // This one has no tools, which are then written as text.
        String::new(),
        each("<call>\n{{ f | tojson }}\n</call>\n"),
        each("{{ {'parameters': f.arguments, 'tool': f.name} | tojson }}"),
        format!("[CALLS][{}]", each("{{ f | tojson }}{{ ', ' if not loop.last }}")),
        each("[CALL]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        each(&format!(
            "<function={{{{ f.name }}}}>\n{}</function>",
            pairs("<parameter={{ k }}>\n{{ v | tojson if v is mapping else v }}\n</parameter>\n")
        )),
        format!(
            "<calls>[{}]</calls>",
            each(&format!(
                "{{{{ f.name }}}}({}){{{{ ', ' if not loop.last }}}}",
                pairs("{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}")
            ))
        ),
        bare.to_owned() + &each("<call>call:{{ f.name }}{{ w(f.arguments) }}</call>"),
    ];
    for template in &templates {
        let tokenizer = tokenizer_with("", template);
        for calls in [&calls()[..1], &calls()[1..2], &calls()] {
            let want = Parts { calls: calls.to_vec(), ..Parts::default() };
            assert_eq!(round_trip(&tokenizer, calls), Some(want), "{template}");
        }
    }
}

#[test]
fn text_around_calls_is_content_and_so_is_a_broken_call() {
    let tokenizer = tokenizer_with("<think>{{ m.reasoning_content }}</think>", "");
    let format = AnswerFormat::of(&tokenizer, &variables());
    let call = r#"<tool_call>{"arguments":{},"name":"now"}</tool_call>"#;
    let want = Parts {
        reasoning: "Hm.".to_owned(),
        content: "One moment.".to_owned(),
        calls: calls()[1..2].to_vec(),
    };
    assert_eq!(parsed(&format, &format!("<think>Hm.</think>One moment.\n{call}\n"), &tools()), want);
    for broken in [&call[..20], "<tool_call>{\"name\": 3}</tool_call>", "a <tool b"] {
        assert_eq!(
            parsed(&format, broken, &tools()),
            Parts { content: broken.to_owned(), ..Parts::default() }
        );
    }
    assert_eq!(AnswerFormat::of(&tokenizer, &Map::new()).parse(call, &[]).content, call);
}

/// `.ci/run` names the templates that TRL ships.
#[test]
#[ignore = "needs PEFT_TEST_TEMPLATES, a list of files like PATH"]
fn calls_are_read_back_under_real_templates() {
    let mut failed = Vec::new();
    for path in std::env::split_paths(&std::env::var_os("PEFT_TEST_TEMPLATES").unwrap()) {
        let tokenizer = tokenizer_at(&path);
        for (calls, may_be_refused) in [(&calls()[..1], false), (&calls()[1..2], false), (&calls()[..], true)]
        {
            let got = round_trip(&tokenizer, calls);
            if got != Some(Parts { calls: calls.to_vec(), ..Parts::default() })
                && !(may_be_refused && got.is_none())
            {
                failed.push(format!("{}: {got:?}", path.display()));
            }
        }
    }
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}
