//! A secure connection between two clients of a relay, both in this process.
//!
//! ```sh
//! cargo run -p relayd-client --example secure -- URL [PIN]
//! ```

use std::error::Error;

use relayd_client::{Client, NodeKey, SecretKey};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).ok_or("usage: secure URL [PIN]")?;
    let ((server, server_key), (caller, caller_key)) = (log_in(&url).await?, log_in(&url).await?);
    server.allow([caller_key])?;
    tokio::try_join!(echo(&server), call(&caller, server_key))?;
    tokio::join!(server.close(), caller.close());
    Ok(())
}

async fn log_in(url: &str) -> Result<(Client, NodeKey)> {
    let key = SecretKey::generate();
    let mut builder = Client::builder(url, key.clone());
    if let Some(pin) = std::env::args().nth(2) {
        builder = builder.pin(&pin);
    }
    Ok((builder.connect().await?, key.public_key()))
}

async fn echo(client: &Client) -> Result<()> {
    let connection = client.accept().await?;
    let (mut send, mut receive) = connection.accept_bi().await?;
    tokio::io::copy(&mut receive, &mut send).await?;
    send.finish()?;
    connection.closed().await;
    Ok(())
}

async fn call(client: &Client, peer: NodeKey) -> Result<()> {
    let connection = client.connect(peer).await?;
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_all(b"only the peer can read this").await?;
    send.finish()?;
    let reply = receive.read_to_end(100).await?;
    println!("{} echoed: {}", connection.peer(), String::from_utf8_lossy(&reply));
    Ok(())
}
