//! One try at a certificate: the account, a challenge, and the order.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use instant_acme::{
    Account, AuthorizationStatus, ChallengeType, Error as AcmeError, ExternalAccountKey, Identifier, Key,
    NewAccount, NewOrder, Order, OrderStatus, RetryPolicy,
};
use parking_lot::Mutex;
use tokio::task::block_in_place;

use super::cache::{AccountKey, Cache};
use super::transport::Transport;
use crate::api::Host;
use crate::base::identity::generate;
use crate::base::identity::tls::{Proof, Resolver};

/// The wait for the authority to check a challenge, and then again for it to sign.
const ACME_DECISION: Duration = Duration::from_secs(120);
/// The first pause while the authority is down. Each further one is twice as long.
const ACME_OUTAGE_PAUSE: Duration = Duration::from_secs(2);
/// The longest pause while the authority is down.
const ACME_OUTAGE_PAUSE_MAX: Duration = Duration::from_secs(600);
/// The first pause after a refusal, which counts against the authority's rate limits.
const ACME_REFUSAL_PAUSE: Duration = Duration::from_secs(300);
/// The longest pause after a refusal.
const ACME_REFUSAL_PAUSE_MAX: Duration = Duration::from_secs(2 * 3600);
/// Tries at one step of an order while the authority rejects its nonces.
const ACME_NONCE_TRIES: usize = 10;

/// The only profile under which Let's Encrypt signs for an IP address.
const SHORT_LIVED: &str = "shortlived";
const POLLING: RetryPolicy = RetryPolicy::new().backoff(1.5).timeout(ACME_DECISION);

/// Repeats a step while the authority rejects its nonces. The library gives up after three, which would waste the order.
macro_rules! with_fresh_nonces {
    ($step:expr) => {{
        let mut tries = 1;
        loop {
            match $step {
                Err(error) if is(&error, "badNonce") && tries < ACME_NONCE_TRIES => tries += 1,
                outcome => break outcome,
            }
        }
    }};
}

/// What an order needs.
pub(super) struct Client {
    pub resolver: Arc<Resolver>,
    pub host: Host,
    pub directory: String,
    pub contact: Option<String>,
    pub binding: Option<ExternalAccountKey>,
    pub transport: Transport,
    pub cache: Cache,
    pub account_key: Mutex<Option<AccountKey>>,
}

impl Client {
    /// A new chain and its key, as PEM.
    pub(super) async fn order(&self, challenges: &[ChallengeType]) -> Result<(String, String), Setback> {
        let account = with_fresh_nonces!(self.account().await)?;
        let identifier = [match &self.host {
            Host::Ip(address) => Identifier::Ip(*address),
            Host::Name(name) => Identifier::Dns(name.clone()),
        }];
        let mut wanted = NewOrder::new(&identifier);
        if matches!(self.host, Host::Ip(_)) && account.profiles().any(|profile| profile.name == SHORT_LIVED) {
            wanted = wanted.profile(SHORT_LIVED);
        }
        let mut failures = Vec::new();
        for challenge in challenges {
            // A failed challenge spoils its order.
            let mut order = with_fresh_nonces!(account.new_order(&wanted).await)?;
            match self.prove(&mut order, challenge).await {
                Ok(()) => return self.finish(order).await,
                Err(Setback::Refusal(why)) if self.transport.retry_after.lock().is_none() => {
                    failures.push(why)
                }
                // The host was not at fault, so another challenge would fare no better.
                Err(setback) => return Err(setback),
            }
        }
        Err(Setback::Refusal(format!(
            "{}. Check that {} leads to this host, and that its port 443 reaches DERP or its port 80 reaches \
             the http listener",
            failures.join("; "),
            self.host
        )))
    }

    async fn account(&self) -> Result<Account, AcmeError> {
        let builder = || Account::builder_with_http(Box::new(self.transport.clone()));
        let stored = self.account_key.lock().as_ref().map(|key| key.clone_key());
        if let Some(stored) = stored {
            let key = (Key::from_pkcs8_der(stored.clone_key())?, stored.into());
            match builder().from_key(key, self.directory.clone()).await {
                // It was removed, or deactivated.
                Err(error) if is(&error, "accountDoesNotExist") || is(&error, "unauthorized") => {}
                found => return Ok(found?.0),
            }
        }
        let contact = self.contact.as_deref();
        let new = NewAccount {
            contact: contact.as_slice(),
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let (account, credentials) =
            builder().create(&new, self.directory.clone(), self.binding.as_ref()).await?;
        tracing::info!(account = account.id(), "made an ACME account");
        let key = credentials.private_key().clone_key();
        if let Err(error) = block_in_place(|| self.cache.store_account_key(&key)) {
            tracing::error!("the ACME account will be lost at the next start: {error}");
        }
        *self.account_key.lock() = Some(key);
        Ok(account)
    }

    async fn prove(&self, order: &mut Order, kind: &ChallengeType) -> Result<(), Setback> {
        let over_http = *kind == ChallengeType::Http01;
        let name = if over_http { "HTTP-01" } else { "TLS-ALPN-01" };
        let failed = |why: String| Setback::Refusal(format!("{name}: {why}"));
        // The order keeps what this fetches.
        with_fresh_nonces!(order.authorizations().next().await.transpose().map(drop))?;
        if let Some(authorization) = order.authorizations().next().await {
            let mut authorization = authorization?;
            if authorization.status == AuthorizationStatus::Pending {
                let offered = authorization.challenge(kind.clone());
                let mut challenge =
                    offered.ok_or_else(|| failed("the authority does not offer it".into()))?;
                let answer = challenge.key_authorization();
                self.resolver.offer(Some(if over_http {
                    Proof::Http { token: challenge.token.clone(), answer: answer.as_str().to_owned() }
                } else {
                    let made = generate::challenge(&self.host, answer.digest().as_ref());
                    Proof::Tls(made.map_err(|error| failed(error.to_string()))?)
                }));
                with_fresh_nonces!(challenge.set_ready().await)?;
            }
        }
        let why = match with_fresh_nonces!(order.poll_ready(&POLLING).await) {
            Ok(OrderStatus::Ready) => return Ok(()),
            Ok(_) => "the authority did not accept it".to_owned(),
            Err(error @ (AcmeError::Api(_) | AcmeError::Timeout(_))) => error.to_string(),
            Err(error) => return Err(error.into()),
        };
        Err(failed(challenge_error(order).await.unwrap_or(why)))
    }

    /// Every failure is a refusal from here on, because the authority may already have counted a certificate.
    async fn finish(&self, mut order: Order) -> Result<(String, String), Setback> {
        let (request, key) =
            generate::request(&self.host).map_err(|error| Setback::Refusal(error.to_string()))?;
        let signed = async {
            with_fresh_nonces!(order.finalize_csr(&request).await)?;
            with_fresh_nonces!(order.poll_certificate(&POLLING).await)
        };
        Ok((signed.await.map_err(|error| Setback::Refusal(error.to_string()))?, key))
    }
}

/// What the authority saw when it checked, which the order itself often leaves out.
async fn challenge_error(order: &mut Order) -> Option<String> {
    let mut authorizations = order.authorizations();
    let mut authorization = authorizations.next().await?.ok()?;
    let state = authorization.refresh().await.ok()?;
    state.challenges.iter().find_map(|challenge| challenge.error.as_ref()?.detail.clone())
}

fn is(error: &AcmeError, kind: &str) -> bool {
    let AcmeError::Api(problem) = error else { return false };
    problem.r#type.as_deref().and_then(|urn| urn.strip_prefix("urn:ietf:params:acme:error:")) == Some(kind)
}

impl From<AcmeError> for Setback {
    fn from(error: AcmeError) -> Self {
        match error {
            _ if is(&error, "externalAccountRequired") => {
                Self::Refusal(format!("{error}. Give the key ID and the HMAC key that the authority issued"))
            }
            AcmeError::Api(_) if !is(&error, "badNonce") => Self::Refusal(error.to_string()),
            AcmeError::Json(_) => {
                Self::Outage(format!("the reply is not ACME ({error}). Check the directory's URL"))
            }
            _ => Self::Outage(error.to_string()),
        }
    }
}

// When to ask the authority next.

/// Why a try gave no certificate.
#[derive(Debug)]
pub(super) enum Setback {
    /// The authority did not answer, so asking again costs nothing.
    Outage(String),
    /// It counts against the authority's rate limits.
    Refusal(String),
}

#[derive(Default)]
pub(super) struct Backoff {
    outages: u32,
    refusals: u32,
}

impl Backoff {
    pub fn after(&mut self, setback: &Setback) -> Duration {
        let (count, first, longest) = match setback {
            Setback::Outage(_) => (&mut self.outages, ACME_OUTAGE_PAUSE, ACME_OUTAGE_PAUSE_MAX),
            Setback::Refusal(_) => (&mut self.refusals, ACME_REFUSAL_PAUSE, ACME_REFUSAL_PAUSE_MAX),
        };
        let pause = first.saturating_mul(2u32.saturating_pow(*count)).min(longest);
        *count = count.saturating_add(1);
        pause
    }
}

/// The time until a third of a certificate's life is left. The arguments are Unix seconds.
pub(super) fn until_renewal(valid: &Range<i64>, now: i64) -> Duration {
    Duration::from_secs((valid.end - now).try_into().unwrap_or(0)).saturating_sub(third_of(valid))
}

/// Also the least time between two certificates, so that a wrong clock cannot order them in a loop.
pub(super) fn third_of(valid: &Range<i64>) -> Duration {
    Duration::from_secs(((valid.end - valid.start) / 3).max(1).unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_is_due_with_a_third_left() {
        let waits = [0, 59, 60, 1000].map(|now| until_renewal(&(0..90), now).as_secs());
        assert_eq!(waits, [60, 1, 0, 0]);
    }

    #[test]
    fn pauses_double_up_to_a_bound_and_outages_do_not_reset_refusals() {
        let (outage, refusal) = (Setback::Outage(String::new()), Setback::Refusal(String::new()));
        let mut backoff = Backoff::default();
        let pauses = [&outage, &refusal, &outage, &refusal].map(|setback| backoff.after(setback).as_secs());
        assert_eq!(pauses, [2, 300, 4, 600]);
        assert_eq!((0..100).map(|_| backoff.after(&outage)).max(), Some(ACME_OUTAGE_PAUSE_MAX));
        assert_eq!(backoff.after(&outage), ACME_OUTAGE_PAUSE_MAX);
    }
}
