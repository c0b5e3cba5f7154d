//! CSV and TSV files.

use serde_json::{Value, json};

use super::super::source::{self, DataFile};
use crate::config::Data;
use crate::error::Result;

/// Each row after its line.
fn read(name: &str, text: &str, names: Option<&[String]>) -> Result<Value> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), text).unwrap();
    let settings = Data { columns: names.map(<[String]>::to_vec), ..Data::default() };
    let is_header = |names: &[String]| names.iter().any(|name| name == "text");
    let items =
        source::read(&DataFile::open(&folder.path().join(name))?, &settings, &is_header, &mut Vec::new())?;
    let row = |item: source::Item| {
        let line = item.position.line;
        Ok(json!([line, item.row.parse(|_| true).map_err(|error| error.at(format!("{name}:{line}")))?]))
    };
    items.map(|item| row(item?)).collect()
}

#[test]
fn tables_as_programs_save_them_give_the_same_rows_with_their_lines() {
    let rows = |lines: [usize; 2]| json!([[lines[0], { "text": "Say \"hi\", then; go", "id": "007" }], [lines[1], { "text": " NA", "id": "1.50" }]]);
    for (name, text, lines) in [
        ("a.csv", "text,id\n\"Say \"\"hi\"\", then; go\",007\n NA,1.50", [2, 3]),
        ("a.CSV", "text, id\r\n\r\n\"Say \"\"hi\"\", then; go\",007\r\n,\r\n NA,1.50\r\n", [3, 5]),
        ("a.csv", "sep=;\nMy rows;\n\ntext;id\n\"Say \"\"hi\"\", then; go\";007;\n NA;1.50;\n", [5, 6]),
        ("a.csv", "text,id,\n\"Say \"\"hi\"\", then; go\",007,\n NA,1.50\n", [2, 3]),
        ("a.csv", "My rows, March\n\ntext,id\n\"Say \"\"hi\"\", then; go\",007\n NA,1.50\n", [4, 5]),
        ("a.csv", "text, id\r\"Say \"\"hi\"\", then; go\", 007\r NA, 1.50", [2, 3]),
        ("a.csv", ",text,id\n0,\"Say \"\"hi\"\", then; go\",007\n1, NA,1.50\n", [2, 3]),
        ("a.csv", "text;id\n\"Say \"\"hi\"\", then; go\";007\n NA;1.50\n", [2, 3]),
        ("a.tsv", "text\tid\nSay \"hi\", then; go\t007\n NA\t1.50\n", [2, 3]),
        ("a.tsv", "text\tid\n\"Say \"\"hi\"\", then; go\"\t007\n NA\t1.50\n", [2, 3]),
    ] {
        assert_eq!(read(name, text, None).unwrap(), rows(lines), "{text}");
    }
    let broken_line = json!([[2, { "text": "a\nb" }], [4, { "text": "c" }]]);
    assert_eq!(read("a.csv", "text\n\"a\nb\"\nc\n", None).unwrap(), broken_line);
}

#[test]
fn quotes_in_a_plain_tsv_are_text() {
    let names = ["label", "text"].map(str::to_owned);
    for cells in [["\"Go", "on", "she said \"no\""], ["\"Go\"", "on", "now"], ["\"Go\" on", "a", "b"]] {
        let text = cells.map(|cell| format!("1\t{cell}\n")).concat();
        let want: Vec<Value> =
            cells.iter().zip(1..).map(|(cell, line)| json!([line, { "label": "1", "text": cell }])).collect();
        assert_eq!(read("a.tsv", &text, Some(&names)).unwrap(), json!(want));
    }
}

#[test]
fn what_could_be_misread_is_refused_with_its_line() {
    let names = ["text", "label"].map(str::to_owned);
    for (text, names, want) in [
        ("label,text\n0,a\n1,\"b\n0,c\n", None, "a.csv:3: a cell opens a quote"),
        ("text,label\n\"Go\" on,0\n", None, "a.csv:2: a cell opens a quote"),
        ("text,label\na, b,0\n", None, "a.csv:2: this row has 3 cells"),
        ("text,label,\nIt costs 1,000 dollars,0\n", None, "a.csv:2: this row has 3 cells"),
        ("text,label,\na,0,\nIt costs 1,000 dollars,0,\n", None, "a.csv:3: this row has 4 cells"),
        ("text,label,note\na,0,\nHello, world,1,\nb,0,\n", None, "a.csv:3: this row has 4 cells"),
        ("text\na\nHello,\n", None, "a.csv:3: this row has 2 cells"),
        ("My rows\ntext\na\n", None, "a.csv:2: this line looks like the header"),
        ("My rows, March\ntext,label\na,0\n", None, "a.csv:2: this line looks like the header, but line 1"),
        ("text,\"label\na,0\n", None, "a.csv:1: a cell opens a quote"),
        ("text,label\na,0\n\u{feff}text,label\n", None, "a.csv:3: this row repeats the names"),
        (
            "text,label\nTotal,0\na,1\n\nTotal:,1\n",
            None,
            "a.csv:5: this last row looks like a spreadsheet's total",
        ),
        ("text,label\na\n", None, "a.csv:2: this row has 1 cells"),
        ("text, label\na, \"b\"\n", None, "a.csv:2: a space comes before"),
        ("```csv\ntext,label\na,0\n```\n", None, "a.csv:4: this line is a Markdown fence"),
        ("text,text\na,b\n", None, "a.csv:1: two columns are named `text`"),
        ("text,label\na,0\ntext,label\n", None, "a.csv:3: this row repeats the names"),
        ("Text,Label\na,0\n", Some(&names[..]), "a.csv:1: this row repeats the names"),
    ] {
        let error = read("a.csv", text, names).unwrap_err();
        assert!(error.cause().contains(want), "{error}");
    }
}

#[test]
fn rows_are_numbered_as_in_a_spreadsheet_and_blank_ones_come_on_request() {
    let folder = tempfile::tempdir().unwrap();
    let is_header = |names: &[String]| names.iter().any(|name| name == "text");
    for (name, text, want) in [
        ("a.csv", "text\na\n\n\"\"\nb\n\n", json!([[1, 2, "a"], [2, 3, ""], [3, 4, ""], [4, 5, "b"]])),
        (
            "a.csv",
            "Title\n\nid,text\n,\n7,\"a\nb\"\n8,c\n,\n",
            json!([[1, 4, ""], [2, 5, "a\nb"], [3, 7, "c"]]),
        ),
        ("a.txt", "\na\n \nb\n\n", json!([[1, 1, ""], [2, 2, "a"], [3, 3, ""], [4, 4, "b"]])),
        ("a.jsonl", "{\"text\": \"a\"}\n\n{\"text\": \"b\"}\n", json!([[1, 1, "a"], [2, 3, "b"]])),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
        let file = DataFile::open(&folder.path().join(name)).unwrap();
        let items = source::read_with_blank_rows(&file, &Data::default(), &is_header, &mut Vec::new());
        let mut got = Vec::new();
        for item in items.unwrap().map(Result::unwrap) {
            let columns = item.row.parse(|_| true).unwrap();
            assert_eq!(item.is_blank, columns["text"] == "");
            got.push(json!([item.number, item.position.line, columns["text"]]));
        }
        assert_eq!(json!(got), want, "{text}");
    }
}
