//! Bootstrap DNS and the other pages of the DERP listener.

use std::time::Duration;

use super::KIB;

/// Between lookups of a bootstrap name.
pub const BOOTSTRAP_REFRESH: Duration = Duration::from_secs(600);
/// The same after a lookup has failed.
pub const BOOTSTRAP_RETRY: Duration = Duration::from_secs(30);
/// Bootstrap names, published or not.
pub const BOOTSTRAP_NAMES: usize = 1024;
/// The wait for one name server's TXT record.
pub const TXT_LOOKUP: Duration = Duration::from_secs(5);
/// A name server's answer.
pub const TXT_ANSWER_BYTES: usize = 4 * KIB;
/// Distinct names that clients have asked for, which are kept only to be counted. One more empties the set.
pub const QUERIED_NAMES: usize = 500;
/// The file that holds the key to `/debug/varz`.
pub const VARZ_KEY_BYTES: u64 = 4 * KIB as u64;
/// The challenge of a captive-portal check.
pub const CHALLENGE_BYTES: usize = 64;
