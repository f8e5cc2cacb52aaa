//! Decides when a connection moves to the shard of those that it talks to, so that a packet wakes one thread.

use relayd_common::Moment;
use relayd_common::limits::wakeups::{EASY_LOAD, MOVE_HOLD, MOVE_RATE, MOVE_WINDOW};

/// Where one connection's packets have gone since its window began.
#[derive(Debug, Default)]
pub struct Affinity {
    /// Boyer and Moore's majority vote: the shard that leads, and by how many packets.
    leader: u8,
    lead: u32,
    packets: u32,
    /// The packets that had been written to it when the window began.
    written: u64,
    since: Moment,
    moves: u8,
    stays_until: Moment,
}

/// A shard to go to, and the packets a second, in and out, that go with the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub to: usize,
    pub load: u64,
}

impl Affinity {
    #[inline]
    pub fn vote(&mut self, shard: usize, packets: u32) {
        self.packets = self.packets.saturating_add(packets);
        if usize::from(self.leader) == shard {
            self.lead = self.lead.saturating_add(packets);
        } else {
            self.leader = if packets > self.lead { shard as u8 } else { self.leader };
            self.lead = self.lead.abs_diff(packets);
        }
    }

    #[inline]
    pub fn is_due(&self, now: Moment) -> bool {
        now.since(self.since) >= MOVE_WINDOW
    }

    /// Ends the window. `written` counts all packets to the connection, and `loads` is each shard's packets a second.
    pub fn judge(&mut self, here: usize, written: u64, loads: &[u64], now: Moment) -> Option<Move> {
        let micros = now.since(std::mem::replace(&mut self.since, now)).as_micros().max(1) as u64;
        let sent = u64::from(std::mem::take(&mut self.packets));
        let has_majority = u64::from(std::mem::take(&mut self.lead)) * 2 >= sent;
        let load = (sent + written - std::mem::replace(&mut self.written, written)) * 1_000_000 / micros;
        if sent * 1_000_000 / micros < MOVE_RATE || now < self.stays_until {
            return None;
        }
        let mean = loads.iter().sum::<u64>() / loads.len() as u64;
        let leader = usize::from(self.leader);
        let stays_even = loads[leader] <= loads[here] + (2 * load).max(mean / 4);
        let has_room = loads[leader] + load <= EASY_LOAD.max(mean + mean / 4);
        if leader != here && has_majority && stays_even && has_room {
            return Some(Move { to: leader, load });
        }
        let lightest = (0..loads.len()).min_by_key(|&shard| loads[shard])?;
        // Its peer may follow, and they must not overshoot. A pair that fills a shard alone is split.
        let is_lopsided = loads[here] - loads[lightest] >= (load + load / 2).max(mean);
        (loads[here] > 2 * EASY_LOAD && is_lopsided).then_some(Move { to: lightest, load })
    }

    pub fn note_moved(&mut self, now: Moment) {
        self.stays_until = now + MOVE_HOLD * (1 << self.moves);
        self.moves = (self.moves + 1).min(16);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs pairs that each pass `rate(second, pair)` packets a second both ways. Returns the shards and the moves.
    fn run(
        mut shards: Vec<[usize; 2]>,
        seconds: u64,
        rate: impl Fn(u64, usize) -> u32,
    ) -> (Vec<[usize; 2]>, u32) {
        let mut affinities: Vec<[Affinity; 2]> = shards.iter().map(|_| Default::default()).collect();
        let mut written = vec![0; shards.len()];
        let mut moves = 0;
        for second in 1..=seconds {
            let now = Moment::from_micros(second * 1_000_000);
            let mut loads = [0; 2];
            for (pair, both) in shards.iter().enumerate() {
                both.iter().for_each(|&shard| loads[shard] += 2 * u64::from(rate(second, pair)));
            }
            for (pair, both) in shards.iter_mut().enumerate() {
                written[pair] += u64::from(rate(second, pair));
                for (side, affinity) in affinities[pair].iter_mut().enumerate() {
                    affinity.vote(both[1 - side], rate(second, pair));
                    if let Some(Move { to, load }) = affinity.judge(both[side], written[pair], &loads, now) {
                        loads[both[side]] -= load;
                        loads[to] += load;
                        both[side] = to;
                        affinity.note_moved(now);
                        moves += 1;
                    }
                }
            }
        }
        (shards, moves)
    }

    #[test]
    fn pairs_meet_once_and_the_shards_stay_even() {
        let (shards, moves) = run(vec![[0, 1]; 20], 600, |_, _| 5000);
        assert!(shards.iter().all(|[a, b]| a == b) && moves == 20, "{shards:?}");
        assert!((8..=12).contains(&shards.iter().filter(|both| both[0] == 0).count()), "{shards:?}");
        assert_eq!(run(vec![[0, 1]], 600, |_, _| 10_000), (vec![[1, 1]], 1));
        assert_eq!(run(vec![[0, 1]], 600, |_, _| 20).1, 0);
    }

    #[test]
    fn a_shard_that_has_become_busy_gives_whole_pairs_away() {
        let (shards, _) = run(vec![[0, 0]; 8], 600, |_, _| 20_000);
        assert!(shards.iter().all(|[a, b]| a == b), "{shards:?}");
        assert!((3..=5).contains(&shards.iter().filter(|both| both[0] == 0).count()), "{shards:?}");
    }

    #[test]
    fn a_load_that_swings_cannot_make_a_pair_flap() {
        let (_, moves) = run(vec![[0, 1]], 3600, |second, _| if second % 2 == 0 { 1000 } else { 200_000 });
        assert!(moves <= 14, "{moves}");
    }
}
