//! Threads that depend on each other.

use crate::error::{Error, Result};

/// Runs `work(0)` to `work(count - 1)` at once. Of their errors, it returns the one that caused the others.
pub fn together<T: Send>(count: usize, work: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let results: Vec<Result<T>> = std::thread::scope(|scope| {
        let work = &work;
        let others: Vec<_> = (1..count).map(|index| scope.spawn(move || work(index))).collect();
        let joined = others
            .into_iter()
            .map(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        [work(0)].into_iter().chain(joined).collect()
    });
    let cause = results.iter().filter_map(|result| result.as_ref().err()).find(|error| !error.is_abandoned());
    cause.cloned().map_or_else(|| results.into_iter().collect(), Err::<_, Error>)
}
