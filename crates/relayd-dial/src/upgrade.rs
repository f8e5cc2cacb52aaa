use tokio::io::{AsyncRead, AsyncWrite};

use crate::head::{Fault, exchange};
use crate::{Error, ServerUrl, Step};

/// Asks for DERP over HTTP/1.1, and returns the bytes that were read beyond the reply. Follows
/// `derphttp.Client.connect`.
pub async fn upgrade<S>(stream: &mut S, url: &ServerUrl) -> Result<Vec<u8>, Error>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let host = url.authority();
    let request =
        format!("GET /derp HTTP/1.1\r\nHost: {host}\r\nUpgrade: DERP\r\nConnection: Upgrade\r\n\r\n");
    Step::Upgrade
        .bounded(async { exchange(stream, &request, |code| code == 101).await.map_err(explain) })
        .await
}

fn explain(fault: Fault) -> Error {
    match fault {
        Fault::Status(code) => Step::Upgrade.failed(
            format_args!("the server answered with status {code}"),
            "Check the URL and its scheme, and that any proxy passes the Upgrade and Connection headers on.",
        ),
        Fault::Broken(cause) => {
            Step::Upgrade.failed(cause, "Check that this port serves DERP; if it speaks TLS, use https://.")
        }
    }
}
