use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;

use relayd::{Io, Ktls};
use relayd_common::Pool;
use relayd_runtime::{Buffers, Driver, HandshakeStream, KernelTls, Stream};
use relayd_wire::derp::kind;
use rustls::SupportedCipherSuite;
use rustls::crypto::aws_lc_rs::{cipher_suite::*, default_provider};

use crate::ktls_rig::*;
use crate::support::derp::frame;

fn versions() -> [SupportedCipherSuite; 2] {
    [TLS13_AES_128_GCM_SHA256, TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256]
}

fn pattern(length: usize, seed: usize) -> Vec<u8> {
    (0..length).map(|at| ((at + seed) % 251) as u8).collect()
}

#[test]
fn every_cipher_carries_bulk_both_ways_in_the_kernel() {
    let others = [
        TLS13_AES_256_GCM_SHA384,
        TLS13_CHACHA20_POLY1305_SHA256,
        TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
        TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
    ];
    let lengths = [1, 1400, 16_384, 65_536, 1400, 40_000];
    let packets: Vec<_> = lengths.iter().enumerate().map(|(seed, &length)| pattern(length, seed)).collect();
    for rig in Rig::on_each_driver() {
        for suite in versions().into_iter().chain(others) {
            let before = ["TlsTxSw", "TlsRxSw"].map(kernel_counter);
            let (mut a, mut b) = (rig.log_in(suite), rig.log_in(suite));
            assert_eq!([rig.mode(&a), rig.mode(&b)], ["kernel"; 2], "{suite:?}");
            assert_eq!(["TlsTxSw", "TlsRxSw"].map(kernel_counter), before.map(|count| count + 2));
            for _ in 0..8 {
                packets.iter().for_each(|packet| a.send(b.key, packet));
                packets.iter().for_each(|packet| assert!(b.receive() == (a.key, packet.clone())));
                std::mem::swap(&mut a, &mut b);
            }
        }
    }
}

#[test]
fn auto_and_off_stay_on_rustls_without_a_card() {
    let before = kernel_counter("TlsTxSw");
    for rig in [Ktls::Auto, Ktls::Off].map(|ktls| Rig::start(Io::Uring, ktls)) {
        assert_eq!(rig.mode(&rig.log_in(versions()[1])), "rustls");
    }
    assert_eq!(kernel_counter("TlsTxSw"), before);
}

#[test]
fn bytes_behind_the_login_survive_a_cut_anywhere() {
    for rig in Rig::on_each_driver() {
        for suite in versions() {
            let mut witness = rig.log_in(suite);
            // In the header, the nonce, the body and the tag; at the end of a record; in the next; past a read.
            for cut in [0, 1, 2, 3, 4, 5, 6, 13, 40, 60, 61, 62, 63, 67, 68, 69, 70, 74, 5000, usize::MAX] {
                let (mut client, login) = rig.dial(suite);
                let payload = pattern(9000, cut % 251);
                let packet = frame(kind::SEND_PACKET, [witness.key.as_bytes(), &payload]);
                let first = sealed(&mut client, &[&login, &packet[..3]].concat());
                let rest = [sealed(&mut client, &packet[3..43]), sealed(&mut client, &packet[43..])].concat();
                let (early, late) = rest.split_at(cut.min(rest.len()));
                client.socket.write_all(&[&first, early].concat()).unwrap();
                assert_eq!(client.next().unwrap().0, kind::SERVER_KEY);
                client.socket.write_all(late).unwrap();
                assert_eq!(client.next().unwrap().0, kind::SERVER_INFO);
                assert!(next_payload(&mut witness) == payload, "{suite:?} cut at {cut}");
                assert_eq!(rig.mode(&client), "kernel");
            }
        }
    }
}

#[test]
fn a_key_update_behind_the_login_is_answered_before_the_kernel_takes_over() {
    for rig in Rig::on_each_driver() {
        let (mut client, login) = rig.dial(versions()[0]);
        let (request, login) = login.split_at(crate::support::derp::FAST_START.len());
        client.write_all(request).unwrap();
        assert_eq!(client.next().unwrap().0, kind::SERVER_KEY);
        let bytes =
            [sealed(&mut client, login), records(&mut client, |tls| tls.refresh_traffic_keys().unwrap())];
        client.socket.write_all(&bytes.concat()).unwrap();
        assert_eq!(client.next().unwrap().0, kind::SERVER_INFO);
        client.ping();
        assert_eq!(rig.mode(&client), "kernel");
    }
}

#[test]
fn a_key_update_rekeys_or_closes_cleanly() {
    for rig in Rig::on_each_driver() {
        let (mut client, mut witness) = (rig.log_in(versions()[0]), rig.log_in(versions()[0]));
        let packet = frame(kind::SEND_PACKET, [witness.key.as_bytes(), b"around the update"]);
        for _ in 0..3 {
            let bytes = [
                sealed(&mut client, &packet),
                records(&mut client, |tls| tls.refresh_traffic_keys().unwrap()),
                sealed(&mut client, &packet),
            ];
            let before = kernel_rekeys().then(|| ["TlsRxRekeyOk", "TlsTxRekeyOk"].map(kernel_counter));
            client.socket.write_all(&bytes.concat()).unwrap();
            assert_eq!(next_payload(&mut witness), b"around the update");
            let Some(before) = before else {
                assert_close_notify(&mut client);
                rig.await_closes("tls_rekey_unsupported", 1);
                break;
            };
            assert_eq!(next_payload(&mut witness), b"around the update");
            client.ping();
            assert_eq!(["TlsRxRekeyOk", "TlsTxRekeyOk"].map(kernel_counter), before.map(|count| count + 1));
        }
    }
}

#[test]
fn alerts_and_bad_records_end_a_connection_after_its_data() {
    for rig in Rig::on_each_driver() {
        let mut witness = rig.log_in(versions()[0]);
        for (round, suite) in (1..).zip(versions()) {
            let packet = frame(kind::SEND_PACKET, [witness.key.as_bytes(), b"last words"]);
            let mut end_with = |ending: &dyn Fn(&mut rustls::ClientConnection), damage: u8| {
                let mut client = rig.log_in(suite);
                let mut bytes = [sealed(&mut client, &packet), records(&mut client, ending)].concat();
                *bytes.last_mut().unwrap() ^= damage;
                client.socket.write_all(&bytes).unwrap();
                assert_eq!(next_payload(&mut witness), b"last words");
                // The socket stays open, so only the record can end the session.
                client
            };
            let _open = end_with(&|tls| tls.send_close_notify(), 0);
            rig.await_closes("client_closed", round);
            let _open = end_with(&|tls| tls.writer().write_all(b"damaged").unwrap(), 1);
            rig.await_closes("tls_failed", 2 * round - 1);
            let provoke_fatal_alert = |tls: &mut rustls::ClientConnection| {
                tls.read_tls(&mut &[&[23, 3, 3, 0, 40][..], &[0; 40]].concat()[..]).unwrap();
                tls.process_new_packets().unwrap_err();
            };
            let _open = end_with(&provoke_fatal_alert, 0);
            rig.await_closes("tls_failed", 2 * round);
        }
    }
}

#[test]
fn shutdown_sends_close_notify() {
    for rig in Rig::on_each_driver() {
        let clients = versions().map(|suite| rig.log_in(suite));
        let readers = clients.map(|mut client| std::thread::spawn(move || assert_close_notify(&mut client)));
        rig.relay.shutdown();
        readers.into_iter().for_each(|reader| reader.join().unwrap());
    }
}

/// The real limit takes millions of records, so this drives a stream with a lower one.
#[test]
fn the_record_limit_rekeys_or_closes_cleanly() {
    const WRITES: usize = 2500;
    for (driver, suite) in [Driver::Uring, Driver::Epoll].into_iter().flat_map(|d| versions().map(|s| (d, s)))
    {
        let (listener, certificate) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), certificate());
        let key = certificate.signing_key.serialize_der().try_into().unwrap();
        let config = rustls::ServerConfig::builder_with_provider(default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut config = config.with_single_cert(vec![certificate.cert.der().clone()], key).unwrap();
        config.enable_secret_extraction = true;
        let (address, kernel) = (listener.local_addr().unwrap(), KernelTls::probe(1500).unwrap());
        let rekeys = kernel_rekeys() && suite.tls13().is_some();
        let before = rekeys.then(|| kernel_counter("TlsTxRekeyOk"));
        let client = std::thread::spawn(move || {
            let (mut client, mut received) = (connect(address, &certificate, suite), Vec::new());
            client.write_all(b"?").unwrap();
            client.read_to_end(&mut received).unwrap();
            received
        });
        let serve = async move {
            let socket = listener.accept().unwrap().0;
            socket.set_nonblocking(true).unwrap();
            let mut door =
                HandshakeStream::accept(socket.try_into().unwrap(), Some(Arc::new(config)), &[]).unwrap();
            while door.buffered().is_empty() {
                door.fill().await.unwrap();
            }
            let (buffers, mut pool) = (Buffers::new(driver, 1 << 20), Pool::default());
            let handover = door.hand_over_to_kernel(&kernel, &mut vec![0]).await.unwrap();
            let stream = Stream::adopt(handover, &buffers, None).unwrap();
            for write in 0..WRITES {
                let mut batch = vec![pattern(10, 1 + write * 10)];
                while !batch.is_empty() {
                    match stream.write(&mut batch, 0).await {
                        Ok(written) => stream.advance(&mut batch, written, &mut pool, &buffers),
                        Err(error) => return assert_eq!(error.kind(), ErrorKind::Unsupported),
                    }
                }
            }
            stream.finish().await.unwrap();
        };
        driver.run(serve).unwrap();
        let received = client.join().unwrap();
        assert!(received == pattern(received.len(), 0));
        assert_eq!(received.len() == 1 + WRITES * 10, rekeys);
        assert!(received.len() > 15_000);
        assert_eq!(rekeys.then(|| kernel_counter("TlsTxRekeyOk")), before.map(|count| count + 1));
    }
}
