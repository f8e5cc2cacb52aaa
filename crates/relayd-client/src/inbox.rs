//! The datagrams that wait for the caller.

use std::task::{Poll, Waker};

use parking_lot::Mutex;
use relayd_wire::key::NodeKey;
use tokio::sync::Notify;
use tokio::task::coop::consume_budget;

use crate::queue::Queue;

/// How many may wait, and how many bytes.
const DATAGRAMS: usize = 2048;
const BYTES: usize = 8 << 20;

/// The datagrams of one [`recv_batch`](crate::Client::recv_batch). Use it again, and receiving allocates nothing.
#[derive(Debug, Default)]
pub struct Batch(pub(crate) Queue<NodeKey>);

impl Batch {
    /// Each datagram and the key to reply to, in the order of their arrival.
    pub fn iter(&self) -> impl Iterator<Item = (NodeKey, &[u8])> {
        self.0.iter()
    }
}

#[derive(Default)]
pub(crate) struct Inbox {
    state: Mutex<State>,
    arrived: Notify,
    taken: Notify,
}

#[derive(Default)]
struct State {
    queue: Queue<NodeKey>,
    poller: Option<Waker>,
    is_closed: bool,
}

impl Inbox {
    /// Says whether there was room.
    pub fn try_push(&self, from: NodeKey, payload: &[u8]) -> bool {
        let mut state = self.state.lock();
        if state.queue.len() >= DATAGRAMS || state.queue.bytes() >= BYTES {
            return false;
        }
        state.queue.push(from, |bytes| bytes.extend_from_slice(payload));
        if state.queue.len() == 1 {
            self.wake(&mut state);
        }
        true
    }

    pub async fn push(&self, from: NodeKey, payload: &[u8]) {
        loop {
            let taken = self.taken.notified();
            if self.try_push(from, payload) {
                return;
            }
            taken.await;
        }
    }

    /// Gives `take` the queue once that is not empty. `None` once it is empty and closed.
    pub async fn take<T>(&self, mut take: impl FnMut(&mut Queue<NodeKey>) -> Option<T>) -> Option<T> {
        consume_budget().await;
        loop {
            let arrived = self.arrived.notified();
            if let Poll::Ready(taken) = self.poll_take(None, &mut take) {
                return taken;
            }
            arrived.await;
        }
    }

    /// The same for code that polls. Only the last `poller` is woken.
    pub fn poll_take<T>(
        &self,
        poller: Option<&Waker>,
        take: impl FnOnce(&mut Queue<NodeKey>) -> Option<T>,
    ) -> Poll<Option<T>> {
        let mut state = self.state.lock();
        if !state.queue.is_empty() {
            self.taken.notify_waiters();
            return Poll::Ready(take(&mut state.queue));
        }
        if let Some(poller) = poller {
            state.poller = Some(poller.clone());
        }
        if state.is_closed { Poll::Ready(None) } else { Poll::Pending }
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        self.wake(&mut state);
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    fn wake(&self, state: &mut State) {
        self.arrived.notify_waiters();
        if let Some(poller) = state.poller.take() {
            poller.wake();
        }
    }
}
