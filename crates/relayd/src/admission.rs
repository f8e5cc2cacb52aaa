use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use crate::context::Context;
use crate::identity::StateDir;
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
pub struct Verdict(pub(crate) Decision);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Admit { tenant: Option<Arc<str>> },
    Refuse { why: String },
}

impl Verdict {
    /// Lets the client in.
    pub fn admit() -> Self {
        Self(Decision::Admit { tenant: None })
    }

    /// Lets the client in as a member of this tenant.
    pub fn admit_as(tenant: &str) -> Self {
        Self(Decision::Admit { tenant: Some(tenant.into()) })
    }

    /// Keeps the client out. It is told `why`, and a stock client shows that to its user.
    pub fn refuse(why: impl Into<String>) -> Self {
        Self(Decision::Refuse { why: why.into() })
    }
}

pub(crate) type Hook = Arc<dyn Fn(Applicant) -> Pin<Box<dyn Future<Output = Verdict> + Send>> + Send + Sync>;

const NOT_IN_TAILNET: &str = "this relay is private, and its tailnet does not list this node. The policy must let \
    the relay see the node: give the node a grant to the relay.";

fn is_open(context: &Context) -> bool {
    context.settings.admit_anyone || (context.settings.hook.is_none() && context.tailnets.is_empty())
}

pub(crate) fn describe(context: &Context) -> &'static str {
    match (context.settings.hook.is_some(), context.tailnets.is_empty()) {
        _ if is_open(context) => "anyone who can reach the listener may use DERP",
        (true, true) => "only clients that the admission hook accepts may use DERP",
        (true, false) => {
            "only the tailnet's nodes, and clients that the admission hook accepts, may use DERP"
        }
        (false, _) => "only nodes that the tailnet's policy lets the relay see may use DERP",
    }
}

/// A private relay must not become a public one because its auth key was taken out of its options.
pub(crate) fn check_not_left_open(context: &Context) -> Result<(), Error> {
    let Some(directory) = &context.settings.state_dir else { return Ok(()) };
    let was_private = StateDir::open(directory)?.names().any(|name| name.starts_with("tailnet."));
    if was_private && is_open(context) && !context.settings.admit_anyone && context.addresses.derp.is_some() {
        let message = format!(
            "{} holds the keys of a tailnet, but none is configured, so anyone could use DERP. To stay the same \
             node set control-url (Tailscale's is https://controlplane.tailscale.com); no auth key is needed. To \
             serve anyone set admit-anyone.",
            directory.display()
        );
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    Ok(())
}

/// Any one source may admit.
pub(crate) async fn decide(context: &Context, applicant: Applicant) -> Decision {
    let key = applicant.key;
    if let Some(tenant) = context.tailnets.tenant_of(&key) {
        return Decision::Admit { tenant: Some(tenant) };
    }
    let mut decision = Decision::Refuse { why: NOT_IN_TAILNET.into() };
    if let Some(hook) = context.settings.hook.clone() {
        // A task of its own turns a panic into a refusal.
        let asked = AbortOnDropHandle::new(tokio::spawn(async move { hook(applicant).await }));
        decision = asked.await.unwrap_or_else(|_| Verdict::refuse("the relay's admission check failed")).0;
    }
    match decision {
        Decision::Admit { .. } => decision,
        Decision::Refuse { .. } if is_open(context) => Decision::Admit { tenant: None },
        Decision::Refuse { .. } => context
            .tailnets
            .await_tenant_of(&key)
            .await
            .map_or(decision, |tenant| Decision::Admit { tenant: Some(tenant) }),
    }
}

/// Closes the connections of a key that would no longer be admitted.
#[cfg(feature = "tailnet")]
pub(crate) async fn recheck(context: Arc<Context>, account: Arc<relayd_sessions::Account>) {
    let Some(connection) = account.connections().pop() else { return };
    let applicant = Applicant { key: account.key, address: connection.address };
    if let Decision::Refuse { why } = decide(&context, applicant).await {
        tracing::info!(key = %account.key, ?why, "client revoked");
        crate::derp::close_key(&context, &account.key, relayd_derp::Close::Revoked);
    }
}
