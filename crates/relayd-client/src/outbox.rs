//! The frames that wait for one relay's DERP connection.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::Moment;
use relayd_common::limits::client::SEND_QUEUE;
use relayd_steering::BULK_BYTES;
use relayd_wire::derp::{HEADER_LEN, kind, put_frame, split_key};
use relayd_wire::key::NodeKey;
use tokio::sync::Notify;

use crate::losses::{Loss, Losses};
use crate::queue::Queue;
use crate::staleness::Staleness;

/// The client's own messages that may wait.
const CONTROL_QUEUE: usize = 1024;
/// Datagrams that may wait where their age is the bound that counts, and their bytes.
const TIMED_QUEUE: usize = 4096;
const TIMED_BYTES: usize = 8 << 20;
/// How long a datagram may wait for a login.
const BACKLOG_AGE: Duration = Duration::from_secs(5);

/// What a connection that cannot keep up does to a datagram.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Overflow {
    /// It waits its turn, and so does its sender.
    Waits,
    /// As at a router, it may be overtaken by small ones, and dropped for its age.
    Drops,
}

pub(crate) struct Outbox {
    lanes: Mutex<Lanes>,
    filled: Notify,
    emptied: Notify,
    losses: Arc<Losses>,
}

/// In the order in which they are served. Each frame has the time at which it was sent.
#[derive(Default)]
struct Lanes {
    control: Queue<Moment>,
    /// So that acknowledgements, keystrokes and voice do not wait behind a transfer.
    small: Queue<Moment>,
    waiting: Queue<Moment>,
    bulk: Queue<Moment>,
    staleness: Staleness,
    is_connected: bool,
    is_closed: bool,
}

impl Lanes {
    fn has_data(&self) -> bool {
        !(self.small.is_empty() && self.waiting.is_empty() && self.bulk.is_empty())
    }
}

impl Outbox {
    pub fn new(losses: Arc<Losses>) -> Self {
        Self { lanes: Mutex::default(), filled: Notify::new(), emptied: Notify::new(), losses }
    }

    /// Says whether there was room. While disconnected there always is, because the oldest goes.
    pub fn try_push(&self, to: &NodeKey, payload: &[u8], overflow: Overflow, now: Moment) -> bool {
        let lanes = &mut *self.lanes.lock();
        let (has_room, lane) = match overflow {
            Overflow::Waits => (lanes.waiting.len() < SEND_QUEUE, &mut lanes.waiting),
            Overflow::Drops => {
                let lane = if payload.len() < BULK_BYTES { &mut lanes.small } else { &mut lanes.bulk };
                (lane.len() < TIMED_QUEUE && lane.bytes() < TIMED_BYTES, lane)
            }
        };
        if lanes.is_connected && !has_room {
            return false;
        }
        while !lanes.is_connected && lane.len() >= SEND_QUEUE {
            self.losses.add(Loss::Disconnected, lane.pop().and_then(|(_, frame)| addressee(frame)), 1);
        }
        lane.push(now, |bytes| put_frame(bytes, kind::SEND_PACKET, [to.as_bytes(), payload]));
        if lane.len() == 1 {
            self.filled.notify_one();
        }
        true
    }

    pub async fn push(&self, to: &NodeKey, payload: &[u8], now: impl Fn() -> Moment) {
        loop {
            let emptied = self.emptied.notified();
            if self.try_push(to, payload, Overflow::Waits, now()) || self.lanes.lock().is_closed {
                return;
            }
            emptied.await;
        }
    }

    /// Queues a frame ahead of the caller's. It is of no use after a login, so it does not wait for one.
    pub fn push_control<const N: usize>(&self, kind: u8, parts: [&[u8]; N]) {
        let mut lanes = self.lanes.lock();
        if lanes.control.len() >= CONTROL_QUEUE {
            self.losses.add(Loss::ControlQueueFull, None, 1);
        } else if lanes.is_connected {
            lanes.control.push(Moment::START, |bytes| put_frame(bytes, kind, parts));
            self.filled.notify_one();
        }
    }

    pub fn set_connected(&self, is_connected: bool, now: Moment) {
        let lanes = &mut *self.lanes.lock();
        (lanes.is_connected, lanes.staleness) = (is_connected, Staleness::since(now));
        lanes.control.clear();
        for lane in [&mut lanes.small, &mut lanes.waiting, &mut lanes.bulk] {
            while lane.first().is_some_and(|sent| now.since(sent) >= BACKLOG_AGE) {
                self.losses.add(Loss::Disconnected, lane.pop().and_then(|(_, frame)| addressee(frame)), 1);
            }
        }
        self.emptied.notify_waiters();
    }

    /// Adds frames to `batch` until that has `bytes`. False once it is closed and has no more.
    pub fn take(&self, batch: &mut Vec<u8>, bytes: usize, now: Moment) -> bool {
        let lanes = &mut *self.lanes.lock();
        // A flood of small ones leaves half to the rest.
        let most = [bytes, bytes / 2, bytes * 3 / 4];
        for (lane, most) in [&mut lanes.control, &mut lanes.small, &mut lanes.waiting].into_iter().zip(most) {
            while batch.len() < most
                && let Some((_, frame)) = lane.pop()
            {
                batch.extend_from_slice(frame);
            }
        }
        while batch.len() < bytes
            && let Some((sent, frame)) = lanes.bulk.pop()
        {
            match lanes.staleness.is_stale(sent, now) {
                true => self.losses.add(Loss::Stale, addressee(frame), 1),
                false => batch.extend_from_slice(frame),
            }
        }
        self.emptied.notify_waiters();
        !(lanes.is_closed && batch.is_empty())
    }

    /// Ends when there may be more to take.
    pub async fn filled(&self) {
        self.filled.notified().await;
    }

    pub fn close(&self) {
        self.lanes.lock().is_closed = true;
        self.filled.notify_one();
        self.emptied.notify_waiters();
    }

    /// Whether it is closed, with nothing left to send.
    pub fn is_finished(&self) -> bool {
        let lanes = self.lanes.lock();
        lanes.is_closed && !lanes.has_data()
    }
}

fn addressee(frame: &[u8]) -> Option<NodeKey> {
    split_key(frame.get(HEADER_LEN..)?).map(|(to, _)| to)
}

#[cfg(test)]
mod tests {
    use relayd_wire::key::KEY_LEN;

    use super::*;

    #[test]
    fn a_small_datagram_overtakes_a_transfer_unless_its_sender_waits() {
        for (overflow, first) in [(Overflow::Drops, 2), (Overflow::Waits, 1)] {
            let (outbox, to, mut batch) =
                (Outbox::new(Arc::default()), NodeKey::from_bytes([9; 32]), Vec::new());
            outbox.set_connected(true, Moment::START);
            assert!(outbox.try_push(&to, &[1; 1400], overflow, Moment::START));
            assert!(outbox.try_push(&to, &[2; 96], overflow, Moment::START));
            outbox.take(&mut batch, 16_000, Moment::START);
            assert_eq!(
                (batch[HEADER_LEN + KEY_LEN], batch.len()),
                (first, 1496 + 2 * (HEADER_LEN + KEY_LEN))
            );
        }
    }
}
