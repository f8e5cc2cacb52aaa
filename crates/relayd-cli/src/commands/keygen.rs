//! `relayd keygen`: makes a client's private key.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use clap::Args;
use relayd_client::SecretKey;

use crate::process::{Failure, output};
use crate::values::key_file;

#[derive(Debug, Args)]
pub struct Keygen {
    /// Where the private key is kept. A file that exists is only read
    file: PathBuf,
}

impl Keygen {
    pub fn run(&self) -> Result<(), Failure> {
        let path = self.file.display();
        match create(&self.file) {
            Ok(()) => {}
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                tracing::info!("{path} exists, and is left as it is");
            }
            Err(cause) => {
                let fix = "choose a directory that exists and that this user may write to";
                return Err(Failure::Other(format!("cannot write {path}: {cause}; {fix}")));
            }
        }
        let key: SecretKey = key_file::read(&self.file).map_err(Failure::Usage)?;
        output(&format!("{}\n", key.public_key()))
    }
}

fn create(path: &Path) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let text = SecretKey::generate().expose_text() + "\n";
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).inspect_err(|_| {
        // Half a key would stand in the way of the next try.
        let _ = fs::remove_file(path);
    })
}
