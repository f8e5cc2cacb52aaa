//! Keys, certificates and the DERP map, as an embedder and a TLS client see them.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use relayd::{Builder, DerpMapFormat, ErrorKind, Relay, Tls};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, RootCertStore, SupportedProtocolVersion};
use serde_json::{Value, json};
use tempfile::tempdir;

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn builder(state: &Path) -> Builder {
    Relay::builder().admit_anyone(true).derp(address("127.0.0.1:0")).shards(1).state_dir(state)
}

fn pin(relay: &Relay) -> Option<String> {
    relay.derp_map().unwrap().pin().map(str::to_owned)
}

fn pin_of(builder: Builder) -> String {
    pin(&builder.start().unwrap()).unwrap()
}

fn sha256_raw(certificate: &[u8]) -> String {
    format!("sha256-raw:{}", hex::encode(digest(&SHA256, certificate)))
}

/// The chain that a client gets which trusts `root` alone and checks `name` and the dates.
fn chain(relay: &Relay, root: &str, name: &str, version: &'static SupportedProtocolVersion) -> Vec<Vec<u8>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(root.as_bytes()).unwrap()).unwrap();
    let mut config =
        ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let mut client = ClientConnection::new(Arc::new(config), name.to_owned().try_into().unwrap()).unwrap();
    client.complete_io(&mut TcpStream::connect(relay.addresses().derp.unwrap()).unwrap()).unwrap();
    assert_eq!(client.alpn_protocol(), Some(&b"http/1.1"[..]));
    client.peer_certificates().unwrap().iter().map(|certificate| certificate.to_vec()).collect()
}

fn files(directory: &Path, cert: &str, key: &str) -> Tls {
    let paths = (directory.join("cert.pem"), directory.join("key.pem"));
    fs::write(&paths.0, cert).and_then(|()| fs::write(&paths.1, key)).unwrap();
    Tls::Files { cert: paths.0, key: paths.1 }
}

fn node(builder: Builder) -> Value {
    let map: Value =
        serde_json::from_str(&builder.derp_map().unwrap().render(DerpMapFormat::Tailscale)).unwrap();
    map["Regions"]["900"]["Nodes"][0].clone()
}

#[test]
fn the_key_and_the_pin_survive_a_restart_in_private_files() {
    let parent = tempdir().unwrap();
    let state = parent.path().join("a/b");
    let [first, second] =
        [(); 2].map(|()| builder(&state).start().map(|relay| (relay.key(), pin(&relay))).unwrap());
    assert_eq!(first, second);
    assert_eq!(fs::metadata(&state).unwrap().mode() & 0o777, 0o700);
    let modes: Vec<_> =
        fs::read_dir(&state).unwrap().map(|f| f.unwrap().metadata().unwrap().mode() & 0o777).collect();
    assert_eq!(modes, [0o600; 5]);
}

#[test]
fn the_pin_is_of_the_only_certificate_served() {
    let state = tempdir().unwrap();
    for (name, file) in [("127.0.0.1", "self-signed.pem"), ("relay.test", "self-signed.relay.test.pem")] {
        let relay = builder(state.path()).hostname(name).start().unwrap();
        let root = fs::read_to_string(state.path().join(file)).unwrap();
        for version in [&TLS12, &TLS13] {
            let served: Vec<_> =
                chain(&relay, &root, name, version).iter().map(|der| sha256_raw(der)).collect();
            assert_eq!(served, [pin(&relay).unwrap()]);
        }
    }
}

#[test]
fn a_change_of_hostname_loses_no_pin() {
    let state = tempdir().unwrap();
    let pin_for = |hostname| pin_of(builder(state.path()).hostname(hostname));
    let (by_address, by_name) = (pin_for("192.0.2.1"), pin_for("a.test"));
    assert_ne!(by_address, by_name);
    assert_ne!(pin_for("b.test"), by_name);
    assert_eq!((pin_for("2001:db8::1"), pin_for("A.Test.")), (by_address, by_name));
}

#[test]
fn processes_that_make_the_files_together_agree_on_one_identity() {
    let state = tempdir().unwrap();
    let start = || {
        builder(state.path()).prepare().unwrap();
        ["derp.key", "self-signed.pem"].map(|name| fs::read(state.path().join(name)).unwrap())
    };
    let identities =
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(start)).map(|t| t.join().unwrap()));
    assert!(identities.iter().all(|identity| *identity == identities[0]));
}

#[test]
fn a_damaged_file_stops_the_start_and_is_left_alone() {
    let state = tempdir().unwrap();
    let before = pin_of(builder(state.path()));
    for name in ["format", "derp.key", "self-signed.pem"] {
        let path = state.path().join(name);
        let whole = fs::read(&path).unwrap();
        for damaged in [&[][..], &[0xff, 0, 7], &whole[..whole.len() * 9 / 10 - 1]] {
            fs::write(&path, damaged).unwrap();
            let error = builder(state.path()).start().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Storage);
            assert!(error.to_string().contains(&format!("{name} is damaged")), "{error}");
            assert_eq!(fs::read(&path).unwrap(), damaged);
        }
        fs::write(&path, format!("\u{feff}{}", String::from_utf8(whole).unwrap().replace('\n', "\r\n")))
            .unwrap();
    }
    assert_eq!(pin_of(builder(state.path())), before);
}

#[test]
fn a_newer_format_and_a_broken_link_are_refused() {
    let state = tempdir().unwrap();
    let refusal = || builder(state.path()).start().unwrap_err().to_string();
    symlink("/nonexistent/key", state.path().join("derp.key")).unwrap();
    assert!(refusal().contains("cannot read"));
    fs::write(state.path().join("format"), "3\n").unwrap();
    assert!(refusal().contains("newer relayd"));
}

#[test]
fn what_a_killed_writer_left_is_harmless() {
    let state = tempdir().unwrap();
    for draft in [".format.tmp", ".derp.key.tmp", ".self-signed.pem.tmp"] {
        fs::write(state.path().join(draft), "half").unwrap();
    }
    assert_eq!(pin_of(builder(state.path())), pin_of(builder(state.path())));
    assert_eq!(fs::read_dir(state.path()).unwrap().count(), 5);
}

#[test]
fn an_issued_certificate_gets_the_meta_certificate_and_no_pin() {
    let state = tempdir().unwrap();
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(["relay.test".into()]).unwrap().signed_by(&key, &authority).unwrap();
    let relay =
        builder(state.path()).tls(files(state.path(), &leaf.pem(), &key.serialize_pem())).start().unwrap();

    let served = chain(&relay, &authority.pem(), "relay.test", &TLS13);
    assert_eq!((served.len(), pin(&relay)), (2, None));
    let (_, meta) = x509_parser::parse_x509_certificate(&served[1]).unwrap();
    assert_eq!(meta.subject().to_string(), format!("CN=derpkey{}", hex::encode(relay.key().as_bytes())));
    assert_eq!(meta.raw_serial(), [2]);
}

#[test]
fn self_signed_files_get_a_pin_and_a_wrong_key_is_named() {
    let state = tempdir().unwrap();
    let own = rcgen::generate_simple_self_signed(["relay.test".into()]).unwrap();
    let with_key = |key: &str| builder(state.path()).tls(files(state.path(), &own.cert.pem(), key));
    let relay = with_key(&own.signing_key.serialize_pem()).start().unwrap();
    assert_eq!(chain(&relay, &own.cert.pem(), "relay.test", &TLS13).len(), 1);
    assert_eq!(pin(&relay), Some(sha256_raw(own.cert.der())));
    assert_eq!(node(with_key("").derp(address("[::]:443")))["CertName"], pin(&relay).unwrap());
    for (key, cause) in
        [(KeyPair::generate().unwrap().serialize_pem(), "does not belong"), (own.cert.pem(), "no whole")]
    {
        let error = with_key(&key).start().unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("key.pem"), "{error}");
    }
}

#[test]
fn the_stored_map_needs_a_certificate_and_writes_nothing() {
    let parent = tempdir().unwrap();
    let state = parent.path().join("state");
    let public = || builder(&state).derp(address("[::]:443")).hostname("relay.test");
    assert!(public().derp_map().unwrap_err().to_string().contains("no certificate yet"));
    assert!(!state.exists());
    let pin = pin_of(builder(&state).hostname("relay.test"));
    assert!(
        public().hostname("other.test").derp_map().unwrap_err().to_string().contains("only for relay.test")
    );
    let expected = format!(
        r#"regions:
  900:
    regionid: 900
    regioncode: "relayd"
    regionname: "relayd"
    nodes:
      - name: "900-relay.test"
        regionid: 900
        hostname: "relay.test"
        certname: "{pin}"
        derpport: 443
        stunport: -1
"#
    );
    assert_eq!(public().derp_map().unwrap().render(DerpMapFormat::Headscale), expected);
}

#[test]
fn the_map_follows_what_is_served() {
    let stun = Relay::builder().stun(address("[::]:3479"));
    assert_eq!(
        node(stun.clone().hostname("192.0.2.1")),
        json!({"Name": "900-192.0.2.1-3479", "RegionID": 900, "HostName": "192.0.2.1", "IPv4": "192.0.2.1", "IPv6": "none",
               "STUNOnly": true, "STUNPort": 3479})
    );
    let plain = stun.derp(address("127.0.0.1:8080")).tls(Tls::Off);
    assert_eq!(
        node(plain.clone().hostname("2001:db8::1")),
        json!({"Name": "900-2001:db8::1", "RegionID": 900, "HostName": "[2001:db8::1]", "IPv4": "none", "IPv6": "2001:db8::1",
               "DERPPort": 443, "STUNPort": 3479})
    );
    assert_eq!(node(plain)["DERPPort"], 8080);
    assert_eq!(Relay::builder().derp_map().unwrap_err().kind(), ErrorKind::Unavailable);
}

#[test]
fn a_wrong_hostname_is_refused_before_anything_is_written() {
    let state = tempdir().unwrap();
    for wrong in
        ["", "https://a.test", "a.test:443", "[::1]", "0.0.0.0", "../x", "a b", "a\"\n", "é.test", "1.2.3"]
    {
        assert_eq!(
            builder(state.path()).hostname(wrong).start().unwrap_err().kind(),
            ErrorKind::Invalid,
            "{wrong}"
        );
    }
    assert_eq!(fs::read_dir(state.path()).unwrap().count(), 0);
}

#[test]
fn a_certificate_from_a_wrong_clock_is_replaced_and_kept() {
    let state = tempdir().unwrap();
    drop(builder(state.path()).start().unwrap());
    let (key, mut params) =
        (KeyPair::generate().unwrap(), CertificateParams::new(["localhost".into()]).unwrap());
    (params.not_before, params.not_after) =
        (rcgen::date_time_ymd(1969, 1, 1), rcgen::date_time_ymd(2019, 12, 20));
    let expired = params.self_signed(&key).unwrap().pem() + &key.serialize_pem();
    fs::write(state.path().join("self-signed.pem"), &expired).unwrap();

    let relay = builder(state.path()).start().unwrap();
    assert!(relay.stats().certificate_days_left.unwrap() > 365.0 * 49.0);
    assert_eq!(fs::read_to_string(state.path().join("previous.self-signed.pem")).unwrap(), expired);
}

#[test]
fn certbots_leaf_gets_its_chain_from_the_file_beside_it() {
    let authority = |name: &str| {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
    };
    let root = CertifiedIssuer::self_signed(authority("root"), KeyPair::generate().unwrap()).unwrap();
    let issuer =
        CertifiedIssuer::signed_by(authority("issuer"), KeyPair::generate().unwrap(), &root).unwrap();
    let (key, live) = (KeyPair::generate().unwrap(), tempdir().unwrap());
    let leaf = CertificateParams::new(["relay.test".into()]).unwrap().signed_by(&key, &issuer).unwrap().pem();
    fs::write(live.path().join("fullchain.pem"), leaf.clone() + &issuer.pem()).unwrap();

    let tls = files(live.path(), &leaf, &key.serialize_pem());
    let relay = builder(&live.path().join("state")).tls(tls).start().unwrap();
    assert_eq!(chain(&relay, &root.pem(), "relay.test", &TLS13)[1], issuer.der().to_vec());
}
