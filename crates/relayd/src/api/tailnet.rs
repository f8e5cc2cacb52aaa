use std::path::PathBuf;

/// A tailnet for the relay to join. Its nodes may then use DERP, and the peer relay as its grants allow.
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct Tailnet {
    pub(crate) name: String,
    pub(crate) control_url: Option<String>,
    pub(crate) auth_key: Option<String>,
    pub(crate) ca_file: Option<PathBuf>,
    pub(crate) node_name: Option<String>,
    pub(crate) tags: Vec<String>,
}

impl Tailnet {
    /// `name` is the tenant of its nodes and names its files in the state directory, so keep it. It may
    /// have letters, digits, `-` and `_`.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            control_url: None,
            auth_key: None,
            ca_file: None,
            node_name: None,
            tags: Vec::new(),
        }
    }

    /// The control server. The default is Tailscale's.
    pub fn control_url(mut self, url: impl Into<String>) -> Self {
        self.control_url = Some(url.into());
        self
    }

    /// The key with which the relay joins the first time. Without one it logs a login link.
    ///
    /// It may be signed for tailnet lock, or be an OAuth client secret, which needs [`Self::advertise_tag`].
    pub fn auth_key(mut self, key: impl Into<String>) -> Self {
        self.auth_key = Some(key.into());
        self
    }

    /// A PEM file of further roots for the control server and the tailnet's DERP servers.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.ca_file = Some(path.into());
        self
    }

    /// The relay's name in the tailnet. The default is `relayd`.
    pub fn node_name(mut self, name: impl Into<String>) -> Self {
        self.node_name = Some(name.into());
        self
    }

    /// A tag that the relay asks for, such as `tag:relay`. Call it again for each further one.
    pub fn advertise_tag(mut self, tag: impl Into<String>) -> Self {
        self.tags.push(tag.into());
        self
    }
}

impl std::fmt::Debug for Tailnet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tailnet").field("name", &self.name).finish_non_exhaustive()
    }
}
