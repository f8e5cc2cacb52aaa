//! Every option as the builder was given it, and whether a reload applies it.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::api::Hook;
use crate::{
    Bridging, Home, Io, KernelForwarding, Ktls, Limits, PinCpus, ProxyHeader, Reloaded, Tls, UdpOffload,
};

/// Declares each option as `name: Type = rule`. There is no way to leave the rule out.
macro_rules! settings {
    ($($(#[doc = $doc:literal])* $(#[cfg($cfg:meta)])? $field:ident: $type:ty = $rule:expr,)+) => {
        #[derive(Clone, Default)]
        pub(crate) struct Settings {
            $($(#[doc = $doc])* $(#[cfg($cfg)])? pub $field: $type,)+
        }

        impl Settings {
            /// Puts back what only a restart can change, and names each option that differs.
            pub fn keep_fixed(&mut self, running: &Self) -> Reloaded {
                let mut reloaded = Reloaded::default();
                $($(#[cfg($cfg)])? $rule(&mut self.$field, &running.$field, &mut reloaded);)+
                reloaded.changed.dedup();
                reloaded.needs_restart.dedup();
                reloaded
            }
        }
    };
}

settings! {
    hostname: Option<String> = restart("hostname"),
    derp: Option<SocketAddr> = restart("derp"),
    tls: Tls = live_within_its_kind,
    stun: Option<SocketAddr> = restart("stun"),
    peer_relay: Option<SocketAddr> = restart("peer_relay"),
    region_id: Option<u32> = live("region_id"),
    region_code: Option<String> = live("region_code"),
    region_name: Option<String> = live("region_name"),
    public_ips: Vec<IpAddr> = live("public_ip"),
    public_derp_port: Option<u16> = live("public_derp_port"),
    public_stun_port: Option<u16> = live("public_stun_port"),
    advertise: Vec<String> = live("advertise"),
    bridge: Bridging = live("bridge"),
    admin: Option<SocketAddr> = restart("admin"),
    admin_token: Option<String> = live("admin_token"),
    state_dir: Option<PathBuf> = restart("state_dir"),
    database: Option<String> = restart("database"),
    database_password: Option<String> = live("database_password"),
    mesh_key: Option<String> = live("mesh_key"),
    mesh_with: Vec<String> = live("mesh_with"),
    key_file: Option<PathBuf> = restart("derper_key_file"),
    http: Option<SocketAddr> = restart("http"),
    shards: Option<usize> = restart("shards"),
    io: Io = restart("io"),
    ktls: Ktls = restart("ktls"),
    kernel_forwarding: KernelForwarding = restart("kernel_forwarding"),
    udp_offload: UdpOffload = restart("udp_offload"),
    batch_delay: Option<Duration> = restart("batch_delay"),
    pin_cpus: PinCpus = restart("pin_cpus"),
    tcp_congestion: Option<String> = restart("tcp_congestion"),
    udp_buffer: Option<usize> = restart("udp_buffer"),
    memory_limit: Option<usize> = restart("memory_limit"),
    keep_file_limit: bool = restart("raise_file_limit"),
    proxy_header: Option<ProxyHeader> = live("proxy_header"),
    home: Home = restart("home"),
    home_on_every_path: bool = restart("home_on_every_path"),
    retired: bool = restart("retired"),
    bootstrap_dns: Vec<String> = restart("bootstrap_dns"),
    unpublished_bootstrap_dns: Vec<String> = restart("unpublished_bootstrap_dns"),
    varz: bool = restart("varz"),
    varz_allow: Vec<String> = restart("varz_allow"),
    varz_key_file: Option<PathBuf> = restart("varz_key_file"),
    tcp_keepalive: Duration = restart("tcp_keepalive"),
    tcp_user_timeout: Duration = restart("tcp_user_timeout"),
    tcp_write_timeout: Option<Duration> = restart("tcp_write_timeout"),
    forwards: Vec<ForwardSetting> = live("wireguard_forward"),
    hub: Option<SocketAddr> = restart("wireguard"),
    /// Each member's group and public key.
    hub_members: Vec<(String, String)> = live("wireguard_peer"),
    trusted_proxies: Vec<String> = live("trusted_proxy"),
    #[cfg(feature = "tailnet")]
    tailnets: Vec<crate::Tailnet> = live("tailnet"),
    limits: Limits = live("limits"),
    keys_files: Vec<Tenanted<PathBuf>> = live("allow_keys_file"),
    verify_urls: Vec<Tenanted<String>> = live("verify_url"),
    tailscaled_sockets: Vec<Tenanted<PathBuf>> = live("tailscaled_socket"),
    hook: Option<Hook> = live_unnoticed,
    fail_open: bool = live("fail_open"),
    require_all_checks: bool = live("require_all_checks"),
    invitations: bool = restart("invitations"),
    admit_anyone: bool = live("admit_anyone"),
    allocate_for_anyone: bool = live("allocate_for_anyone"),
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
#[derive(Clone, PartialEq)]
pub(crate) struct Tenanted<T> {
    pub tenant: Option<String>,
    pub value: T,
}

/// The reload must then apply it, from the parsed [`Config`](super::Config). `name` is that of the builder's method.
fn live<T: PartialEq>(name: &'static str) -> impl Fn(&mut T, &T, &mut Reloaded) {
    move |wanted, running, reloaded| reloaded.changed.extend((wanted != running).then_some(name))
}

/// The same for what cannot be compared.
fn live_unnoticed<T>(_wanted: &mut T, _running: &T, _: &mut Reloaded) {}

/// It describes one start and not the relay, so a difference means nothing.
fn only_at_start<T: Clone>(wanted: &mut T, running: &T, _: &mut Reloaded) {
    wanted.clone_from(running);
}

fn restart<T: Clone + PartialEq>(name: &'static str) -> impl Fn(&mut T, &T, &mut Reloaded) {
    move |wanted, running, reloaded| {
        reloaded
            .needs_restart
            .extend((std::mem::replace(wanted, running.clone()) != *running).then_some(name));
    }
}

fn live_within_its_kind(wanted: &mut Tls, running: &Tls, reloaded: &mut Reloaded) {
    match (&*wanted, running) {
        (Tls::Pem(_), Tls::Pem(_)) | (Tls::Files { .. }, Tls::Files { .. }) => {
            live("tls")(wanted, running, reloaded)
        }
        _ => restart("tls")(wanted, running, reloaded),
    }
}
