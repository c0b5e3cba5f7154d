//! A request's parameters, which are taken one by one so that none is ignored.

use std::hash::{BuildHasher, RandomState};

use axum::http::StatusCode;
use peft_kernels::random::Key;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::error::ApiError;
use crate::generate::Sampling;

/// The most answers of one request: its prompts times `n`.
pub const MAX_CHOICES: usize = 16;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;
/// These are for a provider's accounts and caches, and change no answer.
const BOOKKEEPING: [&str; 5] = ["user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"];

/// Nulls count as missing, because clients send them for what is unset.
pub struct Parameters(Map<String, Value>);

/// What both endpoints take.
pub struct Options {
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    pub stops: Vec<String>,
    pub n: usize,
    pub streams: bool,
    pub streams_usage: bool,
}

impl Parameters {
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let parsed = serde_json::from_slice::<Map<String, Value>>(body);
        let mut entries = parsed.map_err(|cause| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not a JSON object: {cause}"))
        })?;
        entries.retain(|name, value| !value.is_null() && !BOOKKEEPING.contains(&name.as_str()));
        Ok(Self(entries))
    }

    /// `wanted` describes the type in the error.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str, wanted: &str) -> Result<Option<T>, ApiError> {
        let Some(value) = self.0.shift_remove(name) else { return Ok(None) };
        serde_json::from_value(value)
            .map(Some)
            .map_err(|_| ApiError::invalid(name, format!("`{name}` must be {wanted}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str, wanted: &str) -> Result<T, ApiError> {
        self.take(name, wanted)?
            .ok_or_else(|| ApiError::invalid(name, format!("`{name}` is missing; give {wanted}")))
    }

    fn take_count(&mut self, name: &str) -> Result<Option<usize>, ApiError> {
        Ok(self.take::<std::num::NonZeroUsize>(name, "a whole number above 0")?.map(Into::into))
    }

    pub fn options(&mut self) -> Result<Options, ApiError> {
        let max_tokens = match [self.take_count("max_tokens")?, self.take_count("max_completion_tokens")?] {
            [Some(old), Some(new)] if old != new => {
                return Err(ApiError::invalid(
                    "max_tokens",
                    "`max_tokens` and `max_completion_tokens` differ; give one of them",
                ));
            }
            [old, new] => old.or(new),
        };
        let streams = self.take("stream", "true or false")?.unwrap_or(false);
        let mut stream_options = Self(self.take("stream_options", "an object")?.unwrap_or_default());
        stream_options.0.retain(|_, value| !value.is_null());
        let streams_usage = stream_options.take("include_usage", "true or false")?.unwrap_or(false);
        stream_options.finish()?;
        let n = self.take_count("n")?.unwrap_or(1);
        if n > MAX_CHOICES {
            return Err(ApiError::invalid("n", format!("`n` is {n}; the limit is {MAX_CHOICES}")));
        }
        Ok(Options {
            sampling: self.sampling()?,
            max_tokens,
            stops: self.stops()?,
            n,
            streams,
            streams_usage,
        })
    }

    fn sampling(&mut self) -> Result<Sampling, ApiError> {
        let seed = match self.take::<serde_json::Number>("seed", "a whole number")? {
            None => Some(RandomState::new().hash_one(())),
            Some(seed) => seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)),
        };
        let seed = seed.ok_or_else(|| ApiError::invalid("seed", "`seed` must be a whole number"))?;
        let top_k = match self.take::<i64>("top_k", "a whole number")? {
            // vLLM's clients send -1 for no limit.
            None | Some(-1) => 0,
            Some(top_k) => {
                top_k.try_into().map_err(|_| ApiError::invalid("top_k", "`top_k` cannot be below -1"))?
            }
        };
        let mut sampling = Sampling { temperature: 1.0, top_k, key: Key::new(seed), ..Sampling::default() };
        type Field = fn(&mut Sampling) -> &mut f64;
        let fields: [(&str, Field); 4] = [
            ("temperature", |sampling| &mut sampling.temperature),
            ("top_p", |sampling| &mut sampling.top_p),
            ("min_p", |sampling| &mut sampling.min_p),
            ("repetition_penalty", |sampling| &mut sampling.repetition_penalty),
        ];
        for (name, field) in fields {
            if let Some(value) = self.take(name, "a number")? {
                *field(&mut sampling) = value;
                let checked = sampling.check(|name| format!("`{name}`"));
                checked.map_err(|error| {
                    ApiError::invalid(
                        name,
                        format!("{}; {}", error.cause(), error.hint().unwrap_or_default()),
                    )
                })?;
            }
        }
        Ok(sampling)
    }

    fn stops(&mut self) -> Result<Vec<String>, ApiError> {
        if let Some(one @ Value::String(_)) = self.0.get_mut("stop") {
            *one = json!([one]);
        }
        let stops: Vec<String> = self.take("stop", "a text, or a list of texts")?.unwrap_or_default();
        if stops.len() > MAX_STOPS || !stops.iter().all(|stop| (1..=MAX_STOP_BYTES).contains(&stop.len())) {
            let message =
                format!("`stop` may have up to {MAX_STOPS} texts, each of 1 to {MAX_STOP_BYTES} bytes");
            return Err(ApiError::invalid("stop", message));
        }
        Ok(stops)
    }

    /// Refuses what nobody has taken, unless its value asks for nothing.
    pub fn finish(self) -> Result<(), ApiError> {
        let Some((name, _)) = self.0.iter().find(|(name, value)| !asks_for_nothing(name, value)) else {
            return Ok(());
        };
        let message = format!("this server cannot honour `{name}`; leave it out");
        Err(ApiError::invalid(name, message).with_code("unsupported_parameter"))
    }
}

/// Clients often send a parameter's default.
fn asks_for_nothing(name: &str, value: &Value) -> bool {
    match name {
        "frequency_penalty" | "presence_penalty" => value.as_f64() == Some(0.0),
        "logprobs" | "echo" | "store" | "include_obfuscation" => *value == false,
        "top_logprobs" => *value == 0,
        "best_of" => *value == 1,
        "suffix" => *value == "",
        "logit_bias" => *value == json!({}),
        "response_format" => *value == json!({ "type": "text" }),
        "modalities" => *value == json!(["text"]),
        _ => false,
    }
}
