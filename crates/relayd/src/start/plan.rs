//! Everything that settings can get wrong, worked out before any port opens.

use std::num::NonZero;
use std::thread;

use relayd_common::limits::memory::Budget;
use relayd_runtime::host;

use super::{placement, ports};
use crate::admission::{self, Admission};
use crate::builder::Settings;
use crate::front_door::Proxies;
use crate::identity::Identity;
use crate::mesh::Mesh;
use crate::metering::Policy;
use crate::site::Site;
use crate::tailnet::Tailnets;
use crate::{Error, admin, ktls, udp, wireguard};

pub(crate) struct Plan {
    pub(super) cpus: usize,
    /// For each shard, the CPU that it is pinned to.
    pub(super) pins: Vec<Option<usize>>,
    pub(super) memory: Option<u64>,
    pub(super) budget: Budget,
    pub(super) proxies: Proxies,
    pub(super) site: Site,
    pub(super) mesh: Mesh,
    pub(super) policy: Policy,
    pub(super) admission: Admission,
    pub(super) identity: Identity,
    pub(super) tailnets: Tailnets,
}

impl Plan {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let cpus = thread::available_parallelism().map_or(1, NonZero::get);
        let (pins, memory) = (placement::plan(settings, cpus)?, host::memory_limit());
        admin::check(settings)?;
        ports::check(settings)?;
        udp::check(settings)?;
        wireguard::check(settings)?;
        ktls::check(settings)?;
        settings.timeouts.check()?;
        let plan = Self {
            cpus,
            budget: Budget::new(memory, pins.len()),
            pins,
            memory,
            proxies: Proxies::parse(settings)?,
            site: Site::new(&settings.site)?,
            mesh: Mesh::new(settings)?,
            policy: Policy::parse(settings)?,
            admission: Admission::load(settings)?,
            // Last, because these two make the files that are missing.
            identity: Identity::load(settings)?,
            tailnets: Tailnets::load(settings)?,
        };
        admission::check_not_left_open(settings, &plan.admission, &plan.tailnets).map(|()| plan)
    }
}
