use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use relayd_common::Reason;
use relayd_sessions::Route;

use super::*;

struct Rig {
    queue: SendQueue,
    memory: QueueMemory,
    discards: Tally<Discard>,
    now: Moment,
    next_number: u32,
}

impl Rig {
    fn new(budget: usize) -> Self {
        let (queue, discards, now, next_number) = Default::default();
        Self { queue, memory: QueueMemory::new(Pool::default(), budget), discards, now, next_number }
    }

    /// Queues one packet: its length, its sender, a number that counts up, and padding.
    fn push(&mut self, sender: u32, lane: Lane, length: usize) {
        let mut frames = self.memory.pool.take(length);
        frames.extend([length as u32, sender, self.next_number].map(u32::to_le_bytes).as_flattened());
        frames.resize(length, 0);
        self.next_number += 1;
        let (from, load) = (Route::new(0, 0, sender), Load::packet(&frames));
        self.queue.push(
            Parcel { from, to: from, lane, load, frames },
            &mut self.memory,
            &self.discards,
            self.now,
        );
    }

    /// The senders and numbers in the next write.
    fn take(&mut self) -> Vec<(u32, u32)> {
        let mut batch = Vec::new();
        let load = self.queue.take(&mut batch, &mut self.memory, &self.discards, self.now);
        let (written, mut packets, mut at) = (batch.concat(), Vec::new(), 0);
        let word = |at: usize| u32::from_le_bytes(written[at..at + 4].try_into().unwrap());
        while at < written.len() {
            packets.push((word(at + 4), word(at + 8)));
            at += word(at) as usize;
        }
        assert_eq!((at, load), (written.len(), Load { packets: packets.len() as u32, bytes: at as u32 }));
        assert!(at <= WRITE_BYTES);
        packets
    }

    fn drain(&mut self) -> Vec<(u32, u32)> {
        std::iter::from_fn(|| (!self.queue.is_empty()).then(|| self.take())).flatten().collect()
    }
}

#[test]
fn the_heaviest_sender_loses_and_a_light_one_neither_loses_nor_waits() {
    let mut rig = Rig::new(usize::MAX);
    for round in 0..10_000 {
        rig.push(1, Lane::Data, 1400);
        if round % 1000 == 0 {
            rig.push(2, Lane::Data, 1400);
        }
    }
    assert!(rig.queue.bytes() <= QUEUE_BYTES && rig.discards.get(Discard::QueueFull) > 6000);
    assert_eq!(rig.take().iter().filter(|(sender, _)| *sender == 2).count(), 10);
}

#[test]
fn control_and_disco_overtake_data() {
    let mut rig = Rig::new(usize::MAX);
    for (sender, lane) in [(3, Lane::Data), (2, Lane::Disco), (1, Lane::Control)] {
        rig.push(sender, lane, 100);
    }
    assert_eq!(rig.take(), [(1, 2), (2, 1), (3, 0)]);
}

#[test]
fn stale_packets_are_dropped_and_control_frames_are_not() {
    let mut rig = Rig::new(usize::MAX);
    for lane in [Lane::Control, Lane::Disco, Lane::Data] {
        rig.push(1, lane, 100);
    }
    rig.now = rig.now + QUEUE_AGE + Duration::from_millis(1);
    rig.push(1, Lane::Data, 100);
    assert_eq!((rig.take(), rig.discards.get(Discard::Stale)), (vec![(1, 0), (1, 3)], 2));
}

#[test]
fn a_spent_budget_costs_only_a_receiver_that_is_behind() {
    let mut rig = Rig::new(0);
    (0..100).for_each(|_| rig.push(1, Lane::Data, 1400));
    assert_eq!(rig.discards.get(Discard::MemoryBudget), 0);
    rig.now = rig.now + QUEUE_BEHIND * 2;
    rig.push(1, Lane::Data, 1400);
    assert!(rig.queue.bytes() <= QUEUE_BYTES_WHEN_SHORT);
    assert_eq!(rig.drain().len() as u64 + rig.discards.get(Discard::MemoryBudget), 101);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 48, ..Default::default() })]

    #[test]
    fn every_packet_is_written_in_order_or_counted(
        budget in prop_oneof![Just(usize::MAX), 0..500_000usize],
        steps in prop::collection::vec((0..20, 0..5u32, prop_oneof![12..1500usize, 12..65_600usize]), 0..400),
    ) {
        let (mut rig, mut written) = (Rig::new(budget), Vec::new());
        for (action, sender, size) in steps {
            match action {
                0 => written.extend(rig.take()),
                1 => rig.now = rig.now + Duration::from_micros(size as u64 * 4),
                _ => rig.push(sender, Lane::Data, size),
            }
            prop_assert!(rig.queue.bytes() <= QUEUE_BYTES);
        }
        rig.queue.abandon(&mut rig.memory, &rig.discards);
        let dropped: u64 = Discard::ALL.iter().map(|&reason| rig.discards.get(reason)).sum();
        prop_assert_eq!((written.len() as u64 + dropped, rig.memory.used), (u64::from(rig.next_number), 0));
        for sender in 0..5 {
            prop_assert!(written.iter().filter(|packet| packet.0 == sender).is_sorted());
        }
    }
}
