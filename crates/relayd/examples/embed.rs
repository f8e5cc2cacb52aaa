//! A relay inside another program: `cargo run --example embed`. It stops when you press Enter.

use relayd::{DerpMapFormat, Relay, Verdict};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let relay = Relay::builder()
        .derp("127.0.0.1:0".parse()?)
        .stun("127.0.0.1:0".parse()?)
        .peer_relay("127.0.0.1:0".parse()?)
        .admission(|applicant| async move {
            if applicant.address.ip().is_loopback() {
                Verdict::admit_as("local")
            } else {
                Verdict::refuse("this relay serves its own host only")
            }
        })
        .start()?;
    println!("{}", relay.derp_map()?.render(DerpMapFormat::Tailscale));

    let mut events = relay.events();
    std::thread::spawn(move || {
        while let Some(event) = events.blocking_recv() {
            println!("{event:?}");
        }
    });

    std::io::stdin().read_line(&mut String::new())?;
    println!("relayed {} packets", relay.stats().derp_sent.packets);
    relay.shutdown();
    Ok(())
}
