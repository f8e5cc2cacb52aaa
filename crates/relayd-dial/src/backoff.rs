use std::time::Duration;

/// Pauses between dials. They double, with jitter so that clients do not all redial at once.
#[derive(Debug)]
pub struct Backoff {
    /// The first pause and the longest.
    bounds: [Duration; 2],
    next: Duration,
}

impl Backoff {
    pub fn new(bounds: [Duration; 2]) -> Self {
        Self { bounds, next: bounds[0] }
    }

    /// Resets the pause, and returns true, if a connection lasted longer than the longest pause.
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
