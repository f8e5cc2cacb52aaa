//! What it costs a client to get in. The times on loopback include the client's own work.

use std::hint::black_box;
use std::io;

use relayd::DiscoKey;
use relayd_benches::{LOOPBACK, Result, allocate, describe, dialer, local_relay, measure};
use relayd_load::PeerPair;
use relayd_peer::BindAttempt;
use relayd_wire::key::SecretKey;

fn main() -> Result {
    measure(|criterion| {
        let remote = DiscoKey::from_bytes(rand::random());
        let secret = rand::random();
        let claim = BindAttempt { vni: 1, generation: 1, remote, address: LOOPBACK, binds: 0 };
        criterion
            .bench_function("bind MAC", |bencher| bencher.iter(|| black_box(&claim).mac(black_box(&secret))));

        let relay = local_relay().start()?;
        let dialer = dialer(&describe(&relay)?)?;
        let key = SecretKey::generate();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        criterion.bench_function("handshake/TCP, TLS, upgrade and login", |bencher| {
            bencher.iter(|| {
                assert_eq!(runtime.block_on(dialer.dial(&key)).err().map(|error| error.to_string()), None)
            });
        });

        let mut pair = PeerPair::new(|keys| allocate(&relay, keys).map_err(io::Error::other))?;
        criterion.bench_function("handshake/peer-relay bind of both sides", |bencher| {
            bencher.iter(|| assert_eq!(pair.bind().map_err(|error| error.to_string()), Ok(())));
        });
        Ok(())
    })
}
