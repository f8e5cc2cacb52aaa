//! Certificate reloading, ACME and the plain-HTTP listener.

use std::time::Duration;

use super::KIB;

/// Between two looks at the certificate files. A change counts once two looks agree.
pub const FILE_POLL: Duration = Duration::from_secs(1);

/// One request to the authority, from the name lookup to the end of the reply.
pub const ACME_REQUEST: Duration = Duration::from_secs(30);
/// The body of the authority's reply.
pub const ACME_REPLY_BYTES: usize = 256 * KIB;
/// The wait for the authority to check a challenge, and then again for it to sign.
pub const ACME_DECISION: Duration = Duration::from_secs(120);
/// One try at a certificate, with every challenge.
pub const ACME_ATTEMPT: Duration = Duration::from_secs(600);
/// The first pause while the authority is down. Each further one is twice as long.
pub const ACME_OUTAGE_PAUSE: Duration = Duration::from_secs(2);
/// The longest pause while the authority is down.
pub const ACME_OUTAGE_PAUSE_MAX: Duration = Duration::from_secs(600);
/// The first pause after a refusal, which counts against the authority's rate limits.
pub const ACME_REFUSAL_PAUSE: Duration = Duration::from_secs(300);
/// The longest pause after a refusal.
pub const ACME_REFUSAL_PAUSE_MAX: Duration = Duration::from_secs(2 * 3600);
/// Between two looks at the date, which may jump.
pub const RENEWAL_CHECK: Duration = Duration::from_secs(3600);

/// Plain-HTTP connections at once, unless the budget allows fewer. One more closes the oldest, so that idle ones cannot block a challenge.
pub const HTTP_CONNECTIONS: usize = 256;
/// The life of a plain-HTTP connection, which carries one request.
pub const HTTP_TIME: Duration = Duration::from_secs(10);
/// Between two looks for a self-signed certificate's rotation.
pub const ROTATION_POLL: Duration = Duration::from_secs(2);
/// The longest `Retry-After` of an authority that is honoured.
pub const ACME_RETRY_AFTER_MAX: Duration = Duration::from_secs(8 * 24 * 60 * 60);
/// Tries at one step of an order while the authority rejects its nonces.
pub const ACME_NONCE_TRIES: usize = 10;
