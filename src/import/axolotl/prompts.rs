//! Axolotl's prompt formats, as templates that give the same text.

use toml::Table;

use crate::config::Task;
use crate::import::chat_formats::{CHATML, Format, LLAMA3};
use crate::import::jinja::{column, either, from_format, from_own_format, literal, print, when};
use crate::import::keys::Keys;
use crate::import::sources::layout;

const WITH_INPUT: &str = "Below is an instruction that describes a task, paired with an input that provides further \
                          context. Write a response that appropriately completes the request.";
const WITHOUT_INPUT: &str = "Below is an instruction that describes a task. Write a response that appropriately completes the request.";

/// A style of Alpaca's prompt, which follows a colon in `type`.
struct Style {
    name: &'static str,
    system: &'static str,
    with_input: &'static str,
    without_input: &'static str,
}

const STYLES: [Style; 4] = [
    Style {
        name: "instruct",
        system: "{system}\n\n",
        with_input: "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        without_input: "### Instruction:\n{instruction}\n\n### Response:\n",
    },
    Style {
        name: "chat",
        system: "SYSTEM: {system}\n",
        with_input: "USER: {instruction}\n{input}\nASSISTANT:",
        without_input: "USER: {instruction}\nASSISTANT:",
    },
    Style {
        name: "chatml",
        system: "<|im_start|>system\n{system}<|im_end|>\n",
        with_input: "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        without_input: "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
    },
    Style {
        name: "phi",
        system: "<|system|>\n{system}<|end|>\n",
        with_input: "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        without_input: "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
    },
];

/// The types that have Alpaca's prompt, each with the column of its answer.
const INSTRUCTIONS: [(&str, &str); 2] = [("alpaca", "output"), ("gpteacher", "response")];

/// The variants of `chatml.` and `llama3.`: the task, the name, the question, and what follows an answer's column.
const VARIANTS: [(Task, &str, &str, &str); 11] = [
    (Task::Dpo, "default", "(prompt or input or question or instruction)", ""),
    (Task::Dpo, "icr", "input", ""),
    (Task::Dpo, "intel", "question", ""),
    (Task::Dpo, "prompt_pairs", "prompt", ""),
    (Task::Dpo, "ultra", "prompt", "[1].content"),
    (Task::Dpo, "argilla_chat", "chosen[0].content", "[1].content"),
    (Task::Kto, "argilla", "instruction", ""),
    (Task::Kto, "intel", "question", ""),
    (Task::Kto, "prompt_pairs", "prompt", ""),
    (Task::Kto, "ultra", "prompt", ""),
    (Task::Kto, "argilla_chat", "completion[0].content", "[1].content"),
];

fn answer_columns(task: Task) -> &'static [&'static str] {
    if task == Task::Kto { &["completion"] } else { &["chosen", "rejected"] }
}

/// The layout of a `type` such as `alpaca` or `alpaca:chatml`.
pub fn instruction(kind: &str) -> Option<Table> {
    let (name, style) = kind.split_once(':').unwrap_or((kind, "instruct"));
    let (_, answer) = INSTRUCTIONS.iter().find(|(known, _)| *known == name)?;
    let style = STYLES.iter().find(|known| known.name == style)?;
    let prompt = |system: &str, turn: &str| {
        let format = style.system.replace("{system}", system) + turn;
        from_own_format(&format, &[("instruction", "instruction"), ("input", "input")])
    };
    let prompt =
        either("input", &prompt(WITH_INPUT, style.with_input), &prompt(WITHOUT_INPUT, style.without_input));
    Some(layout([("prompt", prompt), ("completion", print(answer))]))
}

/// The layout of a `type` such as `chatml.intel`.
pub fn preference(kind: &str, task: Task) -> Option<Table> {
    let (format, variant): (Format, _) = match kind.split_once('.')? {
        ("chatml", variant) => (CHATML, variant),
        ("llama3", variant) => (LLAMA3, variant),
        _ => return None,
    };
    let task = if task == Task::Kto { Task::Kto } else { Task::Dpo };
    let (_, _, question, answer) = VARIANTS.iter().find(|row| row.0 == task && row.1 == variant)?;
    let mut prompt = String::new();
    if variant != "argilla_chat" {
        prompt += &when("system", &from_own_format(format.system?, &[("content", "system")]));
    }
    prompt +=
        &from_own_format(&format!("{}{}", format.user, format.generation_prompt), &[("content", question)]);
    let mut table = layout([("prompt", prompt)]);
    for side in answer_columns(task) {
        let template = from_own_format(format.answer.trim_end(), &[("content", &format!("{side}{answer}"))]);
        table.insert((*side).to_owned(), template.into());
    }
    Some(table)
}

/// The expression for the column that `field_NAME` names, which is NAME by default.
fn field(keys: &mut Keys, kind: &str, name: &str) -> String {
    column(&keys.text(&format!("{kind}.field_{name}")).unwrap_or_else(|| name.to_owned()))
}

fn user_format(keys: &mut Keys, key: &str, default: &str, fields: &[(&str, &str)]) -> String {
    let format = keys.exact_text(key).unwrap_or_else(|| default.to_owned());
    from_format(&format, fields).unwrap_or_else(|| {
        let names: Vec<_> = fields.iter().map(|(name, _)| format!("{{{name}}}")).collect();
        keys.refuse(key, format!("may have only the fields {}; double any other brace", names.join(", ")));
        String::new()
    })
}

/// The layout of a `type` that is a map of fields and formats. `kind` is its key.
pub fn user_defined(keys: &mut Keys, kind: &str, task: Task) -> Table {
    keys.open(kind);
    if task != Task::Sft {
        return user_defined_preference(keys, kind, task);
    }
    let [system, instruction, input, output] =
        ["system", "instruction", "input", "output"].map(|name| field(keys, kind, name));
    let system = match keys.text(&format!("{kind}.system_prompt")) {
        Some(usual) => format!("({system} | default({}))", literal(&usual)),
        None => system,
    };
    let fields = [("instruction", instruction.as_str()), ("input", input.as_str())];
    let start = user_format(keys, &format!("{kind}.system_format"), "{system}", &[("system", &system)]);
    let with_input = user_format(keys, &format!("{kind}.format"), "{instruction} {input} ", &fields);
    let without_input = user_format(keys, &format!("{kind}.no_input_format"), "{instruction} ", &fields[..1]);
    let prompt = when(&system, &start) + &either(&input, &with_input, &without_input);
    layout([("prompt", prompt), ("completion", print(&output))])
}

fn user_defined_preference(keys: &mut Keys, kind: &str, task: Task) -> Table {
    let system = format!("({} or \"\")", field(keys, kind, "system"));
    let prompt = field(keys, kind, "prompt");
    let fields = [("system", system.as_str()), ("prompt", prompt.as_str())];
    let mut table =
        layout([("prompt", user_format(keys, &format!("{kind}.prompt_format"), "{prompt}", &fields))]);
    for side in answer_columns(task) {
        let answer = field(keys, kind, side);
        let key = format!("{kind}.{side}_format");
        let template = user_format(keys, &key, &format!("{{{side}}}"), &[(side, &answer)]);
        table.insert((*side).to_owned(), template.into());
    }
    if let Some(label) = keys.text(&format!("{kind}.field_label")) {
        table.insert("label".to_owned(), label.into());
    }
    table
}
