use std::fmt;
use std::path::PathBuf;

/// How the relay gets and renews a certificate for its hostname from an ACME authority.
///
/// Using it accepts the authority's terms of service. The authority must reach the DERP listener on port
/// 443, or [`Builder::http`](crate::Builder::http) on port 80.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Acme {
    pub(crate) directory: String,
    pub(crate) directory_ca: Option<PathBuf>,
    pub(crate) email: Option<String>,
    pub(crate) external_account: Option<ExternalAccount>,
    pub(crate) autocert_dir: Option<PathBuf>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct ExternalAccount {
    pub key_id: String,
    pub hmac_key: String,
}

impl Acme {
    /// Let's Encrypt, with the account and the certificate kept in the state directory.
    pub fn new() -> Self {
        Self {
            directory: "https://acme-v02.api.letsencrypt.org/directory".to_owned(),
            directory_ca: None,
            email: None,
            external_account: None,
            autocert_dir: None,
        }
    }

    /// The `https://` URL of another authority's directory.
    pub fn directory(mut self, url: impl Into<String>) -> Self {
        self.directory = url.into().trim().to_owned();
        self
    }

    /// A PEM file of roots that the directory's server is trusted by, besides the system's.
    pub fn directory_ca(mut self, file: impl Into<PathBuf>) -> Self {
        self.directory_ca = Some(file.into());
        self
    }

    /// The contact address of a new account.
    pub fn email(mut self, address: impl Into<String>) -> Self {
        self.email = Some(address.into().trim().to_owned()).filter(|address| !address.is_empty());
        self
    }

    /// Binds a new account to one that the authority already knows. The HMAC key is in base64 or base64url,
    /// as the authority gave it.
    pub fn external_account(mut self, key_id: impl Into<String>, hmac_key: impl Into<String>) -> Self {
        self.external_account = Some(ExternalAccount { key_id: key_id.into(), hmac_key: hmac_key.into() });
        self
    }

    /// Keeps the account and the certificate here, in the files that derper keeps in its `-certdir`.
    pub fn autocert_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.autocert_dir = Some(directory.into());
        self
    }
}

impl Default for Acme {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ExternalAccount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExternalAccount").field("key_id", &self.key_id).finish_non_exhaustive()
    }
}
