//! The endpoints, and the limits of a request.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use axum::Router;
use axum::body::{Bytes, HttpBody};
use axum::extract::{DefaultBodyLimit, FromRequest, Path, Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, mpsc};

use super::error::{ApiError, json_response};
use super::guard::Guard;
use super::models::Served;
use super::parameters::Parameters;
use super::prompts::{Asked, Endpoint};
use super::reply::Reply;
use super::worker::{Client, Job};
use crate::error::quoted;

const MAX_BODY_BYTES: usize = 2 << 20;
const BODY_TIME: Duration = Duration::from_secs(30);
/// The most requests that are being answered or wait for that.
const MAX_REQUESTS: usize = 256;

struct Server {
    served: Arc<[Served]>,
    guard: Guard,
    jobs: Sender<Job>,
    places: Arc<Semaphore>,
    started: i64,
}

type Shared = State<Arc<Server>>;

pub fn router(served: Arc<[Served]>, guard: Guard, jobs: Sender<Job>) -> Router {
    let places = Arc::new(Semaphore::new(MAX_REQUESTS));
    let server =
        Arc::new(Server { served, guard, jobs, places, started: jiff::Timestamp::now().as_second() });
    Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/models/{name}", get(show_model))
        .route("/v1/chat/completions", post(|server, request| answer(Endpoint::Chat, server, request)))
        .route("/v1/completions", post(|server, request| answer(Endpoint::Completions, server, request)))
        .fallback(async |uri: Uri| {
            let message = format!(
                "there is no {}; try /v1/models, /v1/chat/completions or /v1/completions",
                uri.path()
            );
            ApiError::new(StatusCode::NOT_FOUND, message)
        })
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "use GET for models, and POST for completions")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(server.clone(), admit))
        .with_state(server)
}

async fn admit(State(server): Shared, request: Request, next: Next) -> Result<Response, ApiError> {
    server.guard.check(request.headers())?;
    Ok(next.run(request).await)
}

impl Server {
    fn describe(&self, served: &Served) -> Value {
        json!({ "id": served.name, "object": "model", "created": self.started, "owned_by": "peft", "max_model_len": served.most_tokens })
    }

    fn find(&self, name: &str) -> Result<usize, ApiError> {
        self.served.iter().position(|served| served.name == name).ok_or_else(|| {
            let message = format!(
                "there is no model `{name:.100}`; there are {}",
                quoted(self.served.iter().map(|served| &served.name))
            );
            ApiError::new(StatusCode::NOT_FOUND, message).about("model").with_code("model_not_found")
        })
    }

    /// Returns the model's index too.
    fn read(&self, endpoint: Endpoint, body: &[u8]) -> Result<(usize, Asked), ApiError> {
        let mut parameters = Parameters::parse(body)?;
        let model = self.find(&parameters.require::<String>("model", "a model's name")?)?;
        Ok((model, Asked::read(endpoint, &self.served[model], parameters)?))
    }
}

async fn list_models(State(server): Shared) -> Response {
    let models = Vec::from_iter(server.served.iter().map(|served| server.describe(served)));
    json_response(&json!({ "object": "list", "data": models }))
}

async fn show_model(
    State(server): Shared,
    name: Result<Path<String>, axum::extract::rejection::PathRejection>,
) -> Result<Response, ApiError> {
    let Path(name) = name.map_err(|rejection| ApiError::invalid("model", rejection.body_text()))?;
    Ok(json_response(&server.describe(&server.served[server.find(&name)?])))
}

async fn read_body(request: Request) -> Result<Bytes, ApiError> {
    // A page can send a form anywhere without asking, but not JSON.
    let kind =
        request.headers().get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()?.split(';').next());
    if !kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case("application/json")) {
        return Err(ApiError::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "send the header `Content-Type: application/json`",
        ));
    }
    let too_large = || {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body has more than {} MiB", MAX_BODY_BYTES >> 20),
        )
    };
    if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(BODY_TIME, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(rejection)) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(too_large()),
        Ok(Err(rejection)) => Err(ApiError::new(rejection.status(), rejection.body_text())),
        Err(_) => Err(ApiError::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive in {} s", BODY_TIME.as_secs()),
        )),
    }
}

async fn answer(endpoint: Endpoint, State(server): Shared, request: Request) -> Result<Response, ApiError> {
    let place = server.places.clone().try_acquire_owned().map_err(|_| {
        let message = format!("the server has {MAX_REQUESTS} requests already; try again later");
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full")
    })?;
    let body = read_body(request).await?;
    let reader = server.clone();
    // The place stays taken while the body waits, even if its client has left.
    let read = tokio::task::spawn_blocking(move || (reader.read(endpoint, &body), place));
    let (read, place) = read.await.map_err(ApiError::internal)?;
    let (model, asked) = read?;

    let (updates, received) = mpsc::unbounded_channel();
    let options = &asked.options;
    let prompts = asked.prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, options.n));
    for (choice, prompt) in prompts.enumerate() {
        // The last token takes no place in the cache.
        let room = server.served[model].most_tokens - prompt.len() + 1;
        let job = Job {
            model,
            prompt: prompt.clone(),
            sampling: options.sampling.with(choice),
            limit: options.max_tokens.unwrap_or(usize::MAX).min(room),
            stops: options.stops.clone(),
            client: Client { choice, updates: updates.clone() },
        };
        server.jobs.send(job).map_err(|_| ApiError::internal("the model has stopped"))?;
    }
    drop(updates);
    let streams = options.streams;
    let reply = Reply::new(&server.served[model].name, asked, received, place);
    if !streams {
        return Ok(json_response(&reply.whole().await?));
    }
    let first = stream::iter(reply.first_chunks());
    let later =
        stream::unfold(reply, async |mut reply| Some((stream::iter(reply.next_chunks().await?), reply)));
    let lines = first
        .chain(later.flatten())
        .map(|chunk| chunk.to_string())
        .chain(stream::iter(["[DONE]".to_owned()]));
    let events = lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)));
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}
