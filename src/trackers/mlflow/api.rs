//! Requests to an MLflow server, as its own client's variables set them up.

use std::time::Duration;

use serde_json::Value;
use ureq::{Agent, Request, Response};

use super::super::{Fault, quotable, seconds};
use crate::env::variable;
use crate::http::{self, Refusal};

const URI: &str = "MLFLOW_TRACKING_URI";
const TIMEOUT: &str = "MLFLOW_HTTP_REQUEST_TIMEOUT";

pub struct Api {
    agent: Agent,
    /// Without a user, a password or a query, so it may be shown.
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
        let parsed =
            ureq::get(uri.trim()).request_url().ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let parsed = parsed.ok_or_else(|| Fault::Lasting(format!("{URI} names no server: {remedy}")))?;
        let url = parsed.as_url();
        let address = format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'));

        let in_uri = Some((unescaped(url.username()), unescaped(url.password().unwrap_or_default())));
        let in_uri = in_uri.filter(|(user, password)| !user.is_empty() || !password.is_empty());
        let login = variable("MLFLOW_TRACKING_USERNAME").zip(variable("MLFLOW_TRACKING_PASSWORD")).or(in_uri);
        // The HTTP client would quote a malformed header in its error.
        let for_header = |name| variable(name).map(|text| text.replace(|c: char| !c.is_ascii_graphic(), ""));
        let basic = login.as_ref().map(|(user, password)| base64(format!("{user}:{password}").as_bytes()));
        let token = for_header("MLFLOW_TRACKING_TOKEN");
        let authorization = basic.as_ref().map(|basic| format!("Basic {basic}"));
        let headers = [
            ("Authorization", authorization.or(token.as_ref().map(|token| format!("Bearer {token}")))),
            ("X-MLFLOW-WORKSPACE", for_header("MLFLOW_WORKSPACE")),
        ];

        let is_sensible = |time: &Duration| !time.is_zero() && time.as_secs() <= u32::MAX.into();
        let timeout = variable(TIMEOUT).map_or(Some(Duration::from_secs(30)), |given| seconds(&given));
        let timeout = timeout.filter(is_sensible);
        let timeout =
            timeout.ok_or_else(|| Fault::Lasting(format!("{TIMEOUT} is not a number of seconds")))?;
        Ok(Self {
            // A redirect would turn a POST into a GET, and may lead to another host.
            agent: http::client(&address).timeout(timeout).redirects(0).build(),
            address,
            headers: headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect(),
            secrets: [basic, token, login.map(|(_, password)| password)].into_iter().flatten().collect(),
        })
    }

    pub fn get(&self, path: &str, key: &str, value: &str) -> Result<Value, Failure> {
        self.read(self.request("GET", path).query(key, value).call())
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<Value, Failure> {
        self.read(
            self.request("POST", path).set("Content-Type", "application/json").send_string(&body.to_string()),
        )
    }

    /// A text that the server's answer must have.
    pub fn field(&self, value: &Value) -> Result<String, Fault> {
        let text = value.as_str().filter(|text| !text.contains(char::is_control));
        text.map(str::to_owned).ok_or_else(|| self.stranger())
    }

    fn stranger(&self) -> Fault {
        Fault::Lasting(format!("{} does not answer as MLflow does: check {URI}", self.address))
    }

    fn request(&self, method: &str, path: &str) -> Request {
        let request = self.agent.request(method, &format!("{}/api/2.0/mlflow/{path}", self.address));
        self.headers.iter().fold(request, |request, (name, value)| request.set(name, value))
    }

    fn read(&self, sent: Result<Response, ureq::Error>) -> Result<Value, Failure> {
        let plain = |fault| Failure { code: None, fault };
        let passing = |cause: String| plain(Fault::Passing(quotable(&cause, &self.secrets)));
        let response = match sent {
            Ok(response) | Err(ureq::Error::Status(_, response)) => response,
            Err(error) => return Err(passing(Refusal::from(error).cause)),
        };
        let (status, address) = (response.status(), &self.address);
        let text = response.into_string().map_err(|cause| passing(format!("{address}: {cause}")))?;
        let body = serde_json::from_str(&text).ok().filter(Value::is_object);
        if status == 200 {
            return body.ok_or_else(|| plain(self.stranger()));
        }
        let (body, cause) = (body.unwrap_or_default(), format!("{address} answers with status {status}"));
        let explained = match (status, body["message"].as_str()) {
            (401 | 403, _) => {
                format!("{cause}: check MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and _PASSWORD")
            }
            (_, Some(message)) => format!("{cause}: {}", quotable(message, &self.secrets)),
            (..500, None) => format!("{cause}: check {URI}"),
            _ => cause,
        };
        let fault = if matches!(status, 408 | 429 | 500..) { Fault::Passing } else { Fault::Lasting };
        Err(Failure { code: body["error_code"].as_str().map(str::to_owned), fault: fault(explained) })
    }
}

/// Undoes a URL's `%40`.
fn unescaped(text: &str) -> String {
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    while let [first, after @ ..] = rest {
        let digits =
            after.get(..2).filter(|digits| *first == b'%' && digits.iter().all(u8::is_ascii_hexdigit));
        let escaped = digits.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok());
        bytes.push(escaped.unwrap_or(*first));
        rest = if escaped.is_some() { &after[2..] } else { after };
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The HTTP client encodes a login only from a URL, and then with its escapes left in.
fn base64(bytes: &[u8]) -> String {
    const DIGITS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let digits = |three: &[u8]| {
        let bits = (0..3).fold(0, |bits, at| bits << 8 | usize::from(three.get(at).copied().unwrap_or(0)));
        [0, 1, 2, 3]
            .map(|at| if at <= three.len() { char::from(DIGITS[bits >> (18 - 6 * at) & 63]) } else { '=' })
    };
    bytes.chunks(3).flat_map(digits).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_encoded_as_in_rfc_4648() {
        let encoded = ["", "f", "fo", "foo", "foob", "fooba", "foobar"].map(|text| base64(text.as_bytes()));
        assert_eq!(encoded, ["", "Zg==", "Zm8=", "Zm9v", "Zm9vYg==", "Zm9vYmE=", "Zm9vYmFy"]);
        assert_eq!(unescaped("a%40b%C3%A9%zz%4"), "a@bé%zz%4");
    }
}
