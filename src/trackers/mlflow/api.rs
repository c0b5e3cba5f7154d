//! Requests to an MLflow server, as its own client's variables set them up.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use reqwest::header::CONTENT_TYPE;
use reqwest::redirect::Policy;
use reqwest::{Client, Method, RequestBuilder, Url};
use serde_json::Value;
use tokio::runtime::Runtime;

use super::super::session::{Fault, quotable};
use crate::env::{seconds, variable};
use crate::http;

const URI: &str = "MLFLOW_TRACKING_URI";
const TIMEOUT: &str = "MLFLOW_HTTP_REQUEST_TIMEOUT";

pub struct Api {
    client: Client,
    runtime: Runtime,
    /// The server's address has no user, password or query, so it may be shown.
    pub address: String,
    headers: Vec<(&'static str, String)>,
    secrets: Vec<String>,
}

/// A request that has failed.
pub struct Failure {
    /// MLflow's name for what is wrong.
    pub code: Option<String>,
    fault: Fault,
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        failure.fault
    }
}

impl Api {
    pub fn from_environment() -> Result<Self, Fault> {
        let remedy = "set it to the http:// or https:// address of a server, such as `mlflow server` starts";
        let uri = variable(URI).ok_or_else(|| Fault::Absent(format!("{URI} is not set: {remedy}")))?;
        // The value is not quoted: a database's address holds its password.
        let url = Url::parse(uri.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or_else(|| Fault::Lasting(format!("{URI} names no server: {remedy}")))?;
        let address = format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'));

        let mut headers = Vec::new();
        let mut secrets = Vec::new();
        let token = header_variable("MLFLOW_TRACKING_TOKEN");
        if let Some((user, password)) = login(&url) {
            let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
            headers.push(("Authorization", format!("Basic {encoded}")));
            secrets.extend([encoded, password]);
        } else if let Some(token) = &token {
            headers.push(("Authorization", format!("Bearer {token}")));
        }
        secrets.extend(token);
        if let Some(workspace) = header_variable("MLFLOW_WORKSPACE") {
            headers.push(("X-MLFLOW-WORKSPACE", workspace));
        }

        let client = http::client()
            .timeout(timeout()?)
            // A redirect would turn a POST into a GET, and may lead to another host.
            .redirect(Policy::none())
            // The runtime rests between requests, and would not see that the server has closed a connection.
            .pool_max_idle_per_host(0)
            .build()
            .map_err(|error| Fault::Lasting(http::describe(&error)))?;
        let runtime = http::runtime().map_err(|cause| Fault::Lasting(format!("{address}: {cause}")))?;
        Ok(Self { client, runtime, address, headers, secrets })
    }

    pub fn get(&self, path: &str, key: &str, value: &str) -> Result<Value, Failure> {
        self.send(self.request(Method::GET, path).query(&[(key, value)]))
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<Value, Failure> {
        let request = self.request(Method::POST, path).header(CONTENT_TYPE, "application/json");
        self.send(request.body(body.to_string()))
    }

    /// A text that the server's answer must have.
    pub fn field(&self, value: &Value) -> Result<String, Fault> {
        let text = value.as_str().filter(|text| !text.contains(char::is_control));
        text.map(str::to_owned).ok_or_else(|| self.stranger())
    }

    fn stranger(&self) -> Fault {
        Fault::Lasting(format!("{} does not answer as MLflow does: check {URI}", self.address))
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let mut request = self.client.request(method, format!("{}/api/2.0/mlflow/{path}", self.address));
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        request
    }

    fn send(&self, request: RequestBuilder) -> Result<Value, Failure> {
        let answer = self.runtime.block_on(async {
            let response = request.send().await?;
            Ok((response.status().as_u16(), response.bytes().await?))
        });
        let (status, bytes) = answer.map_err(|error| Failure {
            code: None,
            fault: Fault::Passing(quotable(&http::describe(&error), &self.secrets)),
        })?;
        let body = serde_json::from_slice(&bytes).ok().filter(Value::is_object);
        if status == 200 {
            return body.ok_or_else(|| Failure { code: None, fault: self.stranger() });
        }
        let body = body.unwrap_or_default();
        let cause = format!("{} answers with status {status}", self.address);
        let explained = match (status, body["message"].as_str()) {
            (401 | 403, _) => {
                format!("{cause}: check MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and _PASSWORD")
            }
            (_, Some(message)) => format!("{cause}: {}", quotable(message, &self.secrets)),
            (..500, None) => format!("{cause}: check {URI}"),
            _ => cause,
        };
        let fault = if http::is_transient(status) { Fault::Passing } else { Fault::Lasting };
        Err(Failure { code: body["error_code"].as_str().map(str::to_owned), fault: fault(explained) })
    }
}

/// The user and the password, from MLflow's variables or else from the server's URL.
fn login(url: &Url) -> Option<(String, String)> {
    if let Some(login) = variable("MLFLOW_TRACKING_USERNAME").zip(variable("MLFLOW_TRACKING_PASSWORD")) {
        return Some(login);
    }
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let user = decode(url.username());
    let password = decode(url.password().unwrap_or_default());
    if user.is_empty() && password.is_empty() { None } else { Some((user, password)) }
}

/// A variable's value without the line breaks and other characters that a header cannot hold.
fn header_variable(name: &str) -> Option<String> {
    variable(name).map(|text| text.replace(|c: char| !c.is_ascii_graphic(), ""))
}

fn timeout() -> Result<Duration, Fault> {
    let Some(given) = variable(TIMEOUT) else { return Ok(Duration::from_secs(30)) };
    seconds(&given)
        .filter(|time| !time.is_zero() && time.as_secs() <= u32::MAX.into())
        .ok_or_else(|| Fault::Lasting(format!("{TIMEOUT} is not a number of seconds")))
}
