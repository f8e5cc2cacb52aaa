//! Through an HTTP proxy.

use std::net::SocketAddr;

use relayd_client::{Client, Path, SecretKey};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use crate::rig::{User, any_port, converse_by, derp_only};

/// A proxy with a password, which alone knows that `relay.invalid` is `relay`.
async fn start_proxy(relay: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind(any_port()).await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let (mut client, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
            while !head.ends_with("\r\n\r\n") {
                assert!(client.read_line(&mut head).await.unwrap() > 0);
            }
            let asks_for =
                |target: &str| head.starts_with(&format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"));
            // The example of RFC 7617.
            let status = match head.contains("Proxy-Authorization: Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==\r\n") {
                false => 407,
                true if asks_for(&relay.to_string()) || asks_for("relay.invalid:80") => 200,
                true => 403,
            };
            client.write_all(format!("HTTP/1.0 {status} So\r\nVia: test\r\n\r\n").as_bytes()).await.unwrap();
            if status == 200 {
                let mut server = TcpStream::connect(relay).await.unwrap();
                tokio::spawn(async move { copy_bidirectional(&mut client, &mut server).await });
            }
        }
    });
    address
}

#[tokio::test]
async fn tls_and_its_pin_reach_through_the_tunnel() {
    let relay = derp_only().start().unwrap();
    let proxy =
        format!("http://Aladdin:open%20sesame@{}", start_proxy(relay.addresses().derp.unwrap()).await);
    let a = User::with(&relay, |builder| builder.http_proxy(&proxy)).await;
    converse_by(Path::Derp, &a, &User::of(&relay).await).await;
}

#[tokio::test]
async fn the_proxy_resolves_the_name_and_its_refusals_are_named() {
    let relay = derp_only().tls(relayd::Tls::Off).start().unwrap();
    let proxy = start_proxy(relay.addresses().derp.unwrap()).await;
    let connect = |url, user| {
        Client::builder(url, SecretKey::generate()).http_proxy(&format!("{user}{proxy}")).connect()
    };
    assert!(connect("http://relay.invalid", "Aladdin:open%20sesame@").await.is_ok());
    for (url, user, cause) in [
        ("http://relay.invalid", "", "status 407"),
        ("http://relay.invalid", "Aladdin:sesame@", "USER:PASSWORD"),
        ("http://[::1]:25", "Aladdin:open%20sesame@", "status 403 for [::1]:25"),
    ] {
        let message = connect(url, user).await.unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains("sesame"), "{message}");
    }
}

/// Reads each request's head, and either answers it or passes the connection on to `relay`.
async fn start_front(relay: SocketAddr, answer: fn(&str) -> Option<&'static str>) -> SocketAddr {
    let listener = TcpListener::bind(any_port()).await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let (mut client, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
            while !head.ends_with("\r\n\r\n") {
                assert!(client.read_line(&mut head).await.unwrap() > 0);
            }
            if let Some(reply) = answer(&head) {
                client.write_all(reply.as_bytes()).await.unwrap();
                continue;
            }
            let mut server = TcpStream::connect(relay).await.unwrap();
            server.write_all(head.as_bytes()).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut client, &mut server).await });
        }
    });
    address
}

#[tokio::test]
async fn a_scheme_that_it_lacks_is_named() {
    let wants_ntlm = |_: &str| {
        Some("HTTP/1.1 407 No\r\nProxy-Authenticate: NTLM\r\nproxy-authenticate: Negotiate abc\r\n\r\n")
    };
    let proxy = format!("ann:right@{}", start_front(any_port(), wants_ntlm).await);
    let refusal =
        Client::builder("http://relay.invalid", SecretKey::generate()).http_proxy(&proxy).connect().await;
    assert!(refusal.unwrap_err().to_string().contains("it wants NTLM or Negotiate."));
}

#[tokio::test]
async fn a_front_that_passes_only_websockets_carries_the_largest_payload() {
    let relay = derp_only().tls(relayd::Tls::Off).start().unwrap();
    let refuses_others = |head: &str| (!head.contains("websocket")).then_some("HTTP/1.1 426 No\r\n\r\n");
    let front = start_front(relay.addresses().derp.unwrap(), refuses_others).await;
    let secret = SecretKey::generate();
    let key = secret.public_key();
    let a =
        User { key, client: Client::builder(&format!("http://{front}"), secret).connect().await.unwrap() };
    let (b, payload) = (User::of(&relay).await, vec![7; 65_536]);
    for (from, to) in [(&a, &b), (&b, &a)] {
        from.client.send(to.key, &payload).await.unwrap();
        assert!(to.next().await == (from.key, payload.clone()));
    }
}
