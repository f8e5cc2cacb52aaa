//! Finding a packet's destination among 100,000 keys, while another thread logs clients in and out.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use relayd_benches::{Result, join, measure};
use relayd_sessions::{Destinations, Table};

const KEYS: usize = 100_000;

fn main() -> Result {
    let table = Arc::new(Table::default());
    let keys: Vec<_> = (0..KEYS).map(|slot| join(&table, slot).account.key).collect();
    let done = Arc::new(AtomicBool::new(false));
    let writer = std::thread::spawn({
        let table = table.clone();
        let done = done.clone();
        move || {
            while !done.load(Relaxed) {
                let connection = join(&table, KEYS);
                connection.account.leave(connection.route);
            }
        }
    });
    measure(|criterion| {
        let mut group = criterion.benchmark_group("lookup");
        for (name, peers) in [("cached, one peer", 1), ("cached, 32 peers", 32), ("uncached", KEYS)] {
            let sender = join(&table, KEYS + 1);
            let mut cache = Destinations::default();
            let mut destinations = keys[..peers].iter().cycle();
            group.bench_function(name, |bencher| {
                bencher.iter(|| {
                    let route = destinations
                        .next()
                        .and_then(|key| cache.route(black_box(key), &table, &sender.account));
                    assert!(black_box(route).is_some());
                });
            });
        }
        Ok(())
    })?;
    done.store(true, Relaxed);
    writer.join().map_err(|_| "the writer thread panicked".into())
}
