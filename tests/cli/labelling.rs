//! A tag for each word, a set of tags for a text, and a number for a text.

use std::sync::Arc;

use parquet::data_type::{ByteArray, ByteArrayType, Int64Type};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::{Value, json};

use crate::outputs::{
    UNROUNDED, assert_all_close, assert_contains, copy_rows, json_lines, list, number, predict, scores,
    workspace_with_bert, write_rows,
};
use crate::workspace::{Workspace, assert_close};

const WORDS: &str = "model.name_or_path=base train.task=token_classify";
const TAGS: &str = "model.name_or_path=base train.task=multi_label";
const NUMBERS: &str = "model.name_or_path=base train.task=regress";

fn preview(workspace: &Workspace, settings: &str) -> Vec<Value> {
    json_lines(&workspace.run(&format!("preview --adapter lora.toml --json --rows 10 {settings}")))
}

/// The tags' indices in previewed rows, without the tokens that have none.
fn word_labels(rows: &[Value]) -> Vec<i64> {
    let labels = rows.iter().flat_map(|row| list(&row["labels"])).map(|label| label.as_i64().unwrap());
    labels.filter(|label| *label != -100).collect()
}

/// Two models' predictions have the same tags, and entities with the same scores.
fn assert_same_entities(got: &[Value], want: &[Value]) {
    let tags = |rows: &[Value]| Vec::from_iter(rows.iter().map(|row| row["tags"].clone()));
    assert_eq!(tags(got), tags(want));
    let entity_scores =
        |rows: &[Value]| Vec::from_iter(rows.iter().flat_map(|row| scores(list(&row["entities"]))));
    assert_all_close(&entity_scores(got), &entity_scores(want));
}

/// Writes two sentences to `rows.jsonl`, and returns them as `preview` prints them.
fn previewed_sentences(workspace: &Workspace) -> Vec<Value> {
    let rows = [
        json!({ "tokens": ["hot", "tea", "please"], "ner_tags": ["B-drink", "I-drink", "O"] }),
        json!({ "tokens": ["#", "mocha"], "ner_tags": ["O", "B-drink"] }),
    ];
    write_rows(workspace, "rows.jsonl", rows);
    let previewed = preview(workspace, WORDS);
    assert_eq!(word_labels(&previewed), [1, 2, 0, 0, 1]);
    previewed
}

#[test]
fn conll_in_any_dialect_gives_the_same_rows_as_json() {
    let workspace = workspace_with_bert();
    let want = previewed_sentences(&workspace);
    let tabs = "hot\tB-drink\ntea\tI-drink\nplease\tO\n\n#\tO\nmocha\tB-drink\n";
    let of_2003 = "-DOCSTART- -X- -X- O\n\nhot JJ B-NP B-drink\ntea NN I-NP I-drink\nplease UH O O\n\n\n\
                   -DOCSTART- -X- -X- O\n\n# SYM O O\nmocha NN B-NP B-drink";
    for (name, text) in [
        ("tabs.conll", tabs.to_owned()),
        ("spaces.conll", tabs.replace('\t', " ")),
        ("crlf.conll", tabs.replace('\n', "\r\n")),
        ("bom.conll", format!("\u{feff}{tabs}")),
        ("documents.conll", of_2003.to_owned()),
        ("comments.conll", format!("# sent_id = 1\n{}", tabs.replace("\n\n", "\n\n# sent_id = 2\n"))),
        ("train.txt", tabs.to_owned()),
    ] {
        workspace.write(name, text);
        assert_eq!(preview(&workspace, &format!("{WORDS} data.train={name}")), want, "{name}");
    }
}

#[test]
fn a_ragged_line_of_conll_is_named() {
    let workspace = workspace_with_bert();
    workspace.write("rows.conll", "hot B-drink\ntea I-drink\n\na O\nlarge mocha B-drink\n");
    let message = workspace.refuses(&format!("train --adapter lora.toml {WORDS} data.train=rows.conll"));
    assert_contains(&message, "rows.conll");
    assert_contains(&message, "line 5 fills 3 of its columns");
}

#[test]
fn numeric_tags_of_words_need_their_names() {
    let workspace = workspace_with_bert();
    let want = previewed_sentences(&workspace);
    let rows = [
        json!({ "tokens": ["hot", "tea", "please"], "ner_tags": [1, 2, 0] }),
        json!({ "tokens": ["#", "mocha"], "ner_tags": [0, 1] }),
    ];
    write_rows(&workspace, "rows.jsonl", rows);
    let message = workspace.refuses(&format!("train --adapter lora.toml {WORDS}"));
    assert_contains(&message, "the tags are numbers");
    assert_contains(&message, "labels = [");
    assert_eq!(preview(&workspace, &format!(r#"{WORDS} data.labels=["O","B-drink","I-drink"]"#)), want);
}

/// The two sentences as Python's `datasets` stores them: the tags are numbers, and the metadata has their names.
fn parquet_of_sentences() -> Vec<u8> {
    let schema = "message rows {
        required group tokens (LIST) { repeated group list { required binary element (UTF8); } }
        required group ner_tags (LIST) { repeated group list { required int64 element; } }
    }";
    let class_label = json!({ "names": ["I-drink", "O", "B-drink"], "_type": "ClassLabel" });
    let features = json!({ "ner_tags": { "feature": class_label, "_type": "List" } });
    let metadata =
        KeyValue::new("huggingface".to_owned(), json!({ "info": { "features": features } }).to_string());
    let properties = WriterProperties::builder().set_key_value_metadata(Some(vec![metadata])).build();
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Arc::new(properties)).unwrap();

    let words = ["hot", "tea", "please", "#", "mocha"].map(ByteArray::from);
    let definitions: &[i16] = &[1; 5];
    // The repetition level 0 starts a row.
    let repetitions: &[i16] = &[0, 1, 1, 0, 1];
    let mut group = file.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<ByteArrayType>().write_batch(&words, Some(definitions), Some(repetitions)).unwrap();
    column.close().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<Int64Type>().write_batch(&[2, 0, 1, 1, 2], Some(definitions), Some(repetitions)).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    file.into_inner().unwrap()
}

#[test]
fn parquet_names_its_numeric_tags_in_its_metadata() {
    let workspace = workspace_with_bert();
    let want = previewed_sentences(&workspace);
    workspace.write("rows.parquet", parquet_of_sentences());
    assert_eq!(preview(&workspace, &format!("{WORDS} data.train=rows.parquet")), want);
}

#[test]
fn each_word_of_a_long_row_is_labelled_in_exactly_one_window() {
    let workspace = workspace_with_bert();
    let words = ["tea", "a", "lemonade", "thé", "the"].repeat(8);
    // Each word has a tag of its own, so that one that is lost or repeated shows.
    let tags = Vec::from_iter((0..words.len()).map(|index| format!("B-{index:02}")));
    write_rows(&workspace, "rows.jsonl", [json!({ "tokens": words, "ner_tags": tags })]);
    let windows = preview(&workspace, &format!("{WORDS} data.max_length=16"));
    assert!(windows.len() > 2);
    assert!(windows.iter().all(|window| list(&window["input_ids"]).len() <= 16));
    assert_eq!(word_labels(&windows), Vec::from_iter(0..words.len() as i64));
}

#[test]
fn a_long_text_gets_a_tag_for_each_word_and_entities_whose_offsets_slice_it() {
    let workspace = workspace_with_bert();
    // No tag is `O`, so every word is in an entity, whatever the model learns.
    let row = json!({ "tokens": ["large", "hot", "tea"], "ner_tags": ["B-size", "B-drink", "I-drink"] });
    write_rows(&workspace, "rows.jsonl", [row]);
    workspace.train(&format!("{WORDS} {UNROUNDED} train.max_steps=2 data.max_length=16"));

    let texts = ["Zoë  orders thé, 茶 ☕ now. ".repeat(6), "hot tea".to_owned()];
    write_rows(&workspace, "new.jsonl", texts.iter().map(|text| json!({ "text": text })));
    let predicted = predict(&workspace, "run", "new.jsonl");
    assert_eq!(predicted.len(), 2);
    assert_eq!(predicted[0]["words"], json!(["Zoë", "orders", "thé", ",", "茶", "☕", "now", "."].repeat(6)));
    for (row, text) in predicted.iter().zip(&texts) {
        assert_eq!(list(&row["tags"]).len(), list(&row["words"]).len());
        let characters = Vec::from_iter(text.chars());
        let mut covered = String::new();
        for entity in list(&row["entities"]) {
            let [start, end] = ["start", "end"].map(|key| entity[key].as_u64().unwrap() as usize);
            let slice = String::from_iter(&characters[start..end]);
            assert_eq!(entity["text"], slice);
            covered += &slice;
        }
        assert_eq!(covered.replace(' ', ""), text.replace(' ', ""));
    }

    workspace.run("merge --from run --output merged --dtype f32");
    assert_eq!(workspace.json("merged/config.json")["architectures"], json!(["BertForTokenClassification"]));
    let line = format!("predict --from merged --input new.jsonl {UNROUNDED} data.max_length=16");
    assert_same_entities(&json_lines(&workspace.run(&line)), &predicted);
}

#[test]
fn layoutlmv2_and_its_merge_tag_the_words_of_pages() {
    let workspace = Workspace::new();
    workspace.copy_fixture("layoutlmv2", "base");
    workspace.copy_fixture("pages", "pages");
    // The rows find their images in `../pages`.
    let input = "tasks/pages.jsonl";
    copy_rows(&workspace, "pages.jsonl", input);
    workspace.train(&format!(
        "{WORDS} {UNROUNDED} train.max_steps=2 data.train={input} data.box_units=normalized"
    ));

    let pages = json_lines(&workspace.text(input));
    let predicted = predict(&workspace, "run", input);
    assert_eq!(predicted.len(), pages.len());
    for (row, page) in predicted.iter().zip(&pages) {
        assert_eq!(list(&row["tags"]).len(), list(&page["words"]).len());
    }

    workspace.run("merge --from run --output merged --dtype f32");
    let config = workspace.json("merged/config.json");
    assert_eq!(config["architectures"], json!(["LayoutLMv2ForTokenClassification"]));
    let line = format!("predict --from merged --input {input} {UNROUNDED} data.box_units=normalized");
    assert_same_entities(&json_lines(&workspace.run(&line)), &predicted);
}

#[test]
fn every_way_to_write_a_set_of_tags_gives_the_same_rows() {
    let workspace = workspace_with_bert();
    let texts = ["tea", "large lemonade", "large mocha", "a drink"];
    let previewed = |labels: Value| {
        let rows = texts.iter().zip(list(&labels)).map(|(text, own)| json!({ "text": text, "labels": own }));
        write_rows(&workspace, "rows.jsonl", rows);
        preview(&workspace, &format!(r#"{TAGS} data.labels=["hot","iced","large"]"#))
    };
    let names = json!([["hot"], ["iced", "large"], ["hot", "large"], []]);
    let want = previewed(names.clone());
    assert_eq!(Value::from_iter(want.iter().map(|row| row["labels"].clone())), names);
    assert_eq!(previewed(json!([[0], [1, 2], [0, 2], []])), want);
    assert_eq!(previewed(json!([[1, 0, 0], [0, 1, 1], [1, 0, 1], [0, 0, 0]])), want);
    assert_eq!(previewed(json!(["hot", "iced, large", "large|hot", ""])), want);

    let table = "text,hot,iced,large\ntea,1,0,0\nlarge lemonade,0,1,1\nlarge mocha,1,0,1\na drink,0,0,0\n";
    workspace.write("rows.csv", table);
    let settings = format!(r#"{TAGS} data.labels=["hot","iced","large"] data.train=rows.csv"#);
    assert_eq!(preview(&workspace, &settings), want);
}

#[test]
fn a_text_gets_the_tags_that_are_likelier_than_not() {
    let workspace = workspace_with_bert();
    copy_rows(&workspace, "topics.jsonl", "rows.jsonl");
    workspace.train(&format!("{TAGS} {UNROUNDED} data.eval=rows.jsonl"));
    let rows = json_lines(&workspace.text("rows.jsonl"));
    write_rows(&workspace, "new.jsonl", rows.iter().map(|row| json!({ "text": row["text"] })));
    let predicted = predict(&workspace, "run", "new.jsonl");
    assert_eq!(predicted.len(), rows.len());

    let mut losses = Vec::new();
    for (line, row) in predicted.iter().zip(&rows) {
        for (tag, probability) in line["probabilities"].as_object().unwrap() {
            let probability = number(probability);
            assert_eq!(list(&line["labels"]).contains(&json!(tag)), probability > 0.5, "{line}");
            let is_true = list(&row["labels"]).contains(&json!(tag));
            let of_truth = if is_true { probability } else { 1.0 - probability };
            losses.push(-of_truth.ln());
        }
    }
    let loss = losses.iter().sum::<f64>() / losses.len() as f64;
    assert_close(loss, number(&workspace.json("run/summary.json")["eval_loss"]), 1e-4);
}

#[test]
fn a_regression_and_its_merge_predict_the_numbers_that_it_was_evaluated_by() {
    let workspace = workspace_with_bert();
    copy_rows(&workspace, "regress.jsonl", "rows.jsonl");
    workspace.train(&format!("{NUMBERS} {UNROUNDED} data.eval=rows.jsonl"));
    let rows = json_lines(&workspace.text("rows.jsonl"));
    let predicted = scores(&predict(&workspace, "run", "rows.jsonl"));
    let total: f64 =
        predicted.iter().zip(&rows).map(|(score, row)| (score - number(&row["label"])).powi(2)).sum();
    assert_close(total / rows.len() as f64, number(&workspace.json("run/summary.json")["eval_loss"]), 1e-4);

    workspace.run("merge --from run --output merged --dtype f32");
    let config = workspace.json("merged/config.json");
    assert_eq!(config["architectures"], json!(["BertForSequenceClassification"]));
    assert_eq!(config["problem_type"], "regression");
    assert_eq!(config["id2label"], json!({ "0": "LABEL_0" }));
    assert_all_close(&scores(&predict(&workspace, "merged", "rows.jsonl")), &predicted);
}

#[test]
fn a_regression_refuses_a_label_that_is_no_usable_number_with_its_line() {
    let workspace = workspace_with_bert();
    for label in [json!("high"), json!("NaN"), json!(1e30)] {
        let rows = [json!({ "text": "tea", "label": 0.5 }), json!({ "text": "mocha", "label": label })];
        write_rows(&workspace, "rows.jsonl", rows);
        let message = workspace.refuses(&format!("train --adapter lora.toml {NUMBERS}"));
        assert_contains(&message, "rows.jsonl:2");
        assert_contains(&message, "`label` must be a number");
    }
}

#[test]
fn rows_from_which_a_head_would_learn_nothing_are_refused() {
    let workspace = workspace_with_bert();
    for (settings, labels, cause) in [
        (NUMBERS, json!([250_000, 410_000, 180_000]), "the standard deviation 96263.5"),
        (NUMBERS, json!([1999, 2005, 2011]), "the mean 2005.0"),
        (TAGS, json!([[1, 0], [0, 1], [0, 1]]), "has all of the tags"),
        (TAGS, json!(["hot, sweet", "N/A", "cold"]), "a missing value"),
        (TAGS, json!([["hot"], ["cold"], ["hot"]]), "\"classify\""),
    ] {
        write_rows(
            &workspace,
            "rows.jsonl",
            list(&labels).iter().map(|label| json!({ "text": "tea", "label": label })),
        );
        assert_contains(&workspace.refuses(&format!("train --adapter lora.toml {settings}")), cause);
    }
}

#[test]
fn a_text_file_is_predicted_as_conll_if_it_has_the_tags() {
    let workspace = workspace_with_bert();
    previewed_sentences(&workspace);
    workspace.run(&format!("train --adapter lora.toml {WORDS} train.max_steps=1"));
    for (text, words) in
        [("hot B-drink\ntea I-drink\n", json!(["hot", "tea"])), ("hot tea\n", json!(["hot", "tea"]))]
    {
        workspace.write("new.txt", text);
        assert_eq!(predict(&workspace, "run", "new.txt")[0]["words"], words);
    }
}

#[test]
fn a_row_that_is_truncated_keeps_the_tag_of_each_word_that_it_keeps() {
    let workspace = workspace_with_bert();
    let tags = Vec::from_iter((0..40).map(|word| if word == 0 { "B-drink" } else { "O" }));
    write_rows(&workspace, "rows.jsonl", [json!({ "tokens": vec!["a"; 40], "ner_tags": tags })]);
    let rows = preview(&workspace, &format!("{WORDS} data.max_length=18 data.overlong=truncate"));
    assert_eq!((rows.len(), word_labels(&rows).len()), (1, 17));
}

#[test]
fn flags_in_a_tables_cell_need_no_brackets() {
    let workspace = workspace_with_bert();
    workspace.write("rows.csv", "text,labels\ntea,\"1,0,0\"\nmocha,\"0, 1, 1\"\n");
    let rows = preview(&workspace, &format!(r#"{TAGS} data.train=rows.csv data.labels=["x","y","z"]"#));
    assert_eq!(Value::from_iter(rows.iter().map(|row| row["labels"].clone())), json!([["x"], ["y", "z"]]));
}

#[test]
fn conll_with_a_header_is_read_and_misspelt_tags_are_refused() {
    let workspace = workspace_with_bert();
    let want = previewed_sentences(&workspace);
    let settings = format!("{WORDS} data.train=rows.conll");
    workspace
        .write("rows.conll", "Word\tTag\nhot\tB-drink\ntea\tI-drink\nplease\tO\n\n#\tO\nmocha\tB-drink\n");
    assert_eq!(preview(&workspace, &settings), want);
    for (text, cause) in [
        ("hot B-drink\ntea 0\n", "the digit `0`"),
        ("hot B-drink\ntea b-drink\n", "is spelt"),
        ("1 hot B-drink\n2 tea O\n", "numbers the words"),
    ] {
        workspace.write("rows.conll", text);
        assert_contains(&workspace.refuses(&format!("preview --adapter lora.toml {settings}")), cause);
    }
}

#[test]
fn an_adapter_with_another_kind_of_head_is_no_start() {
    let workspace = workspace_with_bert();
    previewed_sentences(&workspace);
    workspace.run(&format!("train --adapter lora.toml {WORDS} train.max_steps=1"));
    let message = workspace
        .refuses(&format!("train --adapter lora.toml {NUMBERS} lora.init_from=run train.output_dir=next"));
    assert_contains(&message, "is an adapter for \"token_classify\"");
    assert_contains(&message, "peft merge");
}
