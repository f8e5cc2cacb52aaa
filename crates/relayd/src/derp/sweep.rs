//! A shard's one timer: keep-alives, stale packets and stalled writes.

use std::rc::Rc;

use relayd_common::limits::derp::{KEEP_ALIVE, SWEEP};
use relayd_derp::{Close, Parcel};
use relayd_wire::derp::{HEADER_LEN, kind, put_frame};

use super::shard::Shard;

const SWEEPS_PER_KEEP_ALIVE: u32 = (KEEP_ALIVE.as_millis() / SWEEP.as_millis()) as u32;

pub(super) async fn run(shard: Rc<Shard>) {
    for phase in (0..SWEEPS_PER_KEEP_ALIVE).cycle() {
        while shard.links.borrow().iter().all(|(_, link)| link.connection.traits.resident) {
            shard.links_changed.notified().await;
        }
        tokio::time::sleep(SWEEP).await;
        let now = shard.context.clock.now();
        for (slot, link) in shard.links.borrow().iter() {
            link.check(&shard, now);
            // The slot is the jitter: it spreads keep-alives evenly over the minute.
            if slot as u32 % SWEEPS_PER_KEEP_ALIVE != phase {
                continue;
            }
            if link.connection.close_request::<Close>().is_some() {
                link.wake();
            } else if now.since(link.connection.since) >= KEEP_ALIVE / 2 {
                let mut frame = shard.memory.borrow_mut().pool.take(HEADER_LEN);
                put_frame(&mut frame, kind::KEEP_ALIVE, []);
                shard.enqueue(Parcel::control(link.connection.route, frame), now);
            }
        }
    }
}
