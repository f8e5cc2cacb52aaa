//! Everything that settings can get wrong, worked out before any port opens.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::api::invalid;
use crate::base::identity::Identity;
use crate::base::listen::tcp_ports;
use crate::base::state_dir::StateDir;
use crate::config::{Config, Settings};
use crate::control::admission::Sources;
#[cfg(not(feature = "tailnet"))]
use crate::control::directory::NoTailnets as Tailnets;
#[cfg(feature = "tailnet")]
use crate::control::tailnet::Tailnets;
use crate::dataplane::UdpServices;
use crate::{Error, ErrorKind};

/// The options, and what the files that they name hold.
pub(crate) struct Plan {
    pub(super) config: Config,
    pub(super) sources: Sources,
    pub(super) identity: Identity,
    pub(super) tailnets: Arc<Tailnets>,
}

impl Plan {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let config = Config::parse(settings)?;
        check_ports(&config)?;
        let sources = Sources::load(&config.admission, &config.state, config.has_tailnets())?;
        // Last, because these two make the files that are missing.
        let identity = Identity::load(&config.identity, &config.state)?;
        #[cfg(feature = "tailnet")]
        let tailnets = Arc::new(Tailnets::load(&config.tailnets, &config.state)?);
        #[cfg(not(feature = "tailnet"))]
        let tailnets = Arc::new(Tailnets);
        check_not_left_open(&config, &sources)?;
        Ok(Self { config, sources, identity, tailnets })
    }
}

/// A private relay must not become a public one because its auth key was taken out of its options.
fn check_not_left_open(config: &Config, sources: &Sources) -> Result<(), Error> {
    let Some(state) = StateDir::of(&config.state)? else { return Ok(()) };
    let was_private = state.names().any(|name| name.starts_with("tailnet."));
    if was_private && sources.is_open_unasked() && config.derp.listen.is_some() {
        let message = format!(
            "{} holds the keys of a tailnet, but none is configured, so anyone could use DERP. To stay the same \
             node set control-url (Tailscale's is https://controlplane.tailscale.com); no auth key is needed. To \
             serve anyone set admit-anyone.",
            state.path().display()
        );
        return Err(invalid(message));
    }
    Ok(())
}

// Names a port that two services want, which a failed bind would blame on another program.

pub(crate) fn check_ports(config: &Config) -> Result<(), Error> {
    check_each("UDP", UdpServices::ports(config).into_iter())?;
    check_each("TCP", tcp_ports(config).into_iter())
}

fn check_each(
    protocol: &str,
    wanted: impl Iterator<Item = (&'static str, Option<SocketAddr>)>,
) -> Result<(), Error> {
    let all: Vec<_> = wanted.filter_map(|(service, address)| Some((service, address?))).collect();
    for (place, (service, address)) in all.iter().enumerate().filter(|(_, (_, address))| address.port() != 0)
    {
        if let Some((rival, _)) = all[..place].iter().find(|(_, other)| overlap(address, other)) {
            let port = address.port();
            let problem = format!(
                "{protocol} port {port} is used twice, by {rival} and by {service}: give one another port"
            );
            return Err(Error::new(ErrorKind::Invalid, problem));
        }
    }
    Ok(())
}

fn overlap(a: &SocketAddr, b: &SocketAddr) -> bool {
    let covers = |wide: &SocketAddr, other: &SocketAddr| {
        wide.ip().is_unspecified() && (wide.is_ipv6() || other.is_ipv4())
    };
    a.port() == b.port() && (a == b || covers(a, b) || covers(b, a))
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
