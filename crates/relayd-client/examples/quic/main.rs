//! A QUIC connection between two clients of a relay, both in this process.
//!
//! ```sh
//! cargo run -p relayd-client --example quic -- URL [PIN]
//! ```

mod echo;
mod socket;

use std::sync::Arc;
use std::time::Instant;

use relayd_client::{Client, SecretKey};

use crate::echo::{Result, Side};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).ok_or("usage: quic URL [PIN]")?;
    let pin = std::env::args().nth(2);
    let server = log_in(&url, pin.as_deref()).await?;
    let caller = log_in(&url, pin.as_deref()).await?;

    let message = vec![7; 1 << 20];
    let start = Instant::now();
    if echo::round_trip(server.clone(), caller.clone(), &message).await? != message {
        return Err("the echo differs".into());
    }
    println!(
        "1 MiB echoed over QUIC in {:.1?}, at the end by {:?}",
        start.elapsed(),
        caller.0.path(server.1)
    );
    tokio::join!(server.0.close(), caller.0.close());
    Ok(())
}

async fn log_in(url: &str, pin: Option<&str>) -> Result<Side> {
    let secret = SecretKey::generate();
    let key = secret.public_key();
    let mut builder = Client::builder(url, secret);
    if let Some(pin) = pin {
        builder = builder.pin(pin);
    }
    Ok((Arc::new(builder.connect().await?), key))
}
