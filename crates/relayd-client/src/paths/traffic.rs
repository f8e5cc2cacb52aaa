//! Counts one peer's payloads. That says whether it is busy enough for UDP, and feeds the steering of what is sent to it.

use std::time::Duration;

use relayd_common::{Moment, TcpInfo};
use relayd_steering::{ACKNOWLEDGEMENT_BYTES, BULK_BYTES, LOOK, Look, Losses, Memory, Reach, Steering, Way};

use super::endpoint::RoundTrips;

/// So many payloads within this time make a peer busy. WireGuard's keepalives and handshakes stay below that, and would cost
/// far less than the probes that UDP needs.
const BUSY: (u32, Duration) = (8, Duration::from_secs(5));
/// How long it then stays busy.
const BUSY_TIME: Duration = Duration::from_secs(15);

pub(super) struct Traffic {
    pub busy_until: Moment,
    /// The payloads since this moment.
    recent: (u32, Moment),
    look: Look,
    steering: Steering,
    memory: Memory,
    pub way: Way,
    /// Small payloads by UDP. The relay may move large ones to DERP, so only these show what the path loses.
    pub small_sent: u64,
    small_came: u64,
    /// What the peer had sent and what had come, at its first report.
    first_report: Option<(u64, u64)>,
}

impl Traffic {
    /// A new peer is busy, so that its first payload starts the search for UDP.
    pub fn new(now: Moment) -> Self {
        Self {
            busy_until: now + BUSY_TIME,
            recent: (0, now),
            look: Look::default(),
            steering: Steering::default(),
            memory: Memory::default(),
            way: Way::Udp,
            small_sent: 0,
            small_came: 0,
            first_report: None,
        }
    }

    pub fn is_busy(&self, now: Moment) -> bool {
        now < self.busy_until
    }

    pub fn wake(&mut self, now: Moment) {
        self.busy_until = now + BUSY_TIME;
    }

    pub fn allows_udp(&self, size: usize) -> bool {
        size < BULK_BYTES || self.way != Way::Bridged
    }

    pub fn on_sent(&mut self, size: usize, by_udp: bool, now: Moment) {
        self.look.sent.packets += 1;
        self.look.sent.bytes += size as u64;
        self.small_sent += u64::from(by_udp && size < BULK_BYTES);
        self.count(now);
    }

    pub fn on_received(&mut self, size: usize, by_udp: bool, now: Moment) {
        self.look.returned.packets += 1;
        self.look.returned.bytes += size as u64;
        self.look.acknowledgements += u64::from(size <= ACKNOWLEDGEMENT_BYTES);
        self.small_came += u64::from(by_udp && size < BULK_BYTES);
        self.count(now);
    }

    fn count(&mut self, now: Moment) {
        if now.since(self.recent.1) > BUSY.1 {
            self.recent = (0, now);
        }
        self.recent.0 = self.recent.0.saturating_add(1);
        if self.recent.0 >= BUSY.0 {
            self.wake(now);
        }
    }

    /// The peer's ping says how many small payloads it has sent by UDP. What the way back loses stands for the link.
    pub fn on_report(&mut self, sent: u64) {
        let first = self.first_report.filter(|&(first, _)| first <= sent).unwrap_or((sent, self.small_came));
        self.first_report = Some(first);
        let sent = sent - first.0;
        self.look.download = Losses { sent, lost: sent.saturating_sub(self.small_came - first.1) };
        self.look.returned_losses = self.look.download;
    }

    /// Looks at the counts, if that is due.
    pub fn steer(&mut self, RoundTrips { least, latest }: RoundTrips, reach: Reach, now: Moment) {
        if now.since(self.look.at) < LOOK {
            return;
        }
        let [round_trip_micros, smoothed_micros] = [least, latest].map(|time| time.as_micros() as u32);
        let is_full = TcpInfo { round_trip_micros, smoothed_micros, ..TcpInfo::default() }.is_full();
        self.look = Look { at: now, round_trip: least, reach, is_full, ..self.look };
        self.way = self.steering.steer(self.look, &mut self.memory);
    }

    /// What was learned of the link does not hold on another network.
    pub fn moved(&mut self) {
        (self.steering, self.memory, self.way) = Default::default();
    }
}
