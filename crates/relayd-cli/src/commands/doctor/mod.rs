//! `relayd doctor`: takes a client's steps one by one, and then asks the relay about itself.

mod connect;
mod derp;
mod health;
mod nat;
mod report;
mod speed;
mod udp;

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use relayd_dial::{ServerUrl, Trust};
use relayd_wire::key::SecretKey;
use relayd_wire::status::Status;
use tokio::net::lookup_host;
use tokio::time::timeout;

use self::connect::{DOCTOR_WAIT, Target};
use self::derp::Local;
pub use self::health::advice;
use self::report::Report;
use crate::options::Options;
use crate::process::Failure;
use crate::values::address::from_this_host;
use crate::values::key_file;

#[derive(Debug, Args)]
#[command(next_help_heading = "Doctor options")]
pub struct Doctor {
    #[arg(help = "Any DERP server, as https://HOST[:PORT] [default: the relay at --admin]")]
    url: Option<String>,

    /// Trust only this certificate: the sha256-raw:... of the DERP map entry
    #[arg(long, conflicts_with = "ca_file")]
    pin: Option<String>,

    /// Also trust the PEM certificates in this file
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,

    /// A key from `relayd keygen` that the relay admits and that nothing else is using; may be given twice
    #[arg(long, value_name = "FILE")]
    client_key: Vec<PathBuf>,

    /// The server's STUN port [default: the local relay's, or a try at 3478]
    #[arg(long, value_name = "PORT")]
    stun_port: Option<u16>,

    /// The server's peer-relay port, for when no key gets an endpoint [default: a try at 7777]
    #[arg(long, value_name = "PORT")]
    peer_relay_port: Option<u16>,
    /// Also measure throughput, delay and loss, for 3 s on each path
    #[arg(long)]
    speed: bool,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub async fn run(&self, options: &Options) -> Result<(), Failure> {
        let usage = |error: relayd_dial::Error| Failure::Usage(error.to_string());
        let url = self.url.as_deref().map(str::parse::<ServerUrl>).transpose().map_err(usage)?;
        let trust = Trust::from_options(self.pin.as_deref(), self.ca_file.as_deref()).map_err(usage)?;
        let keys = self.client_key.iter().map(|file| key_file::read(file));
        let keys: Vec<SecretKey> = keys.collect::<Result<_, _>>().map_err(Failure::Usage)?;

        let mut report = Report::new(self.json);
        report.is_inside = url.is_none();
        if let Some(url) = url {
            self.examine(
                &mut report,
                Some(Target { url, trust, is_local: false, listener: None }),
                keys,
                None,
            )
            .await;
            report.skip(
                "relay and host",
                "mesh, tailnet and host checks need `relayd doctor` on the relay's host",
            );
            return report.finish();
        }
        match Local::find(options).await {
            Err(problem) => {
                report.fail("admin", format!("{problem} To test a relay from outside, give its URL."));
            }
            Ok(local) => {
                report.pass("admin", format!("relayd {} at {}", local.status.version, local.admin.address));
                self.examine(&mut report, own_target(&local.status, trust), keys, Some(&local)).await;
                // The steps above may have been the first to find a verifier down.
                let status = local.admin.get("/v1/status").await.unwrap_or(local.status);
                health::check(&mut report, &status);
            }
        }
        report.finish()
    }

    async fn examine(
        &self,
        report: &mut Report,
        target: Option<Target>,
        keys: Vec<SecretKey>,
        local: Option<&Local>,
    ) {
        let route = match &target {
            Some(target) => connect::find_route(report, target).await,
            None => {
                report.skip("DERP", "it is off");
                None
            }
        };
        // UDP takes no proxy, and may still get out.
        let server = match (route.as_ref().map(|route| route.address), &target) {
            (Some(None), Some(Target { url, .. })) => {
                let found = timeout(DOCTOR_WAIT, lookup_host((url.host.as_str(), url.port))).await;
                found.ok().and_then(|found| found.ok()?.next())
            }
            (address, _) => address.flatten(),
        };
        let server = server.map(|address| address.ip());
        let route = match (route, local) {
            (Some(route), Some(local)) if !derp::leads_here(report, &route, &local.status).await => {
                target.and_then(|target| target.route_to_listener())
            }
            (route, _) => route,
        };
        let mut client = match &route {
            Some(route) => derp::check(report, route, keys, local).await,
            None => None,
        };
        let stun = udp::check_stun(report, server, self.stun_port, local);
        let peer_relay = udp::check_peer_relay(report, client.as_mut(), local).await;
        match (local, server) {
            (Some(_), _) => report.skip(
                "firewall",
                "nothing above crossed it. The relay's evidence follows; `relayd doctor URL` on another host tests it",
            ),
            (None, Some(server)) => {
                let given = self.peer_relay_port.map(|port| SocketAddr::new(server, port));
                nat::check(report, server, stun, peer_relay.address.or(given), route.is_some());
            }
            (None, None) => {}
        }
        if self.speed {
            speed::over_derp(report, client.as_mut()).await;
            speed::over_udp(report, peer_relay.pair).await;
        }
    }
}

/// The local relay as its DERP map entry gives it.
fn own_target(status: &Status, trust: Trust) -> Option<Target> {
    let own_pin = status.pin.as_deref().and_then(|pin| pin.parse().ok());
    let trust = match (trust, own_pin) {
        (Trust::Roots { .. }, Some(pin)) => Trust::Pin(pin),
        (given, _) => given,
    };
    let listener = (from_this_host(status.listeners.derp?), status.certificate_days_left.is_some());
    Some(Target {
        url: status.derp_url.as_ref()?.parse().ok()?,
        trust,
        is_local: true,
        listener: (!status.proxy_protocol).then_some(listener),
    })
}
