use std::sync::Arc;

/// How a key got in, from the weakest way to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AdmittedBy {
    /// The relay admits anyone.
    Open,
    /// Its verify URL could not be reached.
    FailOpen,
    /// A tailnet lists it, so that tailnet's grants say what else it may do.
    Netmap,
    /// A keys file, a verifier or the hook allowed it.
    Vouched,
}

impl AdmittedBy {
    pub fn label(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::FailOpen => "fail_open",
            Self::Netmap => "netmap",
            Self::Vouched => "vouched",
        }
    }
}

/// What admission last decided for a key at one address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pass {
    pub admitted_by: AdmittedBy,
    /// Identifies the admission source that allowed it.
    pub source: u64,
    pub tenant: Option<Arc<str>>,
}
