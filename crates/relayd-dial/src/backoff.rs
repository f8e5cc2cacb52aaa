use std::time::Duration;

/// Pauses between dials. They double, with jitter so that those who failed together do not return together.
#[derive(Debug)]
pub struct Backoff {
    /// The first and the longest.
    bounds: [Duration; 2],
    next: Duration,
}

impl Backoff {
    pub fn new(bounds: [Duration; 2]) -> Self {
        Self { bounds, next: bounds[0] }
    }

    /// Starts afresh if a connection has outlasted the longest pause, and says whether it had.
    pub fn note_connection(&mut self, lasted: Duration) -> bool {
        let was_steady = lasted > self.bounds[1];
        if was_steady {
            self.next = self.bounds[0];
        }
        was_steady
    }

    pub fn pause(&mut self) -> Duration {
        let pause = self.next.mul_f32(rand::random_range(0.75..1.0));
        self.next = (self.next * 2).min(self.bounds[1]);
        pause
    }
}
