use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use relayd_common::{Pool, Reason};
use relayd_sessions::Route;

use super::{QUEUE_FLOWS, *};

struct Rig {
    queue: SendQueue,
    memory: QueueMemory,
    discards: Discards,
    now: Moment,
    next_number: u32,
}

impl Rig {
    fn new(budget: usize) -> Self {
        Self {
            queue: SendQueue::default(),
            memory: QueueMemory::new(Pool::default(), budget),
            discards: Discards::default(),
            now: Moment::START,
            next_number: 0,
        }
    }

    /// Queues one packet: its length, its sender, a number that counts up, and padding.
    fn push(&mut self, sender: u32, lane: Lane, length: usize) {
        let mut frames = self.memory.pool.take(length);
        frames.extend([length as u32, sender, self.next_number].map(u32::to_le_bytes).as_flattened());
        frames.resize(length, 0);
        self.next_number += 1;
        let from = Route::new(0, 0, sender);
        let load = PacketCount::packet(&frames);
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
        let written = batch.concat();
        let mut packets = Vec::new();
        let mut at = 0;
        let word = |at: usize| u32::from_le_bytes(written[at..at + 4].try_into().unwrap());
        while at < written.len() {
            packets.push((word(at + 4), word(at + 8)));
            at += word(at) as usize;
        }
        assert_eq!(
            (at, load),
            (written.len(), PacketCount { packets: packets.len() as u32, bytes: at as u32 })
        );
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
fn a_light_sender_loses_nothing_to_a_stall_that_makes_the_others_stale() {
    let mut rig = Rig::new(usize::MAX);
    (0..100).for_each(|_| rig.push(2, Lane::Data, 160));
    (0..300).for_each(|_| rig.push(1, Lane::Data, 1400));
    rig.now = rig.now + QUEUE_AGE * 2;
    assert_eq!((rig.take().len(), rig.discards.get(Discard::Stale)), (100, 300));
}

#[test]
fn a_spent_budget_costs_the_bulk_sender_of_the_receiver_that_is_behind() {
    const BUDGET: usize = 400_000;
    let mut rig = Rig::new(BUDGET);
    rig.push(2, Lane::Data, 200);
    (0..140).for_each(|_| rig.push(1, Lane::Data, 1400));
    let mut behind = std::mem::take(&mut rig.queue);
    rig.now = rig.now + QUEUE_BEHIND * 2;
    (0..200).for_each(|_| rig.push(3, Lane::Data, 1400));

    assert!(rig.memory.is_overdrawn());
    rig.memory.shed(&mut [&mut rig.queue, &mut behind], &rig.discards, rig.now);
    assert!(rig.memory.used() <= BUDGET / 8 * 7);
    assert_eq!(rig.drain().len(), 200);
    rig.queue = behind;
    let left = rig.drain();
    assert_eq!((left[0], left.len() as u64 + rig.discards.get(Discard::MemoryBudget)), ((2, 0), 141));
}

#[test]
fn a_small_packet_is_charged_what_it_takes_and_takes_little_once_queues_fill() {
    let mut rig = Rig::new(40_000);
    (0..300).for_each(|sender| rig.push(sender, Lane::Data, 77));
    assert!((300 * 250..300 * 450).contains(&rig.memory.used()), "{}", rig.memory.used());
    assert_eq!((rig.drain().len(), rig.memory.used()), (300, 0));
}

#[test]
fn senders_beyond_the_last_flow_keep_their_order() {
    let mut rig = Rig::new(usize::MAX);
    let mut written = Vec::new();
    let senders = 0..QUEUE_FLOWS as u32 + 100;
    for _ in 0..4 {
        senders.clone().for_each(|sender| rig.push(sender, Lane::Data, 1000));
        (0..3).for_each(|_| written.extend(rig.take()));
    }
    written.extend(rig.drain());
    assert_eq!(written.len(), 4 * senders.len());
    assert!(senders.into_iter().all(|sender| written.iter().filter(|packet| packet.0 == sender).is_sorted()));
}

/// A receiver that drains 1 MB/s for 20 s, offered three times that by `bulk` senders of `bulk_size` bytes. Returns
/// the longest wait of a sender that offers nine tenths of an equal share, or `None` if it lost a packet.
fn light_senders_wait(bulk: u32, stride: u32, bulk_size: usize, size: usize) -> Option<Duration> {
    const LIGHT: u32 = 0;
    let mut rig = Rig::new(usize::MAX);
    let mut waiting = std::collections::VecDeque::new();
    let mut longest = Duration::ZERO;
    let mut busy_until = Moment::START;
    let mut bulk_due = 0;
    let mut light_due = 0;
    let mut turn = 0;
    for millisecond in 0..21_000 {
        rig.now = Moment::START + Duration::from_millis(millisecond);
        bulk_due += 3000;
        while bulk_due >= bulk_size {
            turn = turn % bulk + 1;
            rig.push(turn * stride, Lane::Data, bulk_size);
            bulk_due -= bulk_size;
        }
        light_due += if millisecond < 20_000 { 900 / (bulk as usize + 1) } else { 0 };
        while light_due >= size {
            waiting.push_back((rig.next_number, rig.now));
            rig.push(LIGHT, Lane::Data, size);
            light_due -= size;
        }
        if rig.now >= busy_until {
            let mut bytes = 0;
            for (sender, number) in rig.take() {
                bytes += if sender == LIGHT { size } else { bulk_size };
                if sender == LIGHT {
                    let (_, since) = waiting.pop_front().filter(|&(expected, _)| expected == number)?;
                    longest = longest.max(rig.now.since(since));
                }
            }
            let taken = Duration::from_micros(bytes as u64);
            rig.queue.burst.note_write(bytes, taken);
            busy_until = rig.now + taken;
        }
    }
    waiting.is_empty().then_some(longest)
}

#[test]
fn a_sender_under_its_equal_share_loses_nothing_and_waits_little() {
    for (bulk, stride) in [(1, 1), (8, 251), (16, 512), (64, 1)] {
        for (bulk_size, size) in [(1400, 160), (15_400, 160), (15_400, 1400), (200, 1400), (15_400, 15_000)] {
            let wait = light_senders_wait(bulk, stride, bulk_size, size);
            // The first writes have the size of a fast receiver's, and take 100 ms.
            let is_short = wait.is_some_and(|wait| wait < Duration::from_millis(250));
            assert!(is_short, "{size} bytes beside {bulk} of {bulk_size}: {wait:?}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 48, ..Default::default() })]

    #[test]
    fn every_packet_is_written_in_order_or_counted(
        budget in prop_oneof![Just(usize::MAX), 0..500_000usize],
        steps in prop::collection::vec((0..20, 0..5u32, prop_oneof![12..1500usize, 12..65_600usize]), 0..400),
    ) {
        let mut rig = Rig::new(budget);
        let mut written = Vec::new();
        for (action, sender, size) in steps {
            match action {
                0 => written.extend(rig.take()),
                1 => rig.now = rig.now + Duration::from_micros(size as u64 * 4),
                _ => rig.push(sender, Lane::Data, size),
            }
            if rig.memory.is_overdrawn() {
                rig.memory.shed(&mut [&mut rig.queue], &rig.discards, rig.now);
            }
            prop_assert!(rig.queue.bytes() <= QUEUE_BYTES.min(budget) && rig.queue.bytes() == rig.memory.used());
        }
        rig.queue.abandon(&mut rig.memory, &rig.discards);
        let dropped: u64 = Discard::ALL.iter().map(|&reason| rig.discards.get(reason)).sum();
        prop_assert_eq!((written.len() as u64 + dropped, rig.memory.used), (u64::from(rig.next_number), 0));
        for sender in 0..5 {
            prop_assert!(written.iter().filter(|packet| packet.0 == sender).is_sorted());
        }
    }
}
