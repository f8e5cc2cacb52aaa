//! From an upgrade request to a client on a shard.

use std::net::SocketAddr;

use relayd_common::limits::derp::{REFUSAL_HOLD, SMALL_LOGIN_BYTES};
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
use crate::derp::Arrival;

pub(super) async fn run(
    door: &FrontDoor,
    stream: HandshakeStream,
    upgrade: Upgrade,
    address: SocketAddr,
    deadline: Instant,
) -> Result<(), Close> {
    let context = &door.context;
    let (mut channel, login) = within(deadline, exchange_keys(door, stream, upgrade)).await?;
    let applicant = Applicant { key: login.key, address };
    let mesh_peer = context.mesh.accepts(login.info.mesh_key.as_ref());
    let traits = Traits { mesh_peer, prober: login.info.is_prober, ..Traits::default() };
    match within(deadline, async { Ok(admission::admit(context, applicant, mesh_peer).await) }).await? {
        Ok(ticket) => {
            let mut welcome = login.welcome(context.allocator.key());
            let (handover, bridged) = within(deadline, channel.hand_over(door, &mut welcome)).await?;
            let (account, ticket) = (ticket.account().clone(), Some(ticket));
            context
                .derp
                .place(Arrival { handover, account, ticket, address, welcome, traits, uplink: None, bridged })
                .await
        }
        Err(why) => {
            tracing::info!(key = %login.key, %address, ?why, "client refused");
            // Any frame resets a stock client's back-off, so an explanation must come with a wait.
            if let Ok(_held) = door.refusals.try_acquire() {
                let _ = timeout(REFUSAL_HOLD, explain(&mut channel, &why)).await;
            }
            Err(Close::Refused)
        }
    }
}

async fn exchange_keys(
    door: &FrontDoor,
    stream: HandshakeStream,
    upgrade: Upgrade,
) -> Result<(Channel, Login), Close> {
    let (key, mut greeting, mut large) = (&door.context.identity.key, Vec::new(), None);
    put_greeting(&mut greeting, &key.node_key());
    let mut channel = Channel::open(stream, upgrade, &key.node_key(), greeting).await?;
    loop {
        if let Some((login, length)) = Login::read(channel.buffered(), key)? {
            channel.consume(length);
            return Ok((channel, login));
        }
        if large.is_none() && channel.buffered().len() > SMALL_LOGIN_BYTES {
            large = Some(door.large_logins.try_acquire().map_err(|_| Close::OutOfResources)?);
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
