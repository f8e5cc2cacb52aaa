//! The half of a connection's task that writes.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::task::Poll;

use relayd_common::limits::derp::MIN_BURST_BYTES;
use relayd_common::limits::front_door::WEBSOCKET_CLOSE;
use relayd_derp::{Close, Parcel, WebSocket};

use super::conn::{Conn, Write};
use super::shard::Shard;

impl Conn {
    pub(super) async fn write(&self, shard: &Shard) -> Result<Infallible, Close> {
        let counters = shard.counters();
        let mut batch = Vec::new();
        loop {
            let has_work = poll_fn(|_| match (self.has_work(shard), shard.draining.get()) {
                (false, false) => {
                    // What it was woken for may have been dropped meanwhile.
                    self.set_woken(None, shard);
                    Poll::Pending
                }
                (has_work, _) => Poll::Ready(has_work),
            });
            if !has_work.await {
                // Closing now could reset the connection and lose its last packets, so the reader ends it.
                Box::pin(self.finish(shard, Close::Shutdown)).await.map_err(|_| Close::WriteFailed)?;
                return std::future::pending().await;
            }
            let mut write = self.begin_write(shard, &mut batch)?;
            let mut written = 0;
            while !batch.is_empty() {
                let others = shard.pressure.woken_writers();
                let bytes = self.stream.write(&mut batch, others).await.map_err(write_failure)?;
                self.stream.advance(&mut batch, bytes, &mut shard.memory.borrow_mut().pool, &shard.buffers);
                written += bytes;
                write.progressed = shard.derp.core.clock.now();
                self.holds.borrow_mut().note_written(bytes, write.progressed);
                self.writing.set(Some(write));
            }
            self.writing.set(None);
            self.count_pinned(shard);
            let burst = &mut self.queue().burst;
            if burst.note_write(written, write.progressed.since(write.since)) {
                self.stream.limit_unsent(burst.limit());
            }
            let total = if self.connection.is_mesh() { &counters.sent_in_mesh } else { &counters.sent };
            for volume in [&self.connection.sent, total] {
                volume.add(write.load.packets.into(), write.load.bytes.into());
            }
        }
    }

    /// Tops the queue up with news for a watcher, and says whether there is anything to write.
    #[inline]
    fn has_work(&self, shard: &Shard) -> bool {
        if let Some(watcher) = self.watcher.get()
            && let frames = watcher.next_frames(&shard.derp.core.table)
            && !frames.is_empty()
        {
            self.enqueue(Parcel::control(self.connection.route, frames), shard, shard.derp.core.clock.now());
        }
        !self.queue.borrow().is_empty() || self.websocket.as_ref().is_some_and(|ws| ws.borrow().owes_pong())
    }

    /// Moves what is next in the queue into `batch`, ready for the socket.
    #[inline]
    fn begin_write(&self, shard: &Shard, batch: &mut Vec<Vec<u8>>) -> Result<Write, Close> {
        let now = shard.derp.core.clock.now();
        let mut memory = shard.memory.borrow_mut();
        // What stays in the queue can be dropped, so that memory never has to be won back by a close.
        let most = if shard.pressure.is_filling() { MIN_BURST_BYTES } else { usize::MAX };
        let load = self.queue().take_up_to(most, batch, &mut memory, &shard.counters().discards, now);
        if let Some(websocket) = &self.websocket {
            websocket.borrow_mut().encode(batch, &mut memory.pool);
        }
        let sealed = self.stream.seal(batch, &mut memory.pool, &shard.buffers);
        drop(memory);
        if shard.pressure.is_filling() {
            // The write may wait long, and should not pin a whole pooled buffer meanwhile.
            batch
                .iter_mut()
                .filter(|buffer| buffer.len() < buffer.capacity() / 2)
                .for_each(Vec::shrink_to_fit);
        }
        let write = Write { load, bytes: batch.iter().map(Vec::capacity).sum(), since: now, progressed: now };
        self.writing.set(Some(write));
        self.set_woken(None, shard);
        self.count_pinned(shard);
        shard.release_senders(self);
        shard.relieve(now);
        sealed.map(|()| write).map_err(|_| Close::TlsFailed)
    }

    /// Ends the writing half in good order.
    async fn finish(&self, shard: &Shard, reason: Close) -> io::Result<()> {
        if self.websocket.is_some() {
            let mut batch = vec![WebSocket::close_frame(reason)];
            self.stream.seal(&mut batch, &mut shard.memory.borrow_mut().pool, &shard.buffers)?;
            while !batch.is_empty() {
                let bytes = self.stream.write(&mut batch, 0).await?;
                self.stream.advance(&mut batch, bytes, &mut shard.memory.borrow_mut().pool, &shard.buffers);
            }
        }
        self.stream.finish().await
    }

    /// Whether a connection that has ended can still be sent a WebSocket's close frame.
    pub fn owes_close_frame(&self, reason: Close) -> bool {
        let is_at_boundary = self.writing.get().is_none();
        self.websocket.is_some() && is_at_boundary && !matches!(reason, Close::Shutdown | Close::MemoryBudget)
    }

    /// Then reads on for a moment: closing with bytes unread would reset the connection, and lose the frame.
    pub async fn send_close_frame(&self, shard: &Shard, reason: Close) {
        let closing = async {
            let mut reader = self.stream.reader();
            if self.finish(shard, reason).await.is_ok() {
                while reader.read(&shard.buffers).await.is_ok() {}
            }
        };
        let _ = tokio::time::timeout(WEBSOCKET_CLOSE, closing).await;
    }
}

fn write_failure(error: io::Error) -> Close {
    if error.kind() == ErrorKind::Unsupported { Close::TlsRekeyUnsupported } else { Close::WriteFailed }
}
