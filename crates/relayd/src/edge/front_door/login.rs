//! From an upgrade request to a client on a shard, as derper's `Server.accept` does it.

use std::net::SocketAddr;

use parking_lot::Mutex;
use relayd_common::limits::derp::{REFUSAL_HOLD, REFUSALS_HELD};
use relayd_common::limits::operator::REFUSAL_LINES;
use relayd_common::{Bucket, Share, network};
use relayd_derp::Close;
use relayd_derp::login::{Login, health, put_greeting};
use relayd_runtime::HandshakeStream;
use relayd_sessions::{AdmittedBy, ConnectionFlags};
use relayd_wire::key::SecretKey;
use tokio::time::{Instant, timeout};

use super::advice::Advice;
use super::channel::Channel;
use super::handles::Handles;
use super::outcome::within;
use super::request::Upgrade;
use crate::base::budget::{Party, Priority};
use crate::dataplane::derp::Arrival;
use crate::{Applicant, NodeKey};

const FULL: &str = "this relay is full. Its operator can give it more memory or open files.";

#[derive(Default)]
pub(super) struct Logins {
    /// Refused clients that are being kept connected.
    refusals: Share,
    /// The log lines that refusals may still have, and the key of the last.
    logged: Mutex<(Bucket, Option<NodeKey>)>,
}

impl Logins {
    pub async fn run(
        &self,
        handles: &Handles,
        advice: &Advice,
        stream: HandshakeStream,
        upgrade: Upgrade,
        address: SocketAddr,
        deadline: Instant,
    ) -> Result<(), Close> {
        let (channel, login) =
            within(deadline, exchange_keys(&handles.identity.key, stream, upgrade)).await?;
        let mesh_peer = handles.mesh.accepts(login.info.mesh_key.as_ref());
        let applicant = Applicant { key: login.key, address, app_name: login.info.app_name.clone() };
        let admitting = async { Ok(handles.admission.admit(applicant, mesh_peer).await) };
        let ticket = match within(deadline, admitting).await? {
            Ok(ticket) => ticket,
            Err(why) => {
                self.log_refusal(handles, login.key, address, &why);
                self.refuse(handles, channel, &why).await;
                return Err(Close::Refused);
            }
        };
        let account = ticket.account().clone();
        let priority = match mesh_peer {
            true => Priority::MeshPeer,
            false if handles.admission.is_stranger(&account) => Priority::Stranger,
            false => Priority::Member,
        };
        // Loopback is a proxy that names no client, and behind it may be anyone.
        let is_unvouched = account.pass().is_some_and(|pass| pass.admitted_by <= AdmittedBy::FailOpen);
        let network =
            (is_unvouched && !address.ip().is_loopback()).then(|| Party::Network(network(&address)));
        let party = network.or_else(|| account.tenant().map(Party::Tenant));
        let seat = match handles.shares.seat(handles.identity.tls.is_some(), priority, party) {
            Ok(seat) => Some(seat),
            Err(reason) => {
                drop(ticket);
                handles.shares.turned_away.add((priority != Priority::Stranger).into());
                advice.give(reason, address, handles.derp.core.clock.now());
                self.refuse(handles, channel, FULL).await;
                return Err(reason);
            }
        };
        let mut welcome = login.welcome(handles.allocator.key());
        let (handover, websocket) =
            within(deadline, channel.hand_over(handles.ktls.as_ref(), &mut welcome)).await?;
        let flags = ConnectionFlags { mesh_peer, prober: login.info.is_prober, ..ConnectionFlags::default() };
        let ticket = Some(ticket);
        let arrival =
            Arrival { handover, account, ticket, address, welcome, flags, uplink: None, websocket, seat };
        handles.derp.place(arrival).await
    }

    /// Anyone can be refused, as often as they like, so few refusals are logged, and no key twice in a row.
    fn log_refusal(&self, handles: &Handles, key: NodeKey, address: SocketAddr, why: &str) {
        let machine = handles.admission.machine_of(&key).map(tracing::field::display);
        let (lines, last) = &mut *self.logged.lock();
        if *last != Some(key) && lines.take(REFUSAL_LINES, handles.derp.core.clock.now()) {
            *last = Some(key);
            tracing::info!(%key, machine, %address, ?why, "client refused");
        } else {
            tracing::debug!(%key, machine, %address, ?why, "client refused");
        }
    }

    /// Any frame resets a stock client's back-off, so an explanation must come with a wait.
    async fn refuse(&self, handles: &Handles, mut channel: Channel, why: &str) {
        let most = REFUSALS_HELD.min(handles.shares.pending_places() / 2);
        if let Some(_held) = self.refusals.take_leaving(1, self.refusals.limit() - most) {
            let _ = timeout(REFUSAL_HOLD, explain(&mut channel, why)).await;
        }
    }
}

async fn exchange_keys(
    key: &SecretKey,
    stream: HandshakeStream,
    upgrade: Upgrade,
) -> Result<(Channel, Login), Close> {
    let mut greeting = Vec::new();
    put_greeting(&mut greeting, &key.node_key());
    let mut channel = Channel::open(stream, upgrade, &key.node_key(), greeting).await?;
    loop {
        if let Some((login, length)) = Login::read(channel.buffered(), key)? {
            channel.consume(length);
            return Ok((channel, login));
        }
        channel.fill().await?;
    }
}

/// Says why, and then waits for the client to leave.
async fn explain(channel: &mut Channel, why: &str) -> Result<(), Close> {
    channel.send(health(why)).await?;
    loop {
        channel.consume(usize::MAX);
        channel.fill().await?;
    }
}
