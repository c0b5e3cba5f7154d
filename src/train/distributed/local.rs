//! Replicas that are threads of one process.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::group::ProcessGroup;
use crate::error::{Error, Result};

/// Where the threads meet.
pub struct Rendezvous {
    size: usize,
    state: Mutex<State>,
    changed: Condvar,
}

/// Bytes, and the rank that offers them.
type Offers = Vec<(usize, Vec<u8>)>;

#[derive(Default)]
struct State {
    offers: Offers,
    /// The offers of the last whole round. The next cannot end before all have taken these.
    last: Arc<Offers>,
    rounds: usize,
    has_lost_one: bool,
}

impl Rendezvous {
    pub fn new(size: usize) -> Self {
        Self { size, state: Mutex::default(), changed: Condvar::new() }
    }

    pub fn member(&self, rank: usize) -> Member<'_> {
        Member { rendezvous: self, rank }
    }
}

/// One thread's side of a [`Rendezvous`]. Once it is dropped, the others fail instead of waiting for it.
pub struct Member<'a> {
    rendezvous: &'a Rendezvous,
    rank: usize,
}

impl Member<'_> {
    fn exchange(&self, offer: &[u8]) -> Result<Arc<Offers>> {
        let mut state = self.rendezvous.state.lock().unwrap_or_else(PoisonError::into_inner);
        let round = state.rounds;
        state.offers.push((self.rank, offer.to_vec()));
        if state.offers.len() == self.rendezvous.size {
            state.offers.sort_by_key(|(rank, _)| *rank);
            state.last = Arc::new(std::mem::take(&mut state.offers));
            state.rounds += 1;
            self.rendezvous.changed.notify_all();
        }
        let state =
            self.rendezvous.changed.wait_while(state, |state| state.rounds == round && !state.has_lost_one);
        let state = state.unwrap_or_else(PoisonError::into_inner);
        if state.rounds == round {
            return Err(Error::abandoned());
        }
        Ok(state.last.clone())
    }
}

impl ProcessGroup for Member<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.rendezvous.size
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        let offers = self.exchange(bytemuck::cast_slice(values))?;
        values.fill(0.0);
        for (_, bytes) in offers.iter() {
            for (sum, value) in values.iter_mut().zip(bytes.as_chunks().0) {
                *sum += f32::from_ne_bytes(*value);
            }
        }
        Ok(())
    }

    fn gather_bytes(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(self.exchange(own)?.iter().map(|(_, bytes)| bytes.clone()).collect())
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        self.rendezvous.state.lock().unwrap_or_else(PoisonError::into_inner).has_lost_one = true;
        self.rendezvous.changed.notify_all();
    }
}
