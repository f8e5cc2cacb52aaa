//! Loads an empty database as a fleet would, and prints how long each kind of statement takes.
//!
//! `cargo run -p relayd-fleet --example load -- URL [RELAYS [MACHINES [SECONDS]]]`, with the password in `PGPASSWORD`. It is the worst
//! case: every machine sends all the time, on two protocols, and one in fifty changes its relay every 3 s.

use std::collections::BTreeMap;
use std::env;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use relayd_common::limits::fleet::{EXCHANGE, PAGE, PUSH_USAGE, REPORT};
use relayd_fleet::{Address, Session, Totals, UsageRecord};
use relayd_wire::key::NodeKey;
use relayd_wire::status::{FleetConnection, FleetServer};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

const MONTH: &str = "2099-01";
/// Users with a quota, of whom each relay has seen all.
const QUOTAS: usize = 100;

type Outcome<T = ()> = Result<T, String>;

#[derive(Default)]
struct Times(Mutex<BTreeMap<&'static str, Vec<Duration>>>);

impl Times {
    async fn of<T>(&self, name: &'static str, work: impl Future<Output = Outcome<T>>) -> Outcome {
        let start = Instant::now();
        work.await.map_err(|problem| format!("{name}: {problem}"))?;
        self.0.lock().map_err(|_| "a task has panicked")?.entry(name).or_default().push(start.elapsed());
        Ok(())
    }
}

async fn relay(address: Address, number: usize, machines: usize, phase: f64, times: Arc<Times>) -> Outcome {
    let (session, id) = (Session::open(&address).await?, format!("relay-{number}"));
    session.migrate().await?;
    let connections = Vec::from_iter((number * machines..(number + 1) * machines).map(|machine| {
        let key = NodeKey::from_bytes(std::array::from_fn(|at| machine.to_le_bytes()[at % 4]));
        FleetConnection { key, name: format!("machine-{machine}"), tenant: None, server: String::new() }
    }));
    let exchange = async {
        sleep(EXCHANGE.mul_f64(phase)).await;
        for relay in 1 << 30.. {
            let groups = (0..QUOTAS).map(|user| (format!("user:user-{user}@example.com"), relay)).collect();
            let totals = Totals { month: MONTH.into(), relay, groups, ..Totals::default() };
            times.of("an exchange", session.exchange(&id, &totals, &[])).await?;
            sleep(EXCHANGE).await;
        }
        Ok(())
    };
    let push = async {
        sleep(PUSH_USAGE.mul_f64(phase)).await;
        for bytes in 1.. {
            let row = |it: &FleetConnection, protocol| UsageRecord {
                columns: [
                    MONTH,
                    "",
                    &it.name,
                    "ann@example.com",
                    "[]",
                    &it.key.to_string(),
                    "198.51.100.7",
                    "[]",
                    protocol,
                ]
                .map(String::from),
                bytes,
            };
            let rows =
                Vec::from_iter(connections.iter().flat_map(|it| [row(it, "derp"), row(it, "peer_relay")]));
            for page in rows.chunks(PAGE) {
                times.of("a page of usage", session.push_usage(&id, page)).await?;
            }
            sleep(PUSH_USAGE).await;
        }
        Ok(())
    };
    let report = async {
        sleep(REPORT.mul_f64(phase)).await;
        for page in Vec::from_iter(&connections).chunks(PAGE) {
            session.add_connections(&id, page).await?;
        }
        for moved in connections.chunks(machines.div_ceil(50)).cycle() {
            let write = async {
                session.push_report(&id, &FleetServer { name: id.clone(), ..FleetServer::default() }).await?;
                session
                    .remove_connections(&id, Some(&Vec::from_iter(moved.iter().map(|it| it.key.to_string()))))
                    .await?;
                session.add_connections(&id, &Vec::from_iter(moved)).await
            };
            times.of("a report", write).await?;
            sleep(REPORT).await;
        }
        Outcome::Ok(())
    };
    tokio::try_join!(exchange, push, report).map(drop)
}

#[tokio::main]
async fn main() -> Outcome {
    let url = env::args().nth(1).ok_or("give the database's URL")?;
    let address = Address::parse(&url, env::var("PGPASSWORD").ok().as_deref())?;
    let number = |place, default| {
        env::args()
            .nth(place)
            .map_or(Ok(default), |text| text.parse().map_err(|_| format!("{text} is no number")))
    };
    let (relays, machines, seconds): (usize, _, _) =
        (number(2, 50)?.max(1), number(3, 100_000)?, number(4, 90)?);

    let times = Arc::<Times>::default();
    let start = |number| {
        relay(
            address.clone(),
            number,
            machines.div_ceil(relays).max(1),
            number as f64 / relays as f64,
            times.clone(),
        )
    };
    let mut running = JoinSet::from_iter((0..relays).map(start));
    tokio::select! {
        Some(ended) = running.join_next() => ended.map_err(|error| error.to_string())??,
        () = sleep(Duration::from_secs(seconds as u64)) => {}
    }
    let session = Session::open(&address).await?;
    times.of("the fleet's status", session.fleet("")).await?;
    times.of("the month's usage", session.usage(MONTH, 200, "others")).await?;
    for (name, times) in times.0.lock().map_err(|_| "a task has panicked")?.iter_mut() {
        times.sort();
        let [median, slow] = [50, 99].map(|percent| times[times.len() * percent / 100]);
        println!("{name}: {} times, median {median:.1?}, 99th percentile {slow:.1?}", times.len());
    }
    Ok(())
}
