//! What the host allows this process.

mod memory;

use std::io;

pub use memory::{machine_memory, memory_limit};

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
