//! A client's private key in a file, and `keygen`, which makes one.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
#[cfg(unix)]
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::Args;
use relayd_wire::key::SecretKey;

use crate::outcome::{Failure, output};

/// A key file.
const KEY_FILE_BYTES: usize = 4 << 10;

pub fn read<Key: FromStr<Err: Display>>(path: &Path) -> Result<Key, String> {
    let name = path.display();
    let key = relayd_common::text::read(path, KEY_FILE_BYTES)?.parse().map_err(|cause| {
        format!("{name} holds no private key of relayd's: {cause}. `relayd keygen NEW_FILE` makes one")
    })?;
    #[cfg(unix)]
    if fs::metadata(path).is_ok_and(|file| file.is_file() && file.mode() & 0o004 != 0) {
        tracing::warn!("{name} holds a private key but is readable by all; chmod 600 it");
    }
    Ok(key)
}

/// Makes the key unless the file exists.
pub fn read_or_create(path: &Path) -> Result<SecretKey, Failure> {
    let name = path.display();
    match create_private(path, &(SecretKey::generate().expose_text() + "\n")) {
        Ok(()) => {}
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
            tracing::info!("{name} exists, and is left as it is");
        }
        Err(cause) => {
            let fix = "choose a directory that exists and that this user may write to";
            return Err(Failure::Other(format!("cannot write {name}: {cause}; {fix}")));
        }
    }
    read(path).map_err(Failure::Usage)
}

/// A new file that only its owner can read. On Windows it has its folder's rights.
pub fn create_private(path: &Path, text: &str) -> io::Result<()> {
    let mut options = File::options();
    #[cfg(unix)]
    options.mode(0o600);
    let mut file = options.write(true).create_new(true).open(path)?;
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).inspect_err(|_| {
        // Half of it would stand in the way of the next try.
        let _ = fs::remove_file(path);
    })
}

/// The same in place of any that is there, which stays whole until then.
pub fn replace_private(path: &Path, text: &str) -> Result<(), String> {
    let unfinished = path.with_added_extension("tmp");
    let _ = fs::remove_file(&unfinished);
    let written = create_private(&unfinished, text).and_then(|()| fs::rename(&unfinished, path));
    written.map_err(|cause| format!("cannot write {}: {cause}", path.display()))
}

#[derive(Debug, Args)]
pub struct Keygen {
    /// Where the private key is kept. A file that exists is only read
    file: PathBuf,
}

impl Keygen {
    pub fn run(&self) -> Result<(), Failure> {
        output(&format!("{}\n", read_or_create(&self.file)?.node_key()))
    }
}
