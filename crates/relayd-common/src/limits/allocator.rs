//! Requests for peer-relay endpoints from the client library.

use std::time::Duration;

use crate::Rate;

/// Requests from all keys that may allocate. One costs up to four key agreements.
pub const REQUESTS: Rate = Rate::new(1000, 2000);
/// Requests from one such key.
pub const REQUESTS_PER_KEY: Rate = Rate::new(100, 200);
/// Buckets that those keys are hashed into.
pub const KEY_BUCKETS: usize = 4096;
/// The pause before the allocator attaches to DERP again.
pub const REATTACH: Duration = Duration::from_millis(250);
