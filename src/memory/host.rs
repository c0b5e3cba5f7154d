//! The machine's memory, and this process's share of it.

use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

fn of_this_process<T>(read: impl FnOnce(&Process) -> Option<T>) -> Option<T> {
    let pid = sysinfo::get_current_pid().ok()?;
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory();
    let mut system = System::new();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, wanted);
    read(system.process(pid)?)
}

pub fn resident_bytes() -> Option<usize> {
    of_this_process(|process| usize::try_from(process.memory()).ok())
}

/// The most memory that has been resident at once. `sysinfo` has only the current amount, and samples of that
/// would miss the peak inside a step. So this asks Linux itself, and is `None` on other systems.
pub fn peak_resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    let kibibytes: usize = line.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}

/// The machine's memory, or less in a container or a job, plus its swap.
pub fn memory_bytes() -> Option<usize> {
    let mut system = System::new();
    system.refresh_memory();
    let mut memory = system.total_memory();
    // `sysinfo` reports 0 on a system that it does not know.
    if memory == 0 {
        return None;
    }
    // A job's limit is on the process's cgroup or an ancestor. A container may see only its own, as the root.
    for limits in [of_this_process(Process::cgroup_limits), system.cgroup_limits()].into_iter().flatten() {
        memory = memory.min(limits.total_memory);
    }
    usize::try_from(memory + system.total_swap()).ok()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn touched_memory_is_resident_and_within_the_peak_and_the_machine() {
        let touched = std::hint::black_box(vec![1u8; 64 << 20]);
        let resident = resident_bytes().unwrap();
        assert!((touched.len()..memory_bytes().unwrap()).contains(&resident), "{resident}");
        assert!(peak_resident_bytes().unwrap() >= touched.len());
    }
}
