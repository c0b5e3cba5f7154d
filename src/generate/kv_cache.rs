//! What the blocks have kept of a text so far: keys and values, or a recurrent state.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::model::Cache;
use crate::ops::Value;

pub struct KvCache(Vec<Mutex<Vec<Value>>>);

impl KvCache {
    pub fn new(blocks: usize) -> Self {
        Self((0..blocks).map(|_| Mutex::default()).collect())
    }

    fn of(&self, block: usize) -> MutexGuard<'_, Vec<Value>> {
        self.0[block].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Cache for KvCache {
    fn take(&self, block: usize) -> Vec<Value> {
        std::mem::take(&mut self.of(block))
    }

    fn put(&self, block: usize, values: Vec<Value>) {
        *self.of(block) = values;
    }
}
