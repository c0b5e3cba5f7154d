//! What becomes of a chat under templates that have the habits of well-known ones.

use serde_json::{Value, json};

use super::{Loaded, chat, load, load_file, load_with};
use crate::data::layout::turn;

/// It shows reasoning only after the last question, as Qwen3's does.
const HIDES_REASONING: &str = "{% for m in messages %}<{{ m.role }}>\
    {% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}\
    {{ m.content }}</s>{% endfor %}\
    {% if add_generation_prompt %}<assistant>{{ '<think></think>' if enable_thinking is false }}{% endif %}";
/// It strips reasoning from every answer, and opens it in the generation prompt, as DeepSeek-R1's does.
const OPENS_REASONING: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}\
    {{ '</s>' if m.role == 'assistant' }}{% endfor %}{{ '<assistant><think>\n' if add_generation_prompt }}";
/// It writes the system message only into a final question, and checks roles and ids, as Mistral-Nemo's does.
const MOVES_SYSTEM: &str = "{% for m in messages if m.role != 'system' and not m.tool_calls and m.role != 'tool' %}\
    {{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}\
    {{ tools[0].function.name if tools }}{% for m in messages %}{% if m.role == 'user' %}\
    [{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}]\
    {% elif m.tool_calls %}{% for call in m.tool_calls %}{{ raise_exception('id') if call.id | length != 9 }}\
    {{ call.id }}:{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}</s>\
    {% elif m.role == 'tool' %}({{ m.tool_call_id }}:{{ m.content }})\
    {% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}";
const PLAIN: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}\
    {{ '<assistant>' if add_generation_prompt }}";

fn load_as(template: &str, row: &Value, settings: &[&str]) -> Loaded {
    load_file(row.to_string().as_bytes(), Some(template), settings).unwrap()
}

fn sequences(template: &str, row: &Value, settings: &[&str]) -> Vec<String> {
    let loaded = load_as(template, row, settings);
    loaded.marked(&loaded.train.examples.get(0))
}

fn refusal(template: &str, row: &Value) -> String {
    let error = load_with(template, row).err().unwrap();
    format!("{}; {}", error.cause(), error.hint().unwrap())
}

/// Each of the chat's answers gets the reasoning "why".
fn reasoned(turns: &[&str]) -> Value {
    let mut row = chat(turns);
    for answer in row["messages"].as_array_mut().unwrap().iter_mut().skip(1).step_by(2) {
        answer["reasoning_content"] = "why".into();
    }
    row
}

#[test]
fn reasoning_that_a_template_strips_is_trained_after_the_tag_that_its_prompt_opens() {
    let want = ["<user>Q<assistant><think>\n⟦why\n</think>\n\nA</s>⟧"];
    for row in [
        chat(&["Q", "<think>\nwhy\n</think>\n\nA"]),
        chat(&["Q", "why\n</think>\n\nA"]),
        reasoned(&["Q", "A"]),
    ] {
        assert_eq!(sequences(OPENS_REASONING, &row, &[]), want);
    }
    let closed = ["<user>Q<assistant><think>\n⟦\n</think>\n\n<b></s>⟧"];
    assert_eq!(sequences(OPENS_REASONING, &chat(&["Q", "<b>"]), &[]), closed);
}

#[test]
fn a_system_message_that_only_a_prompt_shows_is_trained_on() {
    let row = json!({ "messages": [turn("system", "S"), turn("user", "Q"), turn("assistant", "A")] });
    assert_eq!(sequences(MOVES_SYSTEM, &row, &[]), ["[S Q]⟦A</s>⟧"]);
    let two_rounds = sequences(MOVES_SYSTEM, &chat(&["Q", "A", "R", "B"]), &["data.system=S"]);
    assert_eq!(two_rounds, ["[S Q]⟦A</s>⟧", "[Q]A</s>[S R]⟦B</s>⟧"]);
}

#[test]
fn each_answer_is_trained_with_its_own_reasoning_and_their_start_counts_once() {
    let loaded = load_as(HIDES_REASONING, &reasoned(&["Q", "A", "R", "B"]), &[]);
    let example = loaded.train.examples.get(0);
    let first = "<user>Q</s><assistant>⟦<think>why</think>A</s>⟧";
    let second = "<user>Q</s><assistant>A</s><user>R</s><assistant>⟦<think>why</think>B</s>⟧";
    assert_eq!(loaded.marked(&example), [first, second]);
    assert_eq!(loaded.train.examples.len(), 1);
    let prompt = loaded.train.sample.unwrap().prompt;
    assert!(prompt.len() - example.branches[0].shared <= 1);
}

#[test]
fn reasoning_goes_where_the_template_reads_it_or_is_refused() {
    let row = reasoned(&["Q", "A"]);
    let by_key =
        PLAIN.replace("{{ m.content }}", "{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content }}");
    let by_part = PLAIN.replace(
        "{{ m.content }}",
        "{{ m.content if m.content is string else '(' + m.content[0].thinking + ')' + m.content[1].text }}",
    );
    for template in [by_key, by_part] {
        for row in [&row, &chat(&["Q", "<think>\nwhy\n</think>\n\nA"])] {
            assert_eq!(sequences(&template, row, &[]), ["<user>Q</s><assistant>⟦(why)A</s>⟧"]);
        }
    }
    let prints_parts = PLAIN.replace(
        "{{ m.content }}",
        "{{ m.content if m.content is string else m.content[0] | tojson ~ m.content[1].text }}",
    );
    for template in [PLAIN, &prints_parts] {
        assert!(refusal(template, &row).contains("leaves out the reasoning of message 2"));
    }
    let needs_switch = PLAIN.replace("{{ m.content }}", "{{ m.thinking if enable_thinking }}{{ m.content }}");
    assert!(refusal(&needs_switch, &row).contains("set `enable_thinking = true`"));
    let typed = chat(&["Q", "<think>why</think>A"]);
    assert_eq!(sequences(PLAIN, &typed, &[]), ["<user>Q</s><assistant>⟦<think>why</think>A</s>⟧"]);
}

#[test]
fn template_arguments_shape_the_prompt_and_are_recorded() {
    let off = json!({ "enable_thinking": false });
    let mut row = chat(&["Q", "A"]);
    row["chat_template_kwargs"] = off.clone();
    assert_eq!(sequences(HIDES_REASONING, &row, &[]), ["<user>Q</s><assistant><think></think>⟦A</s>⟧"]);
    assert_eq!(json!(load_as(HIDES_REASONING, &row, &[]).train.prompting.chat_template_kwargs), off);
    assert!(load_as(PLAIN, &row, &[]).train.prompting.chat_template_kwargs.is_empty());

    row["messages"][1]["reasoning_content"] = "why".into();
    assert!(refusal(HIDES_REASONING, &row).contains("its prompt turns reasoning off"));
    row["chat_template_kwargs"] = json!({ "enable_thinkin": true });
    assert!(refusal(HIDES_REASONING, &row).contains("does not read the argument `enable_thinkin`"));
    let misspelt = ["data.chat_template_kwargs={ enable_thinkin = false }"];
    let refused = load_file(chat(&["Q", "A"]).to_string().as_bytes(), Some(HIDES_REASONING), &misspelt);
    let cause = refused.err().unwrap().to_string();
    assert!(cause.contains("`enable_thinkin`, which the chat template does not read"), "{cause}");
}

#[test]
fn calls_get_the_ids_that_a_template_asks_for_and_results_follow_them() {
    let call =
        |name: &str, id: Value| json!({ "id": id, "function": { "name": name, "arguments": { "x": 1 } } });
    let result = |text: &str, id: Value| json!({ "role": "tool", "content": text, "tool_call_id": id });
    let row = |ids: [Value; 2], results: [Value; 2]| {
        let [first, second] = ids;
        let calling = json!({ "role": "assistant", "tool_calls": [call("f", first), call("g", second)] });
        let messages = [&[turn("user", "Q"), calling], &results[..], &[turn("assistant", "A")]].concat();
        json!({ "messages": messages, "tools": [{ "name": "T" }] })
    };
    let want = |[first, second]: [&str; 2], results: String| {
        [format!("T[Q]⟦{first}:f{{\"x\": 1}}{second}:g{{\"x\": 1}}</s>⟧{results}⟦A</s>⟧")]
    };
    let unnamed = row([Value::Null, Value::Null], [result("1", Value::Null), result("2", Value::Null)]);
    let numbered = ["call00001", "call00002"];
    assert_eq!(sequences(MOVES_SYSTEM, &unnamed, &[]), want(numbered, "(call00001:1)(call00002:2)".into()));
    let ids = [json!("call_abcdefghijk"), json!("abcdefghi")];
    let swapped = row(ids.clone(), [result("2", ids[1].clone()), result("1", ids[0].clone())]);
    let kept = ["call00001", "abcdefghi"];
    assert_eq!(sequences(MOVES_SYSTEM, &swapped, &[]), want(kept, "(abcdefghi:2)(call00001:1)".into()));
}

#[test]
fn an_answer_is_found_where_the_message_before_it_ends_otherwise_in_a_prompt() {
    let template = PLAIN.replace("</s>", "{{ '.' if not loop.last }}</s>");
    assert_eq!(sequences(&template, &chat(&["Q", "A"]), &[]), ["<user>Q</s><assistant>⟦A</s>⟧"]);
    let opening = template.replace("<assistant>", "<assistant><think>");
    let want = ["<user>Q</s><assistant><think>⟦why\n</think>\n\nA</s>⟧"];
    assert_eq!(sequences(&opening, &reasoned(&["Q", "A"]), &[]), want);
}

#[test]
fn whatever_a_template_leaves_out_is_named() {
    let with_system = json!({ "messages": [turn("system", "S"), turn("user", "Q"), turn("assistant", "A")] });
    let mut named = chat(&["Q", "A"]);
    named["messages"][0]["name"] = "Q".into();
    named["messages"][1]["rating"] = 5.into();
    for (template, row, want) in [
        (
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            with_system,
            "of message 1 (system)",
        ),
        (PLAIN.replace("m.content", "m.content[:99]"), chat(&[&"Q".repeat(100), "A"]), "of message 1 (user)"),
        (
            PLAIN.replace("m.content", "m.content | replace('bad', '')"),
            chat(&["Q", "a bad one"]),
            "of message 2",
        ),
        (
            PLAIN.replace("{{ m.content }}", "{{ m.content | replace('|', '</s>') }}"),
            chat(&["Q", "A|B"]),
            "of message 2",
        ),
        (
            "{# m.rating #}{% set rating = 0 %}".to_owned() + PLAIN,
            named,
            r#"ignored_keys = ["name","rating"]"#,
        ),
    ] {
        let refusal = refusal(&template, &row);
        assert!(refusal.contains(want), "{refusal}");
    }
    let developer =
        json!({ "messages": [turn("developer", "S"), turn("user", "Q"), turn("assistant", "A")] });
    assert_eq!(sequences(MOVES_SYSTEM, &developer, &[]), ["[S Q]⟦A</s>⟧"]);
}

#[test]
fn an_end_token_takes_the_place_of_a_closer_that_is_plain_text() {
    for (closing, ending, want) in [
        ("[end]\n", "", ["b</s>", "d</s>"]),
        ("[end]\n", "</s>", ["b</s>", "d</s>"]),
        (" [end]</s>\n", "", ["b [end]</s>", "d [end]</s>"]),
        ("\n", "", ["b</s>", "d</s>"]),
        ("</s></s>", "</s>", ["b</s>", "d</s>"]),
    ] {
        let template = format!(
            "{{% for m in messages %}}{{{{ m.role + ':\n' + m.content }}}}{closing}{{% endfor %}}\
             {{{{ 'assistant:\n' if add_generation_prompt else '{ending}' }}}}"
        );
        let loaded = load_with(&template, &chat(&["a", "b", "c", "d"])).unwrap();
        assert_eq!(loaded.trained(0), want, "{template}");
        assert!(loaded.text(0).contains(&format!("b{closing}user")), "{template}");
    }
    assert_eq!(load(&[chat(&["a", "b"])], &[]).tokenizer.ordinary_closing(), None);
}

#[test]
fn an_end_token_that_the_user_typed_is_not_doubled() {
    for typed in ["</s>", "</s>\n", "</s> </s>", "<|im_end|>"] {
        assert_eq!(load(&[chat(&["Q", &format!("A{typed}")])], &[]).trained(0), ["A<|im_end|>"]);
    }
    for typed in ["</s>", "</s>\n", "</s> </s>"] {
        assert_eq!(load(&[json!({ "text": format!("A{typed}") })], &[]).trained(0), ["<s>A</s>"]);
        assert_eq!(
            load(&[json!({ "prompt": "Q:", "completion": format!("A{typed}") })], &[]).trained(0),
            ["A</s>"]
        );
    }
    assert!(refusal(PLAIN, &chat(&["Q", "A</s>B"])).contains("has the end token </s> typed inside it"));
}

#[test]
fn no_token_straddles_the_end_of_a_prompt() {
    let template = PLAIN.replace("<{{ m.role }}>", "{{ m.role }}: ").replace("<assistant>", "assistant: ");
    let loaded = load_as(&template, &chat(&["Q", "the tea"]), &[]);
    let encode = |text: &str| loaded.tokenizer.definition().encode(text, false).unwrap().get_ids().to_vec();
    let prompt = encode("user: Q</s>assistant: ");
    assert!(!encode("user: Q</s>assistant: the").starts_with(&prompt));
    assert_eq!(loaded.train.sample.as_ref().unwrap().prompt, prompt);
    assert_eq!(loaded.tokenizer.prompt(&loaded.train.prompting, "Q").unwrap(), prompt);
    assert_eq!(loaded.trained(0), ["the tea</s>"]);
}

#[test]
fn a_greeting_that_no_prompt_asks_for_is_context() {
    let row = json!({ "messages": [turn("assistant", "Hi"), turn("user", "Q"), turn("assistant", "A")] });
    let needs_messages = format!("{{{{ messages[0].role[:0] }}}}{PLAIN}");
    let want = ["<assistant>Hi</s><user>Q</s><assistant>⟦A</s>⟧"];
    assert_eq!(sequences(&needs_messages, &row, &[]), want);
    assert_eq!(load_as(PLAIN, &row, &[]).trained(0), ["Hi</s>", "A</s>"]);
}

#[test]
fn training_on_all_leaves_out_historys_copy_of_an_answer() {
    let first = "<user>Q</s><assistant>⟦<think>why</think>A</s>⟧";
    let second = "⟦<user>Q</s><assistant>⟧A</s>⟦<user>R</s><assistant><think>why</think>B</s>⟧";
    assert_eq!(
        sequences(HIDES_REASONING, &reasoned(&["Q", "A", "R", "B"]), &["data.train_on=all"]),
        [first, second]
    );
}

#[test]
fn the_length_limit_holds_for_each_sequence() {
    let row = reasoned(&["Q", "A", "R", "B", "S", "C"]);
    let whole = load_as(HIDES_REASONING, &row, &[]);
    let example = whole.train.examples.get(0);
    let want = whole.marked(&example);
    let limited = |limit: usize| sequences(HIDES_REASONING, &row, &[&format!("data.max_length={limit}")]);
    assert!(example.token_count() > example.longest());
    assert_eq!(limited(example.longest()), want);
    assert_eq!(limited(example.longest() - 1), want[..2]);
    assert_eq!(limited(example.branches[0].end() - 1), [want[0].replace("A</s>", "A")]);
}

#[test]
fn json_is_written_as_python_writes_it() {
    let mut row = chat(&["Q", "A"]);
    row["chat_template_kwargs"] = json!({ "x": { "b": ["é🍵", 1e-5, 1e16, 0.0001, 2.0], "a": null } });
    for (options, want) in [
        ("", r#"{"b": ["é🍵", 1e-05, 1e+16, 0.0001, 2.0], "a": null}"#),
        (
            "separators=(',', ':'), sort_keys=true, ensure_ascii=true",
            r#"{"a":null,"b":["\u00e9\ud83c\udf75",1e-05,1e+16,0.0001,2.0]}"#,
        ),
    ] {
        let text = load_as(&format!("{{{{ x | tojson({options}) if x }}}}{PLAIN}"), &row, &[]).text(0);
        assert!(text.starts_with(want), "{text}");
    }
}

#[test]
fn text_is_indented_as_jinja2_does() {
    let filters = r"{{ 'a\n\nb\n' | indent(2) }}|{{ 'a\n' | indent(first=true) }}|{{ 'a\n\nb' | indent(1, blank=true) }}";
    let text = load_as(&format!("{filters}{PLAIN}"), &chat(&["Q", "A"]), &[]).text(0);
    assert!(text.starts_with("a\n\n  b\n|    a\n|a\n \n b<user>"), "{text}");
}

#[test]
fn a_template_whose_tools_we_cannot_run_does_not_get_them_as_text() {
    let mut row = chat(&["Q", "A"]);
    row["tools"] = json!([{ "name": "T" }]);
    let template = format!("{{{{ tools | unheard_of if tools }}}}{PLAIN}");
    assert!(refusal(&template, &row).contains("unheard_of"));
}

#[test]
fn closing_an_opened_block_does_not_repeat_the_marker_of_the_content() {
    let answer = "{{ '[why]' + m.thinking + '[so]' if m.thinking }}{{ '[say]' if m.role == 'assistant' }}{{ m.content }}";
    let template = PLAIN.replace("{{ m.content }}", answer).replace("<assistant>", "<assistant>[why]");
    assert_eq!(
        sequences(&template, &chat(&["Q", "A"]), &[]),
        ["<user>Q</s><assistant>[why]⟦[so][say]A</s>⟧"]
    );
}

#[test]
fn a_call_may_be_a_typed_part_with_json_as_its_value() {
    let mut row = chat(&["Q", ""]);
    row["messages"][1]["content"] =
        json!([{ "type": "tool_call", "value": r#"{"name": "f", "arguments": {"x": 1}}"# }]);
    assert_eq!(sequences(MOVES_SYSTEM, &row, &[]), [r#"[Q]⟦call00001:f{"x": 1}</s>⟧"#]);
}

#[test]
fn a_developers_message_replaces_the_recipes_system_message_but_not_a_rows() {
    let mut row = json!({ "messages": [turn("developer", "D"), turn("user", "Q"), turn("assistant", "A")] });
    assert!(sequences(PLAIN, &row, &["data.system=S"])[0].starts_with("<developer>D"));
    row["system"] = "R".into();
    assert!(sequences(PLAIN, &row, &[])[0].starts_with("<system>R</s><developer>D"));
}

#[test]
fn an_answer_has_one_block_of_reasoning_however_that_is_given() {
    let typed = chat(&["Q", "<think>why</think>A"]);
    let mut wrapped = chat(&["Q", "A"]);
    wrapped["messages"][1]["reasoning_content"] = "<think>why</think>".into();
    let want = ["<user>Q</s><assistant>⟦<think>why</think>A</s>⟧"];
    for row in
        [&typed, &wrapped, &reasoned(&["Q", "<think>why</think>A"]), &reasoned(&["Q", "<think></think>A"])]
    {
        assert_eq!(sequences(HIDES_REASONING, row, &[]), want, "{row}");
    }
    let always_empty = HIDES_REASONING.replace("{{ m.reasoning_content }}", "");
    assert_eq!(sequences(&always_empty, &typed, &[]), want);
    assert!(refusal(HIDES_REASONING, &reasoned(&["Q", "<think>other</think>A"])).contains("other reasoning"));
    assert!(refusal(HIDES_REASONING, &chat(&["Q", "<think>cut sho"])).contains("never closes it"));
}

#[test]
fn a_result_without_an_id_goes_to_the_call_of_its_name() {
    let by_id = "{{ tools[0].function.name }}{% for m in messages %}{% for call in m.tool_calls or [] %}\
        {{ call.function.name }}{% endfor %}{% if m.role == 'tool' %}\
        {% for call in messages[1].tool_calls if call.id == m.tool_call_id %}{{ call.function.name }}={% endfor %}\
        {% endif %}{{ m.content }}</s>{% endfor %}";
    let calling = json!({ "role": "assistant", "tool_calls": [{ "name": "f" }, { "name": "g" }] });
    let results =
        [json!({ "role": "tool", "name": "g", "content": "2" }), json!({ "role": "tool", "content": null })];
    let messages = [&[turn("user", "Q"), calling], &results[..], &[turn("assistant", "A")]].concat();
    let row = json!({ "messages": messages, "tools": [{ "name": "T" }] });
    assert_eq!(sequences(by_id, &row, &[]), ["TQ</s>⟦fg</s>⟧g=2</s>f=</s>⟦A</s>⟧"]);
}

#[test]
fn documents_reach_the_template_and_lists_of_turns_to_train_are_refused() {
    let mut row = chat(&["Q", "A"]);
    row["documents"] = json!([{ "text": "D" }]);
    let template = format!("{{{{ documents[0].text if documents }}}}{PLAIN}");
    assert_eq!(sequences(&template, &row, &[]), ["D<user>Q</s><assistant>⟦A</s>⟧"]);
    assert!(refusal(PLAIN, &row).contains("does not read the argument `documents`"));
    assert_eq!(sequences(PLAIN, &row, &["data.ignored_keys=['documents']"]).len(), 1);
    row["train_on_turns"] = json!([3]);
    assert!(refusal(&template, &row).contains("`train_on_turns`"));
}

#[test]
fn errors_count_messages_as_the_row_does() {
    let row = reasoned(&["Q", "A"]).to_string();
    let error = load_file(row.as_bytes(), Some(PLAIN), &["data.system=S"]).err().unwrap();
    assert!(error.cause().contains("the reasoning of message 2"), "{error}");
}

#[test]
fn results_follow_the_order_of_their_calls_where_nothing_else_tells_them_apart() {
    let calls = json!([{ "id": "a", "name": "f" }, { "id": "b", "name": "f" }]);
    let result = |id: &str| json!({ "role": "tool", "tool_call_id": id, "content": format!("of {id}") });
    let row = |ids: [&str; 2]| {
        let asked = [turn("user", "Q"), json!({ "role": "assistant", "tool_calls": calls })];
        json!({ "messages": ([&asked[..], &ids.map(result), &[turn("assistant", "A")]].concat()) })
    };
    let with_tools = "{{ tools | tojson }}".to_owned()
        + &PLAIN.replace(
            "{{ m.content }}",
            "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}",
        );
    for template in [PLAIN, &with_tools] {
        assert_eq!(sequences(template, &row(["b", "a"]), &[]), sequences(template, &row(["a", "b"]), &[]));
    }
}

#[test]
fn a_number_in_a_call_that_would_lose_digits_is_refused() {
    let row = |number: &str| {
        let call = json!({ "name": "f", "arguments": format!(r#"{{"x": [{number}]}}"#) });
        json!({ "messages": [turn("user", "Q"), { "role": "assistant", "tool_calls": [call] }] })
    };
    assert!(refusal(PLAIN, &row("18446744073709551616")).contains("too many digits"));
    let result = r#"{"messages": [{"role": "tool", "content": {"x": 18446744073709551616}}]}"#;
    assert!(
        load_file(result.as_bytes(), None, &[]).is_err_and(|error| error.cause().contains("too many digits"))
    );
    for kept in ["18446744073709551615", "6.022e+23", "0.30000000000000004"] {
        assert!(sequences(PLAIN, &row(kept), &[])[0].contains(kept), "{kept}");
    }
}
