//! One sender and its receiver, whatever carries their packets.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use hdrhistogram::Histogram;
use relayd_common::limits::load::MAX_DURATION;
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, sleep_until};

use crate::Report;
use crate::payload::{Payloads, STAMP_LEN, Stamp};

/// How long packets may still arrive after the last is sent. Later ones count as lost.
pub(crate) const DRAIN: Duration = Duration::from_secs(2);
/// How long a full window waits with nothing arriving, before its packets are taken for lost.
const WINDOW_STALL: Duration = Duration::from_millis(250);

/// The sending client.
pub(crate) trait SendHalf {
    /// Sends the packets together.
    async fn send(
        &mut self,
        packets: impl Iterator<Item = ([u8; STAMP_LEN], &'static [u8])>,
    ) -> io::Result<()>;
}

/// The receiving client.
pub(crate) trait ReceiveHalf {
    /// Waits, and hands over what came: a payload, or `None` for one with the wrong header or sender.
    async fn receive(&mut self, on_packet: impl FnMut(Option<&[u8]>)) -> io::Result<()>;
}

/// When a flow sends.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Schedule {
    Window(u64),
    Flood,
    Every { interval: Duration, first: Duration },
}

/// The sums of several flows.
pub(crate) struct Totals {
    pub report: Report,
    /// In nanoseconds.
    pub delays: Histogram<u64>,
}

impl Totals {
    pub fn shared() -> io::Result<Rc<RefCell<Self>>> {
        let longest = (MAX_DURATION + DRAIN).as_nanos() as u64;
        let delays = Histogram::new_with_max(longest, 2).map_err(io::Error::other)?;
        Ok(Rc::new(RefCell::new(Self { report: Report::default(), delays })))
    }
}

pub(crate) struct Pairing {
    payloads: Payloads,
    start: Instant,
    totals: Rc<RefCell<Totals>>,
    sent: Cell<u64>,
    /// The sequence number after the highest that has arrived.
    expected: Cell<u64>,
    /// Packets before this one no longer take up the window.
    presumed_lost: Cell<u64>,
    progress: Notify,
    stopped: Cell<bool>,
}

impl Pairing {
    pub fn new(size: usize, start: Instant, totals: Rc<RefCell<Totals>>) -> Self {
        Self {
            payloads: Payloads::new(size),
            start,
            totals,
            sent: Cell::new(0),
            expected: Cell::new(0),
            presumed_lost: Cell::new(0),
            progress: Notify::new(),
            stopped: Cell::new(false),
        }
    }

    /// Ends the sending before its time.
    pub fn stop(&self) {
        self.stopped.set(true);
    }

    /// Sends for `duration`, and then waits for the last packet to arrive. The caller bounds that wait.
    pub async fn send(
        &self,
        sending: &mut impl SendHalf,
        schedule: Schedule,
        burst: u64,
        duration: Duration,
    ) -> io::Result<()> {
        loop {
            let count = match schedule {
                Schedule::Window(window) => {
                    // Waiting for a whole burst keeps the writes large.
                    let count = burst.min(window);
                    self.until(|| self.in_flight() + count <= window).await;
                    count
                }
                Schedule::Flood => {
                    yield_now().await;
                    burst
                }
                Schedule::Every { interval, first } => {
                    let due = first + interval.mul_f64((self.sent.get() / burst) as f64);
                    if due >= duration {
                        break;
                    }
                    // A sender that is behind catches up, but lets the receivers run between bursts.
                    if due > self.start.elapsed() {
                        sleep_until(self.start + due).await
                    } else {
                        yield_now().await
                    }
                    burst
                }
            };
            let now = self.start.elapsed();
            if now >= duration || self.stopped.get() {
                break;
            }
            let sent_at = now.as_nanos() as u64;
            sending
                .send(self.number(count).map(|sequence| self.payloads.make(Stamp { sequence, sent_at })))
                .await?;
        }
        self.until(|| self.expected.get() >= self.sent.get()).await;
        Ok(())
    }

    /// Ends only on an error.
    pub async fn receive(&self, receiving: &mut impl ReceiveHalf) -> io::Result<()> {
        loop {
            let mut now = None;
            receiving
                .receive(|packet| self.record(packet, *now.get_or_insert_with(|| self.start.elapsed())))
                .await?;
            self.progress.notify_one();
        }
    }

    /// Reopens a window whose packets were all lost. It never ends.
    pub async fn watch_for_stalls(&self) -> io::Result<()> {
        loop {
            let before = (self.sent.get(), self.expected.get());
            sleep(WINDOW_STALL).await;
            if before == (self.sent.get(), self.expected.get()) {
                self.presumed_lost.set(self.sent.get());
                self.progress.notify_one();
            }
        }
    }

    fn number(&self, count: u64) -> Range<u64> {
        self.totals.borrow_mut().report.sent += count;
        self.sent.replace(self.sent.get() + count)..self.sent.get()
    }

    fn in_flight(&self) -> u64 {
        self.sent.get().saturating_sub(self.expected.get().max(self.presumed_lost.get()))
    }

    async fn until(&self, condition: impl Fn() -> bool) {
        while !condition() {
            self.progress.notified().await;
        }
    }

    #[inline]
    fn record(&self, packet: Option<&[u8]>, now: Duration) {
        let Totals { report, delays } = &mut *self.totals.borrow_mut();
        let stamp = packet.and_then(|packet| self.payloads.check(packet));
        match stamp.filter(|stamp| stamp.sequence < self.sent.get()) {
            None => report.corrupt += 1,
            Some(stamp) if stamp.sequence < self.expected.get() => report.reordered += 1,
            Some(stamp) => {
                self.expected.set(stamp.sequence + 1);
                report.packets += 1;
                report.bytes += packet.map_or(0, <[u8]>::len) as u64;
                report.elapsed = now;
                delays.saturating_record((now.as_nanos() as u64).saturating_sub(stamp.sent_at));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_loss_from_reordering_and_corruption() {
        let flow = Pairing::new(40, Instant::now(), Totals::shared().unwrap());
        flow.number(5);
        for sequence in [0, 2, 1, 2, 4, 5] {
            let (head, body) = flow.payloads.make(Stamp { sequence, sent_at: 10 });
            flow.record(Some(&[&head, body].concat()), Duration::from_nanos(110));
        }
        flow.record(Some(&[0; 40]), Duration::ZERO);
        flow.record(None, Duration::ZERO);
        let Totals { report, delays } = &*flow.totals.borrow();
        assert_eq!((report.packets, report.bytes, report.lost()), (3, 120, 2));
        assert_eq!((report.reordered, report.corrupt, delays.max()), (2, 3, 100));
    }

    struct BlackHole;

    impl SendHalf for BlackHole {
        async fn send(&mut self, _: impl Iterator) -> io::Result<()> {
            Ok(())
        }
    }

    #[tokio::test]
    async fn a_window_reopens_after_all_of_it_is_lost() {
        let flow = Pairing::new(40, Instant::now(), Totals::shared().unwrap());
        let mut sending = BlackHole;
        let second_window = async {
            while flow.sent.get() <= 4 {
                sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::select! {
            _ = flow.send(&mut sending, Schedule::Window(4), 2, MAX_DURATION) => {}
            _ = flow.watch_for_stalls() => {}
            _ = tokio::time::timeout(Duration::from_secs(20), second_window) => {}
        }
        assert!(flow.sent.get() >= 8 && flow.in_flight() == 4);
    }
}
