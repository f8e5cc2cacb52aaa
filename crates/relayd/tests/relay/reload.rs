use relayd::{Limits, Verdict};
use relayd_wire::derp::kind;
use relayd_wire::key::SecretKey;

use crate::support::derp::{Client, builder};
use crate::support::udp::wait_until;

#[test]
fn a_change_that_needs_a_restart_is_named_until_it_is_undone() {
    let relay = builder().start().unwrap();
    let mut client = Client::log_in(&relay);
    for _ in 0..2 {
        assert_eq!(relay.reload(builder().shards(1).hostname("a.test")).unwrap(), ["hostname", "shards"]);
    }
    assert!(relay.reload(builder()).unwrap().is_empty());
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
        assert!(relay.reload(wrong).is_err());
        assert_eq!(answer(), kind::SERVER_INFO);
    }
    assert!(relay.reload(closed()).unwrap().is_empty());
    assert_eq!(answer(), kind::HEALTH);
    assert!(relay.reload(builder()).unwrap_err().to_string().contains("admit-anyone"));
    assert_eq!(answer(), kind::HEALTH);
    relay.reload(builder().admit_anyone(true)).unwrap();
    assert_eq!(answer(), kind::SERVER_INFO);
}

#[test]
fn a_reload_links_mesh_peers_and_limits_connections() {
    let meshed = || builder().tls(relayd::Tls::Off).mesh_key("ab".repeat(32));
    let (relay, other) = (meshed().start().unwrap(), meshed().start().unwrap());
    let peer = format!("http://{}", other.addresses().derp.unwrap());
    let wanted = meshed().mesh_with(peer).limits(Limits::new().connection_rate(0.001, 1));
    assert!(relay.reload(wanted).unwrap().is_empty());
    wait_until("the link", || relay.sessions().mesh.iter().any(|link| link.state == "up"));
    let _within_the_burst = Client::log_in(&relay);
    Client::dial(&relay, relay.key()).assert_closed();
    assert!(relay.stats().closed("over_connection_rate") == 1);
}
