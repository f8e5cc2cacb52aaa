//! Who may use DERP: the sources that are asked, and how their answers add up.

mod admit;
mod decide;
mod guests;
mod http;
mod keys_file;
mod ledger;
mod recent;
mod recheck;
mod settings;
mod sources;
mod tailscaled;
mod verifier;
mod verify_url;

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use parking_lot::RwLock;
use relayd_common::{Reason, Tally, reasons};
use relayd_sessions::{Account, Grounds, Pass};
use tokio::sync::Notify;

pub(crate) use self::admit::admit;
use self::guests::Guests;
pub(crate) use self::guests::invite;
pub(crate) use self::recheck::keep_checking;
#[cfg(feature = "tailnet")]
pub(crate) use self::recheck::recheck;
pub(crate) use self::settings::Checks;
pub(crate) use self::sources::Sources;
use crate::builder::Settings;
use crate::context::Context;
use crate::identity::StateDir;
use crate::tailnet::Tailnets;
use crate::{Error, ErrorKind, NodeKey};

/// A client that asks to use DERP. It has proved that it holds its key.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Applicant {
    /// Its key.
    pub key: NodeKey,
    /// Where it connects from.
    pub address: SocketAddr,
}

/// The answer to an [`Applicant`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict(Result<Option<Arc<str>>, String>);

impl Verdict {
    /// Lets the client in.
    pub fn admit() -> Self {
        Self(Ok(None))
    }

    /// Lets the client in as a member of this tenant.
    pub fn admit_as(tenant: &str) -> Self {
        Self(Ok(Some(tenant.into())))
    }

    /// Keeps the client out. It is told `why`, and a stock client shows that to its user.
    pub fn refuse(why: impl Into<String>) -> Self {
        Self(Err(why.into()))
    }
}

pub(crate) type Hook = Arc<dyn Fn(Applicant) -> Pin<Box<dyn Future<Output = Verdict> + Send>> + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Decision {
    Admit(Pass),
    Refuse { why: String },
}

reasons! {
    /// A kind of source.
    enum Kind {
        Tailnet = "tailnet",
        KeysFile = "keys_file",
        VerifyUrl = "verify_url",
        Tailscaled = "tailscaled",
        Hook = "hook",
    }
}

reasons! {
    /// What came of asking one source about one key. In the last three the source gave no answer.
    enum Outcome {
        Allowed = "allowed",
        Denied = "denied",
        Remembered = "remembered",
        FailOpen = "fail_open",
        Unavailable = "unavailable",
    }
}

pub(crate) struct Admission {
    sources: RwLock<Arc<Sources>>,
    replaced: Notify,
    guests: Guests,
    /// One for each [`Kind`].
    outcomes: Vec<Tally<Outcome>>,
}

impl Admission {
    pub fn load(settings: &Settings) -> Result<Self, Error> {
        let outcomes = Kind::ALL.iter().map(|_| Tally::default()).collect();
        Ok(Self {
            sources: RwLock::new(Arc::new(Sources::load(settings)?)),
            replaced: Notify::new(),
            guests: Guests::default(),
            outcomes,
        })
    }

    fn sources(&self) -> Arc<Sources> {
        self.sources.read().clone()
    }

    pub fn verifiers_down(&self) -> Vec<String> {
        self.sources().down().map(ToString::to_string).collect()
    }

    /// The labels of each kind of source and outcome, and how often it came.
    pub fn counts(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> {
        Kind::ALL.iter().zip(&self.outcomes).flat_map(|(kind, tally)| {
            Outcome::ALL.iter().map(|&outcome| (kind.label(), outcome.label(), tally.get(outcome)))
        })
    }
}

/// An emptied or half-written config file must not open a private relay.
pub(crate) fn check_stays_private(
    context: &Context,
    sources: &Sources,
    settings: &Settings,
) -> Result<(), Error> {
    if sources.is_open(&context.tailnets)
        && !settings.admit_anyone
        && !context.admission.sources().is_open(&context.tailnets)
    {
        let problem =
            "no source of admission is left, so anyone could use DERP. If that is meant, set admit-anyone.";
        return Err(Error::new(ErrorKind::Invalid, problem));
    }
    Ok(())
}

/// Puts new sources in force, and has every admitted key checked against them.
pub(crate) fn replace(context: &Arc<Context>, mut sources: Sources) {
    let before = context.admission.sources();
    sources.inherit(&before);
    let opened = sources.is_open(&context.tailnets) && !before.is_open(&context.tailnets);
    *context.admission.sources.write() = Arc::new(sources);
    context.table.void_answers();
    context.admission.replaced.notify_one();
    if opened {
        tracing::warn!("the relay is no longer private: {}", describe(context));
    }
}

/// Whether a key got in unvouched, on a relay that also has members.
pub(crate) fn is_stranger(context: &Context, account: &Account) -> bool {
    account.pass().is_some_and(|pass| pass.grounds <= Grounds::FailOpen)
        && context.admission.sources().all(context).next().is_some()
}

pub(crate) fn describe(context: &Context) -> String {
    let sources = context.admission.sources();
    if sources.is_open(&context.tailnets) {
        return "anyone who can reach the listener may use DERP".into();
    }
    let names: Vec<_> = sources.all(context).map(|source| source.to_string()).collect();
    let names = names.join(if sources.require_all { " and " } else { " or " });
    let unless = if sources.fail_open { ", or anyone while a verify URL is unreachable," } else { "" };
    format!("only clients admitted by {names}{unless} may use DERP")
}

/// A private relay must not become a public one because its auth key was taken out of its options.
pub(crate) fn check_not_left_open(
    settings: &Settings,
    admission: &Admission,
    tailnets: &Tailnets,
) -> Result<(), Error> {
    let Some(state) = StateDir::of(settings)? else { return Ok(()) };
    let was_private = state.names().any(|name| name.starts_with("tailnet."));
    if was_private
        && admission.sources().is_open(tailnets)
        && !settings.admit_anyone
        && settings.derp.is_some()
    {
        let message = format!(
            "{} holds the keys of a tailnet, but none is configured, so anyone could use DERP. To stay the same \
             node set control-url (Tailscale's is https://controlplane.tailscale.com); no auth key is needed. To \
             serve anyone set admit-anyone.",
            state.path().display()
        );
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    Ok(())
}
