//! Stands in where the feature is off.

use std::net::SocketAddr;

use relayd_sessions::Match;

use crate::Stats;
use crate::dataplane::udp::UdpEnv;

pub(super) enum Program {}

impl Program {
    pub fn load(_: &[(SocketAddr, Match)], _is_required: bool, _: &UdpEnv) -> Result<Self, String> {
        Err("this relayd was built without the kernel-forwarding feature".into())
    }

    pub fn drop_capabilities(_is_loaded: bool) {}

    pub fn add_port(&self, _: SocketAddr, _: Match) {}

    pub fn remove_port(&self, _: u16) {}

    pub fn describe(&self) -> (String, Option<String>) {
        match *self {}
    }

    pub async fn maintain(&self) {}

    pub fn add_stats(&self, _: &mut Stats) {}

    pub fn detach(&self) {}
}
