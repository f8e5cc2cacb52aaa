//! A program outside the workspace, on both public crates. `packaging/install-test` builds and runs it.

use std::time::Duration;

use relayd_client::{Client, SecretKey};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let relay = relayd::Relay::builder().derp("127.0.0.1:0".parse()?).start()?;
    let (address, map) = (relay.addresses().derp.ok_or("no listener")?, relay.derp_map()?);
    let (url, pin) = (format!("https://{address}"), map.pin().ok_or("no pin")?);
    let keys = [(); 2].map(|()| SecretKey::generate());
    let [from, to] = keys.each_ref().map(SecretKey::public_key);
    let [sender, receiver] = keys.map(|key| Client::builder(&url, key).pin(pin).connect());
    let (sender, receiver) = (sender.await?, receiver.await?);
    sender.send(to, b"hello").await?;
    assert_eq!(tokio::time::timeout(Duration::from_secs(60), receiver.recv()).await??, (from, b"hello".into()));
    println!("a datagram passed through the embedded relay");
    Ok(())
}
