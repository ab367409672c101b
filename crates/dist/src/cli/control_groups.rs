//! The memory that Linux's control groups have left, in either version of their files.

use std::fs::read_to_string;
use std::path::Path;

struct Version {
    /// Where this version's groups lie within the root of all.
    folder: &'static str,
    limit: &'static str,
    /// The lines of `memory.stat` for what the kernel cannot drop to make room, with the groups
    /// below.
    held: [&'static str; 2],
}

const FIRST: Version = Version {
    folder: "memory",
    limit: "memory.limit_in_bytes",
    held: ["total_rss", "total_shmem"],
};
const SECOND: Version = Version {
    folder: "",
    limit: "memory.max",
    held: ["anon", "shmem"],
};

/// The first version writes a number near 2^63 where there is no limit.
const UNLIMITED: u64 = 1 << 62;

/// The least bytes left in a process's groups and in those above them, if any has a limit.
/// `membership` is the text of its `/proc/PID/cgroup`.
pub fn room(root: &Path, membership: &str) -> Option<u64> {
    let of_hierarchy = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let version = match controllers {
            "" => SECOND,
            _ if controllers.split(',').any(|name| name == "memory") => FIRST,
            _ => return None,
        };
        // In a container the root may be the process's own group, and the rest of the path then
        // does not exist.
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        groups
            .filter_map(|group| version.room(&root.join(version.folder).join(group)))
            .min()
    };
    membership.lines().filter_map(of_hierarchy).min()
}

impl Version {
    fn room(&self, group: &Path) -> Option<u64> {
        let limit: u64 = read_to_string(group.join(self.limit))
            .ok()?
            .trim()
            .parse()
            .ok()?;
        let statistics = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let held = self
            .held
            .iter()
            .filter_map(|name| number_after(&statistics, name))
            .sum();
        (limit < UNLIMITED).then(|| limit.saturating_sub(held))
    }
}

/// The number on the line that starts with this word.
pub fn number_after(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| {
        if words.next()? == name {
            words.next()?.parse().ok()
        } else {
            None
        }
    })
}

#[test]
fn the_fullest_group_decides_and_cached_files_do_not_count() {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in [
        ("job/memory.max", "1000\n"),
        (
            "job/memory.stat",
            "anon_thp 7\nanon 600\nfile 300\nshmem 100\n",
        ),
        ("job/step/memory.max", "500\n"),
        ("job/step/task/memory.max", "max\n"),
        ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
        ("memory/job/memory.limit_in_bytes", "800\n"),
        (
            "memory/job/memory.stat",
            "rss 1\ntotal_cache 500\ntotal_rss 90\ntotal_shmem 10\n",
        ),
    ] {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    assert_eq!(room(root.path(), "0::/job/step/task\n"), Some(300));
    assert_eq!(
        room(root.path(), "3:cpu:/\n2:hugetlb,memory:/job/absent\n0::/\n"),
        Some(700)
    );
    assert_eq!(room(root.path(), "2:memory:/\n0::/\n"), None);
    assert_eq!(
        room(&root.path().join("job/step"), "0::/outside/the/container\n"),
        Some(500)
    );
}
