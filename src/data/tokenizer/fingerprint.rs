//! The hash by which an adapter knows its tokenizer again.

use xxhash_rust::xxh3::Xxh3;

use super::auto;
use super::load::Tokenizer;
use crate::error::{Error, Result};

/// Its tokens show how text is normalized, split and merged. Stored adapters depend on it, so it never changes.
const PROBE: &str = "The 12,345 Caf\u{e9}s weren't unbelievably overpriced:\n\tx = f(y)  # \u{4e2d}\u{6587} \u{41c}\u{438}\u{440}";

impl Tokenizer {
    pub fn token_count(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    /// A hash of the first `count` tokens and of how text is split. How the files are spelt does not change it.
    pub fn fingerprint(&self, count: usize) -> Result<u64> {
        self.fingerprint_with(&self.inner, count)
    }

    /// Whether `is_wanted` accepts the fingerprint. A stored adapter's may be of the same tokens, with text split by
    /// the model's `tokenizer.json` as it is.
    pub fn has_fingerprint(&self, count: usize, is_wanted: impl Fn(u64) -> bool) -> Result<bool> {
        if is_wanted(self.fingerprint(count)?) {
            return Ok(true);
        }
        Ok(self.is_changed && is_wanted(self.fingerprint_with(&auto::stored(&self.sources)?, count)?))
    }

    fn fingerprint_with(&self, splitter: &tokenizers::Tokenizer, count: usize) -> Result<u64> {
        let mut hash = Xxh3::new();
        for id in 0..count.min(self.token_count()) {
            hash.update(self.inner.id_to_token(id as u32).unwrap_or_default().as_bytes());
            hash.update(&[0]);
        }
        let probe = splitter.encode(PROBE, true).map_err(Error::failure)?;
        for id in probe.get_ids() {
            hash.update(&id.to_le_bytes());
        }
        Ok(hash.digest())
    }
}
