use std::io;

/// Why flows are not forwarded in the kernel.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("relayd lacks CAP_BPF and CAP_NET_ADMIN; the systemd unit grants them")]
    Unprivileged,
    #[error("it needs Linux 5.11 or later")]
    OldKernel,
    #[error("the kernel refused the program ({0}); a seccomp profile or a user namespace may deny bpf()")]
    Refused(io::Error),
    #[error("cannot read the host's interfaces: {0}")]
    Interfaces(io::Error),
    #[error("cannot attach to {interface}: {cause}")]
    Attach { interface: String, cause: io::Error },
}

/// aya wraps the system's error in several layers, of which only the innermost tells an operator anything.
pub(crate) fn innermost(error: impl std::error::Error + 'static) -> io::Error {
    let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    io::Error::other(chain.last().map(ToString::to_string).unwrap_or_default())
}
