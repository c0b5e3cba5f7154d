//! Data sets of the Hub, by id, configuration and split.

use serde_json::{Value, json};

use crate::saved_files::token_ids;
use crate::server::{Answer, COMMIT, Hub, Request, refusal, tree, with_header};
use crate::workspace::{ADAPTER, Workspace, log_of, succeeds};

const ROWS: [&str; 3] =
    ["{\"text\": \"hot tea\"}\n", "{\"text\": \"a latte\"}\n", "{\"text\": \"the lemonade\"}\n"];

fn answer(request: &Request) -> Answer {
    let [a, b, c] = ROWS;
    let splits = |name: &str| {
        ["train", "validation", "test"]
            .map(|split| json!({ "split": split, "path": format!("{name}/{split}*") }))
    };
    let label =
        json!({ "name": "label", "dtype": { "class_label": { "names": { "1": "cold", "0": "hot" } } } });
    let card = json!({
        "configs": [
            { "config_name": "en", "data_files": splits("en") },
            { "config_name": "de", "data_files": "de/*" },
        ],
        "dataset_info": [{ "config_name": "en", "features": [label] }],
    });
    let several = [
        ("en/train #2.jsonl", b),
        ("en/train #1.jsonl", a),
        ("en/validation.jsonl", c),
        ("en/test.jsonl", a),
        ("de/a.jsonl", c),
        ("de/notes.md", ""),
    ];
    let sets: [(_, _, &[_]); 6] = [
        ("owner/converted", &card, &[("de/train/0000.parquet", ""), ("fr/train/0000.parquet", "")]),
        ("owner/several", &card, &several),
        (
            "owner/plain",
            &Value::Null,
            &[("README.md", ""), ("other.jsonl", c), ("my_train.jsonl", a), ("my_test.jsonl", b)],
        ),
        ("owner/scripted", &Value::Null, &[("scripted.py", ""), ("urls.txt", "")]),
        ("owner/pictures", &Value::Null, &[("train/0.png", "")]),
        ("owner/climbing", &Value::Null, &[("../../../../../train.jsonl", a)]),
    ];
    let found = sets.iter().find_map(|(id, card, files)| request.data_set(id, card, files));
    found.unwrap_or_else(|| {
        refusal(401, if request.path.contains("/gated/") { "GatedRepo" } else { "RepoNotFound" })
    })
}

#[test]
fn a_split_trains_as_its_files_do_and_is_pinned_and_cached() {
    let (workspace, hub) = (Workspace::new(), Hub::start(answer));
    workspace.write("c.jsonl", ROWS[2]);
    workspace.write(
        "sets.toml",
        "[data]\ntrain = [{ path = 'owner/several', name = 'en' }, 'c.jsonl']\neval = { path = 'owner/several', name = 'en' }",
    );
    let log = log_of(&mut hub.train(&workspace, "--config sets.toml"));
    let taken = "`data.eval` is the data set owner/several, configuration `en`, split `validation`, at the commit 0123456";
    assert_eq!(log.matches(taken).count(), 1, "{log}");
    assert!(log.contains(r#"`label` numbers the classes ["hot","cold"]"#), "{log}");
    let cached = |name: &str| format!("hf/hub/datasets--owner--several/{name}");
    assert_eq!(workspace.read(&cached("refs/main")), COMMIT.as_bytes());
    assert_eq!(workspace.read(&cached(&format!("snapshots/{COMMIT}/en/train #2.jsonl"))), ROWS[1].as_bytes());
    assert!(!workspace.path(&cached(&format!("snapshots/{COMMIT}/en/test.jsonl"))).exists());
    let recipe: toml::Table = String::from_utf8(workspace.read("run/recipe.toml")).unwrap().parse().unwrap();
    let pinned = json!({ "path": "owner/several", "name": "en", "split": "train", "revision": COMMIT });
    assert_eq!(
        json!(recipe["data"]["train"]),
        json!([pinned, workspace.path("c.jsonl").canonicalize().unwrap()])
    );

    hub.requests.lock().unwrap().clear();
    succeeds(&mut hub.command(&workspace, "preview --adapter lora.toml --config sets.toml"));
    assert!(hub.requests.lock().unwrap().is_empty());
    workspace.run("train --adapter run/recipe.toml train.output_dir=offline");
    workspace.write("all.jsonl", ROWS.concat());
    workspace.train("data.train=all.jsonl data.eval=c.jsonl train.output_dir=local");
    for run in ["run", "offline"] {
        assert!(workspace.read(&format!("{run}/{ADAPTER}")) == workspace.read(&format!("local/{ADAPTER}")));
        assert_eq!(workspace.metrics(run), workspace.metrics("local"));
    }
}

#[test]
fn what_is_taken_and_what_is_left_is_said() {
    let (workspace, hub) = (Workspace::new(), Hub::start(answer));
    let more = "data.train=[\"owner/plain\",{path='owner/several',name='de'}] data.eval=owner/plain";
    let log = log_of(&mut hub.train(&workspace, more));
    for said in [
        "`data.train` is the data set owner/plain, configuration `default`, split `train`",
        "`data.eval` is the data set owner/plain, configuration `default`, split `test`",
        "its code, notes and images are left out: de/notes.md",
        "its files that are in no split are left out: other.jsonl",
    ] {
        assert!(log.contains(said), "{log}");
    }
}

#[test]
fn each_refusal_says_what_there_is() {
    let (workspace, hub) = (Workspace::new(), Hub::start(answer));
    let messages = [
        "data.train=owner/several",
        "data.train={path='owner/several',name='fr'}",
        "data.train={path='owner/several',name='en',split='dev'}",
        "data.eval={path='owner/several',name='de'}",
        "data.train={path='owner/plain',revision='v9'}",
        "data.train={path='owner/plain',config='en'}",
        "data.train={path='rows.jsonl',split='train'}",
        "data.train=owner/scripted",
        "data.train={path='owner/converted',revision='refs/convert/parquet'}",
        "data.train=owner/pictures",
        "data.train=owner/climbing",
        "data.train=owner/gated",
        "data.train=owner/absent",
    ]
    .map(|more| format!("$ {more}\n{}", workspace.fails(2, &mut hub.train(&workspace, more))));
    insta::assert_snapshot!(messages.join("\n"));

    // What looks like a path is not sent to the Hub.
    hub.requests.lock().unwrap().clear();
    for path in ["owner/rows.jsonl", "llama/rows"] {
        assert!(
            workspace
                .fails(2, &mut hub.train(&workspace, &format!("data.train={path}")))
                .contains("cannot read")
        );
    }
    assert!(hub.requests.lock().unwrap().is_empty());
    assert!(
        workspace
            .refuses("train --adapter lora.toml data.train=owner/absent")
            .contains("HF_HUB_OFFLINE is set")
    );
}

const SHARDS: [&str; 3] =
    ["data/train-00000-of-00003.jsonl", "data/train-00001-of-00003.jsonl", "data/train-00002-of-00003.jsonl"];

fn sharded(request: &Request) -> Answer {
    let files: Vec<_> = SHARDS.into_iter().zip(ROWS).collect();
    request.data_set("owner/sharded", &Value::Null, &files).unwrap()
}

fn assert_trains_all_shards(workspace: &Workspace, hub: &Hub) {
    succeeds(&mut hub.train(workspace, "data.train=owner/sharded"));
    workspace.write("all.jsonl", ROWS.concat());
    workspace.train("data.train=all.jsonl train.output_dir=local");
    assert!(workspace.read(&format!("run/{ADAPTER}")) == workspace.read(&format!("local/{ADAPTER}")));
}

#[test]
fn a_listing_in_pages_gives_all_rows() {
    let hub = Hub::start(|request| {
        if request.path.ends_with("?cursor=2") {
            tree([SHARDS[2]])
        } else if let Some((path, _)) =
            request.path.split_once('?').filter(|_| request.path.contains("/tree/"))
        {
            let host = request.headers.iter().find_map(|line| line.strip_prefix("Host: ")).unwrap();
            with_header(
                tree([SHARDS[0], SHARDS[1]]),
                &format!("Link: <http://{host}{path}?cursor=2>; rel=\"next\""),
            )
        } else {
            sharded(request)
        }
    });
    assert_trains_all_shards(&Workspace::new(), &hub);
}

#[test]
fn a_listing_that_lacks_a_shard_is_refused_and_forgotten() {
    let hub = Hub::start(|request| {
        let is_first_listing = request.path.contains("/tree/") && request.repeats < 2;
        if is_first_listing { tree([SHARDS[0], SHARDS[2]]) } else { sharded(request) }
    });
    let workspace = Workspace::new();
    let message = workspace.fails(1, &mut hub.train(&workspace, "data.train=owner/sharded"));
    assert!(message.contains("lists only 2 of the 3 shards data/train-*-of-00003"), "{message}");
    assert_trains_all_shards(&workspace, &hub);
}

/// A Hub with the one data set `owner/set`, whose only configuration has these `options`, if there are any.
fn hub_with(options: Value, files: &'static [(&'static str, &'static str)]) -> Hub {
    let mut card = Value::Null;
    if !options.is_null() {
        card = json!({ "configs": [options] });
        card["configs"][0]["config_name"] = "default".into();
    }
    Hub::start(move |request| request.data_set("owner/set", &card, files).unwrap())
}

#[test]
fn files_are_read_as_their_publisher_says() {
    const TWO: &str = "{\"text\": \"hot tea\"}\n{\"text\": \"a latte\"}\n";
    let cases: [(Value, &[_], &str, [&str; 2]); 8] = [
        (
            Value::Null,
            &[("LICENSE.txt", "MIT"), ("a.ndjson", ROWS[0]), ("license_questions.jsonl", ROWS[1])],
            "owner/set",
            ["hot tea", "a latte"],
        ),
        (json!({ "sep": "^" }), &[("a.csv", "text^id\na, b^1\nc; d^2\n")], "owner/set", ["a, b", "c; d"]),
        (
            json!({ "delimiter": ";", "column_names": ["id", "text"], "header": null, "quoting": 3 }),
            &[("a.csv", "1;\"a\"\n2;b\n")],
            "owner/set",
            ["\"a\"", "b"],
        ),
        (
            json!({ "field": "rows" }),
            &[(
                "a.json",
                r#"{"text": "no", "rows": [{"text": "a"}, {"text": "b"}], "more": [{"text": "no"}]}"#,
            )],
            "owner/set",
            ["a", "b"],
        ),
        (json!({ "sample_by": "paragraph" }), &[("a.txt", "a\nb\n\nc\n")], "owner/set", ["a\nb", "c"]),
        (json!({ "encoding": "latin-1" }), &[("a.txt", "é\nb\n")], "owner/set", ["Ã©", "b"]),
        (
            Value::Null,
            &[("a.jsonl", TWO), ("a.csv", ""), ("b.zip", "")],
            "{path='owner/set',data_files='*.jsonl'}",
            ["hot tea", "a latte"],
        ),
        (
            Value::Null,
            &[("Test.jsonl", TWO)],
            "{path='owner/set',data_files=['Test.jsonl']}",
            ["hot tea", "a latte"],
        ),
    ];
    for (options, files, source, want) in cases {
        let (workspace, hub) = (Workspace::new(), hub_with(options, files));
        let preview = "preview --adapter lora.toml --json --rows 9";
        let got = succeeds(&mut hub.command(&workspace, &format!("{preview} data.train={source}")));
        workspace.write("want.json", json!(want.map(|text| json!({ "text": text }))).to_string());
        let want = workspace.run(&format!("{preview} data.train=want.json"));
        assert_eq!(token_ids(&got), token_ids(&want), "{files:?}");
    }
}

#[test]
fn files_that_would_not_be_read_as_their_publisher_says_stop_the_run() {
    let cases: [(Value, &[_]); 8] = [
        (Value::Null, &[("LICENSE.txt", "MIT"), ("corpus.zip", "")]),
        (Value::Null, &[("a.jsonl", ROWS[0]), ("b.xlsx", "")]),
        (Value::Null, &[("a.jsonl", ROWS[0]), ("b.jsonl", ROWS[1]), ("c.csv", "text\na\n")]),
        (Value::Null, &[("trainset.jsonl", ROWS[0]), ("devset.jsonl", ROWS[1])]),
        (Value::Null, &[("train_test.jsonl", ROWS[0])]),
        (json!({ "skiprows": 1 }), &[("a.csv", "text\na\n")]),
        (json!({ "data_files": ["a.jsonl", "b.jsonl"] }), &[("a.jsonl", ROWS[0])]),
        (json!({ "field": "rows" }), &[("a.json", ROWS[0])]),
    ];
    let messages = cases.map(|(options, files)| {
        let (workspace, hub) = (Workspace::new(), hub_with(options, files));
        workspace.fails(2, &mut hub.train(&workspace, "data.train=owner/set"))
    });
    insta::assert_snapshot!(messages.join("\n"));
}

#[test]
fn data_files_serve_either_key_and_stay_in_the_runs_recipe() {
    let hub = hub_with(Value::Null, &[("trainset.jsonl", ROWS[0]), ("devset.jsonl", ROWS[1])]);
    let workspace = Workspace::new();
    let more = "data.train={path='owner/set',data_files='train*'} data.eval={path='owner/set',data_files=['devset.jsonl']}";
    succeeds(&mut hub.train(&workspace, more));
    workspace.run("train --adapter run/recipe.toml train.output_dir=offline");
    workspace.write("a.jsonl", ROWS[0]);
    workspace.write("b.jsonl", ROWS[1]);
    workspace.train("data.train=a.jsonl data.eval=b.jsonl train.output_dir=local");
    for run in ["run", "offline"] {
        assert_eq!(workspace.metrics(run), workspace.metrics("local"));
    }
}
