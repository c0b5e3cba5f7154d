//! `peft serve`: OpenAI's API for the adapters of one base.
//!
//! One thread runs the model, and takes every request's rows into its batches. Another answers HTTP.

mod error;
mod guard;
mod models;
mod parameters;
mod prompts;
mod reply;
mod routes;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};

pub use self::guard::Guard;
pub use self::models::{Loaded, Served};
use crate::error::{Error, Result};

/// Answers on `listener` until the process is stopped.
pub fn run(loaded: Loaded, listener: TcpListener, guard: Guard, batch_size: Option<usize>) -> Result<()> {
    let Loaded { model, adapters, served } = loaded;
    let served = Arc::<[Served]>::from(served);
    let (jobs, queue) = mpsc::channel();
    let router = routes::router(served.clone(), guard, jobs);
    let failure = |cause| Error::failure(format!("the server has failed: {cause}"));
    // Prompts are tokenized on the blocking threads, which take turns with the model.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(2)
        .build()
        .map_err(failure)?;
    listener.set_nonblocking(true).map_err(failure)?;
    let http = std::thread::spawn(move || {
        runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            // A streamed token must not wait for the next.
            let listener =
                axum::serve::ListenerExt::tap_io(listener, |stream| drop(stream.set_nodelay(true)));
            axum::serve(listener, router).await
        })
    });
    worker::Worker { model: &model, adapters: &adapters, served: &served, batch_size }.run(&queue)?;
    // The queue closes only once the other thread has ended.
    http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(failure)
}
