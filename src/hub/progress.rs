//! Shows how far a download or an upload has come.

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

/// Smaller files go too fast to need a progress bar.
const ANNOUNCED_BYTES: u64 = 20_000_000;

/// A bar on a terminal, and a line for each quarter in a log.
pub struct Progress {
    title: String,
    size: u64,
    bar: Option<ProgressBar>,
}

impl Progress {
    pub fn new(verb: &str, title: &str, size: u64) -> Self {
        let title = title.to_owned();
        if size <= ANNOUNCED_BYTES {
            return Self { title, size, bar: None };
        }
        tracing::info!("{verb} {title} ({})", HumanBytes(size));
        let style = ProgressStyle::with_template("{wide_bar} {bytes}  {bytes_per_sec}  {eta} left");
        let bar = ProgressBar::new(size).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self { title, size, bar: Some(bar) }
    }

    pub fn advance(&self, from: u64, to: u64) {
        let Some(bar) = &self.bar else { return };
        bar.set_position(to);
        let quarters = |len: u64| 4 * len / self.size;
        if bar.is_hidden() && quarters(to) > quarters(from) {
            tracing::info!("{}: {}%", self.title, 25 * quarters(to));
        }
    }
}
