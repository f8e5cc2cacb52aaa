//! A shard's one timer: keep-alives, stale packets, stalled writes, and memory that is no longer in use.

use std::rc::Rc;

use relayd_common::limits::derp::{KEEP_ALIVE, SWEEP};
use relayd_derp::{Close, Parcel};
use relayd_wire::derp::{HEADER_LEN, kind, put_frame};

use super::shard::Shard;

const SWEEPS_PER_KEEP_ALIVE: u32 = (KEEP_ALIVE.as_millis() / SWEEP.as_millis()) as u32;

pub(super) async fn run(shard: Rc<Shard>) {
    let mut packets_before = 0;
    for phase in (0..SWEEPS_PER_KEEP_ALIVE).cycle() {
        while shard.conns.borrow().iter().all(|(_, conn)| conn.connection.flags.internal) {
            shard.release_buffers();
            shard.conns_changed.notified().await;
        }
        tokio::time::sleep(SWEEP).await;
        let now = shard.derp.core.clock.now();
        let mut packets = 0;
        for (slot, conn) in shard.conns.borrow().iter() {
            conn.sweep(&shard, now);
            packets += conn.connection.received.packets.get() + conn.connection.sent.packets.get();
            // The slot is the jitter: it spreads keep-alives evenly over the minute.
            if slot as u32 % SWEEPS_PER_KEEP_ALIVE != phase {
                continue;
            }
            if conn.connection.close_request::<Close>().is_some() {
                conn.wake();
            } else if now.since(conn.connection.since) >= KEEP_ALIVE / 2 {
                conn.shrink(&shard);
                let mut frame = shard.memory.borrow_mut().pool.take(HEADER_LEN);
                put_frame(&mut frame, kind::KEEP_ALIVE, []);
                shard.enqueue(Parcel::control(conn.connection.route, frame), now);
            }
        }
        if std::mem::replace(&mut packets_before, packets) == packets {
            shard.release_buffers();
        }
        shard.publish_memory();
    }
}
