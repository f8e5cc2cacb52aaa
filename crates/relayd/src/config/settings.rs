//! Every option as the builder was given it, and whether a reload applies it.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::api::Hook;
use crate::{Home, Io, KernelForwarding, Ktls, Limits, PinCpus, ProxyHeader, Tls};

/// Declares each option as `name: Type = rule`. There is no way to leave the rule out.
macro_rules! settings {
    ($($(#[doc = $doc:literal])* $(#[cfg($cfg:meta)])? $field:ident: $type:ty = $rule:expr,)+) => {
        #[derive(Clone, Default)]
        pub(crate) struct Settings {
            $($(#[doc = $doc])* $(#[cfg($cfg)])? pub $field: $type,)+
        }

        impl Settings {
            /// Puts back what only a restart can change, and names each such option that differed.
            pub fn keep_fixed(&mut self, running: &Self) -> Vec<&'static str> {
                let mut waiting = Vec::new();
                $($(#[cfg($cfg)])? waiting.extend($rule(&mut self.$field, &running.$field));)+
                waiting.dedup();
                waiting
            }
        }
    };
}

settings! {
    hostname: Option<String> = restart("hostname"),
    derp: Option<SocketAddr> = restart("derp"),
    tls: Tls = live_between_pems,
    stun: Option<SocketAddr> = restart("stun"),
    peer_relay: Option<SocketAddr> = restart("peer_relay"),
    advertise: Vec<String> = restart("advertise"),
    admin: Option<SocketAddr> = restart("admin"),
    admin_token: Option<String> = restart("admin_token"),
    state_dir: Option<PathBuf> = restart("state_dir"),
    mesh_key: Option<String> = restart("mesh_key"),
    /// A reload holds it back while the key waits for a restart.
    mesh_with: Vec<String> = live,
    key_file: Option<PathBuf> = restart("derper_key_file"),
    http: Option<SocketAddr> = restart("http"),
    shards: Option<usize> = restart("shards"),
    io: Io = restart("io"),
    ktls: Ktls = restart("ktls"),
    kernel_forwarding: KernelForwarding = restart("kernel_forwarding"),
    batch_delay: Option<Duration> = restart("batch_delay"),
    pin_cpus: PinCpus = restart("pin_cpus"),
    tcp_congestion: Option<String> = restart("tcp_congestion"),
    udp_buffer: Option<usize> = restart("udp_buffer"),
    memory_limit: Option<usize> = restart("memory_limit"),
    keep_file_limit: bool = restart("raise_file_limit"),
    proxy_header: Option<ProxyHeader> = restart("proxy_header"),
    home: Home = restart("home"),
    retired: bool = restart("retired"),
    bootstrap_dns: Vec<String> = restart("bootstrap_dns"),
    unpublished_bootstrap_dns: Vec<String> = restart("unpublished_bootstrap_dns"),
    varz: bool = restart("varz"),
    varz_allow: Vec<String> = restart("varz_allow"),
    varz_key_file: Option<PathBuf> = restart("varz_key_file"),
    tcp_keepalive: Duration = restart("tcp_keepalive"),
    tcp_user_timeout: Duration = restart("tcp_user_timeout"),
    tcp_write_timeout: Option<Duration> = restart("tcp_write_timeout"),
    forwards: Vec<ForwardSetting> = restart("wireguard"),
    hub: Option<SocketAddr> = restart("wireguard"),
    /// Each member's group and public key.
    hub_members: Vec<(String, String)> = restart("wireguard"),
    trusted_proxies: Vec<String> = restart("trusted_proxy"),
    #[cfg(feature = "tailnet")]
    tailnets: Vec<crate::Tailnet> = restart("tailnet"),
    limits: Limits = live,
    keys_files: Vec<Tenanted<PathBuf>> = live,
    verify_urls: Vec<Tenanted<String>> = live,
    tailscaled_sockets: Vec<Tenanted<PathBuf>> = live,
    hook: Option<Hook> = live,
    fail_open: bool = live,
    require_all_checks: bool = live,
    admit_anyone: bool = live,
    allocate_for_anyone: bool = live,
    inherited: Vec<Arc<TcpListener>> = only_at_start,
    /// Set while they are only being checked: files that are missing are made in memory only.
    dry_run: bool = only_at_start,
}

#[derive(Clone, PartialEq)]
pub(crate) struct ForwardSetting {
    pub listen: SocketAddr,
    pub target: String,
    pub any_udp: bool,
}

/// A source of admission, and the tenant of the keys that it admits.
#[derive(Clone)]
pub(crate) struct Tenanted<T> {
    pub tenant: Option<String>,
    pub value: T,
}

/// The reload must then apply it, from the parsed [`Config`](super::Config).
fn live<T>(_wanted: &mut T, _running: &T) -> Option<&'static str> {
    None
}

/// It describes one start and not the relay, so a difference means nothing.
fn only_at_start<T: Clone>(wanted: &mut T, running: &T) -> Option<&'static str> {
    wanted.clone_from(running);
    None
}

/// `name` is that of the builder's method.
fn restart<T: Clone + PartialEq>(name: &'static str) -> impl Fn(&mut T, &T) -> Option<&'static str> {
    move |wanted, running| (std::mem::replace(wanted, running.clone()) != *running).then_some(name)
}

fn live_between_pems(wanted: &mut Tls, running: &Tls) -> Option<&'static str> {
    if matches!((&*wanted, running), (Tls::Pem(_), Tls::Pem(_))) {
        None
    } else {
        restart("tls")(wanted, running)
    }
}
