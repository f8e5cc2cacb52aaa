use relayd_common::{Moment, Pool};
use relayd_sessions::{Connection, ConnectionFlags, Route, Table};
use relayd_wire::derp::{kind, put_frame};
use relayd_wire::key::NodeKey;

use crate::{Close, Counters, Discard, Outbox, Sender, Turn};

/// How the stream ends, and the packets that it makes for the key of ones. `role` picks client, mesh peer or uplink.
fn feed(role: u8, stream: &[u8], piece: usize) -> (Result<(), Close>, u64) {
    let table = Table::default();
    let counters = Counters::default();
    let mut outbox = Outbox::default();
    let mut pool = Pool::default();
    let connect = |byte: u8, route, flags| {
        let account = table.account(NodeKey::from_bytes([byte; 32]), None);
        Connection::with(flags, account, route, ([192, 0, 2, byte], 1).into(), Moment::START)
    };
    let receiver = connect(1, Route::new(0, 1, 1), ConnectionFlags::default());
    receiver.account.join(receiver.clone());
    let route = if role % 3 == 2 { Route::new(0, 2, 2).as_uplink() } else { Route::new(0, 2, 2) };
    let mut sender = Sender::new(connect(
        2,
        route,
        ConnectionFlags { mesh_peer: role % 3 == 1, ..ConnectionFlags::default() },
    ));

    let mut turn = Turn { table: &table, counters: &counters, outbox: &mut outbox, now: Moment::START };
    let outcome = stream.chunks(piece).try_for_each(|bytes| sender.feed(bytes, &mut turn, &mut pool));
    sender.end_turn(&counters);
    sender.leave(&table, &mut outbox);
    receiver.account.leave(receiver.route);

    let routed = outbox.parcels.iter().map(|parcel| u64::from(parcel.load.packets)).sum::<u64>();
    let received = counters.received.packets.get() + counters.received_in_mesh.packets.get();
    assert_eq!(received, routed + counters.discards.get(Discard::UnknownDestination));
    drop((sender, receiver));
    assert!(table.accounts().is_empty());
    (outcome, routed)
}

#[test]
fn frames_mean_the_same_however_they_are_cut() {
    let stream = |role: u8, kinds: &[u8]| {
        let mut bytes = vec![role, 7];
        kinds.iter().for_each(|&kind| put_frame(&mut bytes, kind, [&[1; 70]]));
        bytes
    };
    let seeds = [
        stream(0, &[kind::SEND_PACKET, kind::PING, 0x77, kind::SEND_PACKET]),
        stream(1, &[kind::FORWARD_PACKET, kind::CLOSE_PEER]),
        stream(2, &[kind::PEER_PRESENT, kind::PEER_GONE]),
    ];
    relayd_fuzz::bytes(&seeds.each_ref().map(Vec::as_slice), |input| {
        if let [role, piece, stream @ ..] = input {
            assert_eq!(feed(*role, stream, usize::MAX), feed(*role, stream, usize::from(*piece) + 1));
        }
    });
}
