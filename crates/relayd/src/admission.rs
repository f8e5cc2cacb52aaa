use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use crate::NodeKey;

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

/// Decides who may use DERP.
pub(crate) struct Admission {
    pub hook: Option<Hook>,
}

impl Admission {
    pub fn describe(&self) -> &'static str {
        match self.hook {
            Some(_) => "only clients that the admission hook accepts may use DERP",
            None => "anyone who can reach the listener may use DERP",
        }
    }

    pub async fn decide(&self, applicant: Applicant) -> Decision {
        let Some(hook) = self.hook.clone() else { return Verdict::admit().0 };
        // A task of its own turns a panic into a refusal.
        let asked = AbortOnDropHandle::new(tokio::spawn(async move { hook(applicant).await }));
        asked.await.unwrap_or_else(|_| Verdict::refuse("the relay's admission check failed")).0
    }
}
