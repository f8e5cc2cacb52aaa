//! What the relay's DERP map entry says.

use std::net::IpAddr;

use super::Builder;

impl Builder {
    /// The region's number. The default is 900.
    pub fn region_id(mut self, id: u32) -> Self {
        self.0.region_id = Some(id);
        self
    }

    /// The region's short name, which `tailscale status` shows.
    pub fn region_code(mut self, code: impl Into<String>) -> Self {
        self.0.region_code = Some(code.into());
        self
    }

    /// Its long name. The default is the short one.
    pub fn region_name(mut self, name: impl Into<String>) -> Self {
        self.0.region_name = Some(name.into());
        self
    }

    /// Adds an address that clients dial without asking DNS, such as the IPv6 one beside an IPv4 hostname.
    pub fn public_ip(mut self, ip: IpAddr) -> Self {
        self.0.public_ips.push(ip);
        self
    }

    /// The port at which clients reach DERP, if a forward or a proxy changes it.
    pub fn public_derp_port(mut self, port: u16) -> Self {
        self.0.public_derp_port = Some(port);
        self
    }

    /// The same for STUN.
    pub fn public_stun_port(mut self, port: u16) -> Self {
        self.0.public_stun_port = Some(port);
        self
    }
}
