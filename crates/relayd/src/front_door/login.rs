//! From an upgrade request to a client on a shard.

use std::net::SocketAddr;

use relayd_common::limits::derp::{REFUSAL_HOLD, REFUSALS_HELD};
use relayd_derp::Close;
use relayd_derp::login::{Login, health, put_greeting};
use relayd_runtime::HandshakeStream;
use relayd_sessions::Traits;
use tokio::time::{Instant, timeout};

use super::channel::Channel;
use super::request::Upgrade;
use super::{FrontDoor, within};
use crate::Applicant;
use crate::admission;
use crate::budget::Priority;
use crate::derp::Arrival;

const FULL: &str = "this relay is full. Its operator can give it more memory or open files.";

pub(super) async fn run(
    door: &FrontDoor,
    stream: HandshakeStream,
    upgrade: Upgrade,
    address: SocketAddr,
    deadline: Instant,
) -> Result<(), Close> {
    let context = &door.context;
    let (channel, login) = within(deadline, exchange_keys(door, stream, upgrade)).await?;
    let applicant = Applicant { key: login.key, address };
    let mesh_peer = context.mesh.accepts(login.info.mesh_key.as_ref());
    let traits = Traits { mesh_peer, prober: login.info.is_prober, ..Traits::default() };
    let ticket =
        match within(deadline, async { Ok(admission::admit(context, applicant, mesh_peer).await) }).await? {
            Ok(ticket) => ticket,
            Err(why) => {
                tracing::info!(key = %login.key, %address, ?why, "client refused");
                refuse(door, channel, &why).await;
                return Err(Close::Refused);
            }
        };
    let account = ticket.account().clone();
    let priority = match mesh_peer {
        true => Priority::MeshPeer,
        false if admission::is_stranger(context, &account) => Priority::Stranger,
        false => Priority::Member,
    };
    let seat = match context.shares.seat(context.identity.tls.is_some(), priority) {
        Ok(seat) => Some(seat),
        Err(reason) => {
            drop(ticket);
            door.advice.give(reason, address, context.clock.now());
            refuse(door, channel, FULL).await;
            return Err(reason);
        }
    };
    let mut welcome = login.welcome(context.allocator.key());
    let (handover, websocket) =
        within(deadline, channel.hand_over(context.ktls.as_ref(), &mut welcome)).await?;
    let ticket = Some(ticket);
    let arrival =
        Arrival { handover, account, ticket, address, welcome, traits, uplink: None, websocket, seat };
    context.derp.place(arrival).await
}

/// Any frame resets a stock client's back-off, so an explanation must come with a wait.
async fn refuse(door: &FrontDoor, mut channel: Channel, why: &str) {
    let most = REFUSALS_HELD.min(door.context.shares.pending_places() / 2);
    if let Some(_held) = door.refusals.take_leaving(1, REFUSALS_HELD - most) {
        let _ = timeout(REFUSAL_HOLD, explain(&mut channel, why)).await;
    }
}

async fn exchange_keys(
    door: &FrontDoor,
    stream: HandshakeStream,
    upgrade: Upgrade,
) -> Result<(Channel, Login), Close> {
    let key = &door.context.identity.key;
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
