//! A shard's one timer: keep-alives, stale packets, stalled writes, and memory that is no longer in use.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use relayd_common::limits::derp::{KEEP_ALIVE, SWEEP};
use relayd_derp::Parcel;
use relayd_wire::derp::{HEADER_LEN, kind, put_frame};

use super::shard::Shard;

const SWEEPS_PER_KEEP_ALIVE: u32 = (KEEP_ALIVE.as_millis() / SWEEP.as_millis()) as u32;

pub(super) async fn run(shard: Rc<Shard>) {
    let mut packets_before = 0;
    for phase in (0..SWEEPS_PER_KEEP_ALIVE).cycle() {
        while shard.conns.borrow().iter().all(|(_, conn)| conn.connection.flags.internal) {
            shard.release_buffers();
            shard.handle().load.store(0, Relaxed);
            shard.conns_changed.notified().await;
        }
        tokio::time::sleep(SWEEP).await;
        let now = shard.derp.core.clock.now();
        let counters = shard.counters();
        let volumes =
            [&counters.received, &counters.sent, &counters.received_in_mesh, &counters.sent_in_mesh];
        let total: u64 = volumes.iter().map(|volume| volume.packets.get()).sum();
        let packets = total - std::mem::replace(&mut packets_before, total);
        shard.handle().load.store(packets / SWEEP.as_secs(), Relaxed);
        for (slot, conn) in shard.conns.borrow().iter() {
            conn.sweep(&shard, now);
            // The slot is the jitter: it spreads keep-alives evenly over the minute.
            if slot as u32 % SWEEPS_PER_KEEP_ALIVE != phase {
                continue;
            }
            if conn.is_closing() {
                conn.wake();
            } else if now.since(conn.connection.since) >= KEEP_ALIVE / 2 {
                conn.shrink(&shard);
                let mut frame = shard.memory.borrow_mut().pool.take(HEADER_LEN);
                put_frame(&mut frame, kind::KEEP_ALIVE, []);
                shard.enqueue(Parcel::control(conn.connection.route, frame), now);
            }
        }
        if packets == 0 {
            shard.release_buffers();
        }
        shard.publish_memory();
    }
}
