//! Who may use the server.

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use sha2::{Digest, Sha256};

use super::error::ApiError;

pub struct Guard {
    /// Keys are compared by their hashes, so that the time of a comparison tells nothing about the key.
    key_hash: Option<[u8; 32]>,
}

impl Guard {
    pub fn new(api_key: Option<&str>) -> Self {
        Self { key_hash: api_key.map(|key| Sha256::digest(key).into()) }
    }

    pub(super) fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let text_of = |name: HeaderName| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        // The server has no pages, so a browser that names an origin runs some other site's.
        let site = text_of(HeaderName::from_static("sec-fetch-site"));
        if headers.contains_key(header::ORIGIN) || site.is_some_and(|site| site != "none") {
            return Err(ApiError::new(StatusCode::FORBIDDEN, "web pages may not use this server"));
        }
        let Some(key_hash) = self.key_hash else {
            // A site can make its own name lead to 127.0.0.1, and its pages then have the server's origin.
            let host = text_of(header::HOST).and_then(|host| host.parse::<Authority>().ok());
            if host.is_some_and(|host| {
                host.host() == "127.0.0.1" || host.host().eq_ignore_ascii_case("localhost")
            }) {
                return Ok(());
            }
            let message = "without --api-key, the server answers only as 127.0.0.1 and localhost";
            return Err(ApiError::new(StatusCode::FORBIDDEN, message));
        };
        match text_of(header::AUTHORIZATION).and_then(|value| value.split_once(' ')) {
            Some((scheme, key))
                if scheme.eq_ignore_ascii_case("bearer") && Sha256::digest(key.trim())[..] == key_hash =>
            {
                Ok(())
            }
            _ => {
                let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
                Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
            }
        }
    }
}
