//! What the ledger costs with 100,000 machines in a month, 10,000 flows and 1,000 rules.

use std::error::Error;
use std::fs;
use std::time::{Duration, Instant};

use relayd::{DiscoKey, Limits, NodeKey, Relay, TenantLimits};
use serde_json::json;

const MACHINES: u32 = 100_000;
const FLOWS: u32 = 10_000;
const RULES: u32 = 1000;

fn bytes(number: u32) -> [u8; 32] {
    std::array::from_fn(|at| (number + 1).to_le_bytes()[at % 4])
}

fn timed<T>(what: &str, act: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let outcome = act();
    println!("{what}: {} ms", started.elapsed().as_millis());
    outcome
}

fn written() -> Result<u64, Box<dyn Error>> {
    let counts = fs::read_to_string("/proc/self/io")?;
    Ok(counts.lines().find_map(|line| line.strip_prefix("wchar: ")).ok_or("no wchar")?.parse()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let state = tempfile::tempdir()?;
    let plain = Relay::builder().peer_relay(([127, 0, 19, 1], 7777).into()).state_dir(state.path());
    let rule = |limits: Limits, number| {
        limits.machines(format!("user:u{number}"), TenantLimits::new().monthly_quota(1 << 40))
    };
    let ruled = plain.clone().limits((0..RULES).fold(Limits::new(), rule));

    // A file of format 1 is the one way to have that much usage without sending it.
    let row = |number| {
        let (name, user, key) =
            (format!("m{number}"), format!("u{}", number % RULES), NodeKey::from_bytes(bytes(number)));
        json!({"tenant": "lab", "name": name, "user": user, "tags": [], "key": key, "bytes": {"derp": number + 1}})
    };
    let today = time::UtcDateTime::now();
    let file = state.path().join(format!("usage.{}-{:02}.json", today.year(), u8::from(today.month())));
    fs::write(file, json!({"format": 1, "machines": Vec::from_iter((0..MACHINES).map(row))}).to_string())?;
    plain.clone().start()?.shutdown();
    println!("the file: {} MB", fs::metadata(state.path().join("ledger.db"))?.len() / 1_000_000);

    timed("a start", || plain.clone().start())?.shutdown();
    let relay = timed("a start with the rules", || ruled.clone().start())?;
    timed("a reload", || relay.reconfigure(ruled.clone()))?;
    println!("{} machines", timed("listing them", || relay.usage(None))?.len());

    let allocate = |number| {
        relay.allocate(DiscoKey::from_bytes(bytes(2 * number)), DiscoKey::from_bytes(bytes(2 * number + 1)))
    };
    (0..FLOWS).try_for_each(|number| allocate(number).map(drop))?;
    std::thread::sleep(Duration::from_secs(6));
    let before = written()?;
    for number in FLOWS..FLOWS + 5 {
        allocate(number)?;
        std::thread::sleep(Duration::from_secs(1));
    }
    println!("one more flow: {} kB written", (written()? - before) / 5000);
    timed("a stop with the flows", || relay.shutdown());
    let relay = timed("a start with the rules and the flows", || ruled.start())?;
    println!("{} flows", relay.stats().peer_relay_endpoints);
    Ok(())
}
