use std::sync::Arc;

use super::tailnets::Tailnets;
use crate::base::core::Core;
use crate::base::identity::Identity;
use crate::control::admission::Admission;
use crate::dataplane::derp::Derp;
use crate::dataplane::peer_relay::PeerRelay;

/// The parts of the relay that a running node acts on.
pub(crate) struct Handles {
    pub core: Arc<Core>,
    pub tailnets: Arc<Tailnets>,
    pub identity: Arc<Identity>,
    pub admission: Arc<Admission>,
    pub derp: Arc<Derp>,
    /// `None` if the relay serves no DERP.
    pub derp_port: Option<u16>,
    pub peer_relay: Arc<PeerRelay>,
}
