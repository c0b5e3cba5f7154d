//! Jinja that goes before a saved chat template, so that a client who sends plain messages gets training's prompt.
//!
//! It must read alike in Jinja2, minijinja and llama.cpp, so it uses only what all three have.

use serde_json::Value;

use crate::data::prompting::Prompting;

const FIRST_LINE: &str = "{#- peft: the defaults that this model was trained with. #}";
const LAST_LINE: &str = "{#- peft: the chat template itself follows. #}";
/// This does what `Chat::write_tools_as_text` does.
const TOOLS_AS_TEXT: &str = include_str!("tools_as_text.jinja");

/// `source` with the defaults of `prompting`, in place of any that it had.
pub fn with_prelude(source: &str, prompting: &Prompting) -> String {
    let source = without_prelude(source);
    let mut prelude = String::new();
    for (name, value) in &prompting.chat_template_kwargs {
        // No template can read another name.
        if is_identifier(name) {
            let value = literal(value);
            // transformers passes `tools` and `documents` even where there are none.
            prelude += &format!("{{%- if {name} is not defined or {name} is none %}}\n");
            prelude += &format!("    {{%- set {name} = {value} %}}\n{{%- endif %}}\n");
        }
    }
    if let Some(system) = prompting.system.as_deref().filter(|system| !system.is_empty()) {
        let message = format!("{{'role': 'system', 'content': {}}}", string_literal(system));
        prelude += "{%- if messages and messages[0].role not in ['system', 'developer'] %}\n";
        prelude += &format!("    {{%- set messages = [{message}] + messages %}}\n{{%- endif %}}\n");
    }
    if prompting.tools_as_text {
        prelude += TOOLS_AS_TEXT;
    }
    if prelude.is_empty() {
        return source.to_owned();
    }
    format!("{FIRST_LINE}\n{prelude}{LAST_LINE}\n{source}")
}

/// The template as training rendered it.
pub fn without_prelude(source: &str) -> &str {
    let Some(prelude) = source.strip_prefix(FIRST_LINE) else { return source };
    // A literal has no line breaks, so a system message cannot hold this.
    let Some((_, rest)) = prelude.split_once(&format!("\n{LAST_LINE}")) else { return source };
    rest.strip_prefix('\n').or(rest.strip_prefix("\r\n")).unwrap_or(rest)
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| first.is_alphabetic() || first == '_')
        && name.chars().all(|one| one.is_alphanumeric() || one == '_')
}

fn literal(value: &Value) -> String {
    match value {
        Value::Null => "none".to_owned(),
        Value::Bool(flag) => flag.to_string(),
        Value::Number(number) => match number.as_f64().filter(|_| number.is_f64()) {
            Some(whole) if whole.fract() == 0.0 => format!("{whole:.1}"),
            // Unlike JSON's form, this one never has an exponent.
            Some(fraction) => fraction.to_string(),
            None => number.to_string(),
        },
        Value::String(text) => string_literal(text),
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(literal).collect();
            format!("[{}]", items.join(", "))
        }
        Value::Object(fields) => {
            let field = |(name, value): (&String, _)| format!("{}: {}", string_literal(name), literal(value));
            let fields: Vec<_> = fields.iter().map(field).collect();
            format!("{{ {} }}", fields.join(", "))
        }
    }
}

/// llama.cpp has no `\u` escapes, so other characters stand for themselves.
fn string_literal(text: &str) -> String {
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('\r', r"\r");
    format!("\"{escaped}\"")
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::*;
    use crate::data::chat::ChatTemplate;
    use crate::data::layout::{Chat, turn};

    /// It shows all that a template is given.
    const ECHO: &str = "\n  {{ tools | tojson }}{{ mode | tojson if mode is defined }}\
        {% for m in messages %}<{{ m.role }}|{{ m.name }}|{{ m.reasoning_content }}|{{ m.tool_calls }}>\
        {{ m.content }}{% endfor %}";
    const ODD_TEXT: &str = "a \"b\" 'c' \\n\\ \n\r\t{{ d }} {% e %} {# f #} é\u{200b}🙂";

    fn renderer(source: &str) -> impl Fn(&Chat) -> String + use<> {
        let template =
            ChatTemplate::new(source.to_owned(), Map::new(), jiff::civil::Date::default()).unwrap();
        move |chat| template.render(chat, &chat.messages, true).unwrap()
    }

    fn prompting() -> Prompting {
        let mode = json!([null, true, -1, 2.0, 1e-7, ODD_TEXT, { "a": { "b": [] } }]);
        Prompting {
            chat: true,
            system: Some(format!("{ODD_TEXT}\n{LAST_LINE}\n")),
            chat_template_kwargs: Map::from_iter([("mode".to_owned(), mode)]),
            tools_as_text: true,
            frame: None,
        }
    }

    #[test]
    fn a_clients_messages_are_rendered_as_training_prepares_them() {
        let function = |port| json!({ "name": "tide", "arguments": { "port": port, "days": [1, 2.5] } });
        let call = |port| json!({ "id": "a", "type": "function", "function": function(port) });
        let messages = [
            turn("system", "Own"),
            json!({ "role": "user", "content": "Tides?", "name": "Ann" }),
            json!({ "role": "assistant", "content": "", "tool_calls": [call("Brest"), call(ODD_TEXT)] }),
            turn("tool", "4.1"),
            turn("ipython", ""),
            json!({ "role": "assistant", "content": "More.", "reasoning_content": "Hm", "tool_calls": [call("")] }),
            turn("tool", "2"),
            turn("assistant", "Done."),
        ];
        let tools = json!([{ "type": "function", "function": { "name": "tide" } }, { "name": ODD_TEXT }]);
        let bare = renderer(ECHO);
        for prompting in [prompting(), Prompting { system: None, ..prompting() }] {
            let served = renderer(&with_prelude(ECHO, &prompting));
            for variables in [json!({}), json!({ "tools": tools }), json!({ "mode": false })] {
                for start in 0..messages.len() {
                    for end in start + 1..=messages.len() {
                        let mut sent = Chat::new(messages[start..end].to_vec());
                        sent.variables = variables.as_object().unwrap().clone();
                        let mut trained = sent.clone();
                        trained
                            .variables
                            .entry("mode")
                            .or_insert(prompting.chat_template_kwargs["mode"].clone());
                        trained.default_system(prompting.system.as_deref().unwrap_or_default());
                        trained.write_tools_as_text();
                        assert_eq!(served(&sent), bare(&trained));
                    }
                }
            }
        }
    }

    #[test]
    fn a_prelude_is_replaced_and_never_stacked() {
        let served = with_prelude(ECHO, &prompting());
        assert_eq!(without_prelude(&served), ECHO);
        assert_eq!(without_prelude(&served.replace('\n', "\r\n")), ECHO.replace('\n', "\r\n"));
        assert_eq!(with_prelude(&served, &prompting()), served);
        assert_eq!(with_prelude(&served, &Prompting::default()), ECHO);
    }
}
