//! The machine's memory and this process's share of it, where the system tells them, as Linux does.

use std::fs::read_to_string;
use std::path::Path;

fn amount(file: &str, field: &str) -> Option<usize> {
    let text = read_to_string(file).ok()?;
    let kibibytes: usize =
        text.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}

pub fn resident_bytes() -> Option<usize> {
    amount("/proc/self/status", "VmRSS:")
}

pub fn peak_resident_bytes() -> Option<usize> {
    amount("/proc/self/status", "VmHWM:")
}

/// The machine's memory, or less in a container or a job, and its swap.
pub fn memory_bytes() -> Option<usize> {
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_limit(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(usize::MAX);
    Some(
        amount("/proc/meminfo", "MemTotal:")?.min(limit) + amount("/proc/meminfo", "SwapTotal:").unwrap_or(0),
    )
}

/// The least that the process's `groups`, of either version, or their ancestors allow.
fn cgroup_limit(root: &Path, groups: &str) -> Option<usize> {
    let files = groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("", group) => Some((root.to_owned(), group, "memory.max")),
        ("memory", group) => Some((root.join("memory"), group, "memory.limit_in_bytes")),
        _ => None,
    });
    let limits = files.flat_map(|(root, group, name)| {
        let folders = Path::new(group.trim_start_matches('/')).ancestors();
        folders
            .filter_map(move |folder| read_to_string(root.join(folder).join(name)).ok()?.trim().parse().ok())
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_ancestor_of_a_cgroup_decides() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(root.path().join("job/step")).unwrap();
        std::fs::create_dir_all(root.path().join("memory")).unwrap();
        for (file, limit) in [
            ("memory.max", "9000\n"),
            ("job/memory.max", "4096\n"),
            ("job/step/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "77\n"),
        ] {
            std::fs::write(root.path().join(file), limit).unwrap();
        }
        let limit = |groups| cgroup_limit(root.path(), groups);
        assert_eq!(
            ["0::/job/step\n", "0::/\n", "3:cpu:/\n4:memory:/gone\n", ""].map(limit),
            [Some(4096), Some(9000), Some(77), None]
        );
    }
}
