//! Follows certificate files. It compares their text, which sees every kind of change on every file
//! system: a rewrite, a rename, or a swapped link anywhere in the path.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::block_in_place;

use super::certificate::Certificate;
use super::tls::Resolver;
use crate::api::{Host, storage};
use crate::base::state_dir::read_text;
use crate::{Error, NodeKey};

/// Between two looks at the certificate files. A change counts once two looks agree.
const FILE_POLL: Duration = Duration::from_secs(1);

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
        let parsed = parse(&wanted, &texts);
        let is_new = texts != *judged || self.resolver.renewal_error.lock().is_some();
        let outcome = parsed.and_then(|certificate| {
            let renewed = if is_new { self.resolver.renew(certificate, self.host.as_ref()) } else { Ok(()) };
            renewed.map_err(|fault| storage(format!("clients would refuse {}: {fault}", wanted[0].display())))
        });
        if outcome.is_ok() || wanted == *paths {
            *judged = texts;
            *paths = wanted;
            *self.resolver.renewal_error.lock() = outcome.as_ref().err().map(ToString::to_string);
        }
        outcome
    }

    pub async fn watch(&self) {
        let mut seen = None;
        loop {
            tokio::time::sleep(FILE_POLL).await;
            block_in_place(|| {
                let texts = read(&self.paths.lock());
                // A chain that is still being written may end after a whole certificate, and look sound.
                let is_settled = seen.as_ref() == Some(&texts);
                let is_new = texts != *self.judged.lock();
                // One that was refused is tried again, since time can make it the better one.
                let was_refused = self.resolver.renewal_error.lock().is_some();
                if is_settled
                    && (is_new || was_refused)
                    && let Err(error) = self.reload(None)
                    && is_new
                {
                    tracing::warn!("the old certificate stays in use: {error}");
                }
                seen = Some(texts);
            });
        }
    }
}

fn read([cert, key]: &[PathBuf; 2]) -> Texts {
    // certbot's cert.pem is the leaf alone, which no client can verify. The file beside it goes on with the issuers.
    let whole =
        cert.ends_with("cert.pem").then(|| read_text(&cert.with_file_name("fullchain.pem")).ok()).flatten();
    let complete = |chain: String| {
        whole.filter(|whole| !chain.trim().is_empty() && whole.starts_with(chain.trim_end())).unwrap_or(chain)
    };
    read_text(cert)
        .and_then(|chain| Ok([complete(chain), read_text(key)?]))
        .map_err(|error| error.to_string())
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
