//! The signals that ask a run to save and stop.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::error::{Error, Result};

/// Signals this close together are one request: `timeout` and launchers signal a process and then its group.
const ECHO: Duration = Duration::from_millis(500);

/// The first signal asks for a checkpoint after this step. A second one, or any once this is dropped,
/// ends the program at once.
#[derive(Default)]
pub struct Signals {
    pub stop: Arc<AtomicBool>,
    is_heard: Arc<AtomicBool>,
    is_over: Arc<AtomicBool>,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        let signals = Self::default();
        for signal in [SIGINT, SIGTERM] {
            signals.stop_on(signal, &[&signals.is_heard, &signals.is_over])?;
        }
        #[cfg(unix)]
        {
            use signal_hook::consts::{SIGHUP, SIGXFSZ};
            // A terminal that closes may hang up more than once, and nobody is there to be impatient.
            if is_ignored(SIGHUP) == Some(false) {
                signals.stop_on(SIGHUP, &[&signals.is_over])?;
            }
            // Once this is caught, a write past `ulimit -f` is an error like that of a full disk.
            flag::register(SIGXFSZ, Arc::default()).map_err(Error::failure)?;
        }
        let Self { stop, is_heard, is_over } = &signals;
        let [stop, is_heard, is_over] = [stop, is_heard, is_over].map(Arc::clone);
        std::thread::spawn(move || announce(&stop, &is_heard, &is_over));
        Ok(signals)
    }

    fn stop_on(&self, signal: c_int, ends_at_once: &[&Arc<AtomicBool>]) -> Result<()> {
        for condition in ends_at_once {
            flag::register_conditional_default(signal, Arc::clone(condition)).map_err(Error::failure)?;
        }
        flag::register(signal, self.stop.clone()).map(drop).map_err(Error::failure)
    }
}

/// A signal handler may not print.
fn announce(stop: &AtomicBool, is_heard: &AtomicBool, is_over: &AtomicBool) {
    while !is_over.load(Ordering::Relaxed) {
        if stop.load(Ordering::Relaxed) {
            tracing::info!("\nfinishing this step to save it; a second signal quits without saving");
            std::thread::sleep(ECHO);
            return is_heard.store(true, Ordering::Relaxed);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}

/// Whether the parent has `signal` ignored, as `nohup` does. Only Linux tells without `unsafe`.
#[cfg(unix)]
fn is_ignored(signal: c_int) -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = u128::from_str_radix(status.split_once("SigIgn:")?.1.split_whitespace().next()?, 16).ok()?;
    Some(mask >> (signal - 1) & 1 == 1)
}
