//! Requests to the Hub about one repository.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use futures_util::stream::{LocalBoxStream, StreamExt, TryStreamExt};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFError, HFRepository, RepoType, RepoTypeAny, RepoTypeDataset, RepoTypeModel};
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderMap, HeaderValue, LINK, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Response, Url};
use tokio::runtime::Runtime;

use super::cache::{ListedFile, Listing};
use super::environment;
use super::repo_id::{RepoId, is_hash};
use super::retry::{Refusal, RequestError, header, may_ask_to_wait, with_retries};
use crate::http::{self, escaped};

const MAX_REDIRECTS: usize = 8;

type Result<T, E = RequestError> = std::result::Result<T, E>;

/// What the Hub says of a file.
pub struct FileMetadata {
    pub name: String,
    pub commit: String,
    pub etag: String,
    /// Whether the tag is a checksum of the Hub's. A storage host has tags of its own.
    pub has_checksum: bool,
    pub size: u64,
    is_on_xet: bool,
}

/// A file's bytes as they arrive.
pub struct Body<'a> {
    /// How many bytes the server announces.
    pub len: Option<u64>,
    chunks: LocalBoxStream<'a, Result<Vec<u8>>>,
    runtime: &'a Runtime,
}

impl Iterator for Body<'_> {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.runtime.block_on(self.chunks.next())
    }
}

pub struct Client<'a> {
    repo: &'a RepoId,
    endpoint: String,
    token: Option<String>,
    read_timeout: Duration,
    no_redirects: reqwest::Client,
    runtime: Runtime,
}

fn http_client(redirects: Policy, read_timeout: Duration) -> Result<reqwest::Client> {
    // The size of a compressed answer is not the file's.
    let headers = HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static("identity"))]);
    let builder = http::client().default_headers(headers).read_timeout(read_timeout);
    Ok(builder.redirect(redirects).build()?)
}

impl<'a> Client<'a> {
    pub fn new(repo: &'a RepoId, read_timeout: Duration) -> Result<Self> {
        let runtime = http::runtime()
            .map_err(|cause| RequestError::Network { cause: cause.to_string(), is_transient: false })?;
        Ok(Self {
            repo,
            endpoint: environment::endpoint(),
            token: environment::token(),
            read_timeout,
            no_redirects: http_client(Policy::none(), read_timeout)?,
            runtime,
        })
    }

    /// `hf-hub`'s handle on the repository.
    pub fn library<T: RepoType>(&self, kind: T) -> Result<HFRepository<T>> {
        let (owner, name) = hf_hub::split_id(&self.repo.name);
        Ok(self.library_client()?.repository(kind, owner, name))
    }

    pub fn library_client(&self) -> Result<HFClient> {
        let http = http_client(self.library_redirects()?, self.read_timeout)?;
        let mut builder = HFClient::builder().endpoint(&self.endpoint).client(http).retry_max_attempts(0);
        if let Some(token) = &self.token {
            builder = builder.token(token);
        }
        Ok(builder.build()?)
    }

    /// reqwest drops the token on a redirect to another host, but sends it again if that host redirects to itself.
    fn library_redirects(&self) -> Result<Policy> {
        let hub = parse_url(&self.endpoint)?.origin();
        let has_token = self.token.is_some();
        Ok(Policy::custom(move |attempt| {
            let next = attempt.url().origin();
            let stays_on_host = attempt.previous().last().is_some_and(|last| last.origin() == next);
            if has_token && stays_on_host && next != hub {
                attempt.error("a redirect would take the token to another host than HF_ENDPOINT's")
            } else {
                Policy::limited(MAX_REDIRECTS).redirect(attempt)
            }
        }))
    }

    /// Runs one of `hf-hub`'s requests, with retries.
    pub fn call<T>(&self, request: impl AsyncFn() -> Result<T, HFError>) -> Result<T> {
        with_retries(|| self.runtime.block_on(request()).map_err(|error| self.with_asked_wait(error)))
    }

    /// `hf-hub` drops the `RateLimit` header and most `Retry-After`s, so the server is asked for them again.
    fn with_asked_wait(&self, error: HFError) -> RequestError {
        if let HFError::Http { context } | HFError::RateLimited { context, retry_after: None } = &error
            && may_ask_to_wait(context.status.as_u16())
            && let Ok(url) = Url::parse(&context.url)
            && let Err(RequestError::Refused(again)) = self.head(&url)
            && again.wait.is_some()
        {
            return RequestError::Refused(again);
        }
        error.into()
    }

    /// The commit of a data set's revision, with its files and its card. They decide the rows, and the API's answers
    /// have no checksum, so each must agree with a second answer.
    pub fn dataset_listing(&self, revision: &str) -> Result<(String, Listing)> {
        let dataset = self.library(RepoTypeDataset)?;
        let info = self.call(async || dataset.info().revision(revision).send().await)?;
        let commit = info.sha.filter(|commit| is_hash(commit)).ok_or(RequestError::Malformed)?;
        let again = self.call(async || dataset.info().revision(&commit).send().await)?;
        if again.card_data != info.card_data {
            return Err(RequestError::Inconsistent);
        }
        let files = self.list_files(&commit)?;
        let listed: HashSet<&str> = files.iter().map(|file| file.name.as_str()).collect();
        // The info names the files too, though a mirror's may not, and that of a huge repository names only some.
        let named: HashSet<&str> =
            info.siblings.iter().flatten().map(|file| file.rfilename.as_str()).collect();
        if !named.is_subset(&listed) {
            return Err(RequestError::Inconsistent);
        }
        let is_confirmed = !named.is_empty() && named.len() == listed.len();
        if !is_confirmed && self.list_files(&commit)? != files {
            return Err(RequestError::Inconsistent);
        }
        Ok((commit, Listing { files, card: info.card_data.unwrap_or_default() }))
    }

    /// The commit at the head of a model's main branch, with its files.
    pub fn model_listing(&self) -> Result<(String, Listing)> {
        let model = self.library(RepoTypeModel)?;
        let info = self.call(async || model.info().send().await)?;
        let commit = info.sha.filter(|commit| is_hash(commit)).ok_or(RequestError::Malformed)?;
        let files = self.list_files(&commit)?;
        Ok((commit, Listing { files, card: info.card_data.unwrap_or_default() }))
    }

    /// All files of a commit, from as many pages as the Hub needs. `hf-hub`'s `list_tree` would send the token to
    /// whichever host a page names for the next.
    pub fn list_files(&self, commit: &str) -> Result<Vec<ListedFile>> {
        let RepoId { kind, name, .. } = self.repo;
        let first = format!("{}/api/{}/{name}/tree/{commit}?recursive=true", self.endpoint, kind.plural());
        let mut next = Some(parse_url(&first)?);
        let mut visited = HashSet::new();
        let mut files = Vec::new();
        while let Some(url) = next {
            if !visited.insert(url.clone()) {
                return Err(RequestError::Malformed);
            }
            let (link, body) = with_retries(|| {
                let response = self.get(&url, None)?;
                let link = next_page(&response)?;
                Ok((link, self.runtime.block_on(async { response.bytes().await })?))
            })?;
            let entries: Vec<RepoTreeEntry> =
                serde_json::from_slice(&body).map_err(|_| RequestError::Malformed)?;
            for entry in entries {
                if let RepoTreeEntry::File { path, .. } = entry {
                    files.push(ListedFile { name: path });
                }
            }
            next = link;
        }
        Ok(files)
    }

    /// Asks for a file's headers. `hf-hub`'s `get_file_metadata` reads only the last answer, but for a large file
    /// the commit and the checksum are in the redirect to the storage host.
    pub fn metadata(&self, revision: &str, name: &str) -> Result<FileMetadata> {
        let mut url = self.file_url(revision, name)?;
        let mut answers = Vec::new();
        for _ in 0..=MAX_REDIRECTS {
            let response = with_retries(|| self.head(&url))?;
            let is_redirect = response.status().is_redirection();
            let next = header(&response, "location").and_then(|location| url.join(location).ok());
            answers.push(response);
            if let Some(metadata) = read_metadata(name, &answers) {
                if is_hash(revision) && metadata.commit != revision {
                    return Err(RequestError::Inconsistent);
                }
                return Ok(metadata);
            }
            match next {
                Some(next) if is_redirect => url = next,
                _ => break,
            }
        }
        Err(RequestError::Malformed)
    }

    /// Starts to download a file, or a range of it. It goes by the commit, since a branch may move meanwhile.
    pub fn open(&self, file: &FileMetadata, range: Option<Range<u64>>) -> Result<Body<'_>> {
        if !file.is_on_xet || environment::is_xet_disabled() {
            return self.open_without_xet(file, range);
        }
        // With a `RepoTypeAny`, `hf-hub` 1.0 looks for a data set's file among the models.
        match self.repo.kind {
            RepoTypeAny::Dataset => self.open_in(&self.library(RepoTypeDataset)?, file, range),
            _ => self.open_in(&self.library(RepoTypeModel)?, file, range),
        }
    }

    fn open_in(
        &self,
        library: &HFRepository<impl RepoType>,
        file: &FileMetadata,
        range: Option<Range<u64>>,
    ) -> Result<Body<'_>> {
        let (len, stream) = self.call(async || {
            let request = library.download_file_stream().filename(&file.name).revision(&file.commit);
            request.maybe_range(range.clone()).send().await
        })?;
        let chunks = stream.map_ok(Vec::from).err_into().boxed_local();
        Ok(Body { len, chunks, runtime: &self.runtime })
    }

    /// `hf-hub` cannot be told to avoid Xet, which a mirror may announce and not serve. Nor can it follow every
    /// redirect of a storage host without giving that the token.
    fn open_without_xet(&self, file: &FileMetadata, range: Option<Range<u64>>) -> Result<Body<'_>> {
        let url = self.file_url(&file.commit, &file.name)?;
        let start = range.map(|range| range.start);
        let response = with_retries(|| self.get(&url, start))?;
        let len = response.content_length();
        let chunks = response.bytes_stream().map_ok(Vec::from).err_into().boxed_local();
        Ok(Body { len, chunks, runtime: &self.runtime })
    }

    fn file_url(&self, revision: &str, name: &str) -> Result<Url> {
        let name = name.split('/').map(escaped).collect::<Vec<_>>().join("/");
        let url = format!("{}/{}/resolve/{}/{name}", self.endpoint, self.repo.url_path(), escaped(revision));
        parse_url(&url)
    }

    /// The token goes to the Hub's host alone.
    fn authorization(&self, url: &Url) -> HeaderMap {
        let is_hub = Url::parse(&self.endpoint).is_ok_and(|endpoint| endpoint.origin() == url.origin());
        let mut headers = HeaderMap::new();
        if is_hub
            && let Some(token) = &self.token
            && let Ok(value) = HeaderValue::from_str(&format!("Bearer {token}"))
        {
            headers.insert(AUTHORIZATION, value);
        }
        headers
    }

    /// Asks for the bytes from `start` on. It follows redirects itself, to decide at each who gets the token.
    fn get(&self, url: &Url, start: Option<u64>) -> Result<Response> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.no_redirects.get(url.clone()).headers(self.authorization(&url));
            if let Some(start) = start {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let response = self.send(request)?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let next = header(&response, "location").and_then(|location| url.join(location).ok());
            url = next.ok_or(RequestError::Malformed)?;
        }
        Err(RequestError::Malformed)
    }

    fn head(&self, url: &Url) -> Result<Response> {
        self.send(self.no_redirects.head(url.clone()).headers(self.authorization(url)))
    }

    fn send(&self, request: reqwest::RequestBuilder) -> Result<Response> {
        // reqwest starts its timers in `send`, which must therefore be called inside the runtime.
        let response = self.runtime.block_on(async { request.send().await })?;
        if response.status().as_u16() >= 400 {
            return Err(RequestError::Refused(Refusal::of(&response)));
        }
        Ok(response)
    }
}

fn parse_url(url: &str) -> Result<Url> {
    Url::parse(url).map_err(|cause| HFError::Url(cause).into())
}

/// Reads `Link: <https://host/page>; rel="next"`.
fn next_page(response: &Response) -> Result<Option<Url>> {
    let headers = response.headers().get_all(LINK).iter().filter_map(|value| value.to_str().ok());
    let is_next = |link: &&str| link.contains("rel=\"next\"") || link.contains("rel=next");
    let Some(link) = headers.flat_map(|links| links.split('<')).find(is_next) else { return Ok(None) };
    let url = link.split_once('>').and_then(|(target, _)| response.url().join(target).ok());
    url.map(Some).ok_or(RequestError::Malformed)
}

/// Gathers a file's metadata from a chain of redirects, or gives `None` if that does not say enough yet.
fn read_metadata(name: &str, answers: &[Response]) -> Option<FileMetadata> {
    let first = |key| answers.iter().find_map(|answer| header(answer, key));
    let last = answers.last()?;
    // A redirect's `Content-Length` and `ETag` are those of its own little page.
    let of_file = |key| header(last, key).filter(|_| last.status().is_success());

    let commit = first("x-repo-commit").filter(|commit| is_hash(commit))?;
    let size = first("x-linked-size").or(of_file("content-length"))?.parse().ok()?;
    let etag = first("x-linked-etag").or(of_file("etag"))?.trim_start_matches("W/").trim_matches('"');
    // The tag becomes the name of a file.
    if etag.is_empty() || !etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return None;
    }
    let is_hubs_etag = first("x-linked-etag").is_some() || header(last, "x-repo-commit").is_some();
    Some(FileMetadata {
        name: name.to_owned(),
        commit: commit.to_owned(),
        etag: etag.to_owned(),
        has_checksum: is_hubs_etag && is_hash(etag) && matches!(etag.len(), 40 | 64),
        size,
        is_on_xet: first("x-xet-hash").is_some(),
    })
}
