//! The check of the data, the cache, packing, and a template's tokens and date.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use crate::workspace::{ADAPTER, Workspace};

fn log_of(workspace: &Workspace, line: &str) -> (String, String) {
    let output = workspace.command(line).output().unwrap();
    let [printed, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{log}");
    (printed, log)
}

#[test]
fn preview_shows_the_check_of_the_data() {
    let workspace = Workspace::new();
    let long = "Yes, and more. ".repeat(9);
    let rows = format!(
        "Our rows\nQuestion;Answer;id\nTea?;Yes.;1\nTea?;Yes.;2\nMilk?;;3\nBroken\nSugar?;{long};5\nCaf\u{e9}?;</s>;6\n"
    );
    workspace.write("a.csv", rows);
    workspace.write("b.jsonl", r#"{"question": "Tea?", "answer": "Yes."}"#);
    let settings = "data.train=a.csv data.eval=b.jsonl data.max_length=64 data.skip_bad_rows=true";
    insta::assert_snapshot!(log_of(&workspace, &format!("preview --adapter lora.toml {settings}")).1);
}

#[test]
fn the_cache_serves_the_same_content_and_nothing_else() {
    let workspace = Workspace::new();
    let row =
        |at: usize| json!({ "question": format!("Is {at} odd?"), "answer": "No.", "pad": "x".repeat(3000) });
    let rows: String = (0..100).map(|at| format!("{}\n", row(at % 99))).collect();
    workspace.write("a.jsonl", &rows);
    let preview = |more: &str| {
        log_of(&workspace, &format!("preview --adapter lora.toml --rows 200 data.train=a.jsonl {more}"))
    };
    let entries = || -> Vec<PathBuf> {
        fs::read_dir(workspace.path("cache")).unwrap().map(|entry| entry.unwrap().path()).collect()
    };
    let first = preview("");
    let entry = entries().remove(0);
    // A second name for the file shows whether it is replaced.
    fs::hard_link(&entry, workspace.path("same")).unwrap();
    assert_eq!(preview(""), first);
    workspace.write("b.jsonl", &rows);
    assert_eq!(preview("data.train=b.jsonl").0, first.0.replace("a.jsonl", "b.jsonl"));
    assert_eq!(entries().len(), 1);

    let mut bytes = workspace.read("same");
    bytes[40] ^= 1;
    workspace.write("same", bytes);
    let (printed, log) = preview("");
    assert!(printed == first.0 && log.contains("is damaged; tokenizing again"), "{log}");

    workspace.write("b.jsonl", rows.replace("Is 7 ", "Is 8 "));
    workspace.write("plain.jinja", "{% for m in messages %}{{ m.content }}</s>{% endfor %}");
    for change in
        ["data.train=b.jsonl", "data.chat_template=plain.jinja", "data.train_on=all", "data.system=Hi"]
    {
        assert_ne!(preview(change).0.replace("b.jsonl", "a.jsonl"), first.0, "{change}");
    }
    let mut tokenizer = workspace.json("llama/tokenizer.json");
    tokenizer["model"]["merges"] = json!([]);
    workspace.write("llama/tokenizer.json", tokenizer.to_string());
    assert_ne!(preview("").0, first.0);
}

#[test]
fn packed_rows_train_as_they_do_apart() {
    let workspace = Workspace::new();
    let exact = "model.compute_dtype=f32 train.optim=adamw_torch train.adam_epsilon=1e-5 train.max_steps=2";
    workspace
        .train(&format!("{exact} train.per_device_train_batch_size=1 train.gradient_accumulation_steps=14"));
    let packed =
        format!("{exact} train.packing=true train.output_dir=packed train.per_device_train_batch_size=1");
    workspace.train(&format!("{packed} data.max_length=1000"));
    workspace.assert_same_run("packed", "run");

    workspace.train(&format!("{packed} data.max_length=80 train.max_steps=-1 --overwrite"));
    let tokens: Vec<u64> =
        workspace.metrics("packed").iter().map(|line| line["tokens"].as_u64().unwrap()).collect();
    assert_eq!(json!(tokens.last()), workspace.metrics("run")[0]["tokens"]);
    assert!(
        tokens.len() < 14 && tokens[0] <= 80 && tokens.windows(2).all(|pair| pair[1] - pair[0] <= 80),
        "{tokens:?}"
    );
}

#[test]
fn template_tokens_that_were_never_trained_are_found_before_step_one() {
    let workspace = Workspace::new();
    workspace.write("a.csv", "question,answer\nTea?,Yes.\n");
    let train = "train --adapter lora.toml data.train=a.csv train.max_steps=1 --overwrite";
    assert!(!log_of(&workspace, train).1.contains("never trained"));

    let tokens = workspace.json("llama/tokenizer.json")["added_tokens"].clone();
    let id = |text: &str| {
        tokens.as_array().unwrap().iter().find(|token| token["content"] == text).unwrap()["id"].as_u64()
    };
    let mut bytes = workspace.read("llama/model.safetensors");
    let (header, tensors) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let table = tensors.info("model.embed_tokens.weight").unwrap();
    let row = |id: u64| {
        let start = 8 + header + table.data_offsets.0 + id as usize * table.shape[1] * 2;
        start..start + table.shape[1] * 2
    };
    let [start, end] = ["<|im_start|>", "<|im_end|>"].map(|text| row(id(text).unwrap()));
    bytes.copy_within(start, end.start);
    workspace.write("llama/model.safetensors", &bytes);
    assert!(log_of(&workspace, train).1.contains("warning: the base model was never trained"));
    bytes[end].fill(0);
    workspace.write("llama/model.safetensors", &bytes);
    insta::assert_snapshot!(workspace.refuses(train));
    assert!(
        !log_of(&workspace, &format!(r#"{train} lora.modules_to_save=["embed_tokens","lm_head"]"#))
            .1
            .contains("never")
    );
}

#[test]
fn a_run_whose_template_writes_the_date_resumes_on_another_day() {
    let workspace = Workspace::new();
    workspace.write("a.csv", "question,answer\nTea?,Yes.\n");
    workspace.write(
        "dated.jinja",
        "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}</s>{% endfor %}",
    );
    let dated = "data.train=a.csv data.chat_template=dated.jinja train.lr_scheduler_type=constant";
    workspace.train(&format!("{dated} data.template_date=1999-01-01 train.output_dir=whole"));
    workspace.train(&format!("{dated} data.template_date=1999-01-01 train.max_steps=2"));
    workspace.train(&format!("{dated} --resume"));
    assert!(workspace.read(&format!("run/{ADAPTER}")) == workspace.read(&format!("whole/{ADAPTER}")));
}

#[test]
fn a_parquet_value_on_which_the_library_panics_is_bad_input_and_prints_no_panic() {
    let schema = parquet::schema::parser::parse_message_type("message row { required int32 text (DATE); }");
    let schema = schema.unwrap().into();
    let mut writer =
        parquet::file::writer::SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<parquet::data_type::Int32Type>().write_batch(&[0, i32::MAX], None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    let workspace = Workspace::new();
    workspace.write("a.parquet", writer.into_inner().unwrap());

    let line = "preview --adapter lora.toml data.train=a.parquet data.skip_bad_rows=true";
    let output = workspace.command(line).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2), "{log}");
    assert!(log.contains("a.parquet as Parquet: it is damaged") && !log.contains("panicked"), "{log}");
}
