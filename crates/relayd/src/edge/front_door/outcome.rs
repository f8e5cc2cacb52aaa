//! Why a connection ended before its login.

use std::io;

use relayd_derp::Close;
use tokio::time::{Instant, timeout_at};

pub(super) async fn within<T>(
    deadline: Instant,
    step: impl Future<Output = Result<T, Close>>,
) -> Result<T, Close> {
    timeout_at(deadline, step).await.unwrap_or(Err(Close::LoginTimeout))
}

pub(super) fn close_reason(error: io::Error) -> Close {
    match error.kind() {
        io::ErrorKind::InvalidData => {
            tracing::debug!("TLS failed: {}", relayd_dial::plain_io(&error));
            Close::TlsFailed
        }
        io::ErrorKind::OutOfMemory => Close::MemoryBudget,
        _ => Close::ClosedBeforeLogin,
    }
}
