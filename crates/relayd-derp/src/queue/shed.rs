//! Who loses packets when the queues of one shard hold too much together.

use std::ops::DerefMut;

use relayd_common::Moment;
use relayd_common::limits::derp::LIGHT_FLOW_BYTES;

use super::{QueueMemory, SendQueue};
use crate::{Discard, Discards};

impl QueueMemory {
    /// Drops packets until an eighth of the budget is free, so that a look at every queue is rare.
    ///
    /// The longest queues are cut to one length. The bulk senders of receivers that are behind lose first, then
    /// their light senders, and only then receivers that keep up.
    #[cold]
    pub fn shed(
        &mut self,
        queues: &mut [impl DerefMut<Target = SendQueue>],
        discards: &Discards,
        now: Moment,
    ) {
        for (only_behind, spared) in [(true, LIGHT_FLOW_BYTES), (true, 0), (false, 0)] {
            let excess = self.used.saturating_sub(self.budget / 8 * 7);
            if excess == 0 {
                return;
            }
            let mut victims: Vec<_> =
                queues.iter_mut().filter(|queue| !only_behind || queue.is_behind(now)).collect();
            let level = water_level(victims.iter().map(|queue| queue.bytes()).collect(), excess);
            for queue in &mut victims {
                queue.cut_to(level, spared, Discard::MemoryBudget, self, discards);
            }
        }
    }
}

/// The greatest length to which cutting all of `lengths` frees `excess`, or zero.
fn water_level(mut lengths: Vec<usize>, excess: usize) -> usize {
    lengths.sort_unstable_by(|a, b| b.cmp(a));
    let mut above = 0;
    for (place, length) in lengths.iter().enumerate() {
        above += length;
        let level = above.saturating_sub(excess) / (place + 1);
        if lengths.get(place + 1).is_none_or(|&next| level >= next) {
            return level;
        }
    }
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_are_cut_to_one_level() {
        let level = |excess| water_level(vec![10, 100, 60], excess);
        assert_eq!([20, 40, 60, 140, 143, 999].map(level), [80, 60, 50, 10, 9, 0]);
    }
}
