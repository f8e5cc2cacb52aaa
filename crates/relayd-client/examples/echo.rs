//! An echo service, and a caller for it.
//!
//! ```sh
//! cargo run -p relayd-client --example echo -- URL [PIN]          # prints its key
//! cargo run -p relayd-client --example echo -- URL [PIN] nodekey:...
//! ```

use std::error::Error;
use std::time::{Duration, Instant};

use relayd_client::{Client, NodeKey, SecretKey};
use tokio::time::{sleep, timeout};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1).peekable();
    let url = arguments.next().ok_or("usage: echo URL [PIN] [PEER_KEY]")?;
    let key = SecretKey::generate();
    let mut builder = Client::builder(&url, key.clone());
    if let Some(pin) = arguments.next_if(|argument| argument.starts_with("sha256-raw:")) {
        builder = builder.pin(&pin);
    }
    let peer = arguments.next().map(|text| text.parse::<NodeKey>()).transpose()?;
    let client = builder.connect().await?;

    let Some(peer) = peer else {
        println!("echoing at {}", key.public_key());
        loop {
            let (from, payload) = client.recv().await?;
            client.send(from, &payload).await?;
        }
    };
    loop {
        let (path, sent) = (client.path(peer), Instant::now());
        client.send(peer, b"anyone can read this").await?;
        match timeout(SECOND, client.recv()).await {
            Ok(reply) => println!("{} bytes in {:.1?} by {path:?}", reply?.1.len(), sent.elapsed()),
            Err(_) => println!("no reply by {path:?}"),
        }
        sleep(SECOND.saturating_sub(sent.elapsed())).await;
    }
}
