use std::collections::BTreeMap;

/// Rates and quotas. Nothing is limited until it is set here, and `u64::MAX` means no limit.
///
/// Bytes are charged to the key that sends them, or else to the one that asked for the peer-relay endpoint which
/// carries them. A DERP sender over its rate is slowed, and datagrams over it are dropped.
///
/// ```
/// use relayd::{Limits, Relay, TenantLimits};
///
/// let limits = Limits::new()
///     .relay_rate(100_000_000)
///     .monthly_quota(1 << 40)
///     .tenant("guests", TenantLimits::new().rate(1_000_000));
/// let builder = Relay::builder().limits(limits);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Limits {
    pub(crate) relay_rate: Option<u64>,
    pub(crate) monthly_quota: Option<u64>,
    pub(crate) connection_rate: Option<(f64, u64)>,
    pub(crate) each_tenant: TenantLimits,
    pub(crate) tenants: BTreeMap<String, TenantLimits>,
    pub(crate) machines: Vec<(String, TenantLimits)>,
    pub(crate) blocked: Vec<String>,
}

impl Limits {
    /// No limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// What each key may send, and how much at once after a pause. A burst is at least 16 KiB.
    pub fn key_rate(mut self, bytes_per_second: u64, burst_bytes: u64) -> Self {
        self.each_tenant = self.each_tenant.key_rate(bytes_per_second, burst_bytes);
        self
    }

    /// What the keys of each tenant may send together, shared fairly between them.
    pub fn tenant_rate(mut self, bytes_per_second: u64) -> Self {
        self.each_tenant = self.each_tenant.rate(bytes_per_second);
        self
    }

    /// What all keys may send together, shared fairly between them.
    pub fn relay_rate(mut self, bytes_per_second: u64) -> Self {
        self.relay_rate = Some(bytes_per_second);
        self
    }

    /// How many connections the DERP listener accepts, and how many at once after a pause. It closes the rest.
    pub fn connection_rate(mut self, per_second: f64, burst: u64) -> Self {
        self.connection_rate = Some((per_second, burst));
        self
    }

    /// What the relay carries in a calendar month of UTC. After that only a trickle of disco passes.
    ///
    /// The count survives a restart if there is a [state directory](Builder::state_dir).
    pub fn monthly_quota(mut self, bytes: u64) -> Self {
        self.monthly_quota = Some(bytes);
        self
    }

    /// The same for each tenant.
    pub fn tenant_monthly_quota(mut self, bytes: u64) -> Self {
        self.each_tenant = self.each_tenant.monthly_quota(bytes);
        self
    }

    /// One tenant's values, in place of those for every tenant and key.
    pub fn tenant(mut self, name: impl Into<String>, limits: TenantLimits) -> Self {
        self.tenants.insert(name.into(), limits);
        self
    }

    /// A rate and a quota that the machines which `who` names share, besides their tenant's. A key rate
    /// here replaces their tenant's.
    ///
    /// `who` is a machine's name, `user:LOGIN`, `tag:TAG`, a node key, a WireGuard key or a DERP client's address, each with an optional
    /// `TENANT/` in front.
    pub fn machines(mut self, who: impl Into<String>, limits: TenantLimits) -> Self {
        self.machines.push((who.into(), limits));
        self
    }

    /// Keeps out the machines that `who` names, whatever admission says. A reload ends their traffic at once.
    pub fn block(mut self, who: impl Into<String>) -> Self {
        self.blocked.push(who.into());
        self
    }
}

/// One tenant's limits. What is not set here is as [`Limits`] says, and `u64::MAX` lifts that.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct TenantLimits {
    pub(crate) key_rate: Option<(u64, u64)>,
    pub(crate) rate: Option<u64>,
    pub(crate) monthly_quota: Option<u64>,
}

impl TenantLimits {
    /// The same limits as every tenant has.
    pub fn new() -> Self {
        Self::default()
    }

    /// In place of [`Limits::key_rate`].
    pub fn key_rate(mut self, bytes_per_second: u64, burst_bytes: u64) -> Self {
        self.key_rate = Some((bytes_per_second, burst_bytes));
        self
    }

    /// In place of [`Limits::tenant_rate`].
    pub fn rate(mut self, bytes_per_second: u64) -> Self {
        self.rate = Some(bytes_per_second);
        self
    }

    /// In place of [`Limits::tenant_monthly_quota`].
    pub fn monthly_quota(mut self, bytes: u64) -> Self {
        self.monthly_quota = Some(bytes);
        self
    }
}
