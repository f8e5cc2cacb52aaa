//! Where the account key and the certificate are kept.

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as P256, EcdsaKeyPair};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};

use crate::Acme;
use crate::api::Host;
use crate::api::storage;
use crate::base::identity::certificate::Certificate;
use crate::base::state_dir::StateDir;
use crate::{Error, ErrorKind};

const AUTOCERT_ACCOUNT: &str = "acme_account+key";
const OLDER_AUTOCERT_ACCOUNT: &str = "acme_account.key";

pub(super) type AccountKey = PrivatePkcs8KeyDer<'static>;

pub(super) struct Cache {
    directory: StateDir,
    account: String,
    chain: String,
    /// None if the key leads the chain, in one file.
    key: Option<String>,
}

impl Cache {
    pub fn open(acme: &Acme, state: Option<StateDir>, host: &Host) -> Result<Self, Error> {
        let name = host.to_string().replace(':', ".");
        let Some(path) = &acme.autocert_dir else {
            let message =
                "ACME needs a state directory, or each start would order a new certificate; set one";
            let directory = state.ok_or_else(|| Error::new(ErrorKind::Invalid, message))?;
            // Each authority has its own files, so that leaving a staging one leaves its certificate too.
            let authority = hex::encode(&digest(&SHA256, acme.directory.as_bytes()).as_ref()[..4]);
            let (account, chain) = (format!("acme-{authority}.key"), format!("acme-{authority}.{name}.pem"));
            return Ok(Self { directory, account, chain, key: None });
        };
        let directory = StateDir::foreign(path);
        let has = |name| path.join(name).exists();
        let (account, chain, key) = match host {
            Host::Ip(_) => ("acme-account.key", format!("{name}.crt"), Some(format!("{name}.key"))),
            _ if has(OLDER_AUTOCERT_ACCOUNT) && !has(AUTOCERT_ACCOUNT) => {
                (OLDER_AUTOCERT_ACCOUNT, name, None)
            }
            _ => (AUTOCERT_ACCOUNT, name, None),
        };
        Ok(Self { directory, account: account.to_owned(), chain, key })
    }

    /// One that is damaged, self-signed or for another host counts as none, since a new one mends that.
    pub fn certificate(&self, host: &Host) -> Result<Option<Certificate>, Error> {
        let Some(chain) = self.directory.read(&self.chain)? else { return Ok(None) };
        let key = self.key.as_ref().map(|name| self.directory.read(name)).transpose()?.flatten();
        let problem = match Certificate::from_pem(&chain, key.as_ref().unwrap_or(&chain)) {
            Ok(certificate) if certificate.pin.is_some() => "it is self-signed".to_owned(),
            Ok(certificate) if !certificate.names(host) => format!("it does not name {host}"),
            Ok(certificate) => return Ok(Some(certificate)),
            Err(cause) => cause,
        };
        tracing::warn!("{} will be replaced: {problem}", self.directory.path().join(&self.chain).display());
        Ok(None)
    }

    pub fn store_certificate(&self, chain: &str, key: &str) -> Result<(), Error> {
        // autocert refuses anything after the last certificate, even an empty line.
        let chain = format!("{}\n", chain.trim());
        match &self.key {
            Some(name) => {
                self.directory.replace(name, key).and_then(|()| self.directory.replace(&self.chain, &chain))
            }
            None => self.directory.replace(&self.chain, &format!("{key}{chain}")),
        }
    }

    pub fn account_key(&self) -> Result<Option<AccountKey>, Error> {
        let Some(text) = self.directory.read(&self.account)? else { return Ok(None) };
        let damaged = || self.directory.damaged(&self.account, "it holds no P-256 key", "a new ACME account");
        decode_key(&text).map(Some).ok_or_else(damaged)
    }

    /// An earlier key is kept beside the new one, since another authority may know it.
    pub fn store_account_key(&self, key: &AccountKey) -> Result<(), Error> {
        let text = encode_key(key).ok_or_else(|| storage("cannot encode the ACME account key".to_owned()))?;
        if let Some(earlier) = self.directory.read(&self.account)? {
            self.directory.replace(&format!("{}.previous", self.account), &earlier)?;
        }
        self.directory.replace(&self.account, &text)
    }
}

fn decode_key(pem: &str) -> Option<AccountKey> {
    let der = PrivateKeyDer::from_pem_slice(pem.as_bytes()).ok()?;
    let pair = EcdsaKeyPair::from_private_key_der(&P256, der.secret_der()).ok()?;
    Some(pair.to_pkcs8v1().ok()?.as_ref().to_vec().into())
}

/// In SEC 1 form, the only one that derper reads for its IP certificates.
fn encode_key(key: &AccountKey) -> Option<String> {
    let der = EcdsaKeyPair::from_pkcs8(&P256, key.secret_pkcs8_der()).ok()?.private_key().as_der().ok()?;
    let lines: String = der.as_ref().chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    Some(format!("-----BEGIN EC PRIVATE KEY-----\n{lines}-----END EC PRIVATE KEY-----\n"))
}
