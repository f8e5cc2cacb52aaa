//! The server's half of the three-way bind.

use parking_lot::Mutex;
use relayd_common::limits::udp::HANDSHAKE_BYTES;
use relayd_common::{Moment, UdpPath};
use relayd_sessions::Endpoint;
use relayd_wire::disco::{self, Handshake, Step};
use relayd_wire::geneve::{Header, PROTOCOL_DISCO};
use relayd_wire::key::SecretKey;

use crate::secrets::{Claim, Secrets};
use crate::{PeerDrop, Verdict};

/// The keys that all shards of one peer relay share.
pub struct Binder {
    key: SecretKey,
    secrets: Mutex<Secrets>,
}

impl Binder {
    /// Each process has a new key: a client that sees one that it knows skips the handshake, and would hang on an
    /// endpoint that a crash has lost. The secrets are new too, so no earlier answer verifies.
    pub fn generate() -> Self {
        Self { key: SecretKey::generate(), secrets: Mutex::new(Secrets::new()) }
    }

    /// The `ServerDisco` of every new endpoint.
    pub fn key(&self) -> &SecretKey {
        &self.key
    }

    /// Handles what follows a Geneve header with the control bit, as udprelay's `handleSealedDiscoControlMsg` and
    /// `handleDiscoControlMsg` do.
    pub(crate) fn handle(
        &self,
        endpoint: &Endpoint,
        from: &UdpPath,
        header: Header,
        packet: &[u8],
        now: Moment,
    ) -> Result<Verdict, PeerDrop> {
        if header.protocol != PROTOCOL_DISCO || packet.len() > HANDSHAKE_BYTES {
            return Err(PeerDrop::Malformed);
        }
        let (sender, sealed) = disco::split(packet).ok_or(PeerDrop::Malformed)?;
        let side = endpoint.keys.iter().position(|key| *key == sender).ok_or(PeerDrop::Unauthenticated)?;
        let opened = endpoint.shared(side).open(sealed).ok_or(PeerDrop::Unauthenticated)?;
        let message = Handshake::parse(&opened).ok_or(PeerDrop::Malformed)?;
        let Handshake { step, vni, generation, remote, challenge } = message;
        if vni != endpoint.vni || remote != endpoint.keys[1 - side] || generation == 0 {
            return Err(PeerDrop::BadHandshake);
        }
        let secrets = self.secrets.lock().at(now);
        let claim = |binds| Claim { vni, generation, remote, address: from.remote, binds };
        match step {
            Step::Bind => {
                let challenge = secrets.challenge(&claim(endpoint.begin_handshake(side, generation)));
                let reply = Handshake { step: Step::Challenge, challenge, ..message };
                Ok(Verdict::Reply(reply.to_datagram(&endpoint.server.disco_key(), endpoint.shared(side))))
            }
            Step::Answer => endpoint
                .finish_handshake(side, generation, *from, now, |binds| {
                    secrets.verify(&claim(binds), &challenge)
                })
                .then_some(Verdict::Bound { vni, side })
                .ok_or(PeerDrop::BadAnswer),
            Step::Challenge => Err(PeerDrop::BadHandshake),
        }
    }
}
