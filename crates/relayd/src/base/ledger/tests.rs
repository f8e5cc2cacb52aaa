//! The ledger on virtual clocks, over real files.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use relayd_common::Moment;
use relayd_common::limits::metering::{METERED_TENANTS, USAGE_MONTHS};
use relayd_sessions::Account;
use relayd_sessions::metering::{Limiter, TenantRules};
use tempfile::{TempDir, tempdir};

use super::*;
use crate::{Machine, NodeKey};

const DAY: i64 = 86_400_000;
/// 2027-01-15.
const JANUARY: i64 = 1_799_971_200_000;
const ROOM: Room = Room { in_a_month: 1 << 20, unsaved: 1 << 20 };
const SELECTORS: [&str; 8] =
    ["a", "b", "lab/c", "user:ann", "user:bob", "tag:ci", "nodekey:01010101", "home/a"];

/// What outlives a process: the clock, the options, who each key is, and the state directory.
struct Host {
    directory: TempDir,
    now: Now,
    room: Room,
    quotas: Vec<(&'static str, u64)>,
    blocked: Vec<&'static str>,
    machines: Vec<(String, Machine)>,
    running: Option<(Table, Ledger, Vec<Arc<Account>>)>,
}

fn key(number: usize) -> NodeKey {
    NodeKey::from_bytes(std::array::from_fn(|at| {
        if at < 24 { number as u8 } else { number.to_le_bytes()[at - 24] }
    }))
}

impl Host {
    fn new(machines: usize) -> Self {
        Self {
            directory: tempdir().unwrap(),
            now: Now { moment: Moment::BOOT, wall: JANUARY },
            room: ROOM,
            quotas: Vec::new(),
            blocked: Vec::new(),
            machines: (0..machines)
                .map(|number| ("lab".into(), Machine::new(&format!("m{number}"), None, &["tag:ci".into()])))
                .collect(),
            running: None,
        }
    }

    fn path(&self) -> &Path {
        self.directory.path()
    }

    fn ledger(&self) -> &Ledger {
        &self.running.as_ref().unwrap().1
    }

    fn restart(&mut self) {
        if let Some((_, ledger, _)) = &self.running {
            ledger.save(self.now);
        }
        self.crash_and_start();
    }

    fn crash_and_start(&mut self) {
        self.running = None;
        self.now.moment = Moment::BOOT;
        let table = Table::default();
        let ledger =
            Ledger::open(StateDir::open(self.path()).ok(), table.journal.clone(), self.room, self.now)
                .unwrap();
        let accounts = (0..self.machines.len()).map(|number| table.account(key(number), None)).collect();
        self.running = Some((table, ledger, accounts));
        self.reload();
        (0..self.machines.len()).for_each(|number| self.rename(number));
    }

    fn reload(&self) {
        let (table, ledger, _) = self.running.as_ref().unwrap();
        let limit = |quota| TenantRules { quota: Some(quota), ..TenantRules::default() };
        let groups = self.quotas.iter().map(|&(who, quota)| (who.parse().unwrap(), limit(quota))).collect();
        let rules =
            Rules { groups, relay_quota: Some(30_000), each_tenant: limit(20_000), ..Rules::default() };
        ledger.set_rules(
            rules,
            self.blocked.iter().map(|who| who.parse().unwrap()).collect(),
            table,
            self.now,
        );
    }

    fn rename(&self, number: usize) {
        let (tenant, machine) = &self.machines[number];
        let account = self.running.as_ref().unwrap().0.account(key(number), None);
        account.set_machine(None);
        self.running
            .as_ref()
            .unwrap()
            .0
            .account(key(number), Some(tenant.as_str().into()))
            .set_machine(Some(machine.clone()));
    }

    fn send(&self, number: usize, bytes: u64) {
        self.running.as_ref().unwrap().2[number]
            .count(Protocol::ALL[bytes as usize % Protocol::ALL.len()], bytes);
        drop(self.ledger().usage(self.now));
    }

    fn jump(&mut self, days: i64) {
        self.now.wall = JANUARY + days * DAY + self.now.wall % 1000;
        self.ledger().follow_clock(&self.running.as_ref().unwrap().0, self.now);
    }

    fn kick(&self, who: &str, seconds: u64) {
        let (table, ledger, _) = self.running.as_ref().unwrap();
        ledger.kick(who, who.parse().unwrap(), Duration::from_secs(seconds), table, self.now).unwrap();
    }

    fn used(&self) -> (u64, Vec<u64>) {
        let usage = self.ledger().usage(self.now);
        (usage.relay, usage.groups.clone())
    }

    /// Every sum, the month's listing, and for each key whether it is stopped and why it is kept out.
    fn observe(&self) -> String {
        let (_, ledger, accounts) = self.running.as_ref().unwrap();
        let (limiter, usage) = (Limiter::default(), ledger.usage(self.now));
        limiter.tick(&usage, self.now.moment);
        let (month, sums) = (usage.month, format!("{} {:?} {:?}", usage.relay, usage.tenants, usage.groups));
        drop(usage);
        let verdicts = accounts
            .iter()
            .map(|account| account.who())
            .map(|who| (limiter.terms().stops(&who), ledger.blocks.refusal(&who, self.now.moment)));
        let listed = ledger.list(month, 1000, self.now).unwrap().0.machines.into_iter();
        let listed = BTreeSet::from_iter(
            listed.map(|row| format!("{:?} {} {:?}", row.tenant, row.machine, row.bytes)),
        );
        format!("{month} {sums} {:?} {listed:?}", Vec::from_iter(verdicts))
    }

    fn take(&mut self, step: &Step) {
        match *step {
            Step::Send(number, bytes) => self.send(number, bytes),
            Step::Rename(number, [tenant, name, owner]) => {
                let tags = Vec::from_iter((owner == 2).then(|| "tag:ci".to_owned()));
                let machine = Machine::new(["A", "b", "c"][name], ["ann", "bob"].get(owner).copied(), &tags);
                self.machines[number] = (["lab", "lab", "home"][tenant].into(), machine);
                self.rename(number);
            }
            Step::Reload(limited, blocked) => {
                let chosen = |bits: u8| {
                    SELECTORS
                        .into_iter()
                        .enumerate()
                        .filter(move |(bit, _)| bits >> bit & 1 == 1)
                        .map(|(_, who)| who)
                };
                (self.quotas, self.blocked) =
                    (chosen(limited).map(|who| (who, 3000)).collect(), chosen(blocked).collect());
                self.reload();
            }
            Step::Kick(who, seconds) => self.kick(SELECTORS[who], seconds),
            Step::Wait(seconds) => {
                self.now = Now {
                    moment: self.now.moment + Duration::from_secs(seconds),
                    wall: self.now.wall + seconds as i64 * 1000,
                };
            }
            Step::Jump(days) => self.jump(days),
            Step::Save => self.ledger().save(self.now),
            Step::Restart => {}
        }
    }
}

#[derive(Clone, Debug)]
enum Step {
    Send(usize, u64),
    Rename(usize, [usize; 3]),
    Reload(u8, u8),
    Kick(usize, u64),
    Wait(u64),
    Jump(i64),
    Save,
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => (0..4usize, 1..2500u64).prop_map(|(number, bytes)| Step::Send(number, bytes)),
        4 => (0..4usize, [0..3usize, 0..3, 0..3]).prop_map(|(number, choices)| Step::Rename(number, choices)),
        2 => (any::<u8>(), 0..4u8).prop_map(|(limited, blocked)| Step::Reload(limited, blocked)),
        1 => (0..SELECTORS.len(), prop::sample::select(vec![0, 90, 3000])).prop_map(|(who, time)| Step::Kick(who, time)),
        1 => (1..200u64).prop_map(Step::Wait),
        2 => prop::sample::select(vec![0, 0, 31, -31, 365, -20_000]).prop_map(Step::Jump),
        1 => Just(Step::Save),
        3 => Just(Step::Restart),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(19), cases: 48, ..Default::default() })]

    #[test]
    fn restarts_change_no_sum_and_no_verdict(history in prop::collection::vec(step(), 0..80)) {
        let [mut steady, mut restarted] = [Host::new(4), Host::new(4)];
        steady.restart();
        restarted.restart();
        for step in &history {
            steady.take(step);
            restarted.take(step);
            if let Step::Restart = step {
                restarted.restart();
            }
            prop_assert_eq!(restarted.observe(), steady.observe());
        }
    }
}

#[test]
fn a_row_stays_with_who_sent_it_and_a_name_with_its_key() {
    let mut host = Host::new(2);
    (host.quotas, host.blocked) = (vec![("user:ann", 500), ("user:bob", 500), ("a", 500)], vec!["b"]);
    host.restart();
    for step in [Step::Rename(0, [0, 0, 0]), Step::Rename(1, [0, 1, 2])] {
        host.take(&step);
    }
    // Counted, and not yet collected when the machine changes hands.
    host.running.as_ref().unwrap().2[0].count(Protocol::Derp, 400);
    for step in [Step::Rename(0, [0, 2, 1]), Step::Rename(1, [0, 2, 2]), Step::Send(0, 30)] {
        host.take(&step);
    }
    host.restart();
    assert_eq!(host.used(), (430, vec![400, 30, 430]));
    let is_blocked = |host: &Host| {
        host.ledger().blocks.refusal(&host.running.as_ref().unwrap().2[1].who(), host.now.moment).is_some()
    };
    assert!(is_blocked(&host));
    for blocked in [vec![], vec!["b"]] {
        host.blocked = blocked;
        host.reload();
    }
    assert!(!is_blocked(&host));
}

#[test]
fn a_clock_that_comes_back_finds_the_month_and_the_kick_as_they_were() {
    let mut host = Host::new(1);
    host.restart();
    host.send(0, 700);
    host.kick("m0", 3000);
    let before = host.observe();
    for (days, used) in [(365, 0), (0, 700), (-20_000, 700), (-31, 0), (0, 700)] {
        host.jump(days);
        host.restart();
        assert_eq!(host.used().0, used, "{days}");
    }
    assert_eq!(host.observe(), before);
    host.now.wall += 3_000_000;
    host.crash_and_start();
    assert!(host.ledger().blocks.list(host.now.moment).is_empty());
}

#[test]
fn old_months_go_and_a_jump_ahead_takes_none_of_those_that_must_stay() {
    let mut host = Host::new(1);
    host.restart();
    for days in (0..20).map(|month| month * 365 / 12).chain([5000, 19 * 365 / 12]) {
        host.jump(days);
        host.send(0, (days != 5000).into());
        host.ledger().save(host.now);
    }
    let months = host.ledger().list(Month::default(), 1, host.now).unwrap().1;
    assert_eq!((months.len(), months.first().unwrap().as_str()), (USAGE_MONTHS, "2027-08"));
}

#[test]
fn endless_machines_and_tenants_fill_neither_disk_nor_memory_and_escape_no_quota() {
    let count = METERED_TENANTS + 100;
    let mut host = Host::new(count);
    (host.room, host.quotas) =
        (Room { in_a_month: 40, unsaved: 10 }, vec![("tag:ci", 1), ("m1000", 1), ("nodekey:63636363", 1)]);
    host.restart();
    for number in 0..count {
        host.send(number, 5);
        if number % 50 == 0 {
            host.ledger().save(host.now);
        }
        assert!(host.ledger().sums.lock().unsaved.len() <= 13);
    }
    host.restart();
    assert_eq!(host.used(), (5 * count as u64, vec![5 * count as u64, 5, 25]));
    assert!(host.ledger().sums.lock().rows < 50);

    host.machines.iter_mut().enumerate().for_each(|(number, (tenant, _))| *tenant = format!("t{number}"));
    host.restart();
    (0..count).for_each(|number| host.send(number, 5));
    host.restart();
    let usage = host.ledger().usage(host.now);
    assert_eq!((usage.tenants.len(), usage.tenants[OTHERS]), (METERED_TENANTS + 1, 5 * 101));
}

#[test]
fn a_damaged_file_is_kept_and_what_can_be_read_of_it_still_counts() {
    let mut host = Host::new(2000);
    host.restart();
    (0..2000).for_each(|number| host.send(number, 5));
    host.restart();
    host.running = None;
    let file = host.path().join(database::FILE);
    let whole = fs::read(&file).unwrap();
    let mut holed = whole.clone();
    holed[10 * 4096..11 * 4096].fill(0xff);
    for (number, damaged) in
        [&holed, &whole[..whole.len() / 2], b"not a database", b""].into_iter().enumerate()
    {
        fs::write(&file, damaged).unwrap();
        host.crash_and_start();
        let saved = host.used().0;
        assert!(saved < 10_000 && (saved > 9000 || number > 0), "{saved}");
        host.send(0, 7);
        host.restart();
        assert_eq!(host.used().0, saved + 7);
        assert_eq!(host.ledger().trouble().damaged.len(), number + 1);
        assert!(fs::read(host.path().join(format!("ledger.db.damaged-{}", number + 1))).unwrap() == damaged);
        host.running = None;
    }
}

#[test]
fn a_store_that_takes_no_writes_loses_nothing_once_it_does() {
    let mut host = Host::new(1);
    // Unlike a permission, this stops root too.
    let obstacle = host.path().join(".ledger.db.tmp");
    fs::create_dir(&obstacle).unwrap();
    host.restart();
    host.send(0, 700);
    host.kick("m0", 3000);
    host.ledger().save(host.now);
    let before = host.observe();
    assert!(host.ledger().trouble().unwritable.is_some() && before.contains(" 700 "));
    fs::remove_dir(obstacle).unwrap();
    host.ledger().save(host.now);
    assert!(host.ledger().trouble().unwritable.is_none());
    host.crash_and_start();
    assert_eq!(host.observe(), before);
}

#[test]
fn a_migration_that_is_cut_off_anywhere_counts_everything_once() {
    let files = Vec::from_iter((1..=12).map(|number| format!("2026-{number:02}")).chain(["2027-01".into()]).map(|month| {
        let row = r#"{"tenant":"lab","name":"a","user":"ann","tags":[],"key":null,"bytes":{"derp":60,"mesh":10}}"#;
        (format!("usage.{month}.json"), format!(r#"{{"format":1,"machines":[{row}]}}"#))
    }));
    let totals = (
        "usage.json".to_owned(),
        r#"{"format":1,"year":2027,"month":1,"bytes":100,"tenants":{"lab":90}}"#.to_owned(),
    );
    let mut host = Host::new(0);
    host.quotas = vec![("user:ann", 500)];
    fs::write(host.path().join("format"), "1\n").unwrap();
    fs::write(host.path().join("usage.2025-12.json"), "{").unwrap();
    // Each round is cut off later, and finds the files as if none had been removed.
    for round in 0..4 {
        files
            .iter()
            .chain([&totals])
            .for_each(|(name, text)| fs::write(host.path().join(name), text).unwrap());
        host.crash_and_start();
        assert_eq!((host.used(), host.ledger().usage(host.now).tenants["lab"]), ((100, vec![70]), 90));
        if round > 1 {
            host.ledger().tidy();
        }
        if round > 0 {
            let (listing, months) = host.ledger().list("2026-03".parse().unwrap(), 9, host.now).unwrap();
            assert_eq!((listing.machines[0].total(), months.len()), (70, 13));
        }
    }
    let mut names =
        Vec::from_iter(StateDir::foreign(host.path()).names().filter(|name| !name.starts_with(['.', 'l'])));
    names.sort();
    assert_eq!(names, ["format", "usage.2025-12.json.damaged-1"]);
}
