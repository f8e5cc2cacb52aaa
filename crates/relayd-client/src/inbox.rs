//! The datagrams that wait for the caller.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;
use tokio::sync::mpsc;

/// A channel wakes only its last poller. This lets `recv` and `poll_recv` wait at once.
pub(crate) struct Inbox<T> {
    channel: Mutex<mpsc::Receiver<T>>,
    /// Makes concurrent calls of `recv` take turns.
    turn: tokio::sync::Mutex<()>,
    waiters: Arc<Waiters>,
}

#[derive(Default)]
struct Waiters(Mutex<[Option<Waker>; 2]>);

#[derive(Clone, Copy)]
enum Caller {
    Recv,
    PollRecv,
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        let wakers = std::mem::take(&mut *self.0.lock());
        wakers.into_iter().flatten().for_each(Waker::wake);
    }
}

impl<T> Inbox<T> {
    pub fn new(channel: mpsc::Receiver<T>) -> Self {
        Self { channel: Mutex::new(channel), turn: tokio::sync::Mutex::new(()), waiters: Arc::default() }
    }

    pub async fn recv(&self) -> Option<T> {
        let _turn = self.turn.lock().await;
        poll_fn(|cx| self.poll(Caller::Recv, cx)).await
    }

    pub fn poll_recv(&self, cx: &mut Context<'_>) -> Poll<Option<T>> {
        self.poll(Caller::PollRecv, cx)
    }

    fn poll(&self, caller: Caller, cx: &mut Context<'_>) -> Poll<Option<T>> {
        self.waiters.0.lock()[caller as usize] = Some(cx.waker().clone());
        self.channel.lock().poll_recv(&mut Context::from_waker(&self.waiters.clone().into()))
    }
}
