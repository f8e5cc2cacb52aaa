//! Certificates from an ACME authority. The relay never waits for one: it serves what it has meanwhile.

mod cache;
mod order;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use instant_acme::{ChallengeType, ExternalAccountKey};
use parking_lot::Mutex;
use relayd_dial::Trust;
use tokio::sync::Notify;
use tokio::task::block_in_place;
use tokio::time::timeout;

use self::cache::Cache;
use self::order::{Backoff, Client, Setback};
use self::transport::Transport;
use super::certificate::{Certificate, unix_now};
use super::self_signed;
use super::tls::Resolver;
use crate::api::{ExternalAccount, Host, invalid};
use crate::base::state_dir::StateDir;
use crate::{Acme, Addresses, Error, NodeKey};

/// One try at a certificate, with every challenge.
const ACME_ATTEMPT: Duration = Duration::from_secs(600);
/// Between two looks at the date, which may jump.
const RENEWAL_CHECK: Duration = Duration::from_secs(3600);

pub(super) struct Issuer {
    client: Client,
    /// Cuts a pause short. Nothing is ordered unless a certificate is due.
    pub wake: Notify,
}

impl Issuer {
    /// Checks the settings and reads the cache, with no word to the authority.
    pub fn load(
        acme: &Acme,
        state: Option<StateDir>,
        host: Option<Host>,
        server: NodeKey,
    ) -> Result<Self, Error> {
        let host = host.ok_or_else(|| invalid("ACME needs a hostname to certify; set one"))?;
        if acme.directory.parse().ok().and_then(|url| transport::server_of(&url)).is_none() {
            return Err(invalid("the ACME directory is not a URL such as https://ca.example.com/directory"));
        }
        let binding = acme.external_account.as_ref().map(binding).transpose()?;
        let cache = Cache::open(acme, state, &host)?;
        let trust = Trust::Roots { ca_file: acme.directory_ca.clone() }.client_config();
        let trust = trust.map_err(|cause| invalid(format!("cannot trust the ACME directory: {cause}")))?;
        let certificate = match cache.certificate(&host)? {
            Some(certificate) => certificate,
            None => {
                tracing::info!("clients will refuse DERP until the first certificate for {host} arrives");
                Certificate { pin: None, valid: None, ..self_signed::load_or_make(None, Some(&host))? }
            }
        };
        let client = Client {
            resolver: Resolver::new(certificate, server)?,
            directory: acme.directory.clone(),
            contact: acme.email.as_ref().map(|address| format!("mailto:{address}")),
            binding,
            transport: Transport { tls: Arc::new(trust), retry_after: Arc::default() },
            account_key: Mutex::new(cache.account_key()?),
            cache,
            host,
        };
        Ok(Self { client, wake: Notify::new() })
    }

    pub fn resolver(&self) -> &Arc<Resolver> {
        &self.client.resolver
    }

    pub async fn keep_fresh(&self, addresses: Addresses) {
        let challenges = challenges(addresses);
        let mut backoff = Backoff::default();
        loop {
            let wait = self.client.resolver.valid().map(|valid| order::until_renewal(&valid, unix_now()));
            let pause = match wait.filter(|wait| !wait.is_zero()) {
                Some(wait) => wait.min(RENEWAL_CHECK),
                None => self.renew(&challenges, &mut backoff).await,
            };
            let _ = timeout(pause, self.wake.notified()).await;
        }
    }

    /// Returns the pause before the next look.
    async fn renew(&self, challenges: &[ChallengeType], backoff: &mut Backoff) -> Duration {
        let ordered = timeout(ACME_ATTEMPT, self.client.order(challenges)).await;
        self.client.resolver.offer(None);
        let ordered = ordered.unwrap_or_else(|_| Err(Setback::Refusal("the authority took too long".into())));
        match ordered.and_then(|(chain, key)| self.install(&chain, &key).map_err(Setback::Refusal)) {
            Ok(()) => {
                *backoff = Backoff::default();
                self.client.resolver.valid().map_or(RENEWAL_CHECK, |valid| order::third_of(&valid))
            }
            Err(setback) => {
                // Relays that failed together should not return together.
                let retry_after = self.client.transport.retry_after.lock().take();
                let pause = retry_after
                    .unwrap_or_else(|| backoff.after(&setback).mul_f64(rand::random_range(1.0..1.25)));
                let (Setback::Outage(why) | Setback::Refusal(why)) = setback;
                let why = why.replace(char::is_control, " ");
                *self.client.resolver.renewal_error.lock() = Some(why.clone());
                tracing::warn!(
                    retry_in_seconds = pause.as_secs(),
                    "cannot get a certificate for {}: {why}",
                    self.client.host
                );
                // A reload cuts the relay's own pause short, but not the authority's.
                tokio::time::sleep(retry_after.unwrap_or_default()).await;
                pause - retry_after.unwrap_or_default()
            }
        }
    }

    fn install(&self, chain: &str, key: &str) -> Result<(), String> {
        let certificate = Certificate::from_pem(chain, key)?;
        if !certificate.names(&self.client.host) {
            return Err("the authority's certificate does not name it".to_owned());
        }
        if certificate.valid.as_ref().is_some_and(|valid| valid.end < unix_now()) {
            return Err("the authority's certificate has expired; check this host's clock".to_owned());
        }
        if let Err(error) = block_in_place(|| self.client.cache.store_certificate(chain, key)) {
            tracing::error!("the certificate will be lost at the next start: {error}");
        }
        certificate.warn_if_refused(Some(&self.client.host));
        self.client.resolver.replace(certificate);
        Ok(())
    }
}

/// The likelier first. Away from port 443 TLS-ALPN-01 still works through a port forward.
fn challenges(addresses: Addresses) -> Vec<ChallengeType> {
    let on_443 = addresses.derp.is_some_and(|address| address.port() == 443);
    match addresses.http {
        Some(_) if on_443 => vec![ChallengeType::TlsAlpn01, ChallengeType::Http01],
        Some(_) => vec![ChallengeType::Http01, ChallengeType::TlsAlpn01],
        None => vec![ChallengeType::TlsAlpn01],
    }
}

fn binding(account: &ExternalAccount) -> Result<ExternalAccountKey, Error> {
    let text = account.hmac_key.trim().trim_end_matches('=').replace('+', "-").replace('/', "_");
    match (account.key_id.trim(), BASE64_URL_SAFE_NO_PAD.decode(text)) {
        ("", _) => {
            Err(invalid("the external account's key ID is empty; give the one that the authority issued"))
        }
        (key_id, Ok(key)) if !key.is_empty() => Ok(ExternalAccountKey::new(key_id.to_owned(), &key)),
        _ => {
            Err(invalid("the external account's HMAC key is not base64; give it as the authority issued it"))
        }
    }
}
