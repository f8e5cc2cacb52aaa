use std::io::Write;
use std::net::TcpStream;

use relayd::{Limits, ProxyHeader, Tls, Verdict};
use relayd_wire::derp::kind;
use relayd_wire::key::SecretKey;

use crate::support::derp::{Client, builder};
use crate::support::udp::wait_until;

#[test]
fn a_change_that_needs_a_restart_is_named_until_it_is_undone() {
    let relay = builder().start().unwrap();
    let mut client = Client::log_in(&relay);
    for _ in 0..2 {
        assert_eq!(
            relay.reconfigure(builder().shards(1).hostname("a.test")).unwrap().needs_restart,
            ["hostname", "shards"]
        );
    }
    assert!(relay.reconfigure(builder()).unwrap().needs_restart.is_empty());
    client.ping();
}

#[test]
fn one_wrong_setting_keeps_all_the_others_out() {
    let relay = builder().start().unwrap();
    let closed = || builder().admission(|_| async { Verdict::refuse("closed") });
    let answer = || Client::apply(&relay, &SecretKey::generate(), &[]).1.0;
    for wrong in [
        closed().limits(Limits::new().key_rate(0, 0)),
        closed().mesh_with("a.test"),
        closed().trusted_proxy("nginx"),
        closed().allow_keys_file("/no/such/file"),
    ] {
        assert!(relay.reconfigure(wrong).is_err());
        assert_eq!(answer(), kind::SERVER_INFO);
    }
    assert!(relay.reconfigure(closed()).unwrap().needs_restart.is_empty());
    assert_eq!(answer(), kind::HEALTH);
    assert!(relay.reconfigure(builder()).unwrap_err().to_string().contains("admit-anyone"));
    assert_eq!(answer(), kind::HEALTH);
    relay.reconfigure(builder().admit_anyone(true)).unwrap();
    assert_eq!(answer(), kind::SERVER_INFO);
}

#[test]
fn a_reload_links_mesh_peers_and_limits_connections() {
    let meshed = || builder().tls(relayd::Tls::Off).mesh_key("ab".repeat(32));
    let (relay, other) = (meshed().start().unwrap(), meshed().start().unwrap());
    let peer = format!("http://{}", other.addresses().derp.unwrap());
    let wanted = meshed().mesh_with(peer).limits(Limits::new().connection_rate(0.001, 1));
    assert!(relay.reconfigure(wanted).unwrap().needs_restart.is_empty());
    wait_until("the link", || relay.sessions().mesh.iter().any(|link| link.state == "up"));
    let _within_the_burst = Client::log_in(&relay);
    Client::dial(&relay, relay.key()).assert_closed();
    assert!(relay.stats().closed("over_connection_rate") == 1);
}

#[test]
fn a_reload_applies_addresses_proxies_certificate_paths_and_the_token() {
    let any = std::net::SocketAddr::from(([127, 0, 0, 1], 0));
    let directory = tempfile::tempdir().unwrap();
    let [old, new] = ["old", "new"].map(|name| {
        let [cert, key] = ["crt", "key"].map(|kind| directory.path().join(format!("{name}.{kind}")));
        let maker =
            builder().tls(Tls::FilesOrSelfSigned { cert: cert.clone(), key: key.clone() }).start().unwrap();
        let pin = maker.derp_map().unwrap().pin().unwrap().to_owned();
        (
            builder()
                .admit_anyone(true)
                .admin(any)
                .admin_token(name)
                .peer_relay(any)
                .tls(Tls::Files { cert, key }),
            pin,
        )
    });
    let relay = old.0.advertise("192.0.2.1:1").start().unwrap();
    let mut early = Client::log_in(&relay);
    let wanted =
        new.0.advertise("192.0.2.2:2").trusted_proxy("127.0.0.1").proxy_header(ProxyHeader::ProxyProtocol);
    let reloaded = relay.reconfigure(wanted.shards(1)).unwrap();
    assert_eq!(reloaded.changed, ["tls", "advertise", "admin_token", "proxy_header", "trusted_proxy"]);

    assert_eq!(relay.derp_map().unwrap().pin(), Some(&*new.1));
    let keys = [(); 2].map(|()| SecretKey::generate().disco_key());
    assert_eq!(relay.allocate(keys[0], keys[1]).unwrap().addresses, ["192.0.2.2:2".parse().unwrap()]);
    let status = |token: &str| {
        let mut socket = TcpStream::connect(relay.addresses().admin.unwrap()).unwrap();
        write!(socket, "GET /v1/status HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n").unwrap();
        std::io::read_to_string(socket).unwrap()
    };
    assert!(status("old").contains(" 401 "));
    let page = status("new");
    assert!(
        page.contains(r#""proxy_protocol":true"#) && page.contains("wait for a restart: shards"),
        "{page}"
    );
    early.ping();
}
