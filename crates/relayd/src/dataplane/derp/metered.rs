//! What a sender has used, and its turn while some limit on bytes is set.

use std::time::Duration;

use relayd_common::Pool;
use relayd_derp::{Close, Sender, Turn};
use relayd_sessions::metering::Limiter;
use relayd_sessions::{Connection, Protocol};

use super::shard::Shard;

#[inline]
pub(super) fn count(connection: &Connection, bytes: u64) {
    if !connection.flags.own {
        connection.account.count(if connection.is_mesh() { Protocol::Mesh } else { Protocol::Derp }, bytes);
    }
}

/// Routes what `deliver` feeds it, and charges for it. Returns how long to read no more.
#[inline(never)]
pub(super) fn feed(
    limiter: &Limiter,
    connection: &Connection,
    sender: &mut Sender,
    turn: &mut Turn<'_>,
    pool: &mut Pool,
    deliver: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<(), Close>,
) -> Result<Option<Duration>, Close> {
    let account = &connection.account;
    let is_mesh = connection.is_mesh();
    let now = turn.now;
    let over_quota =
        if is_mesh { limiter.is_relay_over_quota() } else { limiter.is_over_quota(account, now) };
    let trickle = |packet: &[u8]| {
        let passes = if is_mesh {
            limiter.trickle_from_mesh(packet, now)
        } else {
            limiter.trickle(account, packet, now)
        };
        count(connection, if passes { packet.len() as u64 } else { 0 });
        passes
    };
    let mut bytes = 0;
    let mut routed = Ok(());
    let delivered = deliver(&mut |plaintext| {
        bytes += plaintext.len() as u64;
        routed = routed.and_then(|()| match over_quota {
            false => sender.feed(plaintext, turn, pool),
            true => sender.feed_over_quota(plaintext, turn, pool, &trickle),
        });
    });
    // What is read only to be dropped takes from the rates, but not from the quota.
    count(connection, if over_quota { 0 } else { bytes });
    // The sender's own relay has applied the rates to what a mesh peer brings.
    let pause = if is_mesh { None } else { limiter.shape(account, bytes, now) };
    routed.and(delivered).map(|()| pause)
}

/// Waits until the key's overdraft is paid off. Unlike a hold, no receiver can end this.
pub(super) async fn wait(shard: &Shard, connection: &Connection, first: Duration) {
    let derp = &shard.derp;
    let mut next = Some(first);
    derp.metering.pauses.add(1);
    while let Some(pause) = next.filter(|_| !shard.draining.get()) {
        tokio::time::sleep(pause).await;
        next = derp
            .metering
            .limiter
            .if_on()
            .and_then(|limiter| limiter.shape(&connection.account, 0, derp.core.clock.now()));
    }
}
