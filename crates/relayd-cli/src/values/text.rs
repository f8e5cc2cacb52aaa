//! Small text files, as editors save them.

use std::path::Path;

use relayd_common::limits::operator::CONFIG_FILE_BYTES;

pub fn read(path: &Path) -> Result<String, String> {
    relayd_common::text::read(path, CONFIG_FILE_BYTES)
}
