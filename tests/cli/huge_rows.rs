//! Small files that hold huge rows are refused without being unpacked, even where bad rows may be skipped.

use std::sync::Arc;

use parquet::basic::{Compression, ZstdLevel};
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::workspace::Workspace;

const MIB: usize = 1 << 20;

/// The message for a file, from a process that has far less memory than the file's row would take.
fn refusal(name: &str, contents: &[u8], more: &str) -> String {
    let workspace = Workspace::new();
    workspace.write(name, contents);
    let capped = ["sh", "-c", "ulimit -d 200000 && exec \"$@\"", "sh"];
    let line = format!("preview --adapter lora.toml data.train={name} data.skip_bad_rows=true {more}");
    workspace.fails(2, workspace.command_under(&capped, &line).env("RAYON_NUM_THREADS", "2"))
}

/// `start`, and then `filler` for 8 GiB. The last frame is damaged, which only a reader that got there would see.
fn bomb(start: &str, filler: &str) -> Vec<u8> {
    let frame = zstd::encode_all(filler.repeat(MIB / filler.len()).as_bytes(), 1).unwrap();
    [zstd::encode_all(start.as_bytes(), 1).unwrap(), frame.repeat(8 << 10), b"damage".to_vec()].concat()
}

#[test]
fn a_compressed_row_of_gigabytes_is_refused_in_every_format() {
    for (name, start, more, want) in [
        (
            "a.jsonl.zst",
            "{\"text\": \"a\"}\n{\"text\": \"",
            "",
            "a.jsonl.zst:2: this row has more than 4 MiB",
        ),
        ("a.json.zst", "[{\"text\": \"", "", "a.json.zst:1 (row 1): this row has more than 4 MiB"),
        ("a.csv.zst", "text\na\n", "", "a.csv.zst:3: this row has more than 4 MiB"),
        ("a.txt.zst", "a\n", "", "a.txt.zst:2: this row has more than 4 MiB"),
        ("a.txt.zst", "a\n", "data.sample_by=document", "a.txt.zst:1: this row has more than 4 MiB"),
        ("a.parquet.zst", "PAR1", "", "a.parquet.zst unpacks to more than 100 times its size"),
    ] {
        let message = refusal(name, &bomb(start, "a"), more);
        assert!(message.contains(want), "{message}");
    }
}

#[test]
fn gigabytes_of_blank_lines_are_refused() {
    for (name, start) in [("a.jsonl.zst", "{\"text\": \"a\"}"), ("a.csv.zst", "text\na"), ("a.txt.zst", "a")]
    {
        let message = refusal(name, &bomb(start, "\n"), "");
        assert!(message.contains("more than 1048576 lines or 32 MiB up to here are blank"), "{message}");
    }
}

/// A Parquet file of one column, in which each row is a list that repeats one text so many times.
fn parquet(rows: &[(&ByteArray, usize)], version: WriterVersion, has_dictionary: bool) -> Vec<u8> {
    let schema = parse_message_type("message rows { repeated binary text (UTF8); }").unwrap();
    let properties = WriterProperties::builder()
        .set_writer_version(version)
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_statistics_enabled(EnabledStatistics::None)
        .set_dictionary_enabled(has_dictionary);
    let mut file =
        SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::new(properties.build())).unwrap();
    // The last row is in a second group, so that its number counts those of the first.
    for rows in rows.chunks(2) {
        let mut group = file.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        for &(text, count) in rows {
            let mut repetitions = vec![1; count];
            repetitions[0] = 0;
            let (values, definitions) = (vec![text.clone(); count], vec![1; count]);
            column
                .typed::<ByteArrayType>()
                .write_batch(&values, Some(&definitions), Some(&repetitions))
                .unwrap();
        }
        column.close().unwrap();
        group.close().unwrap();
    }
    file.into_inner().unwrap()
}

#[test]
fn a_parquet_cell_of_300_mb_is_refused_before_it_is_decompressed() {
    let cell = ByteArray::from(vec![b'a'; 300_000_000]);
    let message = refusal("a.parquet", &parquet(&[(&cell, 1)], WriterVersion::PARQUET_1_0, false), "");
    assert!(message.contains("a.parquet: a cell of the column `text`, or one page"), "{message}");
}

#[test]
fn a_parquet_list_that_repeats_a_value_is_refused_before_it_is_built() {
    let (short, long) = (ByteArray::from("a"), ByteArray::from(vec![b'a'; 100_000]));
    for (version, last) in
        [(WriterVersion::PARQUET_1_0, (&long, 4000)), (WriterVersion::PARQUET_2_0, (&short, 2 * MIB + 1))]
    {
        let file = parquet(&[(&short, 1), (&short, 20), (&short, 3), last], version, true);
        let message = refusal("a.parquet", &file, "data.text={{text[0]}}");
        assert!(message.contains("a.parquet (row 4): this row has more than 4 MiB"), "{message}");
    }
}
