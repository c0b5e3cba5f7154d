//! Ends a tracker's work from outside its thread.

use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

#[derive(Default)]
pub struct Leash {
    is_cut: AtomicBool,
    child: Mutex<Option<Child>>,
}

impl Leash {
    /// Takes charge of a tracker's process, and ends the one before.
    pub fn hold(&self, child: Option<Child>) {
        let mut held = self.child.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = std::mem::replace(&mut *held, child);
        for mut child in earlier.into_iter().chain(held.take_if(|_| self.is_cut())) {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }

    pub fn cut(&self) {
        self.is_cut.store(true, Ordering::Relaxed);
        self.hold(None);
    }

    pub fn is_cut(&self) -> bool {
        self.is_cut.load(Ordering::Relaxed)
    }
}
