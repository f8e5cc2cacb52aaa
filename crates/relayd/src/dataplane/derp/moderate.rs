//! The task that makes a busy shard pause, once it has done all that it woke for.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use relayd_derp::Moderation;
use relayd_runtime::Driver;

use super::shard::Shard;

pub(super) async fn run(shard: Rc<Shard>) {
    let derp = &shard.derp;
    let mut moderation = Moderation::new(derp.batch_delay);
    poll_fn(|cx| Poll::Ready(shard.moderator.replace(cx.waker().clone()))).await;
    loop {
        let mut seen = 0;
        // It goes to the back of the run queue until a round has brought no packet. Their writers were ahead of it.
        poll_fn(|cx| match shard.wakeup.get().packets {
            0 => Poll::Pending,
            packets if std::mem::replace(&mut seen, packets) == packets => Poll::Ready(()),
            _ => {
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        })
        .await;
        let pause = moderation.pause_after(shard.wakeup.take(), derp.core.clock.now());
        // A packet that crosses may meet a pause on both shards.
        let shards = if shard.has_crossed.take() { 2 } else { 1 };
        if Driver::pause(pause.filter(|_| shard.pressure.woken_writers() == 0).map(|pause| pause / shards)) {
            shard.counters().batch_pauses.add(1);
        }
    }
}
