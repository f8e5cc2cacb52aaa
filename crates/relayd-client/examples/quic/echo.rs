//! A QUIC server that echoes one stream, and its caller.

use std::error::Error;
use std::sync::Arc;

use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use quinn::{ClientConfig, Connection, Endpoint, EndpointConfig, ServerConfig, TokioRuntime};
use relayd_client::{Client, NodeKey};

use super::socket::RelaySocket;

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SERVER_NAME: &str = "echo.example";

/// A relay client and its public key.
pub type Side = (Arc<Client>, NodeKey);

/// Sends `message` from `caller` to `server` over a new QUIC connection, and returns what comes back.
pub async fn round_trip(server: Side, caller: Side, message: &[u8]) -> Result<Vec<u8>> {
    // The certificate is what authenticates the server. The relay's word on a sender's key is no proof.
    let identity = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()])?;
    let private_key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let config = ServerConfig::with_single_cert(vec![identity.cert.der().clone()], private_key.into())?;
    let listener = endpoint(RelaySocket::new(server.0, &[caller.1]), Some(config))?;

    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone())?;
    let socket = RelaySocket::new(caller.0, &[server.1]);
    let address = socket.address_of(server.1).ok_or("the server is no peer")?;
    let dialer = endpoint(socket, None)?;
    let connecting =
        dialer.connect_with(ClientConfig::with_root_certificates(roots.into())?, address, SERVER_NAME)?;

    let ((), reply) = tokio::try_join!(serve(&listener), async { call(connecting.await?, message).await })?;
    dialer.wait_idle().await;
    Ok(reply)
}

fn endpoint(socket: RelaySocket, server: Option<ServerConfig>) -> std::io::Result<Endpoint> {
    Endpoint::new_with_abstract_socket(
        EndpointConfig::default(),
        server,
        Arc::new(socket),
        Arc::new(TokioRuntime),
    )
}

async fn serve(listener: &Endpoint) -> Result<()> {
    let connection = listener.accept().await.ok_or("the endpoint has closed")?.await?;
    let (mut send, mut receive) = connection.accept_bi().await?;
    tokio::io::copy(&mut receive, &mut send).await?;
    send.finish()?;
    connection.closed().await;
    Ok(())
}

async fn call(connection: Connection, message: &[u8]) -> Result<Vec<u8>> {
    let (mut send, mut receive) = connection.open_bi().await?;
    let write = async {
        send.write_all(message).await?;
        Result::Ok(send.finish()?)
    };
    let ((), reply) = tokio::try_join!(write, async { Ok(receive.read_to_end(message.len()).await?) })?;
    connection.close(0u8.into(), b"done");
    Ok(reply)
}
