//! Shares a kernel's tasks among the threads of the calling rayon pool.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// About the length of a task. After that, a wake-up is cheap beside the wait.
const STAY_AWAKE: Duration = Duration::from_millis(1);
/// A shorter wait than this is over before the system would come back from a yield.
const SPIN: Duration = Duration::from_micros(20);

/// With this many jobs for each thread, the threads end at about the same time.
const JOBS_A_THREAD: usize = 4;

thread_local! {
    /// Whether this thread is in a job that shares none of its work.
    static IS_ALONE: Cell<bool> = const { Cell::new(false) };
}

/// The threads among which a kernel that starts here shares its tasks.
pub fn count() -> usize {
    if IS_ALONE.get() { 1 } else { rayon::current_num_threads() }
}

/// Runs `work` on each job, and a job may call kernels. Of many jobs, each gets one thread. Few run in turn,
/// on all threads.
pub fn share_jobs<T: Send>(jobs: impl ExactSizeIterator<Item = T>, work: impl Fn(T) + Sync) {
    if jobs.len() < JOBS_A_THREAD * count() {
        return jobs.for_each(work);
    }
    share_alone(jobs, work);
}

/// Runs `work` on each job, with one thread for all the kernels that it calls.
pub fn share_alone<T: Send>(jobs: impl ExactSizeIterator<Item = T>, work: impl Fn(T) + Sync) {
    share(jobs, |job| {
        let was_alone = IS_ALONE.replace(true);
        work(job);
        IS_ALONE.set(was_alone);
    });
}

/// Runs `work` on each task.
///
/// Each thread starts on its own run of the tasks. So from one kernel to the next it gets the same rows, which are
/// still in its cache. When it has none left, it takes from the ends of the others' runs.
///
/// A step has thousands of kernels. Under `par_iter`, the thread that ends first falls asleep, and waking it
/// takes as long as a small kernel. Here all threads leave together, and are still awake for the next.
pub fn share<T: Send>(mut tasks: impl ExactSizeIterator<Item = T>, work: impl Fn(T) + Sync) {
    let count = tasks.len();
    let threads = self::count().min(count);
    if threads <= 1 {
        return tasks.for_each(work);
    }
    let runs = Vec::from_iter((0..threads).map(|thread| {
        let len = count * (thread + 1) / threads - count * thread / threads;
        Mutex::new(VecDeque::from_iter(tasks.by_ref().take(len)))
    }));
    let next = || {
        let own = rayon::current_thread_index().unwrap_or(0);
        let run =
            |offset: usize| runs[(own + offset) % threads].lock().unwrap_or_else(PoisonError::into_inner);
        let first = run(0).pop_front();
        first.or_else(|| (1..threads).find_map(|offset| run(offset).pop_back()))
    };
    let unfinished = AtomicUsize::new(count);
    let take_part = || {
        while let Some(task) = next() {
            work(task);
            unfinished.fetch_sub(1, Ordering::Relaxed);
        }
        let idle_since = Instant::now();
        while unfinished.load(Ordering::Relaxed) > 0 {
            match idle_since.elapsed() {
                idle if idle < SPIN => std::hint::spin_loop(),
                idle if idle < STAY_AWAKE => std::thread::yield_now(),
                _ => break,
            }
        }
    };
    rayon::scope(|scope| {
        (1..threads).for_each(|_| scope.spawn(|_| take_part()));
        take_part();
    });
}

/// [`share`], for work that has results. They come in the order of the tasks.
pub fn share_map<T: Send, R: Send>(
    tasks: impl ExactSizeIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let mut results: Vec<_> = (0..tasks.len()).map(|_| None).collect();
    share(tasks.zip(&mut results), |(task, result)| *result = Some(work(task)));
    results.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::on_threads;

    #[test]
    fn every_task_runs_once_and_keeps_its_place() {
        for (threads, tasks) in [(1, 5), (2, 0), (2, 1), (3, 100), (7, 4)] {
            let runs = AtomicUsize::new(0);
            let square = |task: usize| {
                runs.fetch_add(1, Ordering::Relaxed);
                task * task
            };
            let squares = on_threads(threads, || share_map(0..tasks, square));
            assert_eq!(squares, Vec::from_iter((0..tasks).map(|task| task * task)));
            assert_eq!(runs.into_inner(), tasks);
        }
    }

    #[test]
    fn tasks_may_share_work_of_their_own() {
        let row = |row: usize| share_map(0..10, |col| row * 10 + col);
        assert_eq!(on_threads(3, || share_map(0..10, row)).concat(), Vec::from_iter(0..100));
    }
}
