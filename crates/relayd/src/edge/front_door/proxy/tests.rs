use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::ProxyHeader::{Forwarded, ProxyProtocol, XForwardedFor, XRealIp};
use super::*;
use crate::Relay;

const PROXY: &str = "10.0.0.1:999";
const STRANGER: &str = "198.51.100.1:999";
const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
/// 203.0.113.7:258 to 10.0.0.2:443, and a no-op extension.
const ADDRESSES: &[u8] = &[0x11, 0, 16, 203, 0, 113, 7, 10, 0, 0, 2, 1, 2, 1, 187, 4, 0, 1, 0];

fn proxies(header: ProxyHeader) -> Proxies {
    let builder = Relay::builder().trusted_proxy("::ffff:10.0.0.0/104").trusted_proxy(" fd00::1 ");
    Proxies::new(ProxyOptions::parse(&builder.proxy_header(header).0).unwrap())
}

fn preamble(header: ProxyHeader, peer: &str, bytes: &[u8]) -> Result<Option<(String, usize)>, Close> {
    let read = proxies(header).read_preamble(peer.parse().unwrap(), bytes)?;
    Ok(read.map(|(client, length)| (client.to_string(), length)))
}

fn client(header: ProxyHeader, peer: &str, lines: &[(&str, &[u8])]) -> String {
    let headers: Vec<_> = lines.iter().map(|&(name, value)| httparse::Header { name, value }).collect();
    proxies(header).client_of(peer.parse().unwrap(), &headers).to_string()
}

#[test]
fn a_preamble_is_read_wherever_it_is_cut_and_only_from_a_trusted_proxy() {
    for (header, client) in [
        (b"PROXY TCP4 203.0.113.7 10.0.0.2 258 443\r\n".to_vec(), "203.0.113.7:258"),
        (b"PROXY TCP6 2001:db8::7 fd00::2 258 443\r\n".to_vec(), "[2001:db8::7]:258"),
        (b"PROXY TCP6 ::ffff:203.0.113.7 ::1 258 443\r\n".to_vec(), "203.0.113.7:258"),
        (b"PROXY UNKNOWN\r\n".to_vec(), PROXY),
        ([SIGNATURE, &[0x21], ADDRESSES].concat(), "203.0.113.7:258"),
        ([SIGNATURE, &[0x20], ADDRESSES].concat(), PROXY),
        ([SIGNATURE, &[0x20, 0, 0, 0]].concat(), PROXY),
    ] {
        assert!((0..header.len()).all(|cut| preamble(ProxyProtocol, PROXY, &header[..cut]) == Ok(None)));
        let joined = [&header[..], b"\x16\x03\xff\r\n"].concat();
        assert_eq!(preamble(ProxyProtocol, PROXY, &joined), Ok(Some((client.into(), header.len()))));
        assert_eq!(preamble(ProxyProtocol, STRANGER, &joined), Err(Close::UnexpectedProxyHeader));
        assert_eq!(preamble(XForwardedFor, PROXY, &joined), Err(Close::UnexpectedProxyHeader));
    }
    assert_eq!(preamble(ProxyProtocol, STRANGER, b"POST"), Ok(Some((STRANGER.into(), 0))));
}

#[test]
fn a_trusted_proxy_must_send_a_sound_preamble() {
    for bytes in [
        b"GET / HTTP/1.1\r\n".to_vec(),
        b"PROXY TCP4 203.0.113 10.0.0.2 258 443\r\n".to_vec(),
        "PROXY UNKNOWN\ré\n".into(),
        [b"PROXY ".as_slice(), &[b'a'; 200]].concat(),
        [SIGNATURE, &[0x31], ADDRESSES].concat(),
        [SIGNATURE, &[0x21, 0x11, 255, 255], &[0; 20_000]].concat(),
    ] {
        assert_eq!(preamble(ProxyProtocol, PROXY, &bytes), Err(Close::BadProxyHeader));
    }
}

#[test]
fn the_client_is_the_last_hop_that_is_not_trusted() {
    for (header, name, value, expected) in [
        (XForwardedFor, "x-forwarded-for", "192.0.2.9, 203.0.113.7,10.1.1.1, fd00::1", "203.0.113.7:0"),
        (XForwardedFor, "X-Forwarded-For", "[2001:db8::7]:258", "[2001:db8::7]:258"),
        (XForwardedFor, "X-Forwarded-For", "10.2.2.2, ::ffff:10.1.1.1", "10.2.2.2:0"),
        (XForwardedFor, "X-Forwarded-For", "192.0.2.9, unknown", PROXY),
        (XForwardedFor, "X-Real-IP", "203.0.113.7", PROXY),
        (ProxyProtocol, "X-Forwarded-For", "203.0.113.7", PROXY),
        (XRealIp, "X-Real-IP", "192.0.2.9, 10.1.1.1", "10.1.1.1:0"),
        (Forwarded, "Forwarded", r#"for=192.0.2.9, proto=https;For="[2001:db8::7]:_a""#, "[2001:db8::7]:0"),
        (Forwarded, "Forwarded", r#"for=203.0.113.7;host="a,for=192.0.2.9;b""#, "203.0.113.7:0"),
        (Forwarded, "Forwarded", r#"for=203.0.113.7;host="\",for=192.0.2.9;b=\"""#, PROXY),
        (Forwarded, "Forwarded", "for=192.0.2.9, proto=https", PROXY),
    ] {
        assert_eq!(client(header, PROXY, &[(name, value.as_bytes())]), expected, "{value}");
        assert_eq!(client(header, STRANGER, &[(name, value.as_bytes())]), STRANGER);
    }
}

#[test]
fn half_a_setting_or_a_wrong_range_is_refused() {
    for (builder, fix) in [
        (Relay::builder().trusted_proxy("10.0.0.1"), "needs proxy-header"),
        (Relay::builder().proxy_header(XRealIp), "needs trusted-proxy"),
        (Relay::builder().proxy_header(XRealIp).trusted_proxy("10.0.0.0/33"), "such as 10.0.0.0/8"),
    ] {
        assert!(ProxyOptions::parse(&builder.0).err().unwrap().to_string().contains(fix));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

    #[test]
    fn nothing_that_the_client_wrote_changes_its_address(own in r#"(for=|192\.0\.2\.9|[",;\\ é]){0,12}"#) {
        for (header, name, hop) in
            [(XForwardedFor, "X-Forwarded-For", "203.0.113.7"), (Forwarded, "Forwarded", "for=203.0.113.7")]
        {
            let appended = format!("{own}, {hop}");
            prop_assert_eq!(client(header, PROXY, &[(name, appended.as_bytes())]), "203.0.113.7:0");
            let added = [(name, own.as_bytes()), (name, hop.as_bytes())];
            prop_assert_eq!(client(header, PROXY, &added), "203.0.113.7:0");
        }
    }

    #[test]
    fn a_preamble_never_claims_more_than_has_come(
        start in prop::sample::select(vec![b"PROXY UNKNOWN".to_vec(), [SIGNATURE, &[0x21, 0x11, 0]].concat()]),
        rest in prop::collection::vec(prop_oneof![any::<u8>(), Just(b'\r'), Just(b'\n')], 0..150),
    ) {
        let bytes = [start, rest].concat();
        if let Ok(Some((_, length))) = preamble(ProxyProtocol, PROXY, &bytes) {
            prop_assert!(length <= bytes.len());
            prop_assert_eq!(preamble(ProxyProtocol, PROXY, &bytes[..length - 1]), Ok(None));
        }
    }
}
