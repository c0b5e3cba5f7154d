//! A server that keeps runs as MLflow does, and servers that fail.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};

use super::{DIVERGING, EVALUATED, Point, assert_warns_once, expected, lose_checkpoint, train, warnings};
use crate::server::{Answer, Hub, Request, bare};
use crate::workspace::{Workspace, log_of, succeeds};

const SECRET: &str = "not@a-real-secret";

#[derive(Default)]
struct Run {
    creation: Value,
    statuses: Vec<String>,
    metrics: Vec<Value>,
    params: Vec<Value>,
    tags: Vec<Value>,
}

impl Run {
    fn points(&self) -> Vec<Point> {
        let point =
            |one: &Value| Some((one["step"].as_i64()?, one["key"].as_str()?.into(), one["value"].as_f64()?));
        self.metrics.iter().map(|metric| point(metric).unwrap()).collect()
    }

    fn record(&self, id: usize) -> Value {
        let latest: std::collections::BTreeMap<_, _> =
            self.metrics.iter().map(|metric| (metric["key"].as_str(), metric)).collect();
        json!({
            "info": { "run_id": id.to_string(), "experiment_id": "7" },
            "data": { "metrics": Vec::from_iter(latest.values()), "params": self.params, "tags": self.tags },
        })
    }
}

fn value_of<'a>(pairs: &'a [Value], key: &str) -> Option<&'a str> {
    pairs.iter().rfind(|pair| pair["key"] == key)?["value"].as_str()
}

fn serve(runs: &mut Vec<Run>, request: &Request) -> Answer {
    let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
    let list = |name: &str| body[name].as_array().cloned().unwrap_or_default();
    let id = body["run_id"].as_str().map_or(0, |id| id.parse().unwrap());
    let refusal = |status: &str, code| (status.to_owned(), json!({ "error_code": code }).to_string().into());
    let answer = match request.path.strip_prefix("/api/2.0/mlflow/").unwrap() {
        "experiments/get-by-name?experiment_name=a%26b" => {
            return refusal("404 No", "RESOURCE_DOES_NOT_EXIST");
        }
        "experiments/create" if body["name"] == "a&b" => json!({ "experiment_id": "7" }),
        "runs/get?run_id=0" => json!({ "run": runs[0].record(0) }),
        "runs/search" => {
            let is_sought = |run: &Run| {
                value_of(&run.tags, "peft.id")
                    .is_some_and(|id| body["filter"] == format!("tags.`peft.id` = '{id}'"))
            };
            runs.iter().position(is_sought).map_or(json!({}), |id| json!({ "runs": [runs[id].record(id)] }))
        }
        "runs/create" => {
            runs.push(Run { creation: body.clone(), tags: list("tags"), ..Run::default() });
            json!({ "run": runs[runs.len() - 1].record(runs.len() - 1) })
        }
        "runs/update" => {
            runs[id].statuses.push(body["status"].as_str().unwrap().to_owned());
            json!({})
        }
        "runs/log-batch" => {
            let is_known = |pair: &Value| value_of(&runs[id].params, pair["key"].as_str().unwrap()).is_some();
            if list("params").len() > 100
                || list("metrics").len() > 1000
                || list("params").iter().any(is_known)
            {
                return refusal("400 No", "INVALID_PARAMETER_VALUE");
            }
            runs[id].metrics.extend(list("metrics"));
            runs[id].params.extend(list("params"));
            runs[id].tags.extend(list("tags"));
            json!({})
        }
        _ => return refusal("404 No", "ENDPOINT_NOT_FOUND"),
    };
    ("200 OK".to_owned(), answer.to_string().into())
}

struct Mlflow {
    server: Hub,
    runs: Arc<Mutex<Vec<Run>>>,
}

impl Mlflow {
    fn start() -> Self {
        Self::losing_answers(|_| false)
    }

    /// It carries these requests out, but the connection breaks.
    fn losing_answers(is_lost: impl Fn(&Request) -> bool + Send + 'static) -> Self {
        let runs = Arc::<Mutex<Vec<Run>>>::default();
        let served = runs.clone();
        let server = Hub::start(move |request| {
            let answer = serve(&mut served.lock().unwrap(), request);
            if is_lost(request) { bare("") } else { answer }
        });
        Self { server, runs }
    }

    fn runs(&self) -> MutexGuard<'_, Vec<Run>> {
        self.runs.lock().unwrap()
    }

    fn train(&self, workspace: &Workspace, more: &str) -> Command {
        train_at(&self.server.endpoint, workspace, more)
    }
}

fn train_at(uri: &str, workspace: &Workspace, more: &str) -> Command {
    let mut command = train(workspace, &format!("train.report_to=mlflow {more}"));
    command.env("MLFLOW_TRACKING_URI", uri);
    command
}

#[test]
fn a_run_has_its_values_recipe_name_and_tags_and_goes_on_without_doubled_steps() {
    let (workspace, mlflow) = (Workspace::new(), Mlflow::start());
    let run = |more: &str| {
        let mut command = mlflow.train(&workspace, &format!("{EVALUATED} train.run_name=first {more}"));
        log_of(command.env("MLFLOW_EXPERIMENT_NAME", "a&b").env("MLFLOW_TAGS", r#"{"team": "search"}"#))
    };
    assert!(run("").contains("/#/experiments/7/runs/0\n"));
    let first = expected(&workspace);
    lose_checkpoint(&workspace, 4);
    run("--resume train.max_steps=6");
    {
        let [run] = &mlflow.runs()[..] else { panic!("not one run") };
        let later = expected(&workspace).into_iter().filter(|point| point.0 > 4);
        assert_eq!(run.points(), first.into_iter().chain(later).collect::<Vec<_>>());
        assert_eq!(run.statuses, ["RUNNING", "FINISHED", "RUNNING", "FINISHED"]);
        assert_eq!([&run.creation["run_name"], &run.creation["experiment_id"]], ["first", "7"]);
        let params = ["lora.r", "model.quant", "train.max_steps"].map(|key| value_of(&run.params, key));
        assert_eq!(params, ["4", "int8", "4"].map(Some));
        let tags = ["team", "resumed.train.max_steps", "resumed.lora.r"].map(|key| value_of(&run.tags, key));
        assert_eq!(tags, [Some("search"), Some("6"), None]);
    }
    workspace.fails(1, &mut mlflow.train(&workspace, &format!("--overwrite {DIVERGING}")));
    assert_eq!(mlflow.runs()[1].statuses, ["RUNNING", "FAILED"]);
    assert_eq!(mlflow.runs()[1].points(), expected(&workspace));
}

#[cfg(unix)]
#[test]
fn steps_arrive_during_the_run_and_a_signal_marks_it_as_killed() {
    let (workspace, mlflow) = (Workspace::new(), Mlflow::start());
    let mut child = mlflow.train(&workspace, "train.max_steps=20000").stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    log.find(|_| mlflow.runs().first().is_some_and(|run| !run.metrics.is_empty())).unwrap().unwrap();
    succeeds(Command::new("sh").args(["-c", &format!("kill -s INT {}", child.id())]));
    log.for_each(drop);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(mlflow.runs()[0].statuses, ["RUNNING", "KILLED"]);
    assert_eq!(mlflow.runs()[0].points(), expected(&workspace));
}

#[test]
fn lost_answers_double_neither_the_run_nor_a_step() {
    let has_lost_metrics = Mutex::new(false);
    let mlflow = Mlflow::losing_answers(move |request| {
        let has_metrics = String::from_utf8_lossy(&request.body).contains("\"metrics\"");
        request.name() == "create"
            || (has_metrics && !std::mem::replace(&mut has_lost_metrics.lock().unwrap(), true))
    });
    let workspace = Workspace::new();
    let log = log_of(&mut mlflow.train(&workspace, "data.eval_fraction=0.25 train.eval_steps=2"));
    let [run] = &mlflow.runs()[..] else { panic!("not one run") };
    assert_eq!(run.points(), expected(&workspace));
    assert!(warnings(&log).is_empty() && run.statuses.ends_with(&["FINISHED".to_owned()]), "{log}");
}

#[test]
fn a_given_run_is_taken_once_and_is_the_parent_of_later_ones() {
    let (workspace, mlflow) = (Workspace::new(), Mlflow::start());
    mlflow.runs().push(Run::default());
    for (more, index) in [("", 0), ("--resume train.max_steps=5", 0), ("--overwrite", 1), ("--resume", 1)] {
        log_of(mlflow.train(&workspace, more).env("MLFLOW_RUN_ID", "0"));
        let runs = mlflow.runs();
        assert_eq!((runs.len(), runs[index].points()), (index + 1, expected(&workspace)));
    }
    assert_eq!(value_of(&mlflow.runs()[1].tags, "mlflow.parentRunId"), Some("0"));
}

#[test]
fn a_server_that_fails_or_hangs_warns_once_and_resuming_sends_what_it_missed() {
    let workspace = Workspace::new();
    for (head, body, cause) in [
        ("", "", "mlflow: 127.0.0.1: "),
        ("503 No", "", "status 503"),
        ("302 Found\r\nLocation: /login", "", "status 302: check MLFLOW_TRACKING_URI"),
        ("200 OK", "<html>", "does not answer as MLflow does"),
        ("200 OK", "{}", "does not answer as MLflow does"),
        ("400 No", r#"{"message": "it is\ndeleted"}"#, "status 400: it is deleted"),
    ] {
        let server = Hub::start(move |_| (head.to_owned(), body.into()));
        assert_warns_once(&log_of(&mut train_at(&server.endpoint, &workspace, "--overwrite")), cause);
    }
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command =
        train_at(&format!("http://{}", silent.local_addr().unwrap()), &workspace, "--overwrite");
    command.env("PEFT_TRACKER_WAIT", "0.2").env("MLFLOW_HTTP_REQUEST_TIMEOUT", "600");
    assert_warns_once(&log_of(&mut command), "mlflow: not done 0.2 s after the run");

    let mlflow = Mlflow::start();
    log_of(&mut mlflow.train(&workspace, "--resume"));
    assert_eq!(mlflow.runs()[0].points(), expected(&workspace));
}

#[test]
fn a_login_reaches_the_server_and_no_log_or_file() {
    let workspace = Workspace::new();
    let server = Hub::start(|request| {
        let echo = request.headers.iter().find(|line| line.starts_with("Authorization"));
        ("400 No".into(), json!({ "message": echo }).to_string().into())
    });
    // From `printf 'me:not@a-real-secret' | base64`.
    let (encoded, plain) = ("bWU6bm90QGEtcmVhbC1zZWNyZXQ=", server.endpoint.as_str());
    let (with_login, token) = (plain.replace("//", "//me:not%40a-real-secret@"), format!("{SECRET}\n"));
    let (basic, database) = (format!("Basic {encoded}"), with_login.replace("http", "postgresql"));
    for (uri, variables, want) in [
        (plain, &[("MLFLOW_TRACKING_TOKEN", &*token)][..], Some(format!("Bearer {SECRET}"))),
        (
            plain,
            &[("MLFLOW_TRACKING_USERNAME", "me"), ("MLFLOW_TRACKING_PASSWORD", SECRET)],
            Some(basic.clone()),
        ),
        (&with_login, &[], Some(basic)),
        (plain, &[("HF_TOKEN", "hf_for_the_hub_alone")], None),
        (&database, &[], None),
    ] {
        let log = log_of(train_at(uri, &workspace, "--overwrite").envs(variables.iter().copied()));
        let headers: Vec<_> = server.requests.lock().unwrap().drain(..).flat_map(|one| one.headers).collect();
        assert_eq!(headers.iter().find_map(|line| line.strip_prefix("Authorization: ")), want.as_deref());
        assert_warns_once(&log, "mlflow: ");
        let files =
            std::fs::read_dir(workspace.path("run")).unwrap().flat_map(|one| std::fs::read(one?.path()));
        for text in files.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).chain([log]) {
            assert!(!text.contains("a-real-secret") && !text.contains(encoded), "{text}");
        }
    }
}
