//! The options for STUN and the peer relay.

use clap::Args;
use relayd::Builder;

use super::derp::Derp;
use super::set;
use crate::values::address::Listen;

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
