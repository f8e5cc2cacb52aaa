//! Everything that settings can get wrong, worked out before any port opens.

use std::num::NonZero;
use std::thread;

use relayd_common::Resources;
use relayd_common::limits::memory::LEAST_MEMORY_BYTES;
use relayd_runtime::host;

use super::{placement, ports};
use crate::admission::{self, Admission};
use crate::builder::Settings;
use crate::error::invalid;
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
    pub(super) resources: Resources,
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
        let resources = resources(settings)?;
        let pins = placement::plan(settings, cpus.min(resources.most_shards()))?;
        admin::check(settings)?;
        ports::check(settings)?;
        udp::check(settings)?;
        wireguard::check(settings)?;
        ktls::check(settings)?;
        settings.timeouts.check()?;
        let plan = Self {
            cpus,
            pins,
            resources,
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

/// Descriptors are counted later, once the relay has opened its own.
fn resources(settings: &Settings) -> Result<Resources, Error> {
    if let Some(bytes) = settings.memory_limit.filter(|&bytes| bytes < LEAST_MEMORY_BYTES) {
        let least = LEAST_MEMORY_BYTES >> 20;
        return Err(invalid(format!("memory-limit is {bytes} bytes: give at least {least}MiB")));
    }
    let known = |bytes: Option<u64>| bytes.and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX);
    let memory = known(host::memory_limit()).min(settings.memory_limit.unwrap_or(usize::MAX));
    Ok(Resources { memory, machine_memory: known(host::machine_memory()), descriptors: usize::MAX })
}

#[cfg(test)]
mod fuzz {
    use crate::{Builder, ErrorKind, ProxyHeader, Relay};

    /// The first character picks the setting.
    #[test]
    fn settings_in_text() {
        let setters: [fn(Builder, &str) -> Builder; _] = [
            |builder, text| builder.hostname(text),
            |builder, text| builder.advertise(text),
            |builder, text| builder.mesh_key("ab".repeat(32)).mesh_with(text),
            |builder, text| builder.mesh_key(text),
            |builder, text| builder.trusted_proxy(text).proxy_header(ProxyHeader::XRealIp),
            |builder, text| builder.wireguard_forward(([127, 0, 0, 1], 0).into(), text),
            |builder, text| builder.verify_url(format!("http://{text}")),
            |builder, text| builder.unpublished_bootstrap_dns(text),
        ];
        let pin = format!("2a.test:1/b.test#sha256-raw:{}", "ab".repeat(32));
        let seeds = [
            "0A.test.",
            "1[::1]:7",
            &pin,
            "3ab",
            "4::ffff:10.0.0.0/104",
            "5a.test:1",
            "6me:%41@a.test/v?x",
            "7a.test/b",
        ];
        relayd_fuzz::text(&seeds, |input| {
            let Some((choice, text)) = input.split_at_checked(1) else { return };
            let builder = Relay::builder().peer_relay(([127, 0, 0, 1], 0).into());
            if let Err(error) =
                setters[usize::from(choice.as_bytes()[0]) % setters.len()](builder, text).check()
            {
                assert_eq!(error.kind(), ErrorKind::Invalid);
                assert!(!error.to_string().contains(char::is_control), "{:?}", error.to_string());
            }
        });
    }
}
