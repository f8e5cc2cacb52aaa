//! Sources of admission, alone and together.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use parking_lot::Mutex;
use relayd::{Relay, Verdict};
use relayd_wire::derp::kind;
use relayd_wire::key::SecretKey;
use tempfile::NamedTempFile;

use crate::support::derp::{Client, builder};
use crate::support::udp::wait_until;

type Reply = Option<(u16, &'static str)>;

const YES: Reply = Some((200, r#"{"Allow":true}"#));
const NO: Reply = Some((200, r#"{"Allow":false}"#));
const BAD_GATEWAY: Reply = Some((502, ""));
const HANG_UP: Reply = None;

/// Answers HTTP requests until the client leaves or `answer` has no reply.
fn serve(stream: impl Read + Write, answer: impl Fn(String) -> Reply) -> Option<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            stream.read_line(&mut head).ok().filter(|&read| read > 0)?;
        }
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut body).ok()?;
        let (status, reply) = answer(head + str::from_utf8(&body).unwrap())?;
        let reply = format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{reply}", reply.len());
        stream.get_mut().write_all(reply.as_bytes()).ok()?;
    }
}

/// Gives every key the same reply.
struct VerifyServer {
    url: String,
    state: Arc<Mutex<(Reply, Vec<String>)>>,
}

impl VerifyServer {
    fn start(reply: Reply) -> Self {
        let (listener, state) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new((reply, vec![]))));
        let server =
            Self { url: format!("http://{}/verify", listener.local_addr().unwrap()), state: state.clone() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                let answer = move |request| {
                    let mut state = state.lock();
                    state.1.push(request);
                    state.0
                };
                std::thread::spawn(move || serve(stream, answer));
            }
        });
        server
    }

    fn reply(&self, reply: Reply) {
        self.state.lock().0 = reply;
    }
}

fn keys_file(lines: &[(&SecretKey, &str)]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    lines.iter().for_each(|(secret, tenant)| writeln!(file, "{} {tenant}", secret.node_key()).unwrap());
    file
}

/// How a key got in and its tenant, or the text of the refusal.
fn apply(relay: &Relay, secret: &SecretKey) -> String {
    let (_client, (answer, text)) = Client::apply(relay, secret, &[]);
    if answer == kind::HEALTH {
        return String::from_utf8(text).unwrap();
    }
    let session =
        relay.sessions().clients.into_iter().find(|client| client.key == secret.node_key()).unwrap();
    format!("{} {}", session.admission.unwrap(), session.tenant.as_deref().unwrap_or("-"))
}

#[test]
fn any_source_admits_and_names_the_tenant() {
    let [named, unnamed, verified, stranger] = [(); 4].map(|()| SecretKey::generate());
    let file = keys_file(&[(&named, "lab"), (&unnamed, "")]);
    let (down, server) = (VerifyServer::start(BAD_GATEWAY), VerifyServer::start(YES));
    let sources = builder()
        .allow_keys_file(format!("staff={}", file.path().display()))
        .verify_url(&down.url)
        .verify_url(format!("guests={}?a=b", server.url.replace("//", "//me:pw@")));
    let relay = sources.clone().start().unwrap();
    assert_eq!([&named, &unnamed].map(|key| apply(&relay, key)), ["vouched lab", "vouched staff"]);
    assert_eq!(apply(&relay, &verified), "vouched guests");
    let request = server.state.lock().1.concat();
    let body = format!(r#"{{"NodePublic":"{}","Source":"127.0.0.1"}}"#, verified.node_key());
    assert!(request.starts_with("POST /verify?a=b HTTP/1.1") && request.ends_with(&body), "{request}");
    assert!(request.contains("authorization: Basic bWU6cHc=\r\n"), "{request}");

    server.reply(NO);
    assert!(apply(&relay, &stranger).contains("verifier is down"));
    down.reply(NO);
    assert!(apply(&relay, &stranger).contains("not on its list"));
    assert_eq!(apply(&sources.admit_anyone(true).start().unwrap(), &stranger), "open -");
}

#[test]
fn all_sources_can_be_made_to_agree() {
    let [first, second, third, unlisted] = [(); 4].map(|()| SecretKey::generate());
    let (file, server) =
        (keys_file(&[(&first, "lab"), (&second, ""), (&third, "")]), VerifyServer::start(YES));
    let sources = builder().allow_keys_file(file.path()).verify_url(&server.url).fail_open(true);
    let relay = sources.require_all_checks(true).start().unwrap();
    assert_eq!(apply(&relay, &first), "vouched lab");
    assert!(apply(&relay, &unlisted).contains("not on its list"));
    server.reply(NO);
    assert!(apply(&relay, &second).contains("does not allow"));
    server.reply(HANG_UP);
    assert_eq!(apply(&relay, &third), "fail_open -");
    assert!(apply(&relay, &unlisted).contains("not on its list"));
}

#[test]
fn only_a_transport_error_fails_open() {
    let server = VerifyServer::start(HANG_UP);
    let [strict, lenient] =
        [false, true].map(|open| builder().verify_url(&server.url).fail_open(open).start().unwrap());
    assert!(apply(&strict, &SecretKey::generate()).contains("verifier is down"));
    assert_eq!(apply(&lenient, &SecretKey::generate()), "fail_open -");
    for (reply, told) in [
        (BAD_GATEWAY, "verifier is down"),
        (Some((403, r#"{"Allow":true}"#)), "verifier is down"),
        (Some((200, "<html>")), "verifier is down"),
        (Some((200, r#"{"Allow":"yes"}"#)), "verifier is down"),
        (Some((200, "{}")), "does not allow"),
        (Some((200, r#"{"allow":true}"#)), "vouched"),
    ] {
        server.reply(reply);
        assert!(apply(&lenient, &SecretKey::generate()).contains(told), "{reply:?}");
    }
}

#[test]
fn a_tailscaled_that_is_absent_or_starting_is_down_and_never_fails_open() {
    let (directory, server) = (tempfile::tempdir().unwrap(), VerifyServer::start(NO));
    let path = directory.path().join("socket");
    let sources = builder().tailscaled_socket(&path).verify_url(&server.url).fail_open(true);
    let relay = sources.start().unwrap();
    assert!(apply(&relay, &SecretKey::generate()).contains("verifier is down"));
    for (status, told) in [
        (r#"{"BackendState":"Starting"}"#, "verifier is down"),
        (r#"{"BackendState":"Running"}"#, "does not know"),
    ] {
        let listener = UnixListener::bind(&path).unwrap();
        let answer =
            move |request: String| Some(if request.contains("/status") { (200, status) } else { (404, "") });
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                std::thread::spawn(move || serve(stream, answer));
            }
        });
        assert!(apply(&relay, &SecretKey::generate()).contains(told), "{status}");
        std::fs::remove_file(&path).unwrap();
    }
}

#[test]
fn an_outage_neither_revokes_a_key_nor_shields_one_that_another_source_revokes() {
    let [listed, verified, unchecked] = [(); 3].map(|()| SecretKey::generate());
    let (file, server) = (keys_file(&[(&listed, "")]), VerifyServer::start(YES));
    let sources = builder().allow_keys_file(file.path()).verify_url(&server.url).fail_open(true);
    let relay = sources.clone().start().unwrap();
    let [mut listed, mut verified] = [listed, verified].map(|key| Client::log_in_as(&relay, &key));
    server.reply(HANG_UP);
    let mut unchecked = Client::log_in_as(&relay, &unchecked);

    server.reply(BAD_GATEWAY);
    server.state.lock().1.clear();
    std::fs::write(&file, "# nobody").unwrap();
    relay.reconfigure(sources.clone()).unwrap();
    listed.assert_closed();
    wait_until("every recheck", || server.state.lock().1.len() >= 3);
    verified.pass(&mut unchecked, b"still here");

    server.reply(NO);
    relay.reconfigure(sources).unwrap();
    wait_until("the revocations", || relay.stats().closed("revoked") == 3);
    verified.assert_closed();
    unchecked.assert_closed();
}

#[test]
fn a_key_that_was_away_during_a_reload_cannot_come_back_on_a_cached_yes() {
    let (secret, server) = (SecretKey::generate(), VerifyServer::start(YES));
    let sources = builder().verify_url(&server.url);
    let relay = sources.clone().start().unwrap();
    assert_eq!(apply(&relay, &secret), "vouched -");
    wait_until("it to leave", || relay.stats().derp_clients == 0);
    server.reply(NO);
    relay.reconfigure(sources).unwrap();
    assert!(apply(&relay, &secret).contains("does not allow"));
}

#[test]
fn a_reload_can_close_an_open_relay_but_a_bad_one_changes_nothing() {
    let [member, stranger] = [(); 2].map(|()| SecretKey::generate());
    let (relay, file) = (builder().start().unwrap(), keys_file(&[(&member, "lab")]));
    let [mut kept, mut closed] = [&member, &stranger].map(|key| Client::log_in_as(&relay, key));
    let private = builder().allow_keys_file(file.path()).admission(|_| async { Verdict::refuse("no") });
    relay.reconfigure(private.clone()).unwrap();
    closed.assert_closed();
    wait_until("the tenant", || relay.sessions().clients.iter().any(|client| client.tenant.is_some()));

    std::fs::write(&file, "\nnodekey:12").unwrap();
    assert!(relay.reconfigure(private).unwrap_err().to_string().contains("line 2"));
    kept.ping();
    assert_eq!([&member, &stranger].map(|key| apply(&relay, key)), ["vouched lab", "no"]);
}

#[test]
fn a_tenant_given_as_an_argument_leaves_the_source_as_it_is() {
    let [listed, verified] = [(); 2].map(|()| SecretKey::generate());
    let (directory, server) = (tempfile::tempdir().unwrap(), VerifyServer::start(YES));
    let path = directory.path().join("a=b");
    std::fs::write(&path, listed.node_key().to_string()).unwrap();
    let relay =
        builder().tenant_keys_file("staff", path).tenant_verify_url("guests", &server.url).start().unwrap();
    assert_eq!([&listed, &verified].map(|key| apply(&relay, key)), ["vouched staff", "vouched guests"]);
}

#[test]
fn a_relay_that_others_can_reach_must_say_who_may_use_it() {
    let proxied = builder().trusted_proxy("127.0.0.1").proxy_header(relayd::ProxyHeader::XRealIp);
    let everywhere = builder().derp(([0, 0, 0, 0], 0).into());
    for reachable in [builder().hostname("relay.test"), everywhere, proxied, builder().public_derp_port(443)]
    {
        assert!(reachable.check().unwrap_err().to_string().contains("admit-anyone = true"));
        reachable.clone().admit_anyone(true).check().unwrap();
        reachable.verify_url("http://127.0.0.1:1").check().unwrap();
    }
    for local in [builder(), builder().hostname("localhost"), builder().hostname("::1")] {
        local.check().unwrap();
    }
}
