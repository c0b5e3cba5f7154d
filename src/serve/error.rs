//! Errors in OpenAI's shape.

use std::fmt::Display;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::Error;

#[derive(Debug, Clone)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    parameter: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        // A message may quote what the client sent.
        Self { status, message: format!("{:.1000}", message.to_string()), parameter: None, code: None }
    }

    pub fn invalid(parameter: &str, message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message).about(parameter)
    }

    /// The hint is left out, since it names a recipe's keys, which a client cannot change.
    pub fn of_prompt(parameter: &str, error: &Error) -> Self {
        Self::invalid(parameter, error.cause())
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn about(self, parameter: &str) -> Self {
        Self { parameter: Some(format!("{parameter:.100}")), ..self }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.parameter, "code": self.code } })
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, json_response(&self.body())).into_response()
    }
}

pub fn json_response(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
