use std::time::Duration;

/// Loss is averaged over about this many segments.
const LOSS_SEGMENTS: f32 = 10_000.0;
/// Less delay than this is no queue.
const QUEUE_MICROS: u32 = 3000;

/// What TCP has learned of the link to one client.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TcpInfo {
    /// The least that it has seen lately, which is the link's own.
    pub round_trip_micros: u32,
    /// The average, with any queue.
    pub smoothed_micros: u32,
    /// Those with data. Both counts wrap.
    pub segments: u32,
    pub retransmitted: u32,
    /// The part of its recent segments that were sent again.
    pub loss: f32,
    pub has_unacknowledged: bool,
    /// What it sends is not arriving.
    pub is_stalled: bool,
}

impl TcpInfo {
    pub fn round_trip(self) -> Option<Duration> {
        (self.segments > 0).then(|| Duration::from_micros(self.round_trip_micros.into()))
    }

    /// Whether a queue stands on the way.
    pub fn is_full(self) -> bool {
        self.smoothed_micros.saturating_sub(self.round_trip_micros)
            > self.round_trip_micros / 5 + QUEUE_MICROS
    }

    /// Works `loss` out from the reading before.
    pub fn after(self, before: Self) -> Self {
        let segments = self.segments.wrapping_sub(before.segments) as f32;
        let lost = self.retransmitted.wrapping_sub(before.retransmitted) as f32;
        let over = LOSS_SEGMENTS.min(self.segments as f32).max(segments).max(1.0);
        Self { loss: (before.loss + (lost - before.loss * segments) / over).clamp(0.0, 1.0), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loss_is_exact_at_first_and_then_forgets() {
        let reading = |segments, retransmitted| TcpInfo { segments, retransmitted, ..TcpInfo::default() };
        let mut info = reading(200, 4).after(reading(100, 0).after(TcpInfo::default()));
        assert_eq!(info.loss, 0.02);
        for second in 1..=20 {
            info = reading(4000 * second, 4).after(info);
        }
        assert!(info.loss < 1e-5, "{info:?}");
    }
}
