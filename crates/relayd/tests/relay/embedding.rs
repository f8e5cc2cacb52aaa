//! The library as another program uses it.

use std::collections::BTreeMap;
use std::net::{TcpListener, UdpSocket};

use relayd::{ErrorKind, Event, Io, Relay, Verdict};
use relayd_wire::derp::kind;
use relayd_wire::key::SecretKey;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::derp::{Client, builder, every_kind_of_relay};
use crate::support::udp::wait_until;

#[test]
fn the_hook_admits_names_a_tenant_and_explains_a_refusal() {
    let [member, stranger, trouble] = [(); 3].map(|()| SecretKey::generate());
    let (member_key, trouble_key) = (member.node_key(), trouble.node_key());
    let hook = move |applicant: relayd::Applicant| async move {
        tokio::task::yield_now().await;
        assert_ne!(applicant.key, trouble_key, "a panic that this test provokes");
        if applicant.key == member_key { Verdict::admit_as("staff") } else { Verdict::refuse("members only") }
    };
    let relay = builder().admission(hook).start().unwrap();

    assert_eq!(Client::apply(&relay, &stranger, &[]).1, (kind::HEALTH, b"members only".to_vec()));
    assert_eq!(Client::apply(&relay, &trouble, &[]).1.0, kind::HEALTH);
    let _client = Client::log_in_as(&relay, &member);
    let sessions: Vec<_> =
        relay.sessions().clients.into_iter().map(|client| (client.key, client.tenant)).collect();
    assert_eq!(sessions, [(member_key, Some("staff".into()))]);
    wait_until("the refusals", || relay.stats().closed("refused") == 2);
}

#[test]
fn disconnect_closes_every_connection_of_a_key_and_each_is_reported_once() {
    for relay in every_kind_of_relay() {
        let (mut events, secret) = (relay.events(), SecretKey::generate());
        let clients = [(); 2].map(|()| Client::log_in_as(&relay, &secret));
        assert!(relay.disconnect(secret.node_key()));
        clients.into_iter().for_each(|mut client| client.assert_closed());
        assert!(!relay.disconnect(SecretKey::generate().node_key()));
        relay.shutdown();
        let describe = |event| match event {
            Event::Connected { .. } => "connected",
            Event::Disconnected { reason, .. } => reason,
            _ => "other",
        };
        let seen: Vec<_> = std::iter::from_fn(|| events.blocking_recv()).map(describe).collect();
        assert_eq!(seen, ["connected", "connected", "disconnected", "disconnected"]);
    }
}

#[test]
fn a_shutdown_delivers_what_was_queued_and_frees_the_port() {
    for relay in every_kind_of_relay() {
        let (mut client, address) = (Client::log_in(&relay), relay.addresses().derp.unwrap());
        (0..20).for_each(|_| client.send(client.key, &[7; 60_000]));
        wait_until("the packets", || relay.stats().derp_received.packets == 20);
        let stopping = std::thread::spawn(|| relay.shutdown());
        (0..20).for_each(|_| assert!(client.receive().1 == [7; 60_000]));
        client.assert_closed();
        drop(client);
        stopping.join().unwrap();
        assert_eq!(builder().derp(address).start().unwrap().addresses().derp, Some(address));
    }
}

#[tokio::test]
async fn it_starts_and_stops_inside_another_runtime() {
    let relay = builder().start().unwrap();
    let mut events = relay.events();
    let key = Client::log_in(&relay).key;
    assert!(matches!(events.recv().await, Some(Event::Connected { key: seen, .. }) if seen == key));
    relay.shutdown_async().await;
    assert!(matches!(events.recv().await, Some(Event::Disconnected { .. })));
    assert_eq!(events.recv().await, None);
}

#[test]
fn a_failed_start_leaves_nothing_bound() {
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    // No other test uses this address, so the port stays free.
    let derp = TcpListener::bind("127.0.0.77:0").unwrap().local_addr().unwrap();
    let error = Relay::builder().derp(derp).stun(taken.local_addr().unwrap()).start().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Bind);
    assert!(error.to_string().contains("choose another port"), "{error}");
    TcpListener::bind(derp).unwrap();
}

#[test]
fn epoll_takes_over_where_seccomp_denies_io_uring() {
    for denied in [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter] {
        // The filter holds for this thread and for those that the relay starts from it.
        let confined = std::thread::spawn(move || {
            let (rules, refuse) =
                (BTreeMap::from([(denied, Vec::new())]), SeccompAction::Errno(libc::EPERM as u32));
            let filter = SeccompFilter::new(
                rules,
                SeccompAction::Allow,
                refuse,
                std::env::consts::ARCH.try_into().unwrap(),
            );
            seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();

            let error = builder().io(Io::Uring).start().unwrap_err();
            assert!(error.to_string().contains("seccomp"), "{error}");
            let relay = builder().start().unwrap();
            assert_eq!(relay.io(), Io::Epoll);
            Client::log_in(&relay).pass(&mut Client::log_in(&relay), b"over epoll");
        });
        confined.join().unwrap();
    }
}

#[test]
fn an_error_has_the_systems_own_as_its_source() {
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let error = Relay::builder().stun(taken.local_addr().unwrap()).start().unwrap_err();
    let source = std::error::Error::source(&error).unwrap().downcast_ref::<std::io::Error>().unwrap();
    assert_eq!(source.kind(), std::io::ErrorKind::AddrInUse);
}

#[test]
fn the_open_file_limit_is_raised_unless_the_program_says_not_to() {
    // The limit is the whole process's, so the test runs again in one of its own.
    if std::env::var_os("BE_THE_PROGRAM").is_some() {
        let limit = || relayd_runtime::host::file_limit().unwrap();
        let _kept = builder().raise_file_limit(false).start().unwrap();
        assert_eq!(limit(), 500);
        let _raised = builder().start().unwrap();
        return assert!(limit() > 500);
    }
    let child = std::process::Command::new("sh")
        .args(["-c", r#"ulimit -Sn 500; exec "$0" the_open_file_limit_is_raised"#])
        .arg(std::env::current_exe().unwrap())
        .env("BE_THE_PROGRAM", "1")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&child.stdout);
    assert!(child.status.success() && printed.contains("1 passed"), "{printed}");
}
