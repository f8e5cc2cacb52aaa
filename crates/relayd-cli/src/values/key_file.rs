//! A private key in the file that `relayd keygen` writes.

use std::fmt::Display;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::str::FromStr;

/// A key file.
const KEY_FILE_BYTES: usize = 4 << 10;

pub fn read<Key: FromStr<Err: Display>>(path: &Path) -> Result<Key, String> {
    let name = path.display();
    let key = relayd_common::text::read(path, KEY_FILE_BYTES)?.parse().map_err(|cause| {
        format!("{name} holds no private key of relayd's: {cause}. `relayd keygen NEW_FILE` makes one")
    })?;
    if fs::metadata(path).is_ok_and(|file| file.is_file() && file.mode() & 0o004 != 0) {
        tracing::warn!("{name} holds a private key but is readable by all; chmod 600 it");
    }
    Ok(key)
}
