//! Folders and globs give every data file of the split that is meant, or an error that names what they cannot.

use std::path::Path;

use super::super::source::expand;
use crate::config::Source;
use crate::error::Result;

/// The files that `given` means in a folder with the files `names`, both with spaces between them.
fn found(names: &str, given: &str, key: &str) -> Result<String> {
    let folder = tempfile::tempdir().unwrap();
    // The folders above the given one say nothing of its splits.
    let root = folder.path().join("test/rows");
    for path in names.split(' ').map(|name| root.join(name)) {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, "").unwrap();
    }
    names_found(&root, given, key)
}

fn names_found(root: &Path, given: &str, key: &str) -> Result<String> {
    let paths = expand(&Source::at(&root.join(given).to_string_lossy()), key)?;
    let names: Vec<_> =
        paths.iter().map(|one| one.path.strip_prefix(root).unwrap().to_string_lossy()).collect();
    Ok(names.join(" "))
}

#[test]
fn a_folder_gives_its_data_files_in_order() {
    let data =
        "a.jsonl.gz b.csv license.csv license_questions.jsonl more/c.parquet readme_samples.txt z.ndjson";
    let others = "README.txt README.old SOURCE.md LICENSE more/LICENSE.txt .hidden.json .git/a dataset_info.json d.png Thumbs.db ~$a.xlsx";
    assert_eq!(found(&format!("{others} {data}"), "", "data.train").unwrap(), data);
    assert_eq!(found("[a]/b.csv a/c.csv", "[a]", "data.train").unwrap(), "[a]/b.csv");
    assert_eq!(found("README.md a.md b.txt", "", "data.train").unwrap(), "a.md b.txt");
    assert_eq!(found("README.md FAQ.md a.md", "", "data.train").unwrap(), "FAQ.md a.md");
}

#[test]
fn a_glob_gives_each_data_file_that_it_matches_once() {
    let names = "LICENSE.txt .a.txt a.txt b/c.txt b/d/e.txt f.csv";
    for (glob, want) in [
        ("*.txt", "a.txt"),
        ("**/*.txt", "a.txt b/c.txt b/d/e.txt"),
        ("*/c.txt", "b/c.txt"),
        ("b/**", "b/c.txt b/d/e.txt"),
        ("[b-f]*", "b/c.txt b/d/e.txt f.csv"),
    ] {
        assert_eq!(found(names, glob, "data.train").unwrap(), want, "{glob}");
    }
}

#[test]
fn test_and_validation_sets_are_trained_only_when_they_are_asked_for() {
    for (names, given, want) in [
        ("train.jsonl test.jsonl", "", "train.jsonl"),
        ("train.jsonl test.jsonl", "*.jsonl", "train.jsonl"),
        ("trainset.csv devset.csv testset.csv more.csv", "", "more.csv trainset.csv"),
        ("myTrain.csv myTest.csv contest.csv", "", "contest.csv myTrain.csv"),
        ("a.csv Test.csv val/a.csv validation-00000-of-00001.parquet", "", "a.csv"),
        ("eval/train.csv eval/test.csv", "eval", "eval/train.csv"),
        ("train.jsonl test.jsonl", "test.jsonl", "test.jsonl"),
        ("train.csv test1.csv test2.csv", "test*", "test1.csv test2.csv"),
        ("test/a.csv test/b.csv", "test", "test/a.csv test/b.csv"),
        ("test/test-1.csv", "test", "test/test-1.csv"),
    ] {
        assert_eq!(found(names, given, "data.train").unwrap(), want, "{names}");
    }
}

#[test]
fn a_folder_with_a_training_set_gives_another_set_for_evaluation() {
    for (names, want) in [
        ("train.csv more.csv dev.csv test.csv", "dev.csv"),
        ("train/a.csv test/a.csv test/b.csv", "test/a.csv test/b.csv"),
        ("train.csv held_out.csv", "held_out.csv"),
        ("a.csv dev.csv test.csv", "a.csv dev.csv test.csv"),
    ] {
        assert_eq!(found(names, "", "data.eval").unwrap(), want, "{names}");
    }
}

#[test]
fn a_file_that_would_be_lost_or_trained_by_mistake_is_named() {
    for (names, cause, named) in [
        ("a.csv more/b.xlsx", "would not be read", "more/b.xlsx"),
        ("LICENSE.txt corpus.zip", "would not be read", "corpus.zip"),
        ("a.jsonl b.jsonl.bz2", "would not be read", "b.jsonl.bz2"),
        ("a.jsonl part-1", "would not be read", "part-1"),
        ("a.jsonl notes.md", "would not be read", "notes.md"),
        ("faq.csv blood_test_faq.csv", "may or may not mean a test", "blood_test_faq.csv"),
        ("train.csv train_test.csv", "may or may not mean a test", "train_test.csv"),
        ("train/a.csv train/test.csv", "may or may not mean a test", "train/test.csv"),
        ("dev.csv test.csv", "every file is named as a test", "dev.csv, test.csv"),
        (
            "dataset_dict.json train/state.json train/data-00000-of-00001.arrow",
            "`save_to_disk`",
            "to_parquet",
        ),
        ("README.md a.png", "holds no data file", "rows"),
    ] {
        let error = found(names, "", "data.train").unwrap_err();
        assert!(error.is_bad_input() && error.cause().contains(cause), "{error}");
        assert!(error.to_string().contains(named), "{error}");
    }
}

#[test]
fn a_local_card_that_says_how_to_read_the_files_is_not_ignored() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a.csv"), "").unwrap();
    let with_card = |option: &str| {
        let config = "- config_name: default\n  data_files:\n  - split: train\n    path: a.csv\n";
        let card = format!("---\nconfigs:\n{config}{option}license: mit\n---\nsep: none\n");
        std::fs::write(folder.path().join("README.md"), card).unwrap();
        names_found(folder.path(), "", "data.train")
    };
    assert_eq!(with_card("").unwrap(), "a.csv");
    assert!(with_card("  sep: ':'\n").unwrap_err().cause().contains("with `sep: ':'`"));
}

#[cfg(target_os = "linux")]
#[test]
fn odd_names_and_links_lose_no_file() {
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::symlink;

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(std::ffi::OsStr::from_bytes(b"caf\xe9.csv")), "").unwrap();
    symlink("absent", folder.path().join("broken.csv")).unwrap();
    symlink(".", folder.path().join("loop")).unwrap();
    for given in ["", "*.csv"] {
        assert_eq!(names_found(folder.path(), given, "data.train").unwrap(), "broken.csv caf\u{fffd}.csv");
    }
}
