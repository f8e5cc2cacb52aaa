//! TLS in the kernel.

use std::time::Duration;

/// Asking the kernel, at start, which ciphers it has.
pub const PROBE: Duration = Duration::from_secs(10);
/// Writes between two looks at the kernel's count of records.
pub const WRITES_PER_COUNT: u16 = 1024;
/// Records written under one AES-GCM key. It leaves 256 records for each uncounted write below 2^23, the
/// lowest limit that rustls applies.
pub const RECORDS_PER_KEY: u64 = (1 << 23) - 256 * WRITES_PER_COUNT as u64;
/// Records without data, such as key updates, in one turn of reading.
pub const CONTROL_RECORDS: usize = 32;
