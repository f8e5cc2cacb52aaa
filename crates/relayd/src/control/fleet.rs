//! Keeps the ledger in step with the database that a fleet shares. Nothing else waits for that.
//!
//! One connection does three things side by side: it exchanges sums and kicks every second, it writes the usage by machine, and it
//! says how this relay is doing. An operator's question gets a connection of its own, so that it holds none of them up.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::limits::fleet::{EXCHANGE, PAGE, PUSH_USAGE, REPORT};
use relayd_common::limits::operator::STATUS_ROWS;
use relayd_dial::Backoff;
use relayd_fleet::{Address, Session, Totals};
use relayd_sessions::ledger::{Month, OTHERS};
use relayd_sessions::{RuleIndex, Selector};
use relayd_wire::status::{self, FleetConnection, FleetServer, UsageReport, UsageRow};
use tokio::task::{block_in_place, yield_now};
use tokio::time::{Instant, sleep, timeout};

use super::kick;
use crate::api::invalid;
use crate::base::core::Core;
use crate::base::ledger;
use crate::dataplane::UdpServices;
use crate::dataplane::derp::Derp;
use crate::{Error, ErrorKind};

/// The first and the longest pause before the database is dialled again.
const RETRY: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(2)];
/// How long the last writes may hold up the exit.
const FAREWELL: Duration = Duration::from_secs(2);
/// How long the status, or a kick, waits for the database.
const OVERVIEW_WAIT: Duration = Duration::from_secs(4);
/// The list of the heaviest machines is used for so many times as long as it took to make.
const LISTING_REUSE: u32 = 50;

pub(crate) struct Fleet {
    id: String,
    is_id_unsaved: AtomicBool,
    address: Mutex<Address>,
    core: Arc<Core>,
    derp: Arc<Derp>,
    udp: Arc<UdpServices>,
    trouble: Mutex<Option<String>>,
    last_report: Mutex<FleetServer>,
    /// Held while rows are written.
    pushing: tokio::sync::Mutex<()>,
    /// For the status, and until when.
    heaviest: Mutex<(Vec<UsageRow>, Instant)>,
}

/// The sums of relays that have other rules than this one, by ID: the rows and the rules that they were made of.
type Recounts = HashMap<String, ((i64, String, String), BTreeMap<String, u64>)>;

fn unavailable(problem: String) -> Error {
    Error::new(ErrorKind::Unavailable, format!("the shared database cannot be used: {problem}"))
}

impl Fleet {
    pub fn new(address: Address, derp: Arc<Derp>, udp: Arc<UdpServices>) -> Arc<Self> {
        let core = derp.core.clone();
        let (id, is_new) = core.ledger.join_fleet(core.now());
        derp.metering.tick();
        kick::enforce(&derp, &udp);
        Arc::new(Self {
            id,
            is_id_unsaved: is_new.into(),
            address: Mutex::new(address),
            core,
            derp,
            udp,
            trouble: Mutex::default(),
            last_report: Mutex::default(),
            pushing: Default::default(),
            heaviest: Mutex::new((Vec::new(), Instant::now())),
        })
    }

    /// For the next connection.
    pub fn set_address(&self, address: Address) {
        *self.address.lock() = address;
    }

    pub fn trouble(&self) -> Option<String> {
        self.trouble.lock().clone()
    }

    async fn connect(&self) -> Result<Session, String> {
        // The next start would share the same rows under another.
        if self.is_id_unsaved.load(Relaxed) && self.core.ledger.trouble().unwritable.is_some() {
            return Err("this relay joins only once it can write its own ledger".into());
        }
        self.is_id_unsaved.store(false, Relaxed);
        let address = self.address.lock().clone();
        Session::open(&address).await
    }

    /// For an operator's question, which should not wait for a database that is known to be down.
    async fn connect_unless_down(&self) -> Result<Session, String> {
        self.trouble().map_or(Ok(()), Err)?;
        self.connect().await
    }

    /// Runs until the relay stops.
    pub async fn keep_in_step(self: Arc<Self>, report: impl Fn() -> FleetServer) {
        let mut backoff = Backoff::new(RETRY);
        let keep = async {
            loop {
                let started = Instant::now();
                let Err(problem) = self.serve(&report).await;
                *self.trouble.lock() = Some(problem);
                backoff.note_connection(started.elapsed());
                sleep(backoff.pause()).await;
            }
        };
        self.core.stopping.run_until_cancelled::<_>(keep).await.unwrap_or(())
    }

    async fn serve(&self, report: impl Fn() -> FleetServer) -> Result<Infallible, String> {
        let session = self.connect().await?;
        session.migrate().await?;
        let recounts = Mutex::default();
        self.exchange(&session, &recounts).await?;
        let exchange = async {
            loop {
                let _ = timeout(EXCHANGE, self.core.ledger.kicked.notified()).await;
                self.exchange(&session, &recounts).await?;
            }
        };
        let push = async {
            loop {
                self.push_usage(&session).await?;
                // Only now has all been seen to work.
                self.trouble.lock().take();
                sleep(PUSH_USAGE).await;
            }
        };
        tokio::select! {
            failed = exchange => failed,
            failed = push => failed,
            failed = self.keep_reporting(&session, report) => failed,
        }
    }

    async fn exchange(&self, session: &Session, recounts: &Mutex<Recounts>) -> Result<(), String> {
        let ledger = &self.core.ledger;
        for (kick, stamp) in block_in_place(|| ledger.unshared_kicks(self.core.now())) {
            session.push_kick(&kick).await?;
            ledger.note_shared(&kick.selector, stamp);
        }
        let own = ledger.own_totals(self.core.now());
        let mut heard = session.exchange(&self.id, &own, &ledger.blocks.configured()).await?;
        // One that is missing was lifted, unless this relay has just joined, or the database was restored.
        let mut missing = ledger.kicks_to_share(self.core.now());
        for kick in &heard.kicks {
            missing.remove(&kick.selector);
        }
        for kick in missing.into_values() {
            if session.push_kick(&kick).await? {
                heard.kicks.push(kick);
            }
        }
        block_in_place(|| {
            if ledger.follow_fleet(heard.kicks, heard.blocks, &self.core.table, self.core.now()) {
                kick::enforce(&self.derp, &self.udp);
            }
        });

        let mut elsewhere = Totals { month: own.month.clone(), ..Totals::default() };
        let has_quotas =
            ledger.usage(self.core.now()).rules.groups.iter().any(|(_, rules)| rules.quota.is_some());
        // One in each round, so that kicks do not wait for many.
        let mut may_recount = true;
        recounts.lock().retain(|id, _| heard.totals.iter().any(|(other, ..)| other == id));
        for (id, pushed, mut totals) in
            heard.totals.into_iter().filter(|(.., totals)| totals.month == own.month)
        {
            if has_quotas && totals.rules != own.rules {
                let basis = (pushed, own.month.clone(), own.rules.clone());
                let is_current = recounts.lock().get(&id).is_some_and(|(made_of, _)| *made_of == basis);
                if !is_current && std::mem::take(&mut may_recount) {
                    let sums = self.recount(session, &id, &own.month).await?;
                    recounts.lock().insert(id.clone(), (basis, sums));
                }
                // Its own word is newer, for the rules that it has too.
                let recounts = recounts.lock();
                for (selector, &bytes) in recounts
                    .get(&id)
                    .iter()
                    .filter(|((_, month, _), _)| *month == own.month)
                    .flat_map(|(_, sums)| sums)
                {
                    totals.groups.entry(selector.clone()).or_insert(bytes);
                }
            }
            elsewhere.add(&totals);
        }
        if ledger.set_elsewhere(elsewhere, self.core.now()) {
            self.derp.metering.tick();
        }
        Ok(())
    }

    async fn recount(
        &self,
        session: &Session,
        relay: &str,
        month: &str,
    ) -> Result<BTreeMap<String, u64>, String> {
        let (mut sums, mut after) = (BTreeMap::new(), Vec::new());
        loop {
            let page = session.usage_of(relay, month, &after, PAGE).await?;
            let Some((last, _)) = page.last() else { return Ok(sums) };
            after.clone_from(last);
            self.core.ledger.add_by_rules(page.into_iter().map(|(_, record)| record), &mut sums);
        }
    }

    /// The database says how far the rows have come, so one that was restored or emptied gets them again.
    async fn push_usage(&self, session: &Session) -> Result<(), String> {
        let (_alone, ledger) = (self.pushing.lock().await, &self.core.ledger);
        let pushed = session.pushed(&self.id).await?.unwrap_or(0);
        let mark = block_in_place(|| ledger.mark(self.core.now()));
        // The ledger was restored, or its clock has gone back.
        let since = if pushed > mark { 0 } else { pushed };
        let (mut next, mut has_changed) = (Some(Default::default()), since != pushed);
        while let Some(after) = next {
            let records;
            (records, next) = block_in_place(|| ledger.changed_rows(since, &after))
                .map_err(|cause| format!("cannot read the ledger: {cause}"))?;
            if !records.is_empty() {
                has_changed = true;
                session.push_usage(&self.id, &records).await?;
            }
            yield_now().await;
        }
        if has_changed { session.note_pushed(&self.id, mark).await } else { Ok(()) }
    }

    async fn keep_reporting(
        &self,
        session: &Session,
        report: impl Fn() -> FleetServer,
    ) -> Result<Infallible, String> {
        session.remove_connections(&self.id, None).await?;
        let (mut listed, mut last) = (BTreeSet::new(), (report().bytes, Instant::now()));
        loop {
            let mut report = report();
            let (bytes, at) = std::mem::replace(&mut last, (report.bytes, Instant::now()));
            report.bytes_per_second = (report.bytes.saturating_sub(bytes) as f64
                / at.elapsed().max(EXCHANGE).as_secs_f64())
            .round();
            session.push_report(&self.id, &report).await?;
            *self.last_report.lock() = report;

            let present = self.connected();
            let gone: Vec<_> =
                listed.difference(&present).map(|it: &FleetConnection| it.key.to_string()).collect();
            for page in gone.chunks(PAGE) {
                session.remove_connections(&self.id, Some(page)).await?;
            }
            for page in Vec::from_iter(present.difference(&listed)).chunks(PAGE) {
                session.add_connections(&self.id, page).await?;
            }
            listed = present;
            sleep(REPORT).await;
        }
    }

    fn connected(&self) -> BTreeSet<FleetConnection> {
        let is_client = |account: &Arc<relayd_sessions::Account>| {
            account.connections().iter().any(|it| !it.is_mesh() && !it.flags.own)
        };
        let row = |account: Arc<relayd_sessions::Account>| {
            let who = account.who();
            FleetConnection {
                key: account.key,
                name: who.name(),
                tenant: who.tenant.as_deref().map(String::from),
                server: String::new(),
            }
        };
        self.core.table.accounts().into_iter().filter(is_client).map(row).collect()
    }

    /// A relay that is scaled away never comes back to write its last counts.
    pub async fn leave(&self) {
        let farewell = async {
            let session = self.connect().await?;
            self.udp.kernel.count();
            self.exchange(&session, &Mutex::default()).await?;
            self.push_usage(&session).await?;
            let FleetServer { name, version, .. } = self.last_report.lock().clone();
            session
                .push_report(
                    &self.id,
                    &FleetServer { name, version, health: "stopped".into(), ..FleetServer::default() },
                )
                .await?;
            session.remove_connections(&self.id, None).await
        };
        if self.trouble().is_some() || !matches!(timeout(FAREWELL, farewell).await, Ok(Ok(()))) {
            tracing::warn!("the shared database lacks this relay's last counts until it starts again");
        }
    }

    // An operator's questions.

    pub async fn describe(&self, machine: Option<&str>) -> Result<status::Fleet, Error> {
        async { self.connect().await?.fleet(machine.unwrap_or_default().trim()).await }
            .await
            .map_err(unavailable)
    }

    /// The names that a kick means on any relay. `None` while the database does not answer.
    pub async fn names_of(&self, selector: Selector) -> Option<Vec<String>> {
        let ask = async {
            self.connect_unless_down().await?.candidates(&self.month().to_string(), &selector.term()).await
        };
        let rows = timeout(OVERVIEW_WAIT, ask).await.ok()?.ok()?;
        let rule = RuleIndex::from_iter([(selector, ())]);
        let machines = rows.iter().map(|row| ledger::who(row.each_ref().map(String::as_str)));
        Some(machines.filter(|who| !rule.matching(who).is_empty()).map(|who| who.name()).collect())
    }

    fn month(&self) -> Month {
        self.core.ledger.usage(self.core.now()).month
    }

    pub async fn usage(&self, month: Option<&str>) -> Result<UsageReport, Error> {
        let wanted = month.map_or(Ok(self.month()), str::parse).map_err(invalid)?.to_string();
        let ask = async {
            let session = self.connect_unless_down().await?;
            self.push_usage(&session).await?;
            session.usage(&wanted, self.derp.metering.most_listed, OTHERS).await
        };
        let mut report = ask.await.map_err(|problem| {
            unavailable(format!("{problem}; `relayd usage --local` has this relay's own part"))
        })?;
        report.months = BTreeSet::from_iter(report.months.into_iter().chain([self.month().to_string()]))
            .into_iter()
            .collect();
        if !report.months.contains(&wanted) {
            return Err(invalid(format!(
                "no usage is kept for {wanted:?}; there is {}",
                report.months.join(", ")
            )));
        }
        Ok(report)
    }

    /// The fleet and its heaviest machines, for a page that asks again and again. `None` while the database does not answer.
    pub async fn overview(&self, machine: &str) -> Option<(status::Fleet, Vec<UsageRow>)> {
        let ask = async {
            let session = self.connect().await?;
            let asked = Instant::now();
            if asked >= self.heaviest.lock().1 {
                // If it takes too long, it is not asked for again at once.
                self.heaviest.lock().1 = asked + OVERVIEW_WAIT * LISTING_REUSE;
                let machines = session.usage(&self.month().to_string(), STATUS_ROWS, OTHERS).await?.machines;
                *self.heaviest.lock() = (machines, asked + asked.elapsed() * LISTING_REUSE);
            }
            session.fleet(machine).await
        };
        let fleet = timeout(OVERVIEW_WAIT, ask);
        let fleet = if self.trouble().is_some() { None } else { fleet.await.ok()?.ok() };
        Some((fleet?, self.heaviest.lock().0.clone()))
    }
}
