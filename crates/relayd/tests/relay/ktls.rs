//! What holds on any host. The kernel's own part is tested in `tests/vm`.

use relayd::{ErrorKind, Ktls, Tls};

use crate::support::derp::{Client, builder};

#[test]
fn on_uses_the_kernel_or_fails_with_the_fix() {
    let started = builder().ktls(Ktls::On).start();
    // Read afterwards, because starting may load the module.
    let layers = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_available_ulp").unwrap_or_default();
    assert_eq!(started.is_ok(), layers.split_whitespace().any(|layer| layer == "tls"));
    match started {
        Ok(relay) => {
            let _client = Client::log_in(&relay);
            assert_eq!(relay.sessions().clients[0].tls, "kernel");
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::System);
            assert!(error.to_string().contains("modprobe tls"), "{error}");
        }
    }
}

#[test]
fn on_contradicts_tls_off() {
    let error = builder().ktls(Ktls::On).tls(Tls::Off).start().err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Invalid);
}

#[test]
fn sessions_show_their_mode() {
    for (tls, mode) in [(Tls::SelfSigned, "rustls"), (Tls::Off, "off")] {
        let relay = builder().tls(tls).start().unwrap();
        let _client = Client::log_in(&relay);
        assert_eq!(relay.sessions().clients[0].tls, mode);
    }
}
