use std::io;

use aya::programs::ProgramError;

/// Why flows are not forwarded in the kernel.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("relayd lacks CAP_BPF and CAP_NET_ADMIN; the systemd unit grants them")]
    Unprivileged,
    #[error("it needs Linux 5.11 or later")]
    OldKernel,
    #[error(
        "bpf() is denied although relayd has the capabilities, as under a seccomp profile or in a user namespace"
    )]
    Denied,
    #[error("this kernel's verifier refused the program ({cause}): {verdict}")]
    Verifier { cause: io::Error, verdict: String },
    #[error("the kernel cannot load the program: {0}")]
    Load(#[from] io::Error),
    #[error("cannot read the host's interfaces: {0}")]
    Interfaces(io::Error),
    #[error("cannot attach to {interface}: {cause}")]
    Attach { interface: String, cause: io::Error },
}

impl Error {
    /// For the making of the maps, which is the first use of `bpf()`.
    pub(crate) fn of_maps(error: aya::EbpfError) -> Self {
        let cause = innermost(error);
        match cause.raw_os_error() {
            Some(libc::EPERM | libc::EACCES) => Self::Denied,
            _ => Self::Load(cause),
        }
    }

    pub(crate) fn of_program(error: ProgramError) -> Self {
        let ProgramError::LoadError { io_error: cause, verifier_log } = error else {
            return Self::Load(innermost(error));
        };
        match verdict(&verifier_log.to_string()) {
            Some(verdict) => Self::Verifier { cause, verdict: verdict.into() },
            None => Self::Load(cause),
        }
    }
}

/// The verifier's last words before its statistics.
fn verdict(log: &str) -> Option<&str> {
    let is_statistics = |line: &str| {
        ["processed ", "verification time", "stack depth"].iter().any(|start| line.starts_with(start))
    };
    log.lines().rev().find(|line| !line.is_empty() && !is_statistics(line))
}

/// aya wraps the system's error in several layers, of which only the innermost tells an operator anything.
pub(crate) fn innermost(error: impl std::error::Error + 'static) -> io::Error {
    let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let last = chain.last().unwrap_or(&error);
    let code = last.downcast_ref().and_then(io::Error::raw_os_error);
    code.map_or_else(|| io::Error::other(last.to_string()), io::Error::from_raw_os_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verdict_is_the_last_line_that_is_no_statistic() {
        let log = "12: (61) r1 = *(u32 *)(r10 -8)\ninvalid read from stack off -8+0 size 4\nverification time 41 usec\n\
                   stack depth 8\nprocessed 13 insns (limit 1000000) max_states_per_insn 0\n";
        assert_eq!(verdict(log), Some("invalid read from stack off -8+0 size 4"));
        assert_eq!(verdict("processed 0 insns (limit 1000000)\n"), None);
    }
}
