//! Follows certificate files. It compares their text, which sees every kind of change on every file
//! system: a rewrite, a rename, or a swapped link anywhere in the path.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use relayd_common::limits::certificate::FILE_POLL;
use tokio::task::block_in_place;

use super::certificate::Certificate;
use super::tls::Resolver;
use crate::api::Host;
use crate::api::storage;
use crate::base::state_dir::read_text;
use crate::{Error, NodeKey};

/// The chain and the key, or why they cannot be read.
type Texts = Result<[String; 2], String>;

pub(super) struct Files {
    pub resolver: Arc<Resolver>,
    /// Locked after `judged`.
    paths: Mutex<[PathBuf; 2]>,
    host: Option<Host>,
    /// What was last loaded or refused, so that each change is reported once.
    judged: Mutex<Texts>,
}

impl Files {
    pub fn load(cert: &Path, key: &Path, host: Option<Host>, server: NodeKey) -> Result<Self, Error> {
        let paths = [cert.to_owned(), key.to_owned()];
        let texts = read(&paths);
        let certificate = parse(&paths, &texts)?;
        certificate.warn_if_refused(host.as_ref());
        Ok(Self {
            resolver: Resolver::new(certificate, server)?,
            paths: Mutex::new(paths),
            host,
            judged: Mutex::new(texts),
        })
    }

    /// Reads the files again, or those at new paths. On an error the old certificate and paths stay.
    pub fn reload(&self, new_paths: Option<[PathBuf; 2]>) -> Result<(), Error> {
        let mut judged = self.judged.lock();
        let mut paths = self.paths.lock();
        let wanted = new_paths.unwrap_or_else(|| paths.clone());
        let texts = read(&wanted);
        let changed = texts != *judged;
        let parsed = parse(&wanted, &texts);
        if parsed.is_ok() || wanted == *paths {
            *judged = texts;
            *paths = wanted;
            *self.resolver.renewal_error.lock() = parsed.as_ref().err().map(ToString::to_string);
        }
        let certificate = parsed?;
        if changed {
            certificate.warn_if_refused(self.host.as_ref());
            self.resolver.replace(certificate);
        }
        Ok(())
    }

    pub async fn watch(&self) {
        let mut seen = None;
        loop {
            tokio::time::sleep(FILE_POLL).await;
            block_in_place(|| {
                let texts = read(&self.paths.lock());
                // A chain that is still being written may end after a whole certificate, and look sound.
                let settled = seen.as_ref() == Some(&texts) && texts != *self.judged.lock();
                if settled && let Err(error) = self.reload(None) {
                    tracing::warn!("the old certificate stays in use: {error}");
                }
                seen = Some(texts);
            });
        }
    }
}

fn read([cert, key]: &[PathBuf; 2]) -> Texts {
    read_text(cert).and_then(|chain| Ok([chain, read_text(key)?])).map_err(|error| error.to_string())
}

fn parse(paths: &[PathBuf; 2], texts: &Texts) -> Result<Certificate, Error> {
    let [chain, key] = texts.as_ref().map_err(|message| storage(message.clone()))?;
    Certificate::from_pem(chain, key).map_err(|cause| {
        storage(format!(
            "cannot use the certificate {} with the key {}: {cause}; \
             give a PEM chain, leaf first, and the leaf's unencrypted PEM key",
            paths[0].display(),
            paths[1].display()
        ))
    })
}
