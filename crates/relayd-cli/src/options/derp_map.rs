//! What the relay's DERP map entry says.

use std::net::IpAddr;

use clap::Args;
use relayd::Builder;

use super::set;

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
