use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use crate::NodeKey;

/// A client that asks to use DERP. It has proved that it holds its key.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Applicant {
    /// Its key.
    pub key: NodeKey,
    /// Where it connects from.
    pub address: SocketAddr,
    /// What its program calls itself, which proves nothing. It is known only at a login, and not in a later check.
    pub app_name: Option<String>,
}

/// The answer to an [`Applicant`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict(pub(crate) Result<Option<Arc<str>>, String>);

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
