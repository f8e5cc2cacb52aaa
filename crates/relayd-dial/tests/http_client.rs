//! The HTTP client against scripted servers on loopback. It reads no proxy variable of the environment.
#![cfg(test)]

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use relayd_dial::http_client::{HttpClient, HttpError, Method, Options, Proxies, Via};
use relayd_dial::{Pin, Trust};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, ServerConfig};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;

async fn read_request(stream: &mut (impl AsyncRead + Unpin)) -> Option<String> {
    let mut stream = BufReader::new(stream);
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        stream.read_line(&mut request).await.ok().filter(|&read| read > 0)?;
    }
    let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    stream.take(length.unwrap_or(0)).read_to_string(&mut request).await.ok()?;
    Some(request)
}

fn reply(status: u16, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len())
}

/// Answers one request, as its path says. A second one gets a close, and TLS never gets a close_notify.
async fn answer(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Option<()> {
    let request = read_request(&mut stream).await?;
    let path = request.split(' ').nth(1)?;
    let text = match path.splitn(4, '/').skip(1).collect::<Vec<_>>()[..] {
        ["unsized"] => "HTTP/1.0 200 OK\r\n\r\nyes".into(),
        ["short"] => "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nyes".into(),
        ["unfinished"] => "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nyes\r\n".into(),
        ["large"] => reply(200, "", &"x".repeat(1001)),
        ["silent"] => std::future::pending().await,
        ["hops", left] if left != "0" => {
            let next = left.parse::<u8>().ok()? - 1;
            reply(307, &format!("Connection: close\r\nLocation: /hops/{next}\r\n"), "")
        }
        ["redirect", status, to] => {
            reply(status.parse().ok()?, &format!("Connection: close\r\nLocation: {to}\r\n"), "")
        }
        _ => reply(200, "", &request),
    };
    stream.write_all(text.as_bytes()).await.ok()?;
    stream.flush().await.ok()?;
    if path == "/keep" {
        read_request(&mut stream).await;
    }
    Some(())
}

async fn listen<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> SocketAddr
where
    F: Future<Output = Option<()>> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let (stream, _) = listener.accept().await.unwrap();
            tokio::spawn(serve(stream));
        }
    });
    address
}

async fn tls_server() -> (SocketAddr, ClientConfig) {
    let made = rcgen::generate_simple_self_signed(["verifier.test".into()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key)
        .unwrap();
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let serve = move |stream| {
        let handshake = acceptor.accept(stream);
        async move { answer(handshake.await.ok()?).await }
    };
    (listen(serve).await, Trust::Pin(Pin::of(made.cert.der())).client_config().unwrap())
}

fn options(proxies: Proxies) -> Options {
    let via = Via::Web { proxies: proxies.into(), https_only: false };
    Options { via, tls: None, timeout: Duration::from_secs(30), reply_bytes: 1000, pool: None }
}

fn web(tls: Option<ClientConfig>) -> HttpClient {
    HttpClient::new(Options { tls, ..options(Proxies::default()) }).unwrap()
}

async fn post(client: &HttpClient, url: String) -> Result<String, HttpError> {
    let reply =
        client.fetch(client.request(Method::POST, url).bearer_auth("sesame").body("question")).await?;
    Ok(String::from_utf8(reply.into_body().into()).unwrap())
}

#[tokio::test]
async fn only_a_reply_without_a_length_may_end_at_close() {
    let (server, tls) = tls_server().await;
    let client = web(Some(tls));
    assert_eq!(post(&client, format!("https://{server}/unsized")).await.unwrap(), "yes");
    for path in ["short", "unfinished", "large"] {
        let outcome = post(&client, format!("https://{server}/{path}")).await;
        assert!(matches!(outcome, Err(HttpError::Body(_))), "{path}: {outcome:?}");
    }
}

#[tokio::test]
async fn redirects_are_followed_as_in_go() {
    let server = listen(answer).await;
    let client = web(None);
    for (status, method) in [(301, "GET"), (302, "GET"), (303, "GET"), (307, "POST"), (308, "POST")] {
        let seen = post(&client, format!("http://{server}/redirect/{status}//echo")).await.unwrap();
        assert!(seen.starts_with(&format!("{method} /echo ")) && seen.contains("sesame"), "{seen}");
        assert_eq!(seen.ends_with("question"), method == "POST");
    }
    assert!(post(&client, format!("http://{server}/hops/9")).await.unwrap().starts_with("POST /hops/0 "));
    assert!(matches!(
        post(&client, format!("http://{server}/hops/10")).await,
        Err(HttpError::Unreachable(_))
    ));

    let other = listen(answer).await;
    let seen = post(&client, format!("http://{server}/redirect/307/http://{other}/echo")).await.unwrap();
    assert!(
        seen.starts_with("POST /echo ") && !seen.contains("sesame") && !seen.contains("referer"),
        "{seen}"
    );

    let direct = HttpClient::new(Options { via: Via::Direct, ..options(Proxies::default()) }).unwrap();
    let request = direct.request(Method::GET, format!("http://{server}/hops/1"));
    assert_eq!(direct.fetch(request).await.unwrap().status(), 307);
}

#[tokio::test]
async fn a_redirect_from_plain_http_still_checks_the_certificate() {
    let plain = listen(answer).await;
    let (secure, _) = tls_server().await;
    let outcome = post(&web(None), format!("http://{plain}/redirect/307/https://{secure}/")).await;
    assert!(matches!(outcome, Err(HttpError::Untrusted(_))), "{outcome:?}");
}

#[tokio::test]
async fn an_outage_is_unreachable_and_shows_no_secret() {
    let server = listen(answer).await;
    let unheard = TcpSocket::new_v4().unwrap();
    unheard.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed = unheard.local_addr().unwrap();
    let client = web(None);
    for url in [
        format!("http://me:sesame@{closed}/sesame"),
        format!("http://{server}/redirect/307/http://{closed}/sesame"),
        format!("http://{server}/redirect/307/ftp://{closed}/sesame"),
    ] {
        let outcome = post(&client, url).await;
        assert!(
            matches!(&outcome, Err(HttpError::Unreachable(why)) if !why.contains("sesame")),
            "{outcome:?}"
        );
    }
    let hasty =
        HttpClient::new(Options { timeout: Duration::from_millis(20), ..options(Proxies::default()) });
    let outcome = post(&hasty.unwrap(), format!("http://{server}/silent")).await;
    assert!(matches!(outcome, Err(HttpError::Unreachable(_))), "{outcome:?}");
}

#[tokio::test]
async fn a_closed_idle_connection_is_no_outage() {
    let server = listen(answer).await;
    let pool = Some((4, Duration::from_secs(30)));
    let client = HttpClient::new(Options { pool, ..options(Proxies::default()) }).unwrap();
    for _ in 0..4 {
        assert!(post(&client, format!("http://{server}/keep")).await.unwrap().ends_with("question"));
    }
}

#[tokio::test]
async fn proxies_forward_http_and_tunnel_https_but_never_loopback() {
    let (secure, tls) = tls_server().await;
    let forwarder = listen(answer).await;
    let tunnel = listen(move |mut stream| async move {
        let request = read_request(&mut stream).await?;
        assert!(request.starts_with("CONNECT verifier.test:443 ") && request.contains("Basic bWU6cHc="));
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.ok()?;
        tokio::io::copy_bidirectional(&mut stream, &mut TcpStream::connect(secure).await.ok()?)
            .await
            .ok()
            .map(drop)
    })
    .await;
    let proxies = Proxies::from_variables(|name| match name {
        "HTTP_PROXY" => Some(format!("me:pw@{forwarder}")),
        "HTTPS_PROXY" => Some(format!("http://me:pw@{tunnel}")),
        _ => None,
    });
    let client = HttpClient::new(Options { tls: Some(tls), ..options(proxies) }).unwrap();
    let seen = post(&client, "http://verifier.test/a".into()).await.unwrap();
    assert!(seen.starts_with("POST http://verifier.test/a ") && seen.contains("Basic bWU6cHc="), "{seen}");
    for url in
        ["https://verifier.test/a".into(), format!("https://{secure}/a"), format!("http://{forwarder}/a")]
    {
        let seen = post(&client, url).await.unwrap();
        assert!(seen.starts_with("POST /a ") && !seen.contains("Basic"), "{seen}");
    }
}
