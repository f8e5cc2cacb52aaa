//! Opens a request for an endpoint, and seals its answer.

use relayd_common::limits::derp::DISCO_PACKET_BYTES;
use relayd_wire::allocation::{Request, Response, UNASKED};
use relayd_wire::disco;
use relayd_wire::key::{SecretKey, SharedKey};

use crate::{DiscoKey, Endpoint, NodeKey};

pub(crate) struct AllocationRequest<'a> {
    /// The requester has proved that it holds this key.
    pub sender: DiscoKey,
    pub message: Request,
    /// Who the requester says is at the other side.
    pub peer: Option<NodeKey>,
    secret: &'a SecretKey,
    shared: SharedKey,
}

impl<'a> AllocationRequest<'a> {
    /// Costs a key agreement.
    pub fn open(secret: &'a SecretKey, packet: &[u8]) -> Option<Self> {
        let (sender, sealed) = disco::split(packet).filter(|_| packet.len() <= DISCO_PACKET_BYTES)?;
        let shared = secret.shared_with(sender.as_bytes());
        let message = shared.open(sealed)?;
        Some(Self {
            sender,
            message: Request::parse(&message)?,
            peer: Request::named_peer(&message),
            secret,
            shared,
        })
    }

    /// The other side's key. None unless the sender is one of the pair.
    pub fn other_side(&self) -> Option<DiscoKey> {
        let place = self.message.clients.iter().position(|key| *key == self.sender)?;
        Some(self.message.clients[1 - place])
    }

    pub fn answer(&self, endpoint: &Endpoint) -> Vec<u8> {
        self.seal(&self.shared, endpoint, self.message.generation)
    }

    /// The same for the side that did not ask.
    pub fn copy_for(&self, other_side: &DiscoKey, endpoint: &Endpoint) -> Vec<u8> {
        self.seal(&self.secret.shared_with(other_side.as_bytes()), endpoint, UNASKED)
    }

    fn seal(&self, shared: &SharedKey, endpoint: &Endpoint, generation: u32) -> Vec<u8> {
        let response = Response {
            generation,
            server: endpoint.server_disco,
            clients: endpoint.client_disco,
            lamport_id: endpoint.lamport_id,
            vni: endpoint.vni,
            bind_lifetime: endpoint.bind_lifetime,
            steady_state_lifetime: endpoint.steady_state_lifetime,
            addresses: endpoint.addresses.clone(),
        };
        let mut packet = Vec::new();
        disco::seal(&self.secret.disco_key(), shared, &response.to_bytes(), &mut packet);
        packet
    }
}
