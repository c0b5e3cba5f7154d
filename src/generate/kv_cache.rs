//! The keys and values of a text so far.

use std::sync::{Mutex, PoisonError};

use crate::error::Result;
use crate::model::KeyValueStore;
use crate::ops::Value;

/// One block's keys and values.
#[derive(Default)]
struct LayerKvCache(Mutex<Option<[Value; 2]>>);

pub struct KvCache(Vec<LayerKvCache>);

impl KvCache {
    pub fn new(blocks: usize) -> Self {
        Self((0..blocks).map(|_| LayerKvCache::default()).collect())
    }
}

impl KeyValueStore for KvCache {
    fn append(&self, block: usize, [keys, values]: [Value; 2]) -> Result<[Value; 2]> {
        let mut cached = self.0[block].0.lock().unwrap_or_else(PoisonError::into_inner);
        let all = match cached.take() {
            Some([old_keys, old_values]) => [old_keys.extended(&keys)?, old_values.extended(&values)?],
            None => [keys, values],
        };
        *cached = Some(all.clone());
        Ok(all)
    }
}
