//! A relay whose memory is short: who gives way, and that the rest goes on.

use std::io::{Read, Write};
use std::net::TcpStream;

use relayd::{Builder, Io, Relay, Tls, Verdict};
use relayd_wire::derp::{MAX_PACKET_LEN, kind};
use relayd_wire::key::SecretKey;

use crate::support::derp::{Client, FAST_START, builder, frame};
use crate::support::udp::wait_until;

fn small() -> Builder {
    builder().memory_limit(32 << 20).shards(1).admin(([127, 0, 0, 1], 0).into())
}

fn every_kind() -> impl Iterator<Item = Relay> {
    [(Io::Uring, Tls::Off), (Io::Uring, Tls::SelfSigned), (Io::Epoll, Tls::Off)]
        .into_iter()
        .map(|(io, tls)| small().io(io).tls(tls).start().unwrap())
}

fn get(relay: &Relay, path: &str) -> TcpStream {
    let mut admin = TcpStream::connect(relay.addresses().admin.unwrap()).unwrap();
    write!(admin, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    admin
}

/// A share's limit, and what is charged to it.
fn share(relay: &Relay, part: &str) -> [u64; 2] {
    let page = std::io::read_to_string(get(relay, "/metrics")).unwrap();
    ["budget", "charged"].map(|name| {
        let series = format!("relayd_memory_{name}_bytes{{part=\"{part}\"}} ");
        page.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok()).unwrap()
    })
}

#[test]
fn a_full_relay_turns_strangers_away_before_members_and_says_why() {
    let member = SecretKey::generate();
    let known = member.node_key();
    let hook = move |applicant: relayd::Applicant| async move {
        if applicant.key == known { Verdict::admit() } else { Verdict::refuse("unknown") }
    };
    let relay = small().tls(Tls::Off).admission(hook).admit_anyone(true).start().unwrap();
    let mut strangers = Vec::new();
    let text = loop {
        match Client::apply(&relay, &SecretKey::generate(), &[]) {
            (client, (kind::SERVER_INFO, _)) => strangers.push(client),
            (_, (answer, text)) => break (answer, text),
        }
    };
    assert!(text.0 == kind::HEALTH && text.1.starts_with(b"this relay is full"));
    assert_eq!(strangers.len(), 280);
    wait_until("the count", || relay.stats().closed("memory_budget") == 1);
    Client::log_in_as(&relay, &member).pass(&mut strangers[0], b"room for a member");
    drop(strangers);
    wait_until("the seats", || share(&relay, "clients")[1] == 0);
}

#[test]
fn clients_that_stop_inside_a_frame_give_way_and_a_busy_pair_does_not() {
    for relay in every_kind() {
        let [mut a, mut b] = [(); 2].map(|()| Client::log_in(&relay));
        let whole = frame(kind::SEND_PACKET, [b.key.as_bytes(), &[0; MAX_PACKET_LEN]]);
        let mut stopped = Vec::new();
        for _ in 0..40 {
            let mut client = Client::log_in(&relay);
            client.write_all(&whole[..whole.len() - 1]).unwrap();
            stopped.push(client);
            a.pass(&mut b, &[7; 1400]);
        }
        // The pinned half of the queues' share holds 16 buffers of 100 KiB.
        wait_until("the closes", || relay.stats().closed("memory_budget") >= 24);
        a.pass(&mut b, &[7; 20_000]);
        drop(stopped);
        wait_until("the memory", || relay.stats().derp_clients == 2 && share(&relay, "queues")[1] == 0);
    }
}

#[test]
fn receivers_that_never_read_keep_within_the_shares_and_cost_others_nothing() {
    for relay in every_kind() {
        let [mut sender, mut healthy] = [(); 2].map(|()| Client::log_in(&relay));
        let stalled: Vec<_> = (0..20).map(|_| Client::log_in(&relay)).collect();
        while relay.stats().dropped("derp", "memory_budget") < 500 {
            stalled.iter().for_each(|to| sender.send(to.key, &[1; 15_000]));
            sender.pass(&mut healthy, &[2; 1400]);
        }
        wait_until("a sweep", || share(&relay, "queues")[1] > 0);
        for [limit, charged] in ["queues", "tcp"].map(|part| share(&relay, part)) {
            assert!((1..=limit).contains(&charged), "{charged} of {limit}");
        }
    }
}

#[test]
fn large_logins_share_one_bound_and_a_small_one_gets_past_them() {
    for relay in every_kind() {
        let start = [FAST_START, &[kind::CLIENT_INFO, 0, 3, 0, 0], &[0; 100_000]].concat();
        let mut large: Vec<_> = (0..8).map(|_| Client::dial(&relay, relay.key())).collect();
        large.iter_mut().for_each(|client| drop(client.write_all(&start)));
        wait_until("the refusals", || relay.stats().closed("memory_budget") >= 4);
        Client::log_in(&relay).ping();
        drop(large);
        wait_until("the memory", || share(&relay, "logins")[1] == 0);
    }
}

#[test]
fn admin_answers_that_nobody_reads_are_charged() {
    let relay = small().tls(Tls::Off).admin_token("sesame").start().unwrap();
    let _clients: Vec<_> = (0..370).map(|_| Client::log_in(&relay)).collect();
    let unread = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    unread.set_recv_buffer_size(4096).unwrap();
    unread.connect(&relay.addresses().admin.unwrap().into()).unwrap();
    (&unread).write_all(b"GET /v1/sessions HTTP/1.0\r\nAuthorization: Bearer sesame\r\n\r\n").unwrap();
    wait_until("the charge", || share(&relay, "admin")[1] > 50_000);
    (&unread).read_to_end(&mut Vec::new()).unwrap();
    wait_until("its return", || share(&relay, "admin")[1] == 0);
}

#[test]
fn too_low_a_limit_is_refused() {
    assert!(builder().memory_limit(1 << 20).check().unwrap_err().to_string().contains("at least 32MiB"));
}
