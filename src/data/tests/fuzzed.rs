//! Changed copies of each kind of file load, or are refused as bad input.

use std::path::Path;

use serde_json::{Map, Value};

use super::super::source::{self, DataPath};
use super::load_named;
use crate::config::{Data, SampleBy};
use crate::error::Result;
use crate::fuzz::fuzz;
use crate::testing::fixture;

const CHAT: &[u8] = br#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]},
 {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\": 1}"}}], "weight": 1},
 {"role": "tool", "content": 1.50}, {"from": "gpt", "value": "b"}], "tools": [{"name": "f"}], "system": "s"}
"#;

fn fuzz_rows(name: &str, seeds: &[&[u8]], task: &str) {
    fuzz(seeds, |input| {
        let skips = format!("data.skip_bad_rows={}", input.len() % 2 == 0);
        match load_named(name, input, None, &[task, &skips, "data.max_length=64"]) {
            Ok(loaded) => assert_eq!(loaded.train.check().rows, loaded.train.examples.iter().count()),
            Err(error) => assert!(error.is_bad_input(), "{error}"),
        }
    });
}

#[test]
fn json_rows() {
    let list = br#"[{"instruction": "a", "output": 1.0, "history": [["q", "r"]]}, {"instruction": "\u00e9", "output": ""}]"#;
    let tokens = br#"{"input_ids": [1, 2, 3], "labels": [-100, 2, 9], "attention_mask": [1, 1, 1]}"#;
    fuzz_rows("a.json", &[CHAT, list, tokens], "train.task=sft");
    let turns = br#"{"conversations": [{"from": "human", "value": "a"}], "chosen": {"from": "gpt", "value": "b"}, "rejected": [{"role": "assistant", "content": "c"}]}"#;
    fuzz_rows("a.json", &[turns, br#"{"chosen": "a b", "rejected": "a c"}"#], "train.task=dpo");
}

#[test]
fn tables_and_plain_text() {
    let utf16: Vec<u8> =
        "\u{feff}text\tlabel\r\n\"a\tb\"\t0\r\nc\t1".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let seeds = [
        &b"Title,\n\ntext,label\n\"a,\n\"\"b\"\"\",0\ncaf\xc3\xa9,1\n"[..],
        b"text; label\na; x\nb; y\n",
        &utf16,
    ];
    fuzz_rows("a.csv", &seeds, "train.task=classify");
    fuzz_rows("a.txt", &seeds, "train.task=sft");
}

#[test]
fn parquet_and_compressed_files() {
    let parquet = std::fs::read(fixture("parquet/snappy.parquet")).unwrap();
    fuzz_rows("a", &[&parquet, &zstd::encode_all(CHAT, 1).unwrap()], "train.task=sft");
}

/// Runs a reader alone, which is quick enough for many cases. A broken row is `None`, and so is a refused file.
fn parse(path: &DataPath, input: &[u8], settings: &Data) -> Option<Vec<Option<Map<String, Value>>>> {
    std::fs::write(&path.path, input).unwrap();
    let is_header = |names: &[String]| {
        let has = |wanted: &str| names.iter().any(|name| name.trim() == wanted);
        has("text") || (has("prompt") && has("completion"))
    };
    let read = || -> Result<_> {
        let mut rows = Vec::new();
        for item in source::read_with_blank_rows(&path.open()?, settings, &is_header, &mut Vec::new())? {
            let item = item?;
            assert_eq!(item.number as usize, rows.len() + 1);
            let row = item.row.parse(|name| name != "number");
            rows.push(row.inspect_err(|error| assert!(error.is_bad_input(), "{error}")).ok());
        }
        Ok(rows)
    };
    read().inspect_err(|error| assert!(error.is_bad_input(), "{error}")).ok()
}

fn data_path(folder: &Path, name: &str) -> DataPath {
    DataPath::of(&folder.join(name))
}

#[test]
fn json_parser() {
    let seeds: [&[u8]; 6] = [
        CHAT,
        b"\xef\xbb\xbf{\"text\": 1.50, \"number\": 2e3}\r\n// note\n```\n{\"text\": \"\\ud83d\\ude00\"}{\"a\": []},\n\x1a",
        b"[\n  {\n    \"text\": \"caf\xc3\xa9\",\n    \"more\": [{\"a\": null}]\n  },\n  {\n    \"text\": 7\n  }\n]\n",
        b"[{\"a\": \"x\"}, {\"a\": [1.0, {\"b\": \"}\"}]},\n{\"a\": 0.10, \"a\": true}]",
        b"{\n  \"a\": NaN,\n  \"b\": {\"c\": 1}\n}\n{\"a\":\n{\"a\": \"b\"}\n",
        b"{\"version\": [1, {\"rows\": 2}], \"rows\": [\n{\"a\": 1},\n{\"a\": \"]\"}], \"end\": \"}\"}",
    ];
    let folder = tempfile::tempdir().unwrap();
    let whole = data_path(folder.path(), "a.json");
    let mut with_field = whole.clone();
    with_field.options.field = Some("rows".to_owned());
    fuzz(&seeds, |input| {
        let rows = parse(&whole, input, &Data::default());
        parse(&with_field, input, &Data::default());
        // A list that `serde_json` reads whole must give the same rows, each with the same columns.
        if let Ok(want) = serde_json::from_slice::<Vec<Map<String, Value>>>(input) {
            let rows = rows.unwrap();
            assert_eq!(rows.len(), want.len());
            for (row, want) in rows.iter().zip(&want) {
                assert!(row.as_ref().unwrap().keys().eq(want.keys()));
            }
        }
    });
}

#[test]
fn table_and_text_parsers() {
    let utf16: Vec<u8> =
        "\u{feff}text\tlabel\r\n\"a\tb\"\t0\r\nc\t1".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let seeds = [
        "Title, March\n\nprompt,completion\n\"a,\n\"\"b\"\"\",0\n,\ncafé,1\n".as_bytes(),
        b"sep=;\r\ntext; label;\r\na; x;\r\n\r\nb; y;\r\n\x1a",
        "\u{feff},text,id\n0,a,1,\n1,é,2,\n\u{feff},text,id\n".as_bytes(),
        b"text\tlabel\n\"Go\" on\t0\nsay \"no\t1\n",
        b"text|n\rone|1\r\r \rtwo|2",
        &utf16,
    ];
    let folder = tempfile::tempdir().unwrap();
    let headerless = Data { columns: Some(vec!["text".to_owned(), "label".to_owned()]), ..Data::default() };
    let japanese = Data { encoding: Some("shift_jis".to_owned()), ..Data::default() };
    let paragraphs = Data { sample_by: Some(SampleBy::Paragraph), ..Data::default() };
    let mut of_card = data_path(folder.path(), "a.csv");
    of_card.options.separator = Some(b';');
    of_card.options.quoting = Some(false);
    fuzz(&seeds, |input| {
        for name in ["a.csv", "a.tsv", "a.txt"] {
            parse(&data_path(folder.path(), name), input, &Data::default());
        }
        parse(&data_path(folder.path(), "a.csv"), input, &headerless);
        parse(&data_path(folder.path(), "a.tsv"), input, &japanese);
        parse(&data_path(folder.path(), "a.txt"), input, &paragraphs);
        parse(&of_card, input, &Data::default());
    });
}

#[test]
fn parquet_parser() {
    let seeds =
        ["snappy", "zstd"].map(|name| std::fs::read(fixture(&format!("parquet/{name}.parquet"))).unwrap());
    let folder = tempfile::tempdir().unwrap();
    fuzz(&[&seeds[0], &seeds[1]], |input| {
        parse(&data_path(folder.path(), "a.parquet"), input, &Data::default());
    });
}
