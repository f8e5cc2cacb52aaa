//! Every interleaving of two shards' work on what they share: `cargo test -p relayd-models --features loom --test
//! interleavings`. Inboxes and buffer reserves are tokio's and crossbeam's, which check their own.
#![cfg(test)]

use std::net::SocketAddr;
use std::sync::Arc;

use loom::{model, thread};
use relayd_common::{Moment, UdpPath};
use relayd_derp::{Marked, Watcher};
use relayd_sessions::{Connection, Destinations, Route, Table};
use relayd_wire::derp::{Header, kind};
use relayd_wire::key::{DiscoKey, NodeKey, SecretKey};
use relayd_wireguard::{Hub, Mac1, Router};

const KEY: NodeKey = NodeKey::from_bytes([1; 32]);
const NOW: Moment = Moment::START;

fn address(port: u16) -> SocketAddr {
    ([192, 0, 2, 1], port).into()
}

fn log_in(table: &Table, shard: u8) -> Arc<Connection> {
    let connection =
        Connection::new(table.account(KEY, None), Route::new(shard, 0, shard.into()), address(1), NOW);
    connection.account.join(connection.clone());
    connection
}

fn log_out(connection: Arc<Connection>) {
    connection.account.leave(connection.route);
}

#[test]
fn a_late_close_never_hides_a_new_login_from_the_table_or_from_a_cache() {
    for is_cached in [false, true] {
        model(move || {
            let table = Arc::new(Table::default());
            let mut cache = Destinations::default();
            let old = log_in(&table, 0);
            is_cached.then(|| cache.route_forwarded(&KEY, &table));
            let closing = thread::spawn(move || log_out(old));
            let new = log_in(&table, 1);
            assert_eq!(cache.route_forwarded(&KEY, &table), Some(new.route));
            closing.join().unwrap();
            assert_eq!(table.find(&KEY).and_then(|account| account.route()), Some(new.route));
            log_out(new);
            drop(cache);
            assert!(table.find(&KEY).is_none());
        });
    }
}

#[test]
fn a_duplicate_that_speaks_as_it_is_closed_leaves_the_other_routable() {
    model(|| {
        let table = Table::default();
        let old = log_in(&table, 0);
        let new = log_in(&table, 1);
        let speaker = old.clone();
        let speaking = thread::spawn(move || speaker.account.note_speaker(speaker.route));
        log_out(old);
        speaking.join().unwrap();
        assert_eq!(new.account.route(), Some(new.route));
        log_out(new);
    });
}

#[test]
fn a_watcher_is_woken_for_a_change_that_it_has_not_reported() {
    model(|| {
        let table = Arc::new(Table::default());
        let watcher = Arc::new(Watcher::default());
        let connection = log_in(&table, 0);
        let marking = watcher.clone();
        watcher.mark(KEY);
        let leaving = thread::spawn(move || {
            log_out(connection);
            marking.mark(KEY)
        });
        let mut frames = watcher.next_frames(&table);
        if leaving.join().unwrap() == Marked::First {
            frames.extend(watcher.next_frames(&table));
        }
        let mut rest = &frames[..];
        let headers =
            std::iter::from_fn(|| Header::peek(rest).inspect(|header| rest = &rest[header.frame_len()..]));
        assert_eq!(headers.last().map(|header| header.kind), Some(kind::PEER_GONE));
    });
}

#[test]
fn both_sides_asking_at_once_get_one_endpoint_and_no_stale_path_passes_for_current() {
    let server = SecretKey::generate();
    model(move || {
        let table = Arc::new(Table::default());
        let keys = [1, 2].map(|byte| DiscoKey::from_bytes([byte; 32]));
        let other_table = table.clone();
        let other_server = server.clone();
        let binding = thread::spawn(move || {
            let endpoint = other_table.endpoints.allocate(&other_server, keys, None, NOW).unwrap().endpoint;
            endpoint.begin_handshake(0, 1);
            assert!(endpoint.finish_handshake(0, 1, address(1).into(), NOW, |_| true));
        });
        let endpoint = table.endpoints.allocate(&server, keys, None, NOW).unwrap().endpoint;
        let cached = endpoint.snapshot();
        binding.join().unwrap();
        assert_eq!(table.endpoints.count(), 1);
        assert_eq!(endpoint.is_current(&cached), cached.paths[0].is_some());
    });
}

#[test]
fn no_shard_keeps_a_hub_link_that_was_ended_while_it_looked() {
    fn passes(router: &mut Router, from: u16, member: u8, words: &[u32], length: usize) -> bool {
        let datagram = Mac1::of(&[member; 32]).imitate(words, length);
        router.judge(&UdpPath::from(address(from)), &mut &datagram[..], length, NOW).1.is_ok()
    }
    model(|| {
        let hub = Arc::new(Hub::new([0, 1].into_iter().map(|member| ([member; 32], 0))));
        let mut router = Router::new(&hub);
        passes(&mut router, 2, 0, &[1, 7], 148);
        assert!(passes(&mut router, 1, 1, &[1, 10], 148) && passes(&mut router, 2, 0, &[2, 20, 10], 92));
        assert!(passes(&mut Router::new(&hub), 1, 0, &[4, 20], 80));
        let ending = hub.clone();
        let ending = thread::spawn(move || ending.disconnect(0));
        passes(&mut router, 1, 0, &[4, 20], 80);
        assert!(ending.join().unwrap() && !passes(&mut router, 1, 0, &[4, 20], 80));
    });
}
