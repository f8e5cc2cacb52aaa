//! The kernel's WireGuard in each mode, set up by `wg-quick` from the files in the manual.

use std::net::IpAddr;

use relayd::{Bridging, Relay};

use crate::support::udp::wait_until;
use crate::wireguard_rig::{FILE_BYTES, Host, RELAY_V4, RELAY_V6, assert_nothing_was_fragmented, files};

pub const WIREGUARD_PAGE: &str = include_str!("../../../../docs/wireguard.md");
const TUNNEL_PAGE: &str = include_str!("../../../../docs/tunnel.md");

pub const SERVER_FILE: &str = "[Interface]
PrivateKey = SERVER_PRIVATE_KEY
Address = 10.8.0.1/24
ListenPort = 51820

[Peer]
PublicKey = CLIENT_PUBLIC_KEY
AllowedIPs = 10.8.0.2/32";

#[test]
fn through_the_forwarder() {
    let (client, mut server) = (Host::new(), Host::new());
    let target = format!("{}:51820", server.address);
    let relay = Relay::builder().shards(2).wireguard_forward((RELAY_V6, 443).into(), target).start().unwrap();
    server.wg_quick_up(SERVER_FILE, &client);
    client.wg_quick_up(files(WIREGUARD_PAGE)[0], &server);

    client.download(&mut server, "10.8.0.1");
    wait_until("the forwarder's count", || relay.stats().wireguard_forwarded.bytes > FILE_BYTES);
    assert_nothing_was_fragmented();
}

#[test]
fn through_the_hub() {
    let (a, mut b) = (Host::new(), Host::new());
    let builder = Relay::builder().shards(2).wireguard_hub((RELAY_V6, 51820).into());
    let builder = builder.wireguard_peer("default", a.public_key()).wireguard_peer("default", b.public_key());
    let (relay, file) = (builder.start().unwrap(), files(WIREGUARD_PAGE)[1]);
    a.wg_quick_up(file, &b);
    b.wg_quick_up(&file.replace("0.1/24", "0.2/24").replace("0.2/32", "0.1/32"), &a);

    a.download(&mut b, "10.9.0.2");
    wait_until("the hub's count", || relay.stats().wireguard_hub_forwarded.bytes > FILE_BYTES);
    assert_nothing_was_fragmented();
}

#[test]
fn through_the_tunnel() {
    let (relay, a, mut b) = start_tunnels(RELAY_V6, files(TUNNEL_PAGE)[1]);
    download_over_udp(&relay, &a, &mut b, "10.7.0.2");
    assert_nothing_was_fragmented();
}

#[test]
fn through_the_tunnel_with_a_default_route() {
    let [rules, file] = files(TUNNEL_PAGE)[..] else { panic!("the manual has other files") };
    let file = file.replace("[Peer]", &format!("{rules}\n[Peer]")).replace("10.7.0.2/32", "0.0.0.0/0");
    let (relay, a, mut b) = start_tunnels(RELAY_V4, &file);
    b.run("ip address add 198.51.100.1 dev lo");
    download_over_udp(&relay, &a, &mut b, "198.51.100.1");
}

fn start_tunnels(address: IpAddr, file_of_a: &str) -> (Relay, Host, Host) {
    let (mut a, mut b) = (Host::new(), Host::new());
    let [key_a, key_b] = [&a, &b].map(|host| host.run("relayd keygen relay.key").trim().to_owned());
    let keys = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&keys, format!("{key_a}\n{key_b}\n")).unwrap();
    let builder = Relay::builder().shards(2).derp((address, 443).into()).peer_relay((address, 7777).into());
    // The emulated CPU is slow enough to pass for a bad link, which either end would try to leave for TLS.
    let relay = builder.bridge(Bridging::Off).allow_keys_file(keys.path()).start().unwrap();

    let (derp, map) = (relay.addresses().derp.unwrap(), relay.derp_map().unwrap());
    let tunnel = format!("relayd tunnel https://{derp} --pin {} --key relay.key", map.pin().unwrap());
    for (host, peer) in [(&mut a, key_b), (&mut b, key_a)] {
        host.spawn(&format!("{tunnel} --transport udp --peer {peer}=127.0.0.1:51821 --to 127.0.0.1:51820"));
    }
    a.wg_quick_up(file_of_a, &b);
    b.wg_quick_up(&files(TUNNEL_PAGE)[1].replace("0.1/24", "0.2/24").replace("0.2/32", "0.1/32"), &a);
    wait_until("both tunnels to log in", || relay.stats().derp_clients == 2);
    (relay, a, b)
}

fn download_over_udp(relay: &Relay, a: &Host, b: &mut Host, address: &str) {
    wait_until("a ping of the full size that avoids DERP", || {
        let before = relay.stats().derp_received.packets;
        a.pings(address) && relay.stats().derp_received.packets == before
    });
    let before = relay.stats().peer_relay_forwarded.bytes;
    a.download(b, address);
    wait_until("the peer relay's count", || {
        relay.stats().peer_relay_forwarded.bytes - before > FILE_BYTES / 2
    });
}
