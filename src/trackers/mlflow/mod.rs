//! MLflow, through its REST API. A tag names the run, so the server alone knows how far it has come.

mod api;

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use self::api::Api;
use super::rows::{Row, now};
use super::run::{Run, as_text};
use super::session::{Ending, Fault, Session};
use crate::env::{is_switched_on, variable};
use crate::http::escaped;

const ID_TAG: &str = "peft.id";
// The server's limits.
const METRICS_A_BATCH: usize = 1000;
const PAIRS_A_BATCH: usize = 100;
const LONGEST_VALUE: usize = 6000;

type Pairs = BTreeMap<String, String>;

pub struct Tracking {
    api: Api,
    run_id: String,
    /// The last step of each metric when this session began. MLflow cannot take a value back.
    held: BTreeMap<String, i64>,
}

impl Tracking {
    pub fn open(run: &Run) -> Result<Self, Fault> {
        let (api, mut tags) = (Api::from_environment()?, users_tags()?);
        let found = find_or_create(&api, run)?;
        let (info, data) = (&found["info"], &found["data"]);
        let last_step = |metric: &Value| {
            // Protocol buffers' JSON may have a 64-bit number as text.
            Some((metric["key"].as_str()?.to_owned(), as_text(&metric["step"]).parse().ok()?))
        };
        let held = list(&data["metrics"]).iter().filter_map(last_step).collect();
        let tracking = Self { run_id: api.field(&info["run_id"])?, held, api };

        let name = run.recipe.train.run_name.as_ref();
        let mut update = json!({ "run_id": tracking.run_id, "status": "RUNNING" });
        name.into_iter().for_each(|name| update["run_name"] = json!(name));
        tracking.api.post("runs/update", &update)?;

        // Nor can a parameter change, so a resumed run's new value becomes a tag.
        let (known, known_tags, mut parameters) =
            (pairs(&data["params"]), pairs(&data["tags"]), Pairs::new());
        for (key, value) in run.parameters() {
            let (text, tag) = (as_text(&value), format!("resumed.{key}"));
            let text = text[..text.floor_char_boundary(LONGEST_VALUE)].to_owned();
            match known.get(&key) {
                None => parameters.insert(key, text),
                Some(first) if *first != text || known_tags.contains_key(&tag) => tags.insert(tag, text),
                Some(_) => None,
            };
        }
        tags.insert(ID_TAG.to_owned(), run.id.clone());
        tracking.log("tags", &listed(&tags), PAIRS_A_BATCH)?;
        tracking.log("params", &listed(&parameters), PAIRS_A_BATCH)?;
        if known.is_empty() {
            let [experiment, run] = [tracking.api.field(&info["experiment_id"])?, tracking.run_id.clone()];
            let page = format!("experiments/{}/runs/{}", escaped(&experiment), escaped(&run));
            tracing::info!("mlflow: see the run at {}/#/{page}", tracking.api.address);
        }
        Ok(tracking)
    }

    fn log(&self, kind: &str, entries: &[Value], a_batch: usize) -> Result<(), Fault> {
        for batch in entries.chunks(a_batch) {
            self.api.post("runs/log-batch", &json!({ "run_id": self.run_id, kind: batch }))?;
        }
        Ok(())
    }
}

impl Session for Tracking {
    fn write(&mut self, rows: &[Row]) -> Result<(), Fault> {
        let mut metrics = Vec::new();
        for Row { step, time, values } in rows {
            let timestamp = milliseconds(*time);
            for (key, value) in values.iter().filter(|(key, _)| self.held.get(key) < Some(step)) {
                metrics.push(json!({ "key": key, "value": value, "step": step, "timestamp": timestamp }));
            }
        }
        self.log("metrics", &metrics, METRICS_A_BATCH)
    }

    fn close(&mut self, ending: Ending) -> Result<(), Fault> {
        let status = match ending {
            Ending::Finished => "FINISHED",
            Ending::Stopped => "KILLED",
            Ending::Failed => "FAILED",
        };
        let update = json!({ "run_id": self.run_id, "status": status, "end_time": milliseconds(now()) });
        self.api.post("runs/update", &update)?;
        Ok(())
    }
}

/// The server's record of `run`.
fn find_or_create(api: &Api, run: &Run) -> Result<Value, Fault> {
    let mut tags = Pairs::from([(ID_TAG.to_owned(), run.id.clone())]);
    let experiment = match variable("MLFLOW_RUN_ID") {
        None => experiment(api)?,
        Some(id) => {
            let given = api.get("runs/get", "run_id", &id)?["run"].take();
            // One run can have it. The others, such as a sweep's further trials, become its children.
            let is_taken = pairs(&given["data"]["tags"]).get(ID_TAG).is_some_and(|owner| *owner != run.id);
            if !is_taken && !is_switched_on("MLFLOW_NESTED_RUN") {
                return Ok(given);
            }
            tags.insert("mlflow.parentRunId".to_owned(), id);
            api.field(&given["info"]["experiment_id"])?
        }
    };
    let filter = format!("tags.`{ID_TAG}` = '{}'", run.id);
    let search = json!({ "experiment_ids": [experiment], "filter": filter, "max_results": 1 });
    if let Some(found) = list(&api.post("runs/search", &search)?["runs"]).first() {
        return Ok(found.clone());
    }
    tags.insert("mlflow.source.name".to_owned(), concat!("peft ", env!("CARGO_PKG_VERSION")).to_owned());
    let user = variable("MLFLOW_TRACKING_USERNAME").or_else(|| variable("USER"));
    tags.extend(user.map(|user| ("mlflow.user".to_owned(), user)));
    let creation = json!({
        "experiment_id": experiment,
        "run_name": run.name(),
        "start_time": milliseconds(now()),
        "tags": listed(&tags),
    });
    Ok(api.post("runs/create", &creation)?["run"].take())
}

/// The id of the experiment that is asked for, which is created if it is new.
fn experiment(api: &Api) -> Result<String, Fault> {
    let Some(name) = variable("MLFLOW_EXPERIMENT_NAME") else {
        return Ok(variable("MLFLOW_EXPERIMENT_ID").unwrap_or_else(|| "0".to_owned()));
    };
    let find = || api.get("experiments/get-by-name", "experiment_name", &name);
    let found = match find() {
        Err(failure) if failure.code.as_deref() == Some("RESOURCE_DOES_NOT_EXIST") => {
            match api.post("experiments/create", &json!({ "name": name })) {
                Ok(created) => return api.field(&created["experiment_id"]),
                // Another run was quicker.
                Err(failure) if failure.code.as_deref() == Some("RESOURCE_ALREADY_EXISTS") => find(),
                Err(failure) => Err(failure),
            }
        }
        found => found,
    };
    api.field(&found?["experiment"]["experiment_id"])
}

fn users_tags() -> Result<Pairs, Fault> {
    let tags: Map<String, Value> = serde_json::from_str(variable("MLFLOW_TAGS").as_deref().unwrap_or("{}"))
        .map_err(|_| {
        Fault::Lasting(r#"MLFLOW_TAGS is not a JSON object, such as {"team": "search"}"#.to_owned())
    })?;
    Ok(tags.into_iter().map(|(key, value)| (key, as_text(&value))).collect())
}

fn milliseconds(seconds: f64) -> i64 {
    (seconds * 1e3) as i64
}

/// The server leaves an empty list out.
fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn pairs(entries: &Value) -> Pairs {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    list(entries).iter().map(|entry| (text(&entry["key"]), text(&entry["value"]))).collect()
}

fn listed(pairs: &Pairs) -> Vec<Value> {
    pairs.iter().map(|(key, value)| json!({ "key": key, "value": value })).collect()
}
