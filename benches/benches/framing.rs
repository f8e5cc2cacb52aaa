//! A client's plaintext becoming parcels for its receiver: parsing, lookup and one copy.

use std::hint::black_box;

use criterion::Throughput;
use relayd_benches::{Result, join, measure};
use relayd_common::{Moment, Pool};
use relayd_derp::{Counters, Outbox, Sender, Turn};
use relayd_sessions::Table;
use relayd_wire::derp::{kind, put_frame};

const PACKETS: u32 = 64;
/// The most that a TLS record holds, so that some frames straddle two inputs.
const INPUT_BYTES: usize = 16 << 10;

fn main() -> Result {
    measure(|criterion| {
        let table = Table::default();
        let counters = Counters::default();
        let mut outbox = Outbox::default();
        let mut pool = Pool::default();
        let mut sender = Sender::new(join(&table, 0));
        let receiver = join(&table, 1);
        let mut group = criterion.benchmark_group("framing");
        group.throughput(Throughput::Elements(PACKETS.into()));
        for size in [128, 1400] {
            let mut stream = Vec::new();
            for _ in 0..PACKETS {
                put_frame(&mut stream, kind::SEND_PACKET, [receiver.account.key.as_bytes(), &vec![7; size]]);
            }
            group.bench_function(format!("{PACKETS} packets of {size} bytes"), |bencher| {
                bencher.iter(|| {
                    let mut turn =
                        Turn { table: &table, counters: &counters, outbox: &mut outbox, now: Moment::START };
                    for input in black_box(&stream).chunks(INPUT_BYTES) {
                        assert_eq!(sender.feed(input, &mut turn, &mut pool), Ok(()));
                    }
                    sender.end_turn(&counters);
                    let mut routed = 0;
                    for parcel in outbox.parcels.drain(..) {
                        routed += parcel.load.packets;
                        pool.give(black_box(parcel.frames));
                    }
                    assert_eq!(routed, PACKETS);
                });
            });
        }
        Ok(())
    })
}
