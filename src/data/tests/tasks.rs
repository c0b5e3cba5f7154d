//! Pairs, classes and pages. Tokens are compared with those of transformers.

use crate::data::example::{Target, Word};
use std::path::Path;

use serde_json::{Value, json};

use super::super::*;
use super::{Loaded, load, load_file};
use crate::config::{Layers, Recipe};
use crate::data::example::Page;
use crate::data::layout::turn;
use crate::error::Result;
use crate::hub::ModelFiles;
use crate::model::{Architecture, Base, Family};
use crate::testing::{Expected, fixture};

const DPO: &str = "train.task=dpo";
const TWO_CLASSES: &str = r#"data.labels=["0", "1"]"#;

/// Each side's text, and what is trained of it.
fn sides(loaded: &Loaded) -> Vec<[String; 2]> {
    let side = |side: &Example| {
        let trained: Vec<u32> = side.targets().map(|(_, token)| token).collect();
        [&side.tokens, &trained].map(|tokens| loaded.tokenizer.decode(tokens).unwrap())
    };
    loaded.train.examples.get(0).sides().map(side).collect()
}

#[test]
fn each_form_of_a_flat_pair_gives_the_same_sides() {
    let templates = [DPO, "data.prompt={{ q }}:", "data.chosen={{ a }}", "data.rejected={{ b }}"];
    for (row, settings) in [
        (json!({ "prompt": "Q:", "chosen": "A", "rejected": "B" }), &templates[..1]),
        (json!({ "chosen": "Q:A", "rejected": "Q:B" }), &templates[..1]),
        (json!({ "q": "Q", "chosen": "A", "rejected": "B" }), &templates[..2]),
        (json!({ "q": "Q", "a": "A", "rejected": "B" }), &templates[..3]),
        (json!({ "q": "Q", "a": "A", "b": "B" }), &templates),
    ] {
        assert_eq!(sides(&load(&[row], settings)), [["<s>Q:A</s>", "A</s>"], ["<s>Q:B</s>", "B</s>"]]);
    }
}

#[test]
fn each_form_of_a_conversational_pair_trains_only_the_last_answers() {
    let before = [turn("user", "P"), turn("assistant", "O"), turn("user", "Q")];
    let [a, b] = ["A", "B"].map(|answer| turn("assistant", answer));
    let [whole_a, whole_b] = [&a, &b].map(|answer| [&before[..], std::slice::from_ref(answer)].concat());
    let text = |turns: &[Value]| load(&[json!({ "messages": turns })], &[]).text(0);
    let want = [[text(&whole_a), "A<|im_end|>".to_owned()], [text(&whole_b), "B<|im_end|>".to_owned()]];
    for row in [
        json!({ "prompt": before, "chosen": [a], "rejected": [b] }),
        json!({ "prompt": before, "chosen": "A", "rejected": "B" }),
        json!({ "prompt": before, "chosen": whole_a, "rejected": whole_b }),
        json!({ "prompt": "P", "chosen": whole_a, "rejected": whole_b }),
        json!({ "chosen": whole_a, "rejected": whole_b }),
    ] {
        assert_eq!(sides(&load(std::slice::from_ref(&row), &[DPO])), want, "{row}");
    }
    let asked = load(&[json!({ "q": "Q", "chosen": "A", "rejected": "B" })], &[DPO, "data.user={{ q }}"]);
    assert_eq!(sides(&asked)[1][0], text(&[turn("user", "Q"), b.clone()]));
    assert_eq!(
        sides(&asked),
        sides(&load(&[json!({ "prompt": "Q", "chosen": [a], "rejected": [b] })], &[DPO]))
    );

    let apart = json!({ "chosen": [turn("user", "P"), a], "rejected": [turn("user", "Q"), b] });
    assert!(load_file(apart.to_string().as_bytes(), None, &[DPO]).is_err());
}

#[test]
fn a_prompt_that_is_not_given_is_trls() {
    for case in Expected::json("task-rows")["pairs"].as_array().unwrap() {
        let [found, given] =
            ["row", "split"].map(|form| load(&[case[form].clone()], &[DPO]).train.fingerprint);
        assert_eq!(found, given, "{case}");
    }
}

#[test]
fn both_sides_keep_one_prompt_and_a_pair_goes_with_either_side() {
    // " the" is one token, and so straddles the prompt's end on one side alone.
    let straddling = json!({ "prompt": "Can I get th", "chosen": "e tea", "rejected": "!" });
    for limit in ["data.max_length=99", "data.max_prompt_length=3"] {
        let loaded = load(std::slice::from_ref(&straddling), &[DPO, limit]);
        let prompt = |side: &Example| side.tokens[..=side.targets().next().unwrap().0].to_vec();
        let prompts: Vec<_> = loaded.train.examples.get(0).sides().map(prompt).collect();
        assert_eq!(prompts[0], prompts[1]);
    }
    let side = |prompt: usize| json!({ "input_ids": vec![7; prompt + 1], "labels": ([vec![-100; prompt], vec![7]].concat()) });
    let rows = [(2, 9), (9, 2), (3, 3)].map(|(a, b)| json!({ "chosen": side(a), "rejected": side(b) }));
    for overlong in ["data.overlong=truncate", "data.overlong=drop"] {
        let kept = load(&rows, &[DPO, "data.max_length=5", overlong]).train.examples;
        assert_eq!(kept.iter().map(|row| row.token_count()).collect::<Vec<_>>(), [8]);
    }
}

/// A classifier's files. Only the family and the vocabulary's size matter to the rows.
struct Classifier {
    folder: tempfile::TempDir,
    family: &'static str,
}

impl Classifier {
    fn new(family: &'static str, files: &Value) -> Self {
        let classifier = Self { folder: tempfile::tempdir().unwrap(), family };
        for name in ["vocab.txt", "page.png"] {
            std::fs::copy(fixture("wordpiece").join(name), classifier.folder.path().join(name)).unwrap();
        }
        for (name, text) in files.as_object().into_iter().flatten() {
            classifier.write(name, text.as_str().unwrap());
        }
        classifier
    }

    fn write(&self, name: &str, text: &str) -> String {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        path.display().to_string()
    }

    fn open(&self, rows: &Value, settings: &[&str]) -> (Recipe, Tokenizer, Architecture) {
        let mut layers = Layers::default();
        let model = format!("model.name_or_path={}", fixture("llama").display());
        let train = format!("data.train={}", self.write("train.json", &rows.to_string()));
        [&model, &train, "train.task=classify"]
            .iter()
            .chain(settings)
            .for_each(|one| layers.set(one).unwrap());
        let recipe = layers.resolve().unwrap();
        let mut architecture = Base::open(&recipe).unwrap().architecture;
        architecture.family = Family::of(&json!({ "model_type": self.family })).unwrap();
        if self.family == "layoutlmv2" {
            let path = fixture("layoutlmv2/config.json");
            architecture.pages =
                Architecture::parse(&crate::files::read_json(&path).unwrap(), &path).unwrap().pages;
        }
        (recipe, tokenizer_in(self.folder.path()), architecture)
    }

    fn load(&self, rows: &Value, settings: &[&str]) -> Result<[Dataset; 2]> {
        let (recipe, tokenizer, architecture) = self.open(rows, settings);
        Loader::new(&recipe, &tokenizer, &architecture)?.both()
    }

    fn first(&self, row: &Value, settings: &[&str]) -> Result<Example> {
        let mut row = row.clone();
        row["label"] = 1.into();
        Ok(self.load(&json!([row]), &[settings, &[TWO_CLASSES]].concat())?[0].examples.get(0))
    }
}

fn tokenizer_in(folder: &Path) -> Tokenizer {
    Tokenizer::load(&ModelFiles::locate(folder.to_str().unwrap(), "main").unwrap(), &Default::default())
        .unwrap()
}

fn types_and_page(example: &Example) -> (Vec<u32>, Option<&Page>) {
    let Extra::Class { token_types, page, .. } = &example.extra else { panic!("not a classifier's row") };
    (
        if token_types.is_empty() { vec![0; example.tokens.len()] } else { token_types.clone() },
        page.as_deref(),
    )
}

#[test]
fn texts_get_the_tokens_and_types_of_transformers_from_a_vocabulary_and_from_its_saved_form() {
    for case in Expected::json("task-rows")["texts"].as_array().unwrap() {
        let (published, saved) =
            (Classifier::new("bert", &case["files"]), Classifier::new("bert", &Value::Null));
        tokenizer_in(published.folder.path()).save(saved.folder.path(), false).unwrap();
        let limit = format!("data.max_length={}", case["limit"]);
        for want in case["rows"].as_array().unwrap() {
            let row = match &want["text_pair"] {
                Value::Null => json!({ "sentence": want["text"] }),
                second => json!({ "sentence1": want["text"], "sentence2": second }),
            };
            let tokenized =
                json!({ "input_ids": want["input_ids"], "token_type_ids": want["token_type_ids"] });
            for (classifier, row) in [(&published, &row), (&saved, &row), (&saved, &tokenized)] {
                let got = classifier.first(row, &[&limit]).unwrap();
                assert_eq!(json!(got.tokens), want["input_ids"], "{row} {}", case["files"]);
                assert_eq!(json!(types_and_page(&got).0), want["token_type_ids"], "{row}");
            }
        }
    }
}

#[test]
fn tokenized_rows_keep_their_closing_token_and_only_berts_have_types() {
    let row = json!({ "input_ids": [2, 10, 3, 11, 12, 3, 0], "token_type_ids": [0, 0, 0, 1, 1, 1, 0], "attention_mask": [1, 1, 1, 1, 1, 1, 0] });
    for (family, types) in [("bert", [0, 0, 0, 1, 1]), ("distilbert", [0; 5])] {
        let got = Classifier::new(family, &Value::Null).first(&row, &["data.max_length=5"]).unwrap();
        assert_eq!((&got.tokens[..], &types_and_page(&got).0[..]), (&[2, 10, 3, 11, 3][..], &types[..]));
    }
}

#[test]
fn a_decoder_classifies_text_with_bos_and_without_eos() {
    assert_eq!(
        load(&[json!({ "text": "Tea", "label": 1 })], &["train.task=classify", TWO_CLASSES]).text(0),
        "<s>Tea"
    );
}

fn labelled(labels: &Value) -> Value {
    labels.as_array().unwrap().iter().map(|label| json!({ "text": "tea", "label": label })).collect()
}

#[test]
fn labels_are_numbers_or_sorted_names_and_one_list_serves_both_sets() {
    let classifier = Classifier::new("bert", &Value::Null);
    let found = |train: Value, eval: Value, settings: &[&str]| {
        let eval = format!("data.eval={}", classifier.write("eval.json", &labelled(&eval).to_string()));
        let sets = classifier.load(&labelled(&train), &[settings, &[&eval]].concat()).ok()?;
        assert_eq!(sets[0].classes, sets[1].classes);
        let indices: Vec<_> =
            sets.iter().flat_map(|set| set.examples.iter()).map(|row| row.class()).collect();
        Some(json!([sets[0].classes, indices]))
    };
    let (names, stars) = (["data.labels=[\"pos\", \"neg\"]"], ["data.labels=[\"1\", \"2\", \"-1\"]"]);
    for (train, eval, settings, want) in [
        (json!([2, "0", 2.0, "01"]), json!([1]), &[][..], json!([["0", "1", "2"], [2, 0, 2, 1, 1]])),
        (json!([10, 9, 1e9]), json!(["9.0"]), &[], json!([["9", "10", "1000000000"], [1, 0, 2, 0]])),
        (json!(["60311", "01067"]), json!([1067]), &[], json!([["01067", "60311"], [1, 0, 0]])),
        (json!([1, -1]), json!([-1]), &[], json!([["-1", "1"], [1, 0, 0]])),
        (json!(["a|b", "a", "a, or c"]), json!(["a"]), &[], json!([["a", "a, or c", "a|b"], [2, 0, 1, 0]])),
        (json!(["pos", "neg "]), json!(["pos"]), &[], json!([["neg", "pos"], [1, 0, 1]])),
        (json!([true, false]), json!([true]), &[], json!([["false", "true"], [1, 0, 1]])),
        (json!(["neg", 1]), json!([0]), &names, json!([["pos", "neg"], [1, 1, 0]])),
        (json!([1, -1]), json!([2.0]), &stars, json!([["1", "2", "-1"], [0, 2, 1]])),
    ] {
        assert_eq!(found(train, eval, settings), Some(want));
    }
    for (train, eval, settings) in [
        (json!([0, 1]), json!([2]), &[][..]),
        (json!([0, 1]), json!([-1]), &[]),
        (json!([0, 1, -1]), json!([0]), &[]),
        (json!([0, 1, 0.5]), json!([0]), &[]),
        (json!([0, 2]), json!([1]), &[]),
        (json!([0, 1, null]), json!([0]), &[]),
        (json!([0, 1, "n/a"]), json!([0]), &[]),
        (json!(["a", "b"]), json!(["c"]), &[]),
        (json!(["a", "b", "A."]), json!(["a"]), &[]),
        (json!(["é", "b", "e\u{301}"]), json!(["b"]), &[]),
        (json!(["a", "a"]), json!(["a"]), &[]),
        (json!([1, 0]), json!([1]), &stars),
    ] {
        assert_eq!(found(train.clone(), eval.clone(), settings), None, "{train} {eval}");
    }
}

#[test]
fn labels_that_are_not_classes_name_the_task_that_fits() {
    let classifier = Classifier::new("bert", &Value::Null);
    let sentences: Vec<String> = (0..30).map(|at| format!("It is number {at}.")).collect();
    for (labels, task) in [
        (json!(["billing", "bug", "billing,bug"]), "multi_label"),
        (json!(["a; b", "b; c"]), "multi_label"),
        (json!(["a", "b", "a b"]), "multi_label"),
        (json!([1, "1,3"]), "multi_label"),
        (json!([[0, 1], [1]]), "multi_label"),
        (json!(["['a']", "['b']"]), "multi_label"),
        (json!([0.0, 2.5, 5.0]), "regress"),
        (json!(Vec::from_iter(700..730)), "regress"),
        (json!(sentences), "sft"),
    ] {
        let refusal = classifier.load(&labelled(&labels), &[]).err().unwrap();
        assert!(refusal.hint().unwrap().contains(&format!("\"{task}\"")), "{labels}: {refusal}");
    }
}

#[test]
fn stored_classes_with_one_that_never_occurs_still_serve() {
    let classifier = Classifier::new("bert", &Value::Null);
    let (recipe, tokenizer, architecture) = classifier.open(&labelled(&json!([5, 1, 3])), &[]);
    let stored = (0..=5).map(|class| class.to_string()).collect();
    let [train, _] =
        Loader::new(&recipe, &tokenizer, &architecture).unwrap().with_classes(stored).both().unwrap();
    assert_eq!(train.examples.iter().map(|row| row.class()).collect::<Vec<_>>(), [5, 1, 3].map(Some));
}

#[test]
fn a_trained_classifiers_names_are_kept_and_every_row_is_predicted() {
    let classifier = Classifier::new("bert", &Value::Null);
    let eval = format!("data.eval={}", classifier.write("eval.json", &labelled(&json!(["a"])).to_string()));
    let (recipe, tokenizer, architecture) =
        classifier.open(&json!([]), &[&eval, "data.max_length=4", "data.overlong=drop"]);
    let mut loader =
        Loader::new(&recipe, &tokenizer, &architecture).unwrap().with_classes(vec!["b".into(), "a".into()]);
    assert_eq!(loader.eval().unwrap().examples.get(0).class(), Some(1));
    let input = classifier.write("new.csv", "text,label\nthe tea is hot,-1\ntea,\n");
    let (_, examples) = loader.for_prediction(Path::new(&input)).unwrap();
    let found: Vec<_> = examples.iter().map(|one| (one.tokens.len(), one.class())).collect();
    assert_eq!(found, [(4, None), (3, None)]);
}

#[test]
fn pages_get_the_boxes_of_transformers_in_either_unit() {
    for case in Expected::json("task-rows")["pages"].as_array().unwrap() {
        let classifier = Classifier::new("layoutlmv2", &case["files"]);
        let page = |units: &str| json!({ "image": "page.png", "words": case["words"], "boxes": case[units] });
        let tokenized = json!({ "image": "page.png", "input_ids": case["input_ids"], "bbox": case["bbox"] });
        for (units, row) in
            [("pixels", page("pixels")), ("normalized", page("normalized")), ("pixels", tokenized)]
        {
            let settings = [format!("data.box_units={units}"), format!("data.max_length={}", case["limit"])];
            let got = classifier.first(&row, &[&settings[0], &settings[1]]).unwrap();
            let page = types_and_page(&got).1.unwrap();
            assert_eq!([&json!(got.tokens), &json!(page.boxes)], [&case["input_ids"], &case["bbox"]]);
            assert_eq!(page.image, classifier.folder.path().join("page.png"));
        }
    }
}

#[test]
fn boxes_beyond_the_page_are_clamped_and_inverted_ones_are_named() {
    let classifier = Classifier::new("layoutlmv2", &Value::Null);
    let page = |boxes: Value| json!({ "image": "page.png", "words": ["total", "due"], "boxes": boxes });
    let read = |row: &Value| classifier.first(row, &["data.box_units=normalized"]);
    let mut beyond = page(json!([[-1, 0, 5, 5], [0, 0, 1200, 5]]));
    assert_eq!(
        types_and_page(&read(&beyond).unwrap()).1.unwrap().boxes[1..3],
        [[0, 0, 5, 5], [0, 0, 1000, 5]]
    );
    let refusal = |row: &Value| read(row).unwrap_err().to_string();
    assert!(
        refusal(&page(json!([[0, 0, 5, 5], [10, 20, 30, 15]])))
            .contains("train.json:1 (row 1): word 2 (\"due\")")
    );
    assert!(refusal(&page(json!([[0, 0, 5, 5]]))).contains("2 `words` and 1 `boxes`"));
    assert!(classifier.first(&beyond, &[]).unwrap_err().cause().contains("`data.box_units` is missing"));
    beyond["image"] = "vocab.txt".into();
    assert!(refusal(&beyond).contains("cannot read the image"));
}

#[test]
fn the_store_and_the_fingerprint_cover_what_each_task_adds() {
    let row = load(&[json!({ "text": "Tea" })], &[]).train.examples.get(0);
    let other = Example { tokens: vec![1, 2], labels: vec![Example::UNTRAINED, 7], ..row.clone() };
    let class = |target, token_types: &[u32], page: Option<(&str, u16)>| Extra::Class {
        target,
        token_types: token_types.to_vec(),
        page: page.map(|(image, edge)| Box::new(Page { image: image.into(), boxes: vec![[edge; 4]] })),
    };
    let extras = [
        Extra::Nothing,
        Extra::Rejected(Box::new(row.clone())),
        Extra::Rejected(Box::new(other)),
        Extra::Rejected(Box::new(Example { extra: Extra::Margin(0.5), ..row.clone() })),
        Extra::Verdict(true),
        Extra::Verdict(false),
        Extra::Matches(vec![vec![1, 2]]),
        Extra::Matches(vec![vec![1], vec![2]]),
        // A class is hashed by its name, which the example does not have.
        class(Target::Class(1), &[], None),
        class(Target::Number(1.5), &[], None),
        class(Target::Tags(vec![0, 2, 3]), &[], None),
        class(Target::Words(vec![Word { position: 1, tag: 2 }]), &[], None),
        class(Target::Unknown, &[1], None),
        class(Target::Unknown, &[], Some(("a.png", 0))),
        class(Target::Unknown, &[], Some(("b.png", 0))),
        class(Target::Unknown, &[], Some(("a.png", 1))),
    ];
    let hashes = extras.map(|extra| {
        let example = Example { extra, ..row.clone() };
        let stored = Examples::of(std::slice::from_ref(&example)).unwrap().get(0);
        assert_eq!(format!("{stored:?}"), format!("{example:?}"));
        stored.hash()
    });
    assert_eq!(std::collections::BTreeSet::from(hashes).len(), hashes.len());
}

#[test]
fn the_fingerprint_covers_each_rows_labels() {
    let fingerprint = |task: &str, labels: [serde_json::Value; 3]| {
        let rows = labels.map(|label| json!({ "text": "Tea", "tokens": ["hot", "tea"], "labels": label }));
        load(&rows, &[&format!("train.task={task}")]).train.fingerprint
    };
    for (task, first, second) in [
        ("classify", json!("a"), json!("b")),
        ("multi_label", json!(["a", "b"]), json!(["a", "c"])),
        ("token_classify", json!(["O", "B-a"]), json!(["B-a", "O"])),
    ] {
        let before = fingerprint(task, [first.clone(), second.clone(), first.clone()]);
        assert_ne!(before, fingerprint(task, [first, second.clone(), second]), "{task}");
    }
}
