//! Waking less: when a busy connection waits to let its packets gather, and when it moves to its peer's shard.

use std::time::Duration;

use relayd_common::Moment;

/// What the kernel may add to a sleep. A pause is shorter by this much, so that it ends within the delay.
const SLEEP_OVERSHOOT: Duration = Duration::from_micros(100);
/// Wake-ups in close succession, each for a packet that answered none, before a connection begins to pause.
const BUSY_WAKEUPS: u32 = 4;
/// Packets in one wake-up from which a connection that is not pausing has no need to.
const NATURAL_BATCH: u32 = 8;
/// Packets that are worth a wake-up. Pauses that gather more shrink towards half of the delay.
const GOOD_BATCH: u32 = 10;
/// Packets that one pause should gather at most. More make the next pause shorter.
const FULL_BATCH: u32 = 64;
/// Pauses in a row that gathered too little, after which a connection stops pausing.
const IDLE_PAUSES: u32 = 2;
/// How long a connection does not pause after pauses that never gathered anything.
const PAUSE_BACKOFF: Duration = Duration::from_millis(100);
/// The least time over which a connection's traffic is judged.
pub const MOVE_WINDOW: Duration = Duration::from_millis(250);
/// Packets a second that a connection must send to be worth moving.
const MOVE_RATE: u64 = 100;
/// How long a connection stays after its first move. Each further move doubles that.
const MOVE_HOLD: Duration = Duration::from_secs(30);
/// Packets a second, in and out, that one shard takes with ease. Above it a move must even the load, and above twice that a shard gives connections away.
const EASY_LOAD: u64 = 100_000;

/// What one read of a connection brought.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wakeup {
    pub packets: u32,
    /// Those whose sender had been sent nothing since its packet before. A ping-pong has none.
    pub streamed: u32,
}

#[derive(Debug)]
pub struct Moderation {
    longest: Duration,
    /// Its last read.
    idle_since: Moment,
    state: State,
    not_before: Moment,
}

#[derive(Debug)]
enum State {
    Watching { close_wakeups: u32 },
    Pausing { length: Duration, in_vain: u32, has_gathered: bool },
}

impl Moderation {
    /// No packet waits longer than `delay`.
    pub fn new(delay: Duration) -> Self {
        Self {
            longest: delay.saturating_sub(SLEEP_OVERSHOOT).max(delay / 2),
            idle_since: Moment::START,
            state: State::Watching { close_wakeups: 0 },
            not_before: Moment::START,
        }
    }

    /// Call it after each read, also one that brought nothing. Returns how long to wait before the next.
    pub fn pause_after(&mut self, wakeup: Wakeup, now: Moment) -> Option<Duration> {
        let gap = now.since(std::mem::replace(&mut self.idle_since, now));
        self.state = match self.state {
            State::Watching { close_wakeups } => {
                let is_close = gap < self.longest / 2 && wakeup.packets < NATURAL_BATCH;
                let close_wakeups =
                    if is_close { close_wakeups.saturating_add(wakeup.streamed.min(1)) } else { 0 };
                if close_wakeups >= BUSY_WAKEUPS && now >= self.not_before {
                    let length = (gap * GOOD_BATCH).clamp(self.longest / 2, self.longest);
                    State::Pausing { length, in_vain: 0, has_gathered: false }
                } else {
                    State::Watching { close_wakeups }
                }
            }
            State::Pausing { length, in_vain, has_gathered } => {
                let gathered = wakeup.streamed > 0 && wakeup.packets > 1;
                let in_vain = if gathered { 0 } else { in_vain + 1 };
                let length = self.next_length(length, wakeup.packets);
                if in_vain >= IDLE_PAUSES && !has_gathered {
                    // The sender waits for each packet to arrive, by some other way than this relay.
                    self.not_before = now + PAUSE_BACKOFF;
                }
                let has_rested = gap > self.longest * 4;
                if in_vain >= IDLE_PAUSES || has_rested || length < self.longest / 8 {
                    State::Watching { close_wakeups: 0 }
                } else {
                    State::Pausing { length, in_vain, has_gathered: has_gathered || gathered }
                }
            }
        };
        match self.state {
            State::Watching { .. } => None,
            State::Pausing { length, .. } => Some(length),
        }
    }

    /// Beyond a good batch a longer pause saves the relay little, and slows the TCP stream inside the tunnel.
    fn next_length(&self, length: Duration, gathered: u32) -> Duration {
        let step = self.longest / 8;
        let half = self.longest / 2;
        if gathered <= GOOD_BATCH {
            (length + step).min(self.longest)
        } else if gathered > FULL_BATCH {
            length / 2
        } else if length > half {
            (length - step).max(half)
        } else if gathered < FULL_BATCH / 2 {
            (length * 2).min(half)
        } else {
            length
        }
    }
}

// Decides when a connection moves to the shard of those that it talks to, so that a packet wakes one thread.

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
    use relayd_common::limits::wakeups::BATCH_DELAY;

    use super::*;

    /// The wake-ups and the pauses of one second, in which `next` says what a pause of some microseconds gathers
    /// and when the shard wakes for it.
    fn second(delay: Duration, next: impl Fn(u64) -> (Wakeup, u64)) -> (usize, Vec<Duration>) {
        let mut moderation = Moderation::new(delay);
        let mut pauses = Vec::new();
        let mut pause = None;
        let mut micros = 0;
        for wakeups in 0.. {
            if micros >= 1_000_000 {
                return (wakeups, pauses);
            }
            let (wakeup, after) = next(pause.map_or(0, |pause: Duration| pause.as_micros() as u64));
            micros += after;
            pause = moderation.pause_after(wakeup, Moment::from_micros(micros));
            pauses.extend(pause);
        }
        unreachable!()
    }

    fn stream(micros_apart: u64) -> impl Fn(u64) -> (Wakeup, u64) {
        move |paused| {
            let packets = (paused / micros_apart).max(1) as u32;
            (Wakeup { packets, streamed: packets }, paused.max(micros_apart))
        }
    }

    #[test]
    fn a_stream_is_gathered_within_the_delay() {
        let (wakeups, pauses) = second(BATCH_DELAY, stream(100));
        assert!(wakeups < 1200 && pauses.iter().all(|&pause| pause + SLEEP_OVERSHOOT <= BATCH_DELAY));
        let (_, pauses) = second(BATCH_DELAY, stream(5));
        assert!(pauses.last().unwrap().as_micros() / 5 <= FULL_BATCH.into());
        assert_eq!(second(Duration::ZERO, stream(100)), (10_000, Vec::new()));
    }

    #[test]
    fn a_faster_stream_waits_less() {
        let settled = |micros_apart| second(BATCH_DELAY, stream(micros_apart)).1.last().unwrap().as_micros();
        assert_eq!([100, 25, 8].map(settled), [900, 450, 450]);
        assert!((550..800).contains(&settled(50)));
    }

    #[test]
    fn a_quiet_relay_a_ping_pong_and_whole_batches_never_wait() {
        assert_eq!(second(BATCH_DELAY, stream(2000)).1, []);
        assert_eq!(second(BATCH_DELAY, |_| (Wakeup { packets: 1, streamed: 0 }, 30)).1, []);
        assert_eq!(second(BATCH_DELAY, |_| (Wakeup { packets: 16, streamed: 16 }, 30)).1, []);
    }

    #[test]
    fn a_sender_that_waits_for_each_packet_loses_little_to_trials() {
        let (_, pauses) = second(BATCH_DELAY, |paused| (Wakeup { packets: 1, streamed: 1 }, paused.max(30)));
        assert!(pauses.iter().sum::<Duration>() < Duration::from_millis(20));
    }
}

#[cfg(test)]
mod affinity_tests {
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
