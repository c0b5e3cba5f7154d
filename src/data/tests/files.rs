//! Every format, and every way of saving it, gives the tokens of the clean file.

use std::io::Write;

use serde_json::json;

use super::super::source::{self, DataFile, MAX_ROW_BYTES};
use super::{Loaded, load, load_named};
use crate::config::Data;
use crate::testing::{Expected, fixture};

const LINES: &str = "{\"question\": \"Café’s “price”?\", \"answer\": \"£1.50\"}\n\
                     {\"question\": \"007\", \"answer\": \"null\"}\n\
                     {\"question\": \"Two\\nlines\", \"answer\": \"1.50\"}\n";
const TABLE: &str = "question,answer\nCafé’s “price”?,£1.50\n007,null\n\"Two\nlines\",1.50\n";

fn read(name: &str, contents: impl AsRef<[u8]>, settings: &[&str]) -> Loaded {
    load_named(name, contents.as_ref(), None, settings).unwrap_or_else(|error| panic!("{error}"))
}

fn refusal(name: &str, contents: impl AsRef<[u8]>, settings: &[&str]) -> String {
    let error = load_named(name, contents.as_ref(), None, settings).err().unwrap();
    assert!(error.is_bad_input(), "{error}");
    error.to_string()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let asked = |(question, answer)| super::chat(&[question, answer]);
    let want = load(&[("Café’s “price”?", "£1.50"), ("007", "null"), ("Two\nlines", "1.50")].map(asked), &[])
        .texts();
    let listed = format!("[\n{}\n]", LINES.trim_end().replace("}\n", "},\n"));
    for (name, text) in [
        ("a.jsonl", LINES.to_owned()),
        ("a.txt", LINES.to_owned()),
        ("a.jsonl", LINES.replace("\"1.50\"", "1.50").replace("question", "Question ")),
        ("a.jsonl", LINES.replace("{", "\n{\n  ").replace("}", "\n},")),
        ("a.jsonl", LINES.replace("}\n", "}")),
        ("a.json", listed.replace('\n', "")),
        ("a.txt", listed.clone()),
        ("a.json", listed),
        ("a.csv", TABLE.to_owned()),
        ("a.CSV", format!("Our questions,\n,\n{}", TABLE.replace("question,answer", "QUESTION ,Answer"))),
        ("a.csv", TABLE.replace(',', ";")),
        ("a.tsv", TABLE.replace(',', "\t")),
        ("a.txt", TABLE.replace(',', "\t")),
        ("a.txt", format!("Our questions\n\n{}", TABLE.replace(',', "\t"))),
        ("a.csv", format!("Training rows, March\n\n{TABLE}")),
        ("a.csv", format!("Exported,2024-03-01\nBy,Ann\n,\n{TABLE}")),
    ] {
        let (start, rest) = text.as_bytes().split_at(20);
        for (way, saved) in [
            text.clone().into_bytes(),
            format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")).into_bytes(),
            utf16(&format!("\u{feff}{text}"), u16::to_le_bytes),
            utf16(&format!("\u{feff}{text}"), u16::to_be_bytes),
            [gzip(start), gzip(rest)].concat(),
            zstd::encode_all(text.as_bytes(), 1).unwrap(),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(read(name, saved, &[]).texts(), want, "{name}, saved in way {way}:\n{text}");
        }
    }
    assert_eq!(read("a.csv.gz", gzip(TABLE.as_bytes()), &[]).texts(), want);
    let templates = ["data.user={{ question }}", "data.assistant={{ answer }}"];
    assert_eq!(
        read("a", LINES.replace("\"1.50\"", "1.50").replace("answer", "Answer"), &templates).texts(),
        want
    );
}

#[test]
fn a_number_that_a_template_computes_with_stays_a_number() {
    let template = ["data.text={{ price }} {{ 'high' if score > 2 else 'low' }}"];
    assert_eq!(read("a", r#"{"price": 1.50, "score": 1.50}"#, &template).texts(), ["<s>1.50 low</s>"]);
}

#[test]
fn a_byte_order_mark_decides_the_encoding_and_else_the_recipe_does() {
    let named = ["data.encoding=windows-1250"];
    assert_eq!(read("a.csv", b"text\n\xd8eka te\xe8e\n", &named).texts(), ["<s>Řeka teče</s>"]);
    let marked = "\u{feff}text\nŘeka teče\n";
    for saved in [marked.as_bytes().to_vec(), utf16(marked, u16::to_be_bytes)] {
        assert_eq!(read("a.csv", saved, &named).texts(), ["<s>Řeka teče</s>"]);
    }
    assert_eq!(read("a.csv", "text\na\0\n", &[]).texts(), ["<s>a\0</s>"]);
    let unmarked = utf16("text\nŘeka\n", u16::to_le_bytes);
    assert_eq!(read("a.csv", unmarked, &["data.encoding=utf-16le"]).texts(), ["<s>Řeka</s>"]);
}

#[test]
fn invalid_bytes_in_any_encoding_are_an_error_with_their_line_and_are_never_skipped() {
    let half_a_character = [utf16("\u{feff}a\r\nb", u16::to_le_bytes), b"\x00\xd8c\x00".to_vec()].concat();
    let far_down = [&b"{\"text\": \"a\"}\r\n".repeat(9000)[..], b"{\"text\": \"\xe9\"}"].concat();
    let skips = "data.skip_bad_rows=true";
    for (name, contents, setting, want) in [
        ("a.csv", &b"text\n\xd8eka te\xe8e\n"[..], skips, "a.csv:2: this is not UTF-8 text"),
        ("a.csv", b"text\r\"caf\xc3\xa9\rcaf\xe9\"\r", skips, "a.csv:3: this is not UTF-8 text"),
        ("a.jsonl", &far_down, skips, "a.jsonl:9001: this is not UTF-8 text"),
        ("a.txt", b"a\nb\ncaf\xc3", "data.sample_by=document", "a.txt:3: this is not UTF-8 text"),
        ("a.txt", &half_a_character, skips, "a.txt:2: this is not UTF-16LE text"),
        (
            "a.tsv",
            b"text\n\x82\xa0\n\x82 \n",
            "data.encoding=shift_jis",
            "a.tsv:3: this is not Shift_JIS text",
        ),
        (
            "a.txt",
            &utf16("да\nнет\n", u16::to_le_bytes),
            skips,
            "a.txt:1: this line has a NUL byte, as UTF-16",
        ),
    ] {
        let message = refusal(name, contents, &[setting]);
        assert!(message.contains(want) && message.contains("`data.encoding`"), "{message}");
    }
}

#[test]
fn characters_and_line_ends_that_straddle_the_readers_buffers_stay_whole() {
    // Lines of seven bytes put each of their bytes at the end of some buffer whose size is a power of two.
    let file = tempfile::NamedTempFile::with_suffix(".txt").unwrap();
    std::fs::write(&file, "é€\r\n".repeat(70_000)).unwrap();
    let file = DataFile::open(file.path()).unwrap();
    let mut lines = 0;
    for item in
        source::read(&file, &Data::default(), &|_| false, &mut Vec::new()).unwrap().map(Result::unwrap)
    {
        lines += 1;
        assert_eq!(item.position.line, lines);
        assert_eq!(item.row.parse(|_| true).unwrap()["text"], "é€");
    }
    assert_eq!(lines, 70_000);
}

#[test]
fn plain_text_is_split_into_lines_paragraphs_or_documents() {
    let rows =
        |settings: &[&str]| read("a.txt", "\r\none\r\n two\r\n \r\n\r\nthree", settings).texts().concat();
    assert_eq!(rows(&[]), "<s>one</s><s> two</s><s>three</s>");
    assert_eq!(rows(&["data.sample_by=paragraph"]), "<s>one\n two</s><s>three</s>");
    assert_eq!(rows(&["data.sample_by=document"]), "<s>one\n two\n \n\nthree</s>");
}

#[test]
fn a_text_file_with_unknown_columns_is_read_by_lines_only_on_request() {
    let sheet = "en\tde\ntea\tTee\nmilk\tMilch\n";
    assert!(refusal("a.txt", sheet, &[]).contains("has columns between tabs"));
    assert_eq!(read("a.txt", sheet, &["data.sample_by=line"]).texts()[1], "<s>tea\tTee</s>");
    assert_eq!(read("a.txt", "\tone\n\ttwo\n\tthree\n", &[]).texts().len(), 3);
}

#[test]
fn parquet_as_pyarrow_writes_it_gives_each_row_its_own_keys() {
    let rows = Expected::json("parquet-rows");
    let want = read("a.json", rows.to_string(), &[]).texts();
    assert!(want[0].contains("city") && !want[0].contains("minutes") && want[1].contains("minutes"));
    for compression in ["snappy", "zstd"] {
        let bytes = std::fs::read(fixture(&format!("parquet/{compression}.parquet"))).unwrap();
        assert_eq!(read("a.parquet", &bytes, &[]).texts(), want);
        assert_eq!(read("a", gzip(&bytes), &[]).texts(), want);
        assert!(refusal("a.parquet", &bytes[..bytes.len() - 9], &[]).contains("as Parquet"));
    }
}

#[test]
fn a_broken_row_is_an_error_with_its_line_unless_it_is_skipped_and_counted() {
    let deep = format!("{{\"text\": {}{}}}", "[".repeat(500), "]".repeat(500));
    let long = json!({ "text": "a".repeat(MAX_ROW_BYTES) });
    for (broken, cause) in [
        ("{\"text\": \"cut", "not valid JSON"),
        ("{\"text\": \"b\"", "not valid JSON"),
        ("{\"text\": \"b\"} c\"}", "not valid JSON"),
        ("{'text': 'b'}", "not valid JSON"),
        ("```json", "a Markdown fence"),
        ("// Exported today", "a comment"),
        ("7", "not an object"),
        ("{\"text\": [1]}", "`text` must be text"),
        ("{\"text\":", "cut short"),
        ("{\"text\": NaN}", "not valid JSON"),
        ("{\"text\": \"b\",}", "trailing comma"),
        ("{\n  \"text\": NaN,\n  \"more\": {\"text\": \"b\"}\n}", "not valid JSON"),
        ("{\"text\": \"\\ud83d\"}", "cannot read this JSON"),
        (&deep, "recursion limit"),
        (&long.to_string(), "more than 4 MiB"),
    ] {
        let text = format!("{{\"text\": \"a\"}}\n\n{broken}\n{{\"text\": \"c\"}}\n");
        let message = refusal("a.jsonl", &text, &[]);
        assert!(message.contains("a.jsonl:3: ") && message.contains(cause), "{message}");
        let loaded = read("a.jsonl", &text, &["data.skip_bad_rows=true"]);
        assert_eq!(loaded.texts(), ["<s>a</s>", "<s>c</s>"]);
        let warning = &loaded.train.check().warnings[0];
        assert!(warning.starts_with("1 of 3 rows skipped") && warning.contains("a.jsonl:3;"), "{warning}");
    }
}

#[test]
fn a_broken_row_of_a_list_is_skipped_and_counted_if_it_has_its_own_lines() {
    let rows = json!([{ "text": "a" }, { "text": "broken", "more": [{ "text": "b" }] }, { "text": "c" }]);
    let one_on_each_line = format!("[\n{},\n{},\n{}\n]", rows[0], rows[1], rows[2]);
    for (text, place) in [(format!("{rows:#}"), "a.json:5 (row 2);"), (one_on_each_line, "a.json:3 (row 2);")]
    {
        let loaded = read("a.json", text.replace("\"broken\"", "NaN"), &["data.skip_bad_rows=true"]);
        assert_eq!(loaded.texts(), ["<s>a</s>", "<s>c</s>"]);
        let warning = &loaded.train.check().warnings[0];
        assert!(warning.starts_with("1 of 3 rows skipped") && warning.contains(place), "{warning}");
    }
}

#[test]
fn a_list_that_is_larger_than_the_readers_buffer_keeps_every_row_and_its_line() {
    let sizes = [MAX_ROW_BYTES - 100, 1, 2 << 20, 6 << 20, 1];
    let rows = sizes.map(|size| format!("{{\"text\": \"{}\"}}", "a".repeat(size)));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("[{}]", rows.join(",\n"))).unwrap();
    let file = DataFile::open(file.path()).unwrap();
    let items = source::read(&file, &Data::default(), &|_| false, &mut Vec::new()).unwrap();
    let mut got = Vec::new();
    for item in items.map(Result::unwrap) {
        let size = item.row.parse(|_| true).ok().map(|row| row["text"].as_str().unwrap().len());
        got.push((item.position.line, size));
    }
    assert_eq!(got, [(1, Some(sizes[0])), (2, Some(1)), (3, Some(sizes[2])), (4, None), (5, Some(1))]);
}

#[test]
fn no_wrong_byte_in_json_loses_a_row_in_silence() {
    let rows = json!([{ "a": "x" }, { "a": ["y"] }, { "a": "z" }]);
    let lines = format!("{}\n{}\n{}\n", rows[0], rows[1], rows[2]);
    let indented = format!("{:#}\n{:#}\n{:#}\n", rows[0], rows[1], rows[2]);
    let file = tempfile::NamedTempFile::with_suffix(".json").unwrap();
    let count_rows = |text: &str| {
        std::fs::write(&file, text).unwrap();
        let file = DataFile::open(file.path()).ok()?;
        let items = source::read(&file, &Data::default(), &|_| false, &mut Vec::new()).ok()?;
        items.map(|item| item.ok()?.row.parse(|_| true).ok().map(|_| 1)).sum::<Option<usize>>()
    };
    for whole in [lines, indented, rows.to_string(), format!("{rows:#}")] {
        assert_eq!(count_rows(&whole), Some(3));
        for at in 0..whole.len() {
            for wrong in ["", "\"", "{", "}", "[", "]", ",", "\n", "#"] {
                let damaged = format!("{}{wrong}{}", &whole[..at], &whole[at + 1..]);
                assert!(matches!(count_rows(&damaged), None | Some(3)), "{damaged}");
            }
        }
    }
}

#[test]
fn damage_that_hides_how_many_rows_are_lost_is_never_skipped() {
    let many = gzip(LINES.repeat(9).as_bytes());
    for (name, contents, cause) in [
        ("a.json", &b"[{\"text\": \"a\"}, {\"text\": \"b\"}"[..], "ends before its list does"),
        (
            "a.json",
            b"[{\"text\": \"a\"}, {\"text\": \"b}, {\"text\": \"c\"}]",
            "(row 2): this is not valid JSON",
        ),
        ("a.json", b"[{\"text\": \"a\"}]\n[{\"text\": \"b\"}]", "more follows the list"),
        (
            "a.json",
            b"[\n{\"text\": NaN}, {\"text\": \"b\"},\n{\"text\": \"c\"}\n]",
            "a.json:2 (row 1): this is not valid JSON",
        ),
        (
            "a.jsonl",
            b"{\"text\": \"a\"}\n{\"text\": NaN}{\"text\": \"c\"}\n",
            "a.jsonl:2: this is not valid JSON",
        ),
        (
            "a.jsonl",
            b"{\"text\": \"a\"} {\"text\": NaN} {\"text\": \"c\"}\n",
            "a.jsonl:1: this is not valid JSON",
        ),
        (
            "a.json",
            b"```json\n[{\"text\": \"a\"}, {\"text\": \"b\"}]\n```",
            "a.json:2: this line is a list of rows",
        ),
        ("a.jsonl", &b"{\"text\":\n".repeat(100), "a.jsonl:1: this row is cut short"),
        ("a.csv", b"text\na\n\"b\nc\nd\n", "a.csv:3: a cell opens a quote"),
        ("a.jsonl.gz", &many[..many.len() - 20], "damaged or incomplete"),
        ("a.csv", b"PK\x03\x04", "spreadsheet"),
    ] {
        let message = refusal(name, contents, &["data.skip_bad_rows=true"]);
        assert!(message.contains(cause), "{message}");
    }
}
