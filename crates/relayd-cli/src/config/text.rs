//! Small text files, as editors save them.

use std::path::Path;

/// A config or token file.
const MAX_BYTES: usize = 1 << 20;

pub fn read(path: &Path) -> Result<String, String> {
    relayd_common::text::read(path, MAX_BYTES)
}
