//! Downloads: the cache, bad connections, refusals and secrets.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::server::{Answer, COMMIT, Hub, Request, TOKEN, bare, refusal, tree, with_header};
use crate::workspace::{ADAPTER, Workspace, fixture, log_of, succeeds};

/// A transfer breaks off after this many bytes, which is less than a shard.
const BYTES_A_TRANSFER: usize = 40_000;

/// Serves the mistral fixture as `owner/model`, to holders of the token.
fn model(request: &Request) -> Answer {
    let path = &request.path;
    match std::fs::read(fixture("mistral").join(request.name())) {
        _ if path.starts_with("/silent/") => bare(""),
        _ if path.starts_with("/owner/renamed/") => {
            bare(&format!("307 Moved\r\nLocation: {}", path.replace("renamed", "model")))
        }
        _ if path.starts_with("/owner/busy/") => bare("429 Busy\r\nRetry-After: 0"),
        _ if path.starts_with("/owner/spent/") => bare("429 Busy\r\nRateLimit: \"resolvers\";r=0;t=290"),
        _ if path.starts_with("/owner/down/") => bare("503 Down\r\nRetry-After: 0"),
        _ if path.starts_with("/owner/expired/") => bare("401 Unauthorized"),
        _ if !path.starts_with("/owner/model/") => refusal(404, "RepoNotFound"),
        _ if !request.has_token => refusal(401, "GatedRepo"),
        _ if !path.contains("/main/") && !path.contains(COMMIT) => refusal(404, "RevisionNotFound"),
        Err(_) => refusal(404, "EntryNotFound"),
        Ok(file) => {
            let (head, body) = request.file(&file);
            (head, body.into_iter().take(BYTES_A_TRANSFER).collect())
        }
    }
}

#[test]
fn a_model_is_downloaded_once_into_the_cache_that_python_uses() {
    let (workspace, hub) = (Workspace::new(), Hub::start(model));
    succeeds(&mut hub.train(&workspace, "model.name_or_path=owner/model"));
    assert_eq!(workspace.read("hf/hub/models--owner--model/refs/main"), COMMIT.as_bytes());
    let shard = "model-00001-of-00002.safetensors";
    let cached = workspace.read(&format!("hf/hub/models--owner--model/snapshots/{COMMIT}/{shard}"));
    assert!(
        cached.len() > BYTES_A_TRANSFER && cached == std::fs::read(fixture("mistral").join(shard)).unwrap()
    );
    assert_eq!(workspace.json("run/adapter_config.json")["revision"], COMMIT);

    hub.requests.lock().unwrap().clear();
    succeeds(&mut hub.train(&workspace, "model.name_or_path=owner/model"));
    assert!(hub.requests.lock().unwrap().is_empty());

    workspace.train("model.name_or_path=owner/model train.output_dir=offline");
    workspace.copy_fixture("mistral", "mistral");
    workspace.train("model.name_or_path=mistral train.output_dir=local");
    assert!(workspace.read(&format!("offline/{ADAPTER}")) == workspace.read(&format!("local/{ADAPTER}")));
    assert_eq!(
        workspace.eval_loss("--from offline model.name_or_path=mistral"),
        workspace.eval_loss("--from offline")
    );
}

const PREVIEW_MODEL: &str = "preview --adapter lora.toml model.name_or_path=owner/model";
const TEMPLATE: &str = "chat_template.jinja";

fn absence_mark(workspace: &Workspace, name: &str) -> PathBuf {
    workspace.path(&format!("hf/hub/models--owner--model/.no_exist/{COMMIT}/{name}"))
}

#[test]
fn a_file_that_cannot_be_asked_for_is_not_taken_as_absent() {
    std::thread::scope(|scope| {
        for name in [TEMPLATE, "generation_config.json", "tokenizer_config.json"] {
            scope.spawn(move || {
                let workspace = Workspace::new();
                let hub =
                    Hub::start(move |request| if request.name() == name { bare("") } else { model(request) });
                let message = workspace.fails(1, &mut hub.command(&workspace, PREVIEW_MODEL));
                assert!(message.contains(&format!("cannot download {name} of owner/model")), "{message}");
                assert!(message.trim_end().ends_with(&format!("snapshots/{COMMIT}")), "{message}");
                let message = workspace.refuses(PREVIEW_MODEL);
                assert!(message.contains(&format!("{name} of owner/model is not in")), "{message}");
                assert!(message.trim_end().ends_with(&format!("snapshots/{COMMIT}")), "{message}");
            });
        }
    });
}

const CACHED_MODEL: &str = "hf/hub/models--owner--model";

/// Puts a fixture into the cache, with no word of the files that it lacks.
fn cache_fixture(workspace: &Workspace, name: &str) {
    workspace.copy_fixture(name, &format!("{CACHED_MODEL}/snapshots/{COMMIT}"));
    workspace.write(&format!("{CACHED_MODEL}/refs/main"), COMMIT);
}

#[test]
fn the_list_of_files_that_hf_download_leaves_says_what_is_absent() {
    let workspace = Workspace::new();
    cache_fixture(&workspace, "mistral");
    // The format is that of `_tree_cache.py` in huggingface_hub 2.8.0.
    let write_tree = |version: u32, name: &str| {
        let tree = json!({ "format_version": version, "files": { name: { "size": 1, "blob_id": COMMIT } } });
        workspace.write(&format!("{CACHED_MODEL}/trees/{COMMIT}.json"), tree.to_string());
    };
    write_tree(1, "config.json");
    workspace.train("model.name_or_path=owner/model");
    write_tree(1, TEMPLATE);
    assert!(workspace.refuses(PREVIEW_MODEL).contains("chat_template.jinja of owner/model is not in"));
    write_tree(2, "config.json");
    assert!(workspace.refuses(PREVIEW_MODEL).contains("of owner/model is not in"));
}

#[test]
fn an_encoder_that_from_pretrained_has_cached_works_offline() {
    let workspace = Workspace::new();
    cache_fixture(&workspace, "mistral");
    let snapshot = format!("{CACHED_MODEL}/snapshots/{COMMIT}");
    std::fs::remove_file(workspace.path(&format!("{snapshot}/generation_config.json"))).ok();
    // These are the optional files that `AutoTokenizer.from_pretrained` asks for.
    for name in ["added_tokens.json", "special_tokens_map.json", TEMPLATE] {
        workspace.write(&format!("{CACHED_MODEL}/.no_exist/{COMMIT}/{name}"), "");
    }
    assert!(workspace.refuses(PREVIEW_MODEL).contains("generation_config.json of owner/model is not in"));

    let config = json!({
        "model_type": "bert", "vocab_size": 4096, "hidden_size": 8, "intermediate_size": 8,
        "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 512,
    });
    workspace.write(&format!("{snapshot}/config.json"), config.to_string());
    std::fs::copy(fixture("classes.jsonl"), workspace.path("classes.jsonl")).unwrap();
    workspace.run(&format!("{PREVIEW_MODEL} train.task=classify data.train=classes.jsonl"));
}

/// Serves the model as a mirror does, which gives no reason for a 404.
fn mirror(request: &Request, listed: Option<&[&str]>) -> Answer {
    match listed {
        Some(names) if request.path.starts_with("/api/models/owner/model/tree/") => {
            let own: Vec<_> = std::fs::read_dir(fixture("mistral"))
                .unwrap()
                .map(|file| file.unwrap().file_name())
                .collect();
            tree(own.iter().map(|name| name.to_str().unwrap()).chain(names.iter().copied()))
        }
        _ => match model(request) {
            (head, _) if head.starts_with("404") => {
                with_header(bare("404 No"), &format!("X-Repo-Commit: {COMMIT}"))
            }
            answer => answer,
        },
    }
}

#[test]
fn only_the_hubs_own_word_marks_a_file_as_absent() {
    let workspace = Workspace::new();
    let preview = |hub: &Hub| hub.command(&workspace, PREVIEW_MODEL);
    let lists_it = Hub::start(|request| mirror(request, Some(&[TEMPLATE])));
    let message = workspace.fails(1, &mut preview(&lists_it));
    assert!(message.contains("chat_template.jinja of owner/model: the server lists it"), "{message}");
    assert!(!absence_mark(&workspace, TEMPLATE).exists());

    let workspace = Workspace::new();
    let preview = |hub: &Hub| hub.command(&workspace, PREVIEW_MODEL);
    succeeds(&mut preview(&Hub::start(|request| mirror(request, None))));
    assert!(!absence_mark(&workspace, TEMPLATE).exists());
    succeeds(&mut preview(&Hub::start(model)));
    assert!(absence_mark(&workspace, TEMPLATE).exists());
}

#[test]
fn a_404_that_nothing_confirms_stops_a_run_whose_tokens_depend_on_it() {
    let workspace = Workspace::new();
    let hub = Hub::start(|request| match request.name() {
        "tokenizer_config.json" => request.file(br#"{"eos_token": "</s>"}"#),
        _ => mirror(request, None),
    });
    let message = workspace.fails(1, &mut hub.command(&workspace, PREVIEW_MODEL));
    assert!(
        message.contains("chat_template.jinja of owner/model: the server answers with status 404"),
        "{message}"
    );
    let (_, mark) = message.trim_end().rsplit_once("create the empty file ").unwrap();
    workspace.write(mark, "");
    succeeds(&mut hub.command(&workspace, PREVIEW_MODEL));

    // This server gives its reason for a file that is absent, so its bare 404 is a fault.
    let workspace = Workspace::new();
    let hub = Hub::start(|request| match request.name() {
        name if name == TEMPLATE || request.path.starts_with("/api/") => bare("404 No"),
        _ => model(request),
    });
    let message = workspace.fails(1, &mut hub.command(&workspace, PREVIEW_MODEL));
    assert!(message.contains("but not as it does for an absent file"), "{message}");
}

#[test]
fn a_revision_that_a_mirror_lacks_is_named() {
    let (workspace, hub) = (Workspace::new(), Hub::start(|request| mirror(request, None)));
    for revision in ["v9", &"f".repeat(40)] {
        let mut command = hub.command(&workspace, &format!("{PREVIEW_MODEL} model.revision={revision}"));
        let message = workspace.fails(2, &mut command);
        assert!(
            message.contains(&format!("the model owner/model at the revision `{revision}`")),
            "{message}"
        );
        assert!(message.contains("check `model.revision`"), "{message}");
    }
}

#[test]
fn an_expired_token_is_named_whatever_code_the_hub_gives() {
    let reason = "X-Error-Message: User Access Token \"laptop\" is expired";
    let hub = Hub::start(move |_| with_header(refusal(401, "RepoNotFound"), reason));
    let workspace = Workspace::new();
    for line in [PREVIEW_MODEL, PREVIEW] {
        let message = workspace.fails(2, &mut hub.command(&workspace, line));
        assert!(message.contains("the Hub refuses your token"), "{message}");
    }
}

#[test]
fn a_mirrors_list_of_files_lets_a_model_be_used_offline() {
    let workspace = Workspace::new();
    let hub = Hub::start(|request| mirror(request, Some(&[])));
    let online = succeeds(&mut hub.command(&workspace, PREVIEW_MODEL));
    assert!(!absence_mark(&workspace, TEMPLATE).exists());
    assert_eq!(workspace.run(PREVIEW_MODEL), online);
}

#[test]
fn a_renamed_model_is_followed() {
    let (workspace, hub) = (Workspace::new(), Hub::start(model));
    succeeds(&mut hub.train(&workspace, "model.name_or_path=owner/renamed"));
    assert_eq!(workspace.json("run/summary.json")["steps"], 4);
}

#[test]
fn each_refusal_has_its_own_message() {
    let (workspace, hub) = (Workspace::new(), Hub::start(model));
    let messages = [
        workspace.fails(2, hub.train(&workspace, "model.name_or_path=owner/model").env_remove("HF_TOKEN")),
        workspace.fails(2, &mut hub.train(&workspace, "model.name_or_path=owner/absent")),
        workspace.fails(2, &mut hub.train(&workspace, "model.name_or_path=owner/model model.revision=v9")),
        workspace.fails(1, &mut hub.train(&workspace, "model.name_or_path=owner/busy")),
        workspace.fails(1, &mut hub.train(&workspace, "model.name_or_path=owner/spent")),
        workspace.fails(1, &mut hub.train(&workspace, "model.name_or_path=owner/down")),
        workspace.fails(2, &mut hub.train(&workspace, "model.name_or_path=owner/expired")),
    ];
    let asked = |name| hub.requests.lock().unwrap().iter().filter(|one| one.path.contains(name)).count();
    assert_eq!(["absent", "busy", "spent", "down"].map(asked), [1, 4, 1, 4]);
    insta::assert_snapshot!(messages.join("\n"));
}

const ROW: &str = "{\"text\": \"hot tea\"}\n";
/// By `sha256sum`.
const ROW_SHA256: &str = "42fa1557949f66ac4e843450d05f4cc1476c02cf9fdd205d1fc251581e01b743";
const PREVIEW: &str = "preview --adapter lora.toml data.train=owner/set";

fn data_set(request: &Request, rows: &str) -> Answer {
    request.data_set("owner/set", &Value::Null, &[("train.jsonl", rows)]).unwrap()
}

fn cached_rows(workspace: &Workspace) -> Option<String> {
    let path = format!("hf/hub/datasets--owner--set/snapshots/{COMMIT}/train.jsonl");
    std::fs::read_to_string(workspace.path(&path)).ok()
}

/// What the Hub says of a file in its large storage.
fn stored_at(url: &str) -> Answer {
    let linked = format!("X-Linked-ETag: \"{ROW_SHA256}\"\r\nX-Linked-Size: {}", ROW.len());
    bare(&format!("302 Found\r\nLocation: {url}\r\nX-Repo-Commit: {COMMIT}\r\n{linked}"))
}

#[test]
fn every_kind_of_request_is_tried_again() {
    let hub = Hub::start(|request| match request.repeats {
        // The wait is asked for again, where `hf-hub` has dropped it.
        _ if request.method == "HEAD" && request.path.starts_with("/api/") => {
            bare("429 Busy\r\nRetry-After: 0")
        }
        0 => bare("502 Bad Gateway"),
        1 => bare(""),
        2 => bare("429 Busy\r\nRetry-After: 0"),
        _ => data_set(request, ROW),
    });
    let workspace = Workspace::new();
    let log = log_of(&mut hub.command(&workspace, PREVIEW));
    assert_eq!(log.matches("status 429; trying again in 0.0 s").count(), 5, "{log}");
    assert_eq!(cached_rows(&workspace).unwrap(), ROW);
}

#[test]
fn a_wrong_or_partial_file_never_gets_its_name() {
    type Body = fn(&Request) -> Answer;
    let cases: [(Body, _); 4] = [
        (|request| request.file(ROW.replace("hot", "not").as_bytes()), "checksum"),
        (|_| ("200 OK".into(), ROW[..5].into()), "too little"),
        (|_| ("200 OK".into(), ROW.repeat(2).into()), "something else"),
        (|request| request.file(b"<html>Please log in to this network</html>"), "something else"),
    ];
    std::thread::scope(|scope| {
        for (body, cause) in cases {
            scope.spawn(move || {
                let (workspace, storage) = (Workspace::new(), Hub::start(body));
                let hub = Hub::start(move |request| match request.name() {
                    "train.jsonl" => stored_at(&format!("{}/rows", storage.endpoint)),
                    _ => data_set(request, ROW),
                });
                let message = workspace.fails(1, &mut hub.command(&workspace, PREVIEW));
                assert!(message.contains(cause), "{message}");
                assert_eq!(cached_rows(&workspace), None);
                assert!(!workspace.path(&format!("hf/hub/datasets--owner--set/blobs/{ROW_SHA256}")).exists());
            });
        }
    });
}

#[test]
fn a_page_is_not_taken_for_the_start_of_a_file_that_has_no_checksum() {
    let hub = Hub::start(|request| match (request.method.as_str(), request.name(), request.repeats) {
        ("GET", "train.jsonl", 0) => ("200 OK".into(), "<html>".into()),
        _ => data_set(request, ROW),
    });
    let workspace = Workspace::new();
    succeeds(&mut hub.command(&workspace, PREVIEW));
    assert_eq!(cached_rows(&workspace).unwrap(), ROW);
}

#[test]
fn a_damaged_remainder_is_fetched_again_from_a_storage_that_gets_no_token() {
    let (workspace, storage) = (Workspace::new(), Hub::start(|request| request.file(ROW.as_bytes())));
    // Another name makes it another host.
    let url = format!("{}/rows", storage.endpoint.replace("127.0.0.1", "localhost"));
    let hub =
        Hub::start(
            move |request| {
                if request.name() == "train.jsonl" { stored_at(&url) } else { data_set(request, ROW) }
            },
        );
    workspace.write(&format!("hf/hub/datasets--owner--set/blobs/{ROW_SHA256}.incomplete"), [0; 5]);
    succeeds(&mut hub.command(&workspace, PREVIEW));
    assert_eq!(cached_rows(&workspace).unwrap(), ROW);
    let asked = storage.requests.lock().unwrap();
    let starts: Vec<_> = asked.iter().filter(|one| one.method == "GET").map(|one| one.start).collect();
    assert_eq!(starts, [Some(5), None]);
    assert!(asked.iter().all(|one| !one.has_token));
    assert!(hub.requests.lock().unwrap().iter().all(|one| one.has_token));
}

/// By `git hash-object`.
const ROW_GIT_ID: &str = "e149cf53675d0f2bb647c7dea96d7cc294765d3e";

#[test]
fn a_small_file_is_checked_against_its_etag() {
    let workspace = Workspace::new();
    let serving = |rows: String| {
        Hub::start(move |request| match request.name() {
            "train.jsonl" => {
                let head = format!("200 OK\r\nETag: W/\"{ROW_GIT_ID}\"\r\nX-Repo-Commit: {COMMIT}");
                (format!("{head}\r\nContent-Length: {}", rows.len()), rows.clone().into())
            }
            _ => data_set(request, ROW),
        })
    };
    let message = workspace.fails(1, &mut serving(ROW.replace("hot", "not")).command(&workspace, PREVIEW));
    assert!(message.contains("checksum"), "{message}");
    assert_eq!(cached_rows(&workspace), None);
    succeeds(&mut serving(ROW.into()).command(&workspace, PREVIEW));
    assert_eq!(cached_rows(&workspace).unwrap(), ROW);
}

#[test]
fn a_redirect_to_a_whole_url_is_followed() {
    let (workspace, hub) = (Workspace::new(), Hub::start(|request| data_set(request, ROW)));
    let target = hub.endpoint.clone();
    let mirror = Hub::start(move |request| bare(&format!("308 Moved\r\nLocation: {target}{}", request.path)));
    succeeds(&mut mirror.command(&workspace, PREVIEW));
    assert_eq!(cached_rows(&workspace).unwrap(), ROW);
    assert!(hub.requests.lock().unwrap().iter().all(|one| !one.has_token));
}

#[test]
fn the_next_page_of_a_listing_gets_the_token_only_on_the_hubs_host() {
    let (workspace, other) = (Workspace::new(), Hub::start(|_| tree(["train.jsonl"])));
    let last_page = format!("Link: <{}/last>; rel=\"next\"", other.endpoint);
    let hub = Hub::start(move |request| match request.path.as_str() {
        "/second" => with_header(tree([".gitattributes"]), &last_page),
        path if path.contains("/tree/") => with_header(tree(["README.md"]), "Link: </second>; rel=\"next\""),
        _ => data_set(request, ROW),
    });
    succeeds(&mut hub.command(&workspace, PREVIEW));
    assert_eq!(cached_rows(&workspace).unwrap(), ROW);
    assert_eq!(tokens_sent_to(&other), [false, false]);
    assert!(!tokens_sent_to(&hub).contains(&false));
}

#[test]
fn a_listing_whose_pages_form_a_loop_is_an_error() {
    let hub = Hub::start(|request| match request.path.contains("/tree/") {
        true => with_header(tree(["train.jsonl"]), "Link: <?cursor=2>; rel=\"next\""),
        false => data_set(request, ROW),
    });
    let workspace = Workspace::new();
    let message = workspace.fails(1, &mut hub.command(&workspace, PREVIEW));
    assert!(message.contains("does not answer as the Hub does"), "{message}");
}

/// Whether each request had the token.
fn tokens_sent_to(server: &Hub) -> Vec<bool> {
    server.requests.lock().unwrap().iter().map(|request| request.has_token).collect()
}

#[test]
fn a_host_that_redirects_to_itself_gets_no_token() {
    let other = Hub::start(|request| match request.name() {
        "first" => bare("307 Moved\r\nLocation: /second"),
        _ => (format!("200 OK\r\nContent-Length: {}", ROW.len()), ROW.into()),
    });
    let (workspace, url) = (Workspace::new(), format!("{}/first", other.endpoint));
    let moved = format!("307 Moved\r\nLocation: {url}");
    let hub = Hub::start(move |request| match request.name() {
        "train.jsonl" => stored_at(&url),
        _ => data_set(request, ROW),
    });
    succeeds(&mut hub.command(&workspace, PREVIEW));
    assert_eq!(cached_rows(&workspace).unwrap(), ROW);
    assert_eq!(tokens_sent_to(&other), [false, false]);

    // A data set's card is asked for by `hf-hub`, which cannot follow this redirect without the token.
    let (workspace, hub) = (Workspace::new(), Hub::start(move |_| bare(&moved)));
    let message = workspace.fails(1, &mut hub.command(&workspace, PREVIEW));
    assert!(message.contains("a redirect would take the token to another host"), "{message}");
    assert_eq!(tokens_sent_to(&other), [false, false, false]);
}

#[test]
fn a_redirects_own_length_is_not_taken_for_the_files() {
    let workspace = Workspace::new();
    let storage = Hub::start(|_| (format!("200 OK\r\nContent-Length: {}", ROW.len()), ROW.into()));
    let hub = Hub::start(move |request| match request.name() {
        "train.jsonl" => {
            let linked = format!("X-Repo-Commit: {COMMIT}\r\nX-Linked-ETag: \"{ROW_SHA256}\"");
            let location = format!("Location: {}/rows", storage.endpoint);
            (format!("302 Found\r\n{location}\r\n{linked}\r\nContent-Length: 5"), "Found".into())
        }
        _ => data_set(request, ROW),
    });
    succeeds(&mut hub.command(&workspace, PREVIEW));
    assert_eq!(cached_rows(&workspace).unwrap(), ROW);
}

#[test]
fn a_long_wait_for_the_list_of_files_ends_the_run() {
    let hub = Hub::start(|request| match request.path.contains("/tree/") {
        true => bare("429 Busy\r\nRateLimit: \"api\";r=0;t=290"),
        false => data_set(request, ROW),
    });
    let workspace = Workspace::new();
    let message = workspace.fails(1, &mut hub.command(&workspace, PREVIEW));
    assert!(message.contains("wait 290 s"), "{message}");
}

#[test]
fn a_server_that_falls_silent_is_asked_again() {
    let hub = Hub::start(|request| {
        if request.method == "GET" && request.name() == "train.jsonl" && request.repeats == 0 {
            std::thread::sleep(std::time::Duration::from_millis(1500));
        }
        data_set(request, ROW)
    });
    let workspace = Workspace::new();
    let log = log_of(hub.command(&workspace, PREVIEW).env("HF_HUB_DOWNLOAD_TIMEOUT", "1"));
    assert!(log.contains("timed out; trying again"), "{log}");
    assert_eq!(cached_rows(&workspace).unwrap(), ROW);
}

#[test]
fn a_timeout_that_is_no_number_of_seconds_is_refused() {
    let hub = Hub::start(|request| data_set(request, ROW));
    let workspace = Workspace::new();
    for timeout in ["60s", "0", "-1", "nan"] {
        let mut command = hub.command(&workspace, PREVIEW);
        let message = workspace.fails(2, command.env("HF_HUB_DOWNLOAD_TIMEOUT", timeout));
        assert!(message.contains(&format!("HF_HUB_DOWNLOAD_TIMEOUT cannot be \"{timeout}\"")), "{message}");
    }
    log_of(hub.command(&workspace, PREVIEW).env("HF_HUB_DOWNLOAD_TIMEOUT", "90.5"));
    assert_eq!(cached_rows(&workspace).unwrap(), ROW);
}

#[test]
fn xet_can_be_turned_off() {
    let hub = Hub::start(|request| match request.path.contains("xet-read-token") {
        true => bare("404 No"),
        false => with_header(data_set(request, ROW), &format!("X-Xet-Hash: {ROW_SHA256}")),
    });
    let workspace = Workspace::new();
    succeeds(hub.command(&workspace, PREVIEW).env("HF_HUB_DISABLE_XET", "1"));
    assert_eq!(cached_rows(&workspace).unwrap(), ROW);
}

#[test]
fn pythons_older_variables_are_honoured() {
    let (workspace, hub) = (Workspace::new(), Hub::start(model));
    let message = workspace.fails(2, hub.command(&workspace, PREVIEW_MODEL).env("TRANSFORMERS_OFFLINE", "1"));
    assert!(message.contains("TRANSFORMERS_OFFLINE is set"), "{message}");
    assert!(hub.requests.lock().unwrap().is_empty());

    let mut command = hub.command(&workspace, PREVIEW_MODEL);
    command.env_remove("HF_TOKEN").env("HUGGING_FACE_HUB_TOKEN", TOKEN);
    succeeds(command.env("HUGGINGFACE_HUB_CACHE", workspace.path("older")));
    assert_eq!(workspace.read("older/models--owner--model/refs/main"), COMMIT.as_bytes());
}

#[test]
fn no_proxy_matches_whole_labels() {
    let hub = Hub::start(|request| data_set(request, ROW));
    let proxy = Hub::start(|_| bare("400 No"));
    for (exempt, is_direct) in [("calhost", false), ("localhost", true)] {
        let workspace = Workspace::new();
        let mut command = hub.command(&workspace, PREVIEW);
        command.env("HF_ENDPOINT", hub.endpoint.replace("127.0.0.1", "localhost"));
        let output = command.env("HTTP_PROXY", &proxy.endpoint).env("NO_PROXY", exempt).output().unwrap();
        assert_eq!(output.status.success(), is_direct);
        assert_eq!(proxy.requests.lock().unwrap().drain(..).count(), usize::from(!is_direct));
    }
}

#[test]
fn a_large_download_shows_its_progress() {
    let rows = ROW.to_owned() + &format!("{:4095}\n", "").repeat(5 << 10);
    let (workspace, hub) = (Workspace::new(), Hub::start(move |request| data_set(request, &rows)));
    let log = log_of(&mut hub.command(&workspace, PREVIEW));
    assert!(log.contains("downloading train.jsonl of owner/set (20.00 MiB)"), "{log}");
    assert!([25, 50, 75, 100].iter().all(|share| log.contains(&format!("owner/set: {share}%"))), "{log}");
}

fn holds(path: &Path, secret: &str) -> bool {
    match std::fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| holds(&entry.unwrap().path(), secret)),
        Err(_) => String::from_utf8_lossy(&std::fs::read(path).unwrap()).contains(secret),
    }
}

#[test]
fn no_secret_reaches_a_log_or_a_file() {
    let (workspace, hub) = (Workspace::new(), Hub::start(model));
    let with_password = hub.endpoint.replace("//", "//me:hunter2@");
    let train = |id: &str| hub.train(&workspace, &format!("model.name_or_path=owner/{id}"));
    let outputs = [
        train("busy").env("HF_ENDPOINT", &with_password).output(),
        train("model").env("HF_ENDPOINT", format!("{with_password}/silent")).output(),
        train("model").env("HF_ENDPOINT", format!("{with_password}:port")).output(),
        train("model").env("HTTP_PROXY", &with_password).output(),
        train("model").env("HF_TOKEN", format!("{TOKEN}\né")).env("HF_ENDPOINT", &with_password).output(),
    ]
    .map(Result::unwrap);
    assert_eq!(outputs.each_ref().map(|output| output.status.success()), [false, false, false, false, true]);
    for (index, output) in outputs.into_iter().enumerate() {
        workspace.write(&format!("{index}.log"), [output.stdout, output.stderr].concat());
    }
    assert!(holds(&workspace.path(""), "status 429"));
    assert!(!holds(&workspace.path(""), TOKEN) && !holds(&workspace.path(""), "hunter2"));
}

#[test]
fn a_shard_cannot_lie_outside_its_model() {
    let workspace = Workspace::new();
    for name in ["../llama/model.safetensors".into(), workspace.path("llama/model.safetensors")] {
        let index = json!({ "weight_map": { "lm_head.weight": name } }).to_string();
        workspace.copy_fixture("mistral", "mistral");
        workspace.write("mistral/model.safetensors.index.json", &index);
        let hub = Hub::start(move |request| match request.name() {
            "model.safetensors.index.json" => request.file(index.as_bytes()),
            _ => model(request),
        });
        for id in ["mistral", "owner/model"] {
            let message = workspace.fails(2, &mut hub.train(&workspace, &format!("model.name_or_path={id}")));
            assert!(message.contains("llama/model.safetensors`, which is outside its folder"), "{message}");
        }
        assert!(hub.requests.lock().unwrap().iter().all(|one| !one.path.contains("llama")));
        std::fs::remove_dir_all(workspace.path("hf")).unwrap();
    }
}
