//! What `hf-hub` cannot do, and `src/hub` therefore does itself. When one of these fails after an upgrade, that
//! part of `src/hub` can go to the library.

use futures_util::TryStreamExt;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use tempfile::TempDir;

use crate::server::{Answer, COMMIT, Hub, Request, TOKEN, bare, tree, with_header};

const ETAG: &str = "36293b6099200eb8aeb55ae2c01bca2ba46d80d0";

struct Library {
    model: HFRepository<RepoTypeModel>,
    cache: TempDir,
    hub: Hub,
}

impl Library {
    fn against(answer: impl Fn(&Request) -> Answer + Send + 'static) -> Self {
        let hub = Hub::start(answer);
        let cache = tempfile::tempdir().unwrap();
        let builder = HFClient::builder().endpoint(&hub.endpoint).token(TOKEN).cache_dir(cache.path());
        let model = builder.retry_max_attempts(1).build().unwrap().model("owner", "model");
        Self { model, cache, hub }
    }

    fn download(&self) -> Result<std::path::PathBuf, HFError> {
        block_on(self.model.download_file().filename("weights").send())
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

fn headers_of_file() -> Answer {
    bare(&format!("200 OK\r\nETag: \"{ETAG}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: 861"))
}

#[test]
fn download_file_neither_resumes_nor_checks_what_it_caches() {
    let library = Library::against(|request| match request.method.as_str() {
        "HEAD" => headers_of_file(),
        _ => ("403 No".into(), "Access denied".into()),
    });
    let blobs = library.cache.path().join("models--owner--model/blobs");
    std::fs::create_dir_all(&blobs).unwrap();
    std::fs::write(blobs.join(format!("{ETAG}.incomplete")), [0; 5]).unwrap();
    assert_eq!(std::fs::read_to_string(library.download().unwrap()).unwrap(), "Access denied");
    let requests = library.hub.requests.lock().unwrap();
    assert!(
        requests.iter().flat_map(|one| &one.headers).all(|line| !line.to_lowercase().starts_with("range"))
    );
}

#[test]
fn download_file_marks_a_file_as_absent_on_any_404() {
    let library = Library::against(|_| with_header(bare("404 No"), &format!("X-Repo-Commit: {COMMIT}")));
    assert!(library.download().is_err());
    assert!(library.cache.path().join(format!("models--owner--model/.no_exist/{COMMIT}/weights")).exists());
}

#[test]
fn get_file_metadata_loses_the_headers_of_a_redirect() {
    let library = Library::against(|request| match request.name() {
        "stored" => bare("200 OK\r\nETag: \"of-the-storage\"\r\nContent-Length: 861"),
        _ => bare(&format!(
            "302 Found\r\nLocation: /stored\r\nX-Repo-Commit: {COMMIT}\r\nX-Linked-ETag: \"{ETAG}\""
        )),
    });
    let metadata = block_on(library.model.get_file_metadata().filepath("weights").send());
    assert!(matches!(metadata, Err(HFError::MalformedResponse { .. })), "{metadata:?}");
}

#[test]
fn retries_ignore_the_wait_that_the_server_asks_for() {
    let library = Library::against(|_| bare("429 Busy\r\nRetry-After: 290\r\nContent-Length: 0"));
    let start = std::time::Instant::now();
    assert!(library.download().is_err());
    assert_eq!(library.hub.requests.lock().unwrap().len(), 2);
    assert!(start.elapsed().as_secs() < 290);
}

#[test]
fn list_tree_sends_the_token_to_any_host_that_a_page_names() {
    let other = Hub::start(|_| tree(["b"]));
    let link = format!("Link: <{}/next>; rel=\"next\"", other.endpoint);
    let library = Library::against(move |_| with_header(tree(["a"]), &link));
    block_on(library.model.list_tree().send().unwrap().try_collect::<Vec<_>>()).unwrap();
    assert!(other.requests.lock().unwrap()[0].has_token);
}

#[test]
fn a_second_redirect_within_another_host_gets_the_token() {
    let other = Hub::start(|request| match request.name() {
        "first" => bare("307 Moved\r\nLocation: /second"),
        _ => bare("404 No"),
    });
    let moved = format!("307 Moved\r\nLocation: {}/first", other.endpoint);
    let library = Library::against(move |_| bare(&moved));
    assert!(block_on(library.model.info().send()).is_err());
    let has_token: Vec<_> = other.requests.lock().unwrap().iter().map(|one| one.has_token).collect();
    assert_eq!(has_token, [false, true]);
}
