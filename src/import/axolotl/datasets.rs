//! Axolotl's `datasets` and `test_datasets`, and the chat template that they share.

use serde_json::Value;
use toml::Table;

use super::prompts;
use super::tables::CHAT_TEMPLATES;
use crate::config::Task;
use crate::import::chat_formats;
use crate::import::draft::Draft;
use crate::import::jinja::{column, print};
use crate::import::keys::{Keys, Reasons};
use crate::import::messages::{self, CONTENT_KEYS, ROLE_KEYS, SYSTEM_COLUMNS, TRAINING_MARKS};
use crate::import::sources::{self, DatasetKeys, layout, locate};

const WITHOUT_EFFECT: Reasons = &[
    ("a file's name and contents say its format", "ds_type"),
    ("no loading script is run", "trust_remote_code"),
    ("rows are read, cached and packed in `peft`'s own way", "preprocess_shards"),
    ("`peft` finds where a template takes reasoning", "template_thinking_key"),
];

const UNSUPPORTED: Reasons = &[
    (
        "chooses rows in a way that `peft` does not have; use a split such as `train[:1000]`",
        "shards shards_idx",
    ),
    (
        "drops a part of each row, which `peft` does not do; remove the system messages from the data",
        "drop_system_message",
    ),
    (
        "moves reasoning out of an answer's text, which `peft` leaves to the chat template; remove it, and look at \
         the rows with `peft preview`",
        "split_thinking",
    ),
    (
        "trains other tokens than the assistant's turns, each with its end token",
        "roles_to_train=assistant train_on_eos=turn train_on_eot=turn message_field_training_detail",
    ),
    (
        "names a column that `peft` does not read; rename it to the default",
        "field_tools=tools field_system=system",
    ),
    (
        "is a way to read rows that `peft` does not have",
        "input_transform input_format conversation logprobs_field",
    ),
];

/// Keys that name a part of a message, each with the names that `peft` reads unasked.
const MESSAGE_PARTS: [(&str, &str); 6] = [
    ("message_property_mappings.role", ROLE_KEYS),
    ("message_property_mappings.content", CONTENT_KEYS),
    ("message_field_role", ROLE_KEYS),
    ("message_field_content", CONTENT_KEYS),
    ("message_field_training", TRAINING_MARKS),
    ("field_thinking", "reasoning_content reasoning thinking think thought"),
];

pub fn translate(keys: &mut Keys, draft: &mut Draft) {
    let mut chats = Vec::new();
    for (list, usual_split) in [("datasets", "train"), ("test_datasets", "test")] {
        for item in keys.items(list) {
            let (layout, is_chat) = read_layout(keys, &item, draft.task);
            let sources = sources::read(keys, draft, &DatasetKeys::under(&item), usual_split, &layout);
            if list == "datasets" {
                draft.train.extend(sources);
            } else {
                draft.eval.extend(sources);
            }
            keys.refuse_unsupported(&format!("{item}."), UNSUPPORTED);
            keys.list_without_effect(&format!("{item}."), WITHOUT_EFFECT);
            if is_chat {
                chats.push(item);
            }
        }
    }
    if keys.peek("datasets").is_none() && keys.peek("pretraining_dataset").is_none() {
        keys.refuse("datasets", "is missing");
    }
    ignore_unnamed(keys, draft, &chats);
    chat_template(keys, draft, &chats);
    draft.hold_out(keys, "val_set_size");
    if draft.task == Task::Sft {
        let train_on = if keys.flag("train_on_inputs") == Some(true) { "all" } else { "assistant" };
        draft.set("data.train_on", train_on, "train_on_inputs");
    } else {
        keys.no_effect("train_on_inputs", "this task trains answers");
    }
    length_limit(keys, draft);
}

/// Leaves out what `peft` would read in the data sets `chats`, and Axolotl does not.
fn ignore_unnamed(keys: &Keys, draft: &mut Draft, chats: &[String]) {
    let text = |item: &String, key: &str| keys.peek(&format!("{item}.{key}")).and_then(Value::as_str);
    if draft.task == Task::Sft && !chats.is_empty() {
        let is_named =
            |mark: &&str| chats.iter().any(|item| text(item, "message_field_training") == Some(mark));
        draft.ignore(TRAINING_MARKS.split(' ').filter(|mark| !is_named(mark)));
    }
    let has_prompt_column =
        |item: &String| matches!(text(item, "type"), Some("chat_template" | "chat_template.default"));
    if draft.task == Task::Dpo && !chats.is_empty() && chats.iter().all(has_prompt_column) {
        let column = |item: &String| text(item, "field_messages").unwrap_or("messages").to_owned();
        draft.ignore(messages::rival_prompts(&Vec::from_iter(chats.iter().map(column))));
        draft.ignore(SYSTEM_COLUMNS);
    }
}

/// How the rows of a data set are read, and whether they go through the chat template.
fn read_layout(keys: &mut Keys, item: &str, task: Task) -> (Table, bool) {
    let key = format!("{item}.type");
    if keys.peek(&key).is_some_and(Value::is_object) {
        return (prompts::user_defined(keys, &key, task), false);
    }
    let Some(kind) = keys.text(&key) else {
        keys.differs(&key, "without a type, the rows' columns say their layout; `peft preview` shows it");
        // TRL's trainers put any rows that are chats through the tokenizer's template.
        return (Table::new(), task != Task::Sft);
    };
    let layout = match (task, kind.as_str()) {
        (Task::Sft, "chat_template") => return (chat(keys, item), true),
        (
            Task::Dpo | Task::Orpo,
            "chat_template" | "chat_template.default" | "chat_template.argilla_chat",
        )
        | (Task::Orpo, "chat_template.argilla")
        | (Task::Reward, "bradley_terry.chat_template") => return (chat_pair(keys, item, &kind), true),
        (Task::Sft, "completion") => {
            let field = keys.text(&format!("{item}.field")).unwrap_or_else(|| "text".to_owned());
            Some(layout([("text", print(&column(&field)))]))
        }
        (Task::Sft, _) => prompts::instruction(&kind),
        (Task::Dpo | Task::Orpo | Task::Kto, _) => {
            keys.differs(&key, "if the model's EOS is another token than the format's last, TRL adds it, and `peft` does not");
            prompts::preference(&kind, task)
        }
        _ => None,
    };
    if layout.is_none() {
        let reason =
            "a format that `peft import` does not have for this task; give `type` its fields and formats";
        keys.refuse(&key, format!("is `{kind}`, {reason}"));
    }
    (layout.unwrap_or_default(), false)
}

fn chat(keys: &mut Keys, item: &str) -> Table {
    check_messages(keys, item);
    let field = keys.text(&format!("{item}.field_messages"));
    layout([("messages", field.unwrap_or_else(|| "messages".to_owned()))])
}

fn chat_pair(keys: &mut Keys, item: &str, kind: &str) -> Table {
    check_messages(keys, item);
    if kind.starts_with("bradley_terry") {
        return layout([("user", print("input"))]);
    }
    messages::expect_pair_columns(keys, &format!("{item}.field_"));
    Table::new()
}

fn check_messages(keys: &mut Keys, item: &str) {
    keys.open(&format!("{item}.message_property_mappings"));
    for (key, known) in MESSAGE_PARTS {
        messages::expect(keys, &format!("{item}.{key}"), known);
    }
    keys.open(&format!("{item}.roles"));
    for (role, known) in messages::ROLES {
        messages::expect(keys, &format!("{item}.roles.{role}"), known);
    }
}

/// Applies the one template of the data sets `chats`. A data set's own keys come before those at the top.
fn chat_template(keys: &mut Keys, draft: &mut Draft, chats: &[String]) {
    let mut choices = Vec::new();
    for item in chats {
        let own = |key: &str| keys.peek(&format!("{item}.{key}"));
        // The template at the top replaces the tokenizer's.
        let means_top = own("chat_template")
            .and_then(Value::as_str)
            .is_some_and(|name| name.starts_with("tokenizer_default"))
            && keys.peek("chat_template").is_some();
        let has_own = !means_top && (own("chat_template").is_some() || own("chat_template_jinja").is_some());
        let prefix = if has_own { format!("{item}.") } else { String::new() };
        for key in ["chat_template", "chat_template_jinja"] {
            keys.take(&format!("{item}.{key}"));
        }
        let name = keys.text(&format!("{prefix}chat_template"));
        let jinja = keys.text(&format!("{prefix}chat_template_jinja"));
        choices.push((prefix, name, jinja));
    }
    if choices.iter().all(|(prefix, ..)| !prefix.is_empty()) {
        for key in ["chat_template", "chat_template_jinja"] {
            keys.no_effect(key, "no data set goes through it");
        }
    }
    let Some((prefix, name, jinja)) = choices.first() else {
        keys.no_effect("chat_template_kwargs", "no data set goes through it");
        return;
    };
    if let Some((other, ..)) = choices.iter().find(|other| (&other.1, &other.2) != (name, jinja)) {
        let key = format!("{other}chat_template");
        keys.refuse(&key, "differs between the data sets, and a run has one chat template");
    }
    draft.copy(keys, "chat_template_kwargs", "data.chat_template_kwargs", "");

    let key = format!("{prefix}chat_template");
    let jinja_key = format!("{key}_jinja");
    match (name.as_deref(), jinja) {
        (None | Some("jinja"), Some(jinja)) => own_jinja(keys, draft, &jinja_key, jinja),
        (Some("jinja"), None) => keys.refuse(&jinja_key, "is missing"),
        (None | Some("tokenizer_default"), _) => {
            keys.no_effect(&key, "the model's own template is the default here too")
        }
        (Some(name), _) if name.starts_with("tokenizer_default_fallback_") => {
            keys.differs(&key, "a model that has no chat template gets `peft`'s, with a warning");
        }
        (Some(name), _) => {
            let named = CHAT_TEMPLATES.iter().find(|(known, _)| *known == name).map(|(_, named)| *named);
            let remedy = "give the path of Axolotl's file for it as `chat_template_jinja`, with `chat_template: jinja`";
            chat_formats::apply(keys, draft, &key, name, named, remedy);
        }
    }
    if name.as_deref().is_some_and(|name| name != "jinja") {
        keys.no_effect(&jinja_key, "`chat_template` is not `jinja`");
    }
}

/// `jinja` is a template, or the path of one.
fn own_jinja(keys: &mut Keys, draft: &mut Draft, key: &str, jinja: &str) {
    if jinja.contains('{') {
        draft.chat_template = Some((jinja.to_owned(), key.to_owned()));
        return;
    }
    match locate(keys, draft, key, jinja) {
        Some(path) => draft.set("data.chat_template", path, key),
        None => keys.refuse(key, format!("is {jinja}, which {}", sources::NOT_FOUND)),
    }
}

fn length_limit(keys: &mut Keys, draft: &mut Draft) {
    let key = "excess_length_strategy";
    if draft.task == Task::Grpo {
        for key in ["sequence_len", key] {
            keys.no_effect(key, "Axolotl keeps every prompt for GRPO");
        }
        return;
    }
    draft.copy(keys, "sequence_len", "data.max_length", "512");
    let strategies = [("drop", "drop"), ("truncate", "truncate"), ("raise", "error")];
    let mut overlong = keys.choice(key, &strategies).unwrap_or("drop");
    // Its reader of a reward model's pairs cuts them before it looks at lengths.
    if draft.task == Task::Reward {
        overlong = "truncate";
    }
    // Axolotl splits plain text before it looks at lengths.
    let texts = draft.train.iter().filter(|source| source.table.contains_key("text")).count();
    if texts > 0 && texts == draft.train.len() {
        overlong = "split";
    } else if texts > 0 {
        if overlong != "truncate" {
            keys.differs(key, "so that plain text is split, the other rows are cut at `sequence_len`");
        }
        overlong = "auto";
    }
    draft.set("data.overlong", overlong, key);
}
