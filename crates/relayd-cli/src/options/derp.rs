//! The options of the listeners: DERP with its map entry, proxies and mesh, and UDP.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use relayd::{Builder, ProxyHeader};

use super::set;
use crate::values::address::{Listen, every_interface};
use crate::values::text;

#[derive(Debug, Args)]
pub struct Derp {
    /// The DNS name or IP address at which clients reach this host
    #[arg(long, value_name = "NAME|IP")]
    pub hostname: Option<String>,

    /// DERP, on TCP [default: 127.0.0.1:3340, or :443 with --hostname]
    #[arg(long, value_name = "ADDR|off")]
    pub listen: Option<Listen>,
}

impl Derp {
    pub fn configure(&self, builder: Builder) -> Builder {
        let builder = set(builder, Builder::hostname, self.hostname.clone());
        set(builder, Builder::derp, self.or_default(self.listen, 3340, 443))
    }

    /// A listener's address. The default is on loopback, unless the relay has a hostname.
    pub fn or_default(&self, given: Option<Listen>, local_port: u16, public_port: u16) -> Option<SocketAddr> {
        match given {
            Some(Listen(address)) => address,
            None if self.hostname.is_some() => Some(every_interface(public_port)),
            None => Some((Ipv4Addr::LOCALHOST, local_port).into()),
        }
    }
}

// What the relay's DERP map entry says.

#[derive(Debug, Args)]
pub struct DerpMap {
    /// The number of the relay's region in the DERP map [default: 900]
    #[arg(long, value_name = "N")]
    region_id: Option<u32>,
    /// The region's short name, which `tailscale status` shows [default: relayd]
    #[arg(long, value_name = "CODE")]
    region_code: Option<String>,
    /// Its long name [default: the short one]
    #[arg(long, value_name = "NAME")]
    region_name: Option<String>,
    /// An address for the DERP map, such as the IPv6 one beside an IPv4 hostname; one of each family
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    public_ip: Vec<IpAddr>,
    /// The port at which clients reach DERP, if a forward or a proxy changes it
    #[arg(long, value_name = "PORT")]
    pub public_derp_port: Option<u16>,
    /// The same for STUN
    #[arg(long, value_name = "PORT")]
    pub public_stun_port: Option<u16>,
}

impl DerpMap {
    pub fn configure(&self, mut builder: Builder) -> Builder {
        builder = set(builder, Builder::region_id, self.region_id);
        builder = set(builder, Builder::region_code, &self.region_code);
        builder = set(builder, Builder::region_name, &self.region_name);
        builder = set(builder, Builder::public_ip, self.public_ip.iter().copied());
        builder = set(builder, Builder::public_derp_port, self.public_derp_port);
        set(builder, Builder::public_stun_port, self.public_stun_port)
    }
}

// The options for a relay behind a proxy.

#[derive(Debug, Args)]
pub struct Proxies {
    /// The address or range of a proxy in front of DERP; may be repeated
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    trusted_proxy: Vec<String>,

    /// How a trusted proxy names the client
    #[arg(long, value_name = "HEADER", ignore_case = true)]
    proxy_header: Option<Header>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Header {
    ProxyProtocol,
    XForwardedFor,
    XRealIp,
    Forwarded,
}

impl Proxies {
    pub fn configure(&self, builder: Builder) -> Builder {
        let builder = self.trusted_proxy.iter().fold(builder, Builder::trusted_proxy);
        match self.proxy_header {
            None => builder,
            Some(Header::ProxyProtocol) => builder.proxy_header(ProxyHeader::ProxyProtocol),
            Some(Header::XForwardedFor) => builder.proxy_header(ProxyHeader::XForwardedFor),
            Some(Header::XRealIp) => builder.proxy_header(ProxyHeader::XRealIp),
            Some(Header::Forwarded) => builder.proxy_header(ProxyHeader::Forwarded),
        }
    }
}

// The options that join the servers of a region.

#[derive(Debug, Args)]
pub struct Mesh {
    /// A file with the secret that the servers of a region share: 64 hexadecimal digits, and the old one on a second line while it is replaced
    #[arg(long, value_name = "FILE")]
    mesh_key_file: Option<PathBuf>,

    /// Another server of the region, or a name with the addresses of all; may be repeated
    #[arg(long, value_name = "HOST[:PORT][/DIAL_HOST][#PIN]", value_delimiter = ',')]
    mesh_with: Vec<String>,
}

#[derive(Debug, Args)]
#[group(id = "shared")]
pub struct Database {
    /// The PostgreSQL database in which relays share usage, quotas, blocks and kicks
    // Only the library checks it, because a parser's error here would repeat its password.
    #[arg(long, value_name = "URL")]
    database: Option<String>,

    /// A file that holds its password, which PGPASSWORD may hold instead
    #[arg(long, value_name = "FILE")]
    database_password_file: Option<PathBuf>,
}

impl Database {
    /// Reads the password.
    pub fn configure(&self, builder: Builder) -> Result<Builder, String> {
        let Some(url) = &self.database else { return Ok(builder) };
        let user =
            url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@')).map_or("", |(user, _)| user);
        let is_on_command_line =
            || std::env::args_os().any(|word| word.to_string_lossy().ends_with(url.as_str()));
        if (user.contains(':') || url.contains("password=")) && is_on_command_line() {
            return Err("every user can read a command line; give the database's password in --database-password-file or PGPASSWORD".into());
        }
        let in_file = self.database_password_file.as_deref().map(text::read).transpose()?;
        let password =
            in_file.or_else(|| text::variable("PGPASSWORD").map(|word| word.to_string_lossy().into_owned()));
        // The chart's file is empty for a database that needs none.
        Ok(set(
            builder.database(url),
            Builder::database_password,
            password.as_deref().map(str::trim).filter(|word| !word.is_empty()),
        ))
    }
}

impl Mesh {
    /// Reads the mesh key.
    pub fn configure(&self, builder: Builder) -> Result<Builder, String> {
        let builder = set(builder, Builder::mesh_with, &self.mesh_with);
        Ok(set(builder, Builder::mesh_key, self.mesh_key_file.as_deref().map(text::read).transpose()?))
    }
}

// The options for STUN and the peer relay.

#[derive(Debug, Args)]
pub struct Udp {
    /// STUN, on UDP [default: 127.0.0.1:3478, or :3478 with --hostname]
    #[arg(long, value_name = "ADDR|off")]
    stun: Option<Listen>,

    /// The peer relay, on UDP [default: 127.0.0.1:7777, or :7777 with --hostname]
    #[arg(long, value_name = "ADDR|off")]
    peer_relay: Option<Listen>,

    /// Where clients reach the peer relay; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    advertise: Vec<String>,
}

impl Udp {
    pub fn configure(&self, mut builder: Builder, derp: &Derp) -> Builder {
        builder = set(builder, Builder::stun, derp.or_default(self.stun, 3478, 3478));
        builder = set(builder, Builder::peer_relay, derp.or_default(self.peer_relay, 7777, 7777));
        set(builder, Builder::advertise, self.advertise.iter().map(|address| address.trim()))
    }
}
