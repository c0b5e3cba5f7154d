mod chats;
mod files;
mod folders;
mod fuzzed;
mod hold_out;
mod layouts;
mod marks;
mod misbehaving;
mod properties;
mod spellings;
mod tables;
mod tasks;

use serde_json::{Value, json};

use super::*;
use crate::config::{Layers, Train};
use crate::error::Result;
use crate::model::Base;
use crate::testing::{Expected, fixture};

struct Loaded {
    tokenizer: Tokenizer,
    train: Dataset,
    eval: Dataset,
}

impl Loaded {
    /// Each run of trained tokens of a row, as text.
    fn trained(&self, row: usize) -> Vec<String> {
        answers(&self.train.examples.get(row))
            .iter()
            .map(|(_, answer)| self.tokenizer.decode(answer).unwrap())
            .collect()
    }

    /// Each sequence of a row as text, with the trained tokens in ⟦ ⟧.
    fn marked(&self, example: &Example) -> Vec<String> {
        let marked = |sequence: Example| {
            let pairs = Vec::from_iter(sequence.tokens.iter().zip(&sequence.labels));
            let runs = pairs.chunk_by(|a, b| (a.0 == a.1) == (b.0 == b.1)).map(|run| {
                let text = self.tokenizer.decode(&Vec::from_iter(run.iter().map(|pair| *pair.0))).unwrap();
                if run[0].0 == run[0].1 { format!("⟦{text}⟧") } else { text }
            });
            runs.collect()
        };
        example.sequences().map(marked).collect()
    }

    fn texts(&self) -> Vec<String> {
        (0..self.train.examples.len()).map(|row| self.text(row)).collect()
    }

    fn text(&self, row: usize) -> String {
        self.tokenizer.decode(&self.train.examples.get(row).tokens).unwrap()
    }
}

/// Each run of trained tokens in any of the row's sequences, after all tokens before it.
fn answers(example: &Example) -> Vec<(Vec<u32>, Vec<u32>)> {
    let mut answers = Vec::new();
    for Example { tokens, labels, .. } in example.sequences() {
        let mut start = 0;
        for run in labels.chunk_by(|a, b| (*a == Example::UNTRAINED) == (*b == Example::UNTRAINED)) {
            if run[0] != Example::UNTRAINED {
                answers.push((tokens[..start].to_vec(), run.to_vec()));
            }
            start += run.len();
        }
    }
    answers
}

fn load_file(contents: &[u8], template: Option<&str>, settings: &[&str]) -> Result<Loaded> {
    load_named("rows", contents, template, settings)
}

fn load_named(name: &str, contents: &[u8], template: Option<&str>, settings: &[&str]) -> Result<Loaded> {
    let folder = tempfile::tempdir().unwrap();
    let mut layers = Layers::default();
    layers.imply("model.name_or_path", folder.path(), fixture("llama").to_str().unwrap());
    for (key, name, contents) in [
        ("data.train", name, Some(contents)),
        ("data.chat_template", "template", template.map(str::as_bytes)),
    ] {
        if let Some(contents) = contents {
            let path = folder.path().join(name);
            std::fs::write(&path, contents).unwrap();
            layers.imply(key, &path, path.to_str().unwrap());
        }
    }
    settings.iter().try_for_each(|setting| layers.set(setting))?;
    let recipe = layers.resolve()?;
    let base = Base::open(&recipe)?;
    let tokenizer = Tokenizer::load(&base.files, &recipe.data)?;
    let [train, eval] = Loader::new(&recipe, &tokenizer, &base.architecture)?.both()?;
    Ok(Loaded { tokenizer, train, eval })
}

/// Loads for a model that has positions for a long chat.
fn load_with_positions(row: &Value, template: &str, settings: &[&str]) -> Result<Loaded> {
    let folder = tempfile::tempdir().unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(fixture("llama").join(name), folder.path().join(name)).unwrap();
    }
    let mut config: Value = crate::files::read_json(&fixture("llama").join("config.json")).unwrap();
    config["max_position_embeddings"] = 100_000.into();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let model = format!("model.name_or_path={}", folder.path().display());
    load_file(row.to_string().as_bytes(), Some(template), &[&[model.as_str()], settings].concat())
}

fn load(rows: &[Value], settings: &[&str]) -> Loaded {
    load_file(json!(rows).to_string().as_bytes(), None, settings).unwrap()
}

fn load_with(template: &str, row: &Value) -> Result<Loaded> {
    load_file(row.to_string().as_bytes(), Some(template), &[])
}

/// A conversation whose turns alternate, from the user's.
fn chat(turns: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    json!({ "messages": roles.zip(turns).map(|(role, text)| layout::turn(role, text)).collect::<Vec<_>>() })
}

#[test]
fn chats_get_the_tokens_of_transformers_and_train_exactly_the_answers() {
    let cases = Expected::json("chats");
    assert!(cases.as_array().unwrap().len() >= 7);
    for case in cases.as_array().unwrap() {
        let row = json!({ "messages": case["messages"], "tools": case["tools"] });
        let loaded = load_file(row.to_string().as_bytes(), case["template"].as_str(), &[]).unwrap();
        assert_eq!(json!(loaded.text(0)), case["text"]);
        assert_eq!(json!(loaded.train.examples.get(0).tokens), case["input_ids"]);
        let prompts = answers(&loaded.train.examples.get(0)).into_iter().map(|(prompt, _)| prompt);
        assert_eq!(json!(Vec::from_iter(prompts)), case["prompts"], "{}", case["name"]);
        assert_eq!(json!(loaded.trained(0)), case["trained"], "{}", case["name"]);
    }
}

#[test]
fn each_layout_has_one_bos_and_trains_its_answer_and_end() {
    let asked =
        |question: &str| format!("<s><|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
    let (user, assistant) = (layout::turn("user", "Q"), layout::turn("assistant", "A"));
    let templates = ["data.user={{ a }} {{ n }}", "data.assistant={{ b }}"];
    for (row, settings, prompt, answer) in [
        (json!({ "text": "Some text" }), &[][..], String::new(), "<s>Some text</s>"),
        (json!({ "text": "<s>Some text</s>" }), &[], String::new(), "<s>Some text</s>"),
        (json!({ "prompt": "2+2:", "completion": 4 }), &[], "<s>2+2:".to_owned(), "4</s>"),
        (json!({ "prompt": [user], "completion": [assistant] }), &[], asked("Q"), "A<|im_end|>"),
        (
            json!({ "instruction": "Do", "input": "it", "output": "A", "text": "x" }),
            &[],
            asked("Do\n\nit"),
            "A<|im_end|>",
        ),
        (json!({ "instruction": "Do", "input": null, "output": "A" }), &[], asked("Do"), "A<|im_end|>"),
        (json!({ "a": "{{ b }}", "b": "<A>", "n": 7 }), &templates, asked("{{ b }} 7"), "<A><|im_end|>"),
        (
            json!({ "a": "Q", "b": "A" }),
            &["data.prompt={{ a }}\n", "data.completion={{ b }}"],
            "<s>Q\n".to_owned(),
            "A</s>",
        ),
    ] {
        let loaded = load(std::slice::from_ref(&row), settings);
        assert_eq!(loaded.trained(0), [answer], "{row}");
        assert_eq!(loaded.text(0).trim_end(), prompt + answer, "{row}");
    }
}

#[test]
fn generation_starts_with_the_tokens_that_training_did() {
    for (row, template, settings) in [
        (chat(&["Q", "A"]), None, &["data.system=Be brief."][..]),
        (chat(&["Q", "A"]), Some(chat::DEFAULT_TEMPLATE), &[]),
        (json!({ "prompt": "Q", "completion": " A" }), None, &[]),
    ] {
        let Loaded { tokenizer, train, .. } =
            load_file(row.to_string().as_bytes(), template, settings).unwrap();
        let Sample { prompt, answer, .. } = train.sample.unwrap();
        assert_eq!(tokenizer.prompt(&train.prompting, "Q").unwrap(), prompt);
        assert!(tokenizer.stop_tokens().contains(answer.last().unwrap()));
    }
}

#[test]
fn train_on_and_weights_choose_the_turns() {
    let mut row = chat(&["a", "b", "c", "d", "e", "f"]);
    assert_eq!(load(&[row.clone()], &["data.train_on=last"]).trained(0), ["f<|im_end|>"]);
    let all = load(&[row.clone()], &["data.train_on=all"]);
    assert_eq!(all.trained(0), [all.text(0)]);
    row["messages"][3]["weight"] = 0.into();
    assert_eq!(load(&[row], &[]).trained(0), ["b<|im_end|>", "f<|im_end|>"]);
}

#[test]
fn training_on_all_keeps_weights_and_the_limits_of_prompt_and_completion() {
    let mut row = chat(&["a", "b", "c", "d", "e", "f"]);
    for muted in [2, 3] {
        row["messages"][muted]["weight"] = 0.into();
    }
    let all = load(&[row], &["data.train_on=all"]);
    assert_eq!(
        all.trained(0).concat(),
        all.text(0).replace("\nc<|im_end|>", "\n").replace("\nd<|im_end|>", "\n")
    );

    let limits = ["data.max_prompt_length=4", "data.max_completion_length=3", "data.max_length=99"];
    let (question, answer) = ("a question of some length", " an answer of some length");
    for row in [chat(&[question, answer]), json!({ "prompt": question, "completion": answer })] {
        let rows = [row];
        let all = &load(&rows, &[&limits[..], &["data.train_on=all"]].concat()).train.examples.get(0);
        assert_eq!((all.tokens.len(), &all.labels), (7, &all.tokens));
        assert_eq!(all.tokens, load(&rows, &limits).train.examples.get(0).tokens);
    }
}

#[test]
fn content_in_parts_is_joined() {
    let mut row = chat(&["a", "b"]);
    row["messages"][1]["content"] =
        json!([{ "type": "text", "text": "b" }, { "type": "text", "text": " c" }]);
    assert_eq!(load(&[row], &[]).trained(0), ["b c<|im_end|>"]);
}

#[test]
fn a_template_is_read_from_a_tokenizers_json() {
    let stored = json!({ "chat_template": chat::DEFAULT_TEMPLATE });
    let row = chat(&["a", "b"]);
    let loaded = load_with(&stored.to_string(), &row).unwrap();
    assert_eq!(loaded.text(0), "### Instruction:\na\n\n### Response:\nb</s>");
    assert!(load_with("{}", &row).is_err_and(|error| error.cause().contains("has no `chat_template`")));
}

fn rendered(template: &str, row: &Value) -> Result<String> {
    layout::columns::ColumnTemplate::new("", String::new(), template)
        .unwrap()
        .render(row.as_object().unwrap())
}

#[test]
fn a_null_is_never_printed_but_can_be_asked_about() {
    let row = json!({ "a": null, "b": { "z": null, "c": [1, null] } });
    for template in ["{{ a }}", "{{ a|trim }}", "{{ 'x' ~ a }}", "{{ a|string }}", "{{ row['a']|upper }}"] {
        assert!(
            rendered(template, &row).is_err_and(|error| error.cause().ends_with("`a` is null")),
            "{template}"
        );
    }
    assert!(rendered("{{ b.z|trim }}", &row).is_err() && rendered("{{ row.get('x')|trim }}", &row).is_err());
    for (template, want) in [
        ("{% if a %}{{ a }}{% endif %}", ""),
        ("{% if a is not none %}{{ a }}{% endif %}", ""),
        ("{{ a or 'x' }}{{ a|default('y') }}", "xy"),
        ("{{ b.c|join }}", "1"),
        ("{{ b|tojson }}", r#"{"z": null, "c": [1, null]}"#),
    ] {
        assert_eq!(rendered(template, &row).unwrap(), want, "{template}");
    }
}

#[test]
fn proposed_templates_work_and_guess_only_from_telling_names() {
    let proposed = |row: Value| {
        let recipe: toml::Table = layout::columns::propose(row.as_object().unwrap()).parse().unwrap();
        ["user", "assistant"].map(|key| rendered(recipe[key].as_str().unwrap(), &row).unwrap_or_default())
    };
    assert_eq!(proposed(json!({ "instruction": "Q", "response": "A", "category": "x" })), ["Q", "A"]);
    assert_eq!(proposed(json!({ "prompt": "Q", "chosen": "A", "rejected": "x" })), ["Q", "A"]);
    assert_eq!(proposed(json!({ "answer_id": 1, "Question Text": "Q", "Answer": "A" })), ["Q", "A"]);
    assert_eq!(proposed(json!({ "de": "x", "en": "y", "id": 1 })), ["", ""]);
    assert_eq!(rendered("{{ row }}", &json!({ "row": 7 })).unwrap(), "7");
}

#[test]
fn tokenized_rows_lose_only_their_padding() {
    let row = json!({ "input_ids": [1, 5, 6, 1, 1], "labels": [-100, -100, 9, 1, 1], "attention_mask": [0, 1, 1, 1, 0] });
    let example = &load(&[row], &[]).train.examples.get(0);
    assert_eq!(
        (&example.tokens[..], example.targets().collect::<Vec<_>>()),
        (&[5, 6, 1][..], vec![(0, 9), (1, 1)])
    );
}

#[test]
fn limits_cut_what_they_should() {
    let row = json!({ "input_ids": [0, 11, 12, 13, 14, 21, 22, 23], "labels": [-100, -100, -100, -100, -100, 21, 22, 23] });
    let short = json!({ "input_ids": [0, 5] });
    let kept = |settings: &[&str]| -> Vec<Vec<u32>> {
        load(&[row.clone(), short.clone()], settings).train.examples.iter().map(|one| one.tokens).collect()
    };
    assert_eq!(kept(&["data.max_length=6"])[0], [0, 11, 12, 13, 14, 21]);
    assert_eq!(kept(&["data.max_prompt_length=3", "data.max_completion_length=2"])[0], [0, 13, 14, 21, 22]);
    assert_eq!(kept(&["data.max_length=5"]), [[0, 5]]);
    assert_eq!(kept(&["data.max_length=7", "data.overlong=drop"]), [[0, 5]]);
    assert_eq!(kept(&["data.max_length=8", "data.overlong=error"]).len(), 2);

    let rounds = [chat(&["a", "b", "c", "a long second answer"])];
    let limit = format!("data.max_length={}", load(&rounds, &[]).train.examples.get(0).tokens.len() - 3);
    assert!(load(&rounds, &[&limit]).text(0).ends_with("assistant\nb<|im_end|>"));
}

#[test]
fn held_out_rows_are_not_trained() {
    let rows: Vec<Value> = (0..20).map(|number| json!({ "input_ids": [0, number] })).collect();
    let Loaded { train, eval, .. } = load(&rows, &["data.eval_fraction=0.21"]);
    let mut numbers: Vec<u32> =
        train.examples.iter().chain(eval.examples.iter()).map(|row| row.tokens[1]).collect();
    assert_eq!((train.examples.len(), eval.examples.len()), (15, 5));
    assert!(!numbers.is_sorted());
    numbers.sort_unstable();
    assert_eq!(numbers, (0..20).collect::<Vec<_>>());
}

#[test]
fn each_epoch_has_every_row_once_and_grouping_puts_like_lengths_together() {
    let rows: Vec<Value> = (0..203).map(|row| json!({ "input_ids": vec![1; 2 + row] })).collect();
    let train = load(&rows, &[]).train;
    let spread = |group_by_length| {
        let (settings, mut cursor) = (Train { group_by_length, ..Train::default() }, Cursor::default());
        let mut order = Order::new(&train, &settings);
        let epochs = [0, 1].map(|_| (0..51).map(|_| order.take(&mut cursor)).collect::<Vec<_>>());
        assert_eq!(cursor, Cursor { epoch: 2, row: 0 });
        assert_ne!(epochs[0], epochs[1]);
        for steps in &epochs {
            let mut seen = steps.concat();
            assert!(!group_by_length || seen[0] == 202, "the longest row comes first");
            seen.sort_unstable();
            assert_eq!(seen, (0..203).collect::<Vec<_>>());
        }
        epochs[0].iter().map(|rows| rows.iter().max().unwrap() - rows.iter().min().unwrap()).sum::<usize>()
    };
    assert!(4 * spread(true) < spread(false));
}
