//! Changed copies of each kind of file load, or are refused as bad input.

use super::load_named;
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
        &b"Title,\n\ntext,label\n\"a,\n\"\"b\"\"\",0\ncaf\xe9,1\n"[..],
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
