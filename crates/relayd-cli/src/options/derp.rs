//! The relay's name, and where DERP listens.

use std::net::{Ipv4Addr, SocketAddr};

use clap::Args;
use relayd::Builder;

use super::set;
use crate::values::address::{Listen, every_interface};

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
