//! `/bootstrap-dns`: the addresses of a few names, for clients whose own DNS is broken. Requests are answered
//! from memory and never cause a lookup.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::Uri;
use parking_lot::{Mutex, RwLock};
use rand::seq::SliceRandom;
use relayd_common::{Reason, Tally, reasons};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::net::UdpSocket;
use tokio::time::timeout;

use super::access::parameter;
use crate::config::BootstrapName;

/// Between lookups of a bootstrap name.
const BOOTSTRAP_REFRESH: Duration = Duration::from_secs(600);
/// The same after a lookup has failed.
const BOOTSTRAP_RETRY: Duration = Duration::from_secs(30);
/// The wait for one name server's TXT record.
const TXT_LOOKUP: Duration = Duration::from_secs(5);
/// A name server's answer.
const TXT_ANSWER_BYTES: usize = 4 << 10;
/// Distinct names that clients have asked for, which are kept only to be counted. One more empties the set.
const QUERIED_NAMES: usize = 500;

reasons! {
    /// What is counted, under derper's names.
    enum Count {
        Requests = "requests",
        PublishedHits = "published_hits",
        PublishedMisses = "published_misses",
        UnpublishedHits = "unpublished_hits",
        UnpublishedMisses = "unpublished_misses",
        UnpublishedPercentMisses = "unpublished_percent_misses",
    }
}

struct Entry {
    name: String,
    published: bool,
    /// The TXT record that holds `percent`.
    record: Option<String>,
    found: RwLock<Found>,
}

#[derive(Default)]
struct Found {
    addresses: Vec<IpAddr>,
    /// The share of clients that get an unpublished name.
    percent: u8,
}

pub(crate) struct Bootstrap {
    entries: Vec<Entry>,
    counts: Tally<Count>,
    /// Hashes, so that a stranger's long names take no room.
    queried: Mutex<HashSet<u64>>,
    seed: RandomState,
}

impl Bootstrap {
    pub fn new(names: &[BootstrapName]) -> Self {
        let entry = |BootstrapName { name, published, record }| Entry {
            name,
            published,
            record,
            found: RwLock::default(),
        };
        Self {
            entries: names.iter().cloned().map(entry).collect(),
            counts: Tally::default(),
            queried: Mutex::default(),
            seed: RandomState::new(),
        }
    }

    /// Under derper's names.
    pub fn counts(&self) -> Vec<(&'static str, u64)> {
        let counts = Count::ALL.iter().map(|&count| (count.label(), self.counts.get(count)));
        counts.chain([("queried_domains", self.queried_names() as u64)]).collect()
    }

    /// Starts a task for each name, so that a slow one holds up no other.
    pub fn keep_fresh(self: &Arc<Self>) {
        for index in 0..self.entries.len() {
            let bootstrap = self.clone();
            tokio::spawn(async move {
                let entry = &bootstrap.entries[index];
                let mut failing = false;
                loop {
                    let outcome = entry.refresh().await;
                    if let (Err(cause), false) = (&outcome, failing) {
                        tracing::warn!(
                            "bootstrap DNS cannot look up {}, and keeps trying: {cause}",
                            entry.name
                        );
                    }
                    failing = outcome.is_err();
                    tokio::time::sleep(if failing { BOOTSTRAP_RETRY } else { BOOTSTRAP_REFRESH }).await;
                }
            });
        }
    }

    /// A JSON object of names and their addresses.
    pub fn answer(&self, uri: &Uri, client: IpAddr) -> String {
        self.counts.add(Count::Requests, 1);
        let asked = parameter(uri, "q").and_then(|name| self.look_for(&name, client));
        let listed = self.entries.iter().filter(|entry| entry.published && asked.is_none()).chain(asked);
        let mut names = BTreeMap::new();
        for entry in listed.filter(|entry| entry.is_known()) {
            let mut addresses = entry.found.read().addresses.clone();
            // Clients try them in order, and should not all favour one family.
            addresses.shuffle(&mut rand::rng());
            names.insert(&entry.name, addresses);
        }
        serde_json::to_string_pretty(&names).unwrap_or_default()
    }

    /// Counts a question, and returns the unpublished entry that answers it.
    fn look_for(&self, name: &str, client: IpAddr) -> Option<&Entry> {
        let mut queried = self.queried.lock();
        if queried.insert(self.seed.hash_one(name)) && queried.len() > QUERIED_NAMES {
            queried.clear();
        }
        drop(queried);
        let find = |published| {
            self.entries
                .iter()
                .find(|entry| entry.published == published && entry.name.eq_ignore_ascii_case(name))
        };
        if let Some(entry) = find(false).filter(|entry| entry.is_known()) {
            self.counts.add(Count::UnpublishedHits, 1);
            if lot(client) < entry.found.read().percent {
                return Some(entry);
            }
            self.counts.add(Count::UnpublishedPercentMisses, 1);
        }
        let outcome = match find(true) {
            Some(entry) if entry.is_known() => Count::PublishedHits,
            Some(_) => Count::PublishedMisses,
            None => Count::UnpublishedMisses,
        };
        self.counts.add(outcome, 1);
        None
    }

    fn queried_names(&self) -> usize {
        self.queried.lock().len()
    }
}

/// From 0 to 99. The hash has no secret seed, so that a client draws the same at every relay.
fn lot(client: IpAddr) -> u8 {
    let mut hasher = DefaultHasher::new();
    client.hash(&mut hasher);
    (hasher.finish() % 100) as u8
}

impl Entry {
    fn is_known(&self) -> bool {
        !self.found.read().addresses.is_empty()
    }

    /// A failure keeps the last good answer, since clients come here when DNS is in trouble.
    async fn refresh(&self) -> io::Result<()> {
        let found = tokio::net::lookup_host((self.name.as_str(), 0)).await?;
        let mut addresses: Vec<_> = found.map(|address| address.ip()).collect();
        addresses.sort();
        addresses.dedup();
        let percent = match &self.record {
            Some(record) => percent(record).await?,
            None => 100,
        };
        *self.found.write() = Found { addresses, percent };
        Ok(())
    }
}

// The TXT record that says what share of clients gets an unpublished bootstrap name. The C library has no
// portable call for one, so the system's name servers are asked directly.

const DNS_PORT: u16 = 53;

/// From 0 to 100. A record that is missing or holds no such number means 0.
pub(super) async fn percent(record: &str) -> io::Result<u8> {
    let mut failure = io::Error::other("/etc/resolv.conf lists no name server");
    for server in name_servers(&tokio::fs::read_to_string("/etc/resolv.conf").await?) {
        match timeout(TXT_LOOKUP, ask(SocketAddr::new(server, DNS_PORT), record)).await {
            Ok(Ok(percent)) => return Ok(percent),
            Ok(Err(cause)) => failure = cause,
            Err(elapsed) => failure = elapsed.into(),
        }
    }
    Err(io::Error::other(format!("its TXT record {record}: {failure}")))
}

fn name_servers(resolv_conf: &str) -> Vec<IpAddr> {
    let server = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    resolv_conf.lines().filter_map(server).collect()
}

async fn ask(server: SocketAddr, record: &str) -> io::Result<u8> {
    let mut query = Packet::new_query(rand::random());
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let name = Name::new(record).map_err(io::Error::other)?;
    query.questions.push(Question::new(name, TYPE::TXT.into(), CLASS::IN.into(), false));
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&query.build_bytes_vec().map_err(io::Error::other)?).await?;

    let mut bytes = vec![0; TXT_ANSWER_BYTES];
    let length = socket.recv(&mut bytes).await?;
    let reply = Packet::parse(&bytes[..length]).map_err(io::Error::other)?;
    let is_whole = reply.id() == query.id() && !reply.has_flags(PacketFlag::TRUNCATION);
    if !is_whole || !matches!(reply.rcode(), RCODE::NoError | RCODE::NameError) {
        return Err(io::Error::other(format!("{server} gave no usable answer ({:?})", reply.rcode())));
    }
    let mut numbers = reply.answers.into_iter().filter_map(|answer| match answer.rdata {
        RData::TXT(text) => String::try_from(text).ok()?.parse().ok(),
        _ => None,
    });
    Ok(numbers.rfind(|&number| number <= 100).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rollout_reaches_its_share_of_clients_and_keeps_them_as_it_grows() {
        let bootstrap = Bootstrap::new(&[BootstrapName::parse("a.test/share.test", false).unwrap()]);
        let reached = |percent| {
            *bootstrap.entries[0].found.write() = Found { addresses: vec![[192, 0, 2, 1].into()], percent };
            let asks = |&n: &u32| bootstrap.look_for("a.test", IpAddr::V4(n.into())).is_some();
            (0..2000).filter(asks).collect::<HashSet<_>>()
        };
        let [none, some, more, all] = [0, 30, 60, 100].map(reached);
        assert_eq!((none.len(), all.len()), (0, 2000));
        assert!((500..700).contains(&some.len()) && some.is_subset(&more));
    }

    #[test]
    fn the_names_that_strangers_ask_for_are_bounded() {
        let bootstrap = Bootstrap::new(&[]);
        for n in 0..QUERIED_NAMES + 3 {
            assert_eq!(bootstrap.answer(&format!("/?q={n}").parse().unwrap(), [192, 0, 2, 1].into()), "{}");
        }
        assert_eq!(bootstrap.queried_names(), 2);
    }
}

#[cfg(test)]
mod rollout_tests {
    use super::*;

    /// Asks a name server that answers with this code and these texts, written out as in RFC 1035.
    async fn answered(code: u8, texts: &[&str]) -> Option<u8> {
        let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let serve = async {
            let mut reply = Vec::with_capacity(512);
            let (_, client) = server.recv_buf_from(&mut reply).await.unwrap();
            assert_eq!(&reply[2..], b"\x01\0\0\x01\0\0\0\0\0\0\x06_share\x04test\0\0\x10\0\x01");
            (reply[2], reply[3], reply[7]) = (0x81, 0x80 | code, texts.len() as u8);
            for text in texts {
                reply.extend([0xc0, 12, 0, 16, 0, 1, 0, 0, 0, 60, 0, text.len() as u8 + 1, text.len() as u8]);
                reply.extend(text.bytes());
            }
            server.send_to(&reply, client).await.unwrap();
        };
        tokio::join!(serve, ask(server.local_addr().unwrap(), "_share.test")).1.ok()
    }

    #[tokio::test]
    async fn the_last_number_up_to_100_counts() {
        assert_eq!(answered(0, &["10", "25", "101", "v=spf1"]).await, Some(25));
        assert_eq!(answered(0, &["half"]).await, Some(0));
        assert_eq!(answered(3, &[]).await, Some(0));
        assert_eq!(answered(2, &[]).await, None);
    }

    #[test]
    fn name_servers_come_from_resolv_conf() {
        let text = "# nameserver 192.0.2.9\nsearch a.test\nnameserver\t192.0.2.1 # first\nnameserver ::1\nnameserver";
        assert_eq!(name_servers(text), ["192.0.2.1", "::1"].map(|ip| ip.parse::<IpAddr>().unwrap()));
    }
}
