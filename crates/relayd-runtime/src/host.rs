//! What the host allows this process.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::{fs, io};

use socket2::{Domain, Socket, Type};

/// Raises the open-file limit as far as it goes without privilege.
pub fn raise_file_limit() -> io::Result<()> {
    let mut limit = file_limits()?;
    limit.rlim_cur = limit.rlim_max;
    // SAFETY: `limit` is a valid rlimit, which the kernel only reads.
    check(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) })
}

pub fn file_limit() -> io::Result<usize> {
    Ok(usize::try_from(file_limits()?.rlim_cur).unwrap_or(usize::MAX))
}

fn file_limits() -> io::Result<libc::rlimit> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is a valid place for the kernel to write an rlimit.
    check(unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) }).map(|()| limit)
}

/// Gives the allocator's free pages back to the system. glibc otherwise keeps all below its last live block.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and touches only free blocks.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// As `uname -r` prints it.
pub fn kernel_release() -> String {
    // SAFETY: all zeros is a valid utsname, and the kernel writes only to it.
    let names = unsafe {
        let mut names: libc::utsname = std::mem::zeroed();
        libc::uname(&mut names);
        names
    };
    names.release.iter().take_while(|&&byte| byte != 0).map(|&byte| char::from(byte as u8)).collect()
}

/// The CPUs that the calling thread may run on. Empty if the system does not say.
pub fn allowed_cpus() -> Vec<usize> {
    let mut set = empty_cpu_set();
    // SAFETY: `set` is writable and has the size given.
    let _ = unsafe { libc::sched_getaffinity(0, size_of_val(&set), &mut set) };
    // SAFETY: every index is below CPU_SETSIZE.
    (0..libc::CPU_SETSIZE as usize).filter(|&cpu| unsafe { libc::CPU_ISSET(cpu, &set) }).collect()
}

/// Keeps the calling thread on one CPU.
pub fn pin_to_cpu(cpu: usize) -> io::Result<()> {
    if cpu >= libc::CPU_SETSIZE as usize {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut set = empty_cpu_set();
    // SAFETY: `cpu` is below CPU_SETSIZE, and `set` is readable and has the size given.
    check(unsafe {
        libc::CPU_SET(cpu, &mut set);
        libc::sched_setaffinity(0, size_of_val(&set), &set)
    })
}

fn empty_cpu_set() -> libc::cpu_set_t {
    // SAFETY: a CPU set is an array of integers, and all zeros is the empty set.
    unsafe { std::mem::zeroed() }
}

pub(crate) fn check(returned: libc::c_int) -> io::Result<()> {
    if returned < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

// How much memory the process may use.

/// The least of the machine's memory and the limits of the process's cgroup and its ancestors, in bytes.
pub fn memory_limit() -> Option<u64> {
    limit_from(|path| fs::read_to_string(path).ok())
}

pub fn machine_memory() -> Option<u64> {
    total(&fs::read_to_string("/proc/meminfo").ok()?)
}

fn limit_from(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let [machine, groups, mounts] = ["/proc/meminfo", "/proc/self/cgroup", "/proc/self/mountinfo"]
        .map(|path| read(Path::new(path)).unwrap_or_default());
    let files = mounts.lines().filter_map(|mount| limit_files(mount, &groups)).flatten();
    // "max", which means no limit, does not parse.
    files.filter_map(|file| read(&file)?.trim().parse().ok()).chain(total(&machine)).min()
}

fn total(meminfo: &str) -> Option<u64> {
    let kib = meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:"))?.split_whitespace().next()?;
    kib.parse::<u64>().ok()?.checked_mul(1024)
}

/// The files under one line of `mountinfo` that may limit the process.
fn limit_files(mount: &str, groups: &str) -> Option<Vec<PathBuf>> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let (place, kind) = mount.split_once(" - ")?;
    let (unified, names): (_, &[&str]) = match kind.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => (true, &["memory.max", "memory.high"]),
        ["cgroup", _, options] if has_memory(options) => (false, &["memory.limit_in_bytes"]),
        _ => return None,
    };
    let group = groups.lines().find_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        (if unified { controllers.is_empty() } else { has_memory(controllers) }).then_some(group)
    })?;
    let mut fields = place.split(' ').skip(3).map(|field| field.replace("\\040", " ").replace("\\134", "\\"));
    let root = fields.next()?;
    let point = PathBuf::from(fields.next()?);
    // A container sees its own group as the top of the mount.
    let directories = Path::new(group).strip_prefix(root).ok()?.ancestors().map(|below| point.join(below));
    Some(directories.flat_map(|directory| names.iter().map(move |name| directory.join(name))).collect())
}

/// Binds a non-blocking socket. `[::]` takes IPv4 too, and IPv4 alone on a host without IPv6.
pub fn bind_socket(
    address: SocketAddr,
    kind: Type,
    prepare: impl Fn(&Socket) -> io::Result<()>,
) -> io::Result<Socket> {
    let everywhere = address.ip() == Ipv6Addr::UNSPECIFIED;
    let bind = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        prepare(&socket)?;
        socket.bind(&address.into())?;
        Ok(socket)
    };
    bind(address).or_else(|error: io::Error| match error.raw_os_error() {
        Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL) if everywhere => {
            bind((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        _ => Err(error),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2: &str = "30 24 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";

    fn limit(groups: &str, mounts: &str, files: &[(&str, &str)]) -> Option<u64> {
        let proc = [
            ("/proc/meminfo", "MemTotal:    1000 kB\nMemFree: 1 kB\n"),
            ("/proc/self/cgroup", groups),
            ("/proc/self/mountinfo", mounts),
        ];
        limit_from(|path| Some(proc.iter().chain(files).find(|file| Path::new(file.0) == path)?.1.into()))
    }

    #[test]
    fn the_tightest_ancestor_counts() {
        let files =
            [("/cg/a/b/memory.max", "max\n"), ("/cg/a/memory.max", "500\n"), ("/cg/c/memory.max", "1")];
        assert_eq!(limit("0::/a/b\n", V2, &files), Some(500));
        assert_eq!(limit("0::/\n", V2, &[("/cg/memory.max", "500"), ("/cg/memory.high", "400")]), Some(400));
    }

    #[test]
    fn a_version_1_container_finds_its_limit_at_the_top_of_the_mount() {
        let mounts = format!("40 36 0:36 /docker/x /v1/memory ro - cgroup cgroup rw,memory\n{V2}");
        let files = [("/v1/memory/memory.limit_in_bytes", "700\n")];
        assert_eq!(limit("5:cpu,cpuacct:/\n4:memory:/docker/x\n0::/\n", &mounts, &files), Some(700));
    }

    #[test]
    fn without_a_limit_the_machine_is_the_limit() {
        assert_eq!(limit("0::/a\n", V2, &[("/cg/a/memory.max", "max\n")]), Some(1_024_000));
        assert_eq!(limit_from(|_| None), None);
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    /// `|` separates meminfo, the cgroups and the mounts.
    #[test]
    fn proc_files() {
        let seed = "MemTotal: 4096 kB|0::/a/b\n4:memory:/c|1 2 0:3 /a /sys\\040x rw - cgroup2 none rw\n1 2 0:3 / /m rw - cgroup x memory";
        relayd_fuzz::text(&[seed], |text| {
            let names = ["/proc/meminfo", "/proc/self/cgroup", "/proc/self/mountinfo"].map(Path::new);
            let read = |path: &Path| match names.iter().position(|name| *name == path) {
                Some(place) => text.split('|').nth(place).map(String::from),
                None => Some("1024".into()),
            };
            let machine = total(text.split('|').next().unwrap());
            assert!(machine.is_none_or(|machine| limit_from(read).unwrap() <= machine));
        });
    }
}
