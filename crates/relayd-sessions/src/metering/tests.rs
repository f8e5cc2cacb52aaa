//! Senders on a virtual clock, which moves in steps of a millisecond as the runtime's timers do.

use std::sync::Arc;
use std::time::Duration;

use Kind::{Datagrams, Stream};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use relayd_common::limits::metering::TRICKLE_RATE;
use relayd_common::{Moment, READ_BYTES};
use relayd_wire::key::NodeKey;

use super::meter::TRICKLE_BURST_BYTES;
use super::terms::TICK;
use super::*;
use crate::ledger::{Month, Usage};
use crate::{Account, Protocol, Table};

const MB: u64 = 1_000_000;
const FLOOD: u64 = 40 * MB;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Stream,
    /// Runs of this many bytes.
    Datagrams(u64),
}

struct Source {
    account: Arc<Account>,
    kind: Kind,
    offered: u64,
    backlog: u64,
    paused_until: Option<Moment>,
    passed: u64,
}

#[derive(Default)]
struct World {
    table: Table,
    limiter: Limiter,
    sources: Vec<Source>,
    now: Moment,
    usage: Usage,
}

impl World {
    fn new(rules: Rules) -> Self {
        let mut world = Self::default();
        world.begin_month(rules);
        world
    }

    fn begin_month(&mut self, rules: Rules) {
        self.usage = Usage::new(Month::default(), Arc::new(rules));
        self.tick();
    }

    fn tick(&mut self) -> bool {
        for (who, bytes) in self.table.journal.collect() {
            self.usage.add(&who, &self.usage.rules.groups.matching(&who), bytes.iter().sum());
        }
        self.limiter.tick(&self.usage, self.now)
    }

    fn account(&self, key: u8, tenant: &str) -> Arc<Account> {
        self.table.account(NodeKey::from_bytes([key; 32]), (!tenant.is_empty()).then(|| tenant.into()))
    }

    fn with(mut self, key: u8, tenant: &str, kind: Kind, offered: u64) -> Self {
        let account = self.account(key, tenant);
        self.sources.push(Source { account, kind, offered, backlog: 0, paused_until: None, passed: 0 });
        self
    }

    /// Returns the bytes a second that each source got through.
    fn run(&mut self, seconds: u64) -> Vec<u64> {
        for _ in 0..seconds * 1000 {
            self.now = self.now + Duration::from_millis(1);
            self.sources.iter_mut().for_each(|source| source.step(&self.limiter, self.now));
            if u128::from(self.now.as_micros()).is_multiple_of(TICK.as_micros()) {
                self.tick();
            }
        }
        self.sources.iter_mut().map(|source| std::mem::take(&mut source.passed) / seconds).collect()
    }

    #[track_caller]
    fn settles_at(&mut self, expected: &[u64]) {
        self.run(4);
        let rates = self.run(30);
        assert!(
            rates.iter().zip(expected).all(|(&rate, &expected)| is_near(rate, expected)),
            "{rates:?} for {expected:?}"
        );
    }
}

impl Source {
    fn step(&mut self, limiter: &Limiter, now: Moment) {
        self.backlog = (self.backlog + self.offered / 1000).min(MB);
        match self.kind {
            Datagrams(run) => {
                while self.backlog >= run {
                    self.backlog -= run;
                    let passed = limiter.police(&self.account, run, now, || false).map_or(0, |()| run);
                    self.account.count(Protocol::PeerRelay, passed);
                    self.passed += passed;
                }
            }
            Stream => {
                while self.backlog > 0 && self.paused_until.is_none_or(|until| until < now) {
                    let read =
                        if self.paused_until.is_some() { 0 } else { self.backlog.min(READ_BYTES as u64) };
                    self.backlog -= read;
                    self.passed += read;
                    self.paused_until = limiter.shape(&self.account, read, now).map(|pause| now + pause);
                }
            }
        }
    }
}

fn is_near(rate: u64, expected: u64) -> bool {
    rate.abs_diff(expected) * 20 <= expected
}

fn key_rate(rate: u64) -> TenantRules {
    TenantRules { key_rate: Some(ByteRate::of_bytes(rate as f64, rate as f64)), ..TenantRules::default() }
}

fn for_each_tenant(each_tenant: TenantRules) -> Rules {
    Rules { each_tenant, ..Rules::default() }
}

fn relay_rate(rate: u64) -> Rules {
    Rules { relay_rate: Some(rate), ..Rules::default() }
}

#[test]
fn every_kind_of_rate_holds_within_five_percent() {
    for rate in [100_000, MB, 25 * MB] {
        let tenant_rate = for_each_tenant(TenantRules { rate: Some(rate), ..TenantRules::default() });
        for rules in [for_each_tenant(key_rate(rate)), tenant_rate, relay_rate(rate)] {
            for kind in [Stream, Datagrams(1400), Datagrams(64_000)] {
                World::new(rules.clone()).with(1, "a", kind, 2 * rate + MB).settles_at(&[rate]);
            }
        }
    }
}

#[test]
fn floods_share_equally_what_light_keys_leave() {
    let world =
        World::new(relay_rate(10 * MB)).with(1, "", Stream, FLOOD).with(2, "", Datagrams(14_000), FLOOD);
    let mut world = world.with(3, "", Stream, MB / 2).with(4, "", Datagrams(1400), MB / 2);
    world.settles_at(&[4_500_000, 4_500_000, MB / 2, MB / 2]);
    world.sources[1].offered = 0;
    world.settles_at(&[9 * MB, 0, MB / 2, MB / 2]);
}

#[test]
fn a_light_key_loses_nothing_when_a_crowd_arrives_and_the_rate_holds_from_the_start() {
    let light = World::new(relay_rate(10 * MB)).with(0, "", Datagrams(1000), 20_000);
    let rates = (1..=50).fold(light, |world, key| world.with(key, "", Stream, FLOOD)).run(20);
    assert_eq!(rates[0], 20_000);
    assert!(is_near(rates.iter().sum(), 10 * MB), "{rates:?}");
}

#[test]
fn more_connections_and_protocols_buy_a_key_nothing() {
    let world = World::new(relay_rate(4 * MB)).with(1, "", Stream, FLOOD);
    let rates = world
        .with(2, "", Stream, FLOOD)
        .with(2, "", Stream, FLOOD)
        .with(2, "", Datagrams(14_000), FLOOD)
        .run(30);
    assert!(is_near(rates[0], 2 * MB) && is_near(rates[1..].iter().sum(), 2 * MB), "{rates:?}");
}

#[test]
fn neither_protocol_starves_the_other_within_a_key() {
    let world = || World::new(for_each_tenant(key_rate(MB)));
    world().with(1, "", Stream, FLOOD).with(1, "", Datagrams(1400), 100_000).settles_at(&[900_000, 100_000]);
    world().with(1, "", Stream, 100_000).with(1, "", Datagrams(1400), 5 * MB).settles_at(&[100_000, 900_000]);
}

#[test]
fn what_a_tenant_or_key_may_not_use_goes_to_the_others() {
    let small = TenantRules { rate: Some(2 * MB), ..TenantRules::default() };
    let rules = Rules {
        tenants: [("small".into(), small), ("slow".into(), key_rate(MB / 2))].into(),
        ..relay_rate(10 * MB)
    };
    let world = World::new(rules).with(1, "small", Stream, FLOOD).with(2, "small", Datagrams(14_000), FLOOD);
    world.with(3, "slow", Stream, FLOOD).with(4, "other", Stream, FLOOD).settles_at(&[
        MB,
        MB,
        MB / 2,
        7_500_000,
    ]);
}

#[test]
fn new_rules_reach_a_paused_sender() {
    let mut world = World::new(for_each_tenant(key_rate(10))).with(1, "", Stream, FLOOD);
    world.run(1);
    world.begin_month(relay_rate(MB));
    world.settles_at(&[MB]);
    world.begin_month(Rules::default());
    assert!(world.limiter.if_on().is_none());
}

#[test]
fn an_overdraft_outlasts_the_connection_and_a_rested_key_holds_nothing() {
    let mut world = World::new(for_each_tenant(key_rate(20_000)));
    assert!(world.limiter.shape(&world.account(1, ""), 80_000, world.now).is_some());
    world.run(1);
    assert!(world.limiter.shape(&world.account(1, ""), 0, world.now).is_some());
    world.run(4);
    assert!(!world.tick() && world.table.accounts().is_empty());
}

#[test]
fn a_quota_leaves_a_trickle_until_the_month_ends() {
    let each_tenant = TenantRules { quota: Some(MB), ..TenantRules::default() };
    let world = World::new(Rules { relay_quota: Some(3 * MB), ..for_each_tenant(each_tenant) });
    let mut world = world.with(1, "a", Datagrams(1000), MB).with(2, "", Datagrams(1000), MB);
    assert_eq!(world.run(5), [MB / 5, 2 * MB / 5]);
    assert_eq!((world.usage.relay, world.usage.tenants["a"]), (3 * MB, MB));

    let account = world.account(3, "b");
    let mut trickled = 0;
    assert_eq!(world.limiter.police(&account, 1, world.now, || true), Err(Refusal::OverQuota));
    let disco = ["TS💬".as_bytes(), &[0; 122]].concat();
    for _ in 0..10 {
        world.run(1);
        while world.limiter.trickle(&account, &disco, world.now) {
            trickled += 128;
        }
    }
    assert_eq!(trickled, TRICKLE_BURST_BYTES + 9 * TRICKLE_RATE);

    world.begin_month(Rules::clone(&world.usage.rules));
    assert_eq!(world.run(1), [MB, MB]);
}

#[test]
fn a_tenant_with_many_keys_gets_no_more_of_the_relays_rate() {
    let world = World::new(relay_rate(8 * MB)).with(0, "home", Stream, FLOOD);
    (1..=4).fold(world, |world, key| world.with(key, "crowd", Stream, FLOOD)).settles_at(&[
        4 * MB,
        MB,
        MB,
        MB,
        MB,
    ]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 16, ..Default::default() })]

    #[test]
    fn any_mix_of_senders_gets_its_max_min_share(
        mix in prop::collection::vec((prop_oneof![Just(Stream), (1000..30_000u64).prop_map(Datagrams)], 100..6000u64), 1..8),
    ) {
        let offers: Vec<_> = mix.iter().map(|(_, kilobytes)| kilobytes * 1000).collect();
        let total_at = |level: u64| offers.iter().map(|&offer| offer.min(level)).sum::<u64>();
        let level = (0..=8 * MB).step_by(1000).take_while(|&level| total_at(level) <= 8 * MB).last().unwrap();
        let mut world = World::new(relay_rate(8 * MB));
        for (key, ((kind, _), offer)) in mix.iter().zip(&offers).enumerate() {
            world = world.with(key as u8, "", *kind, *offer);
        }
        world.settles_at(&offers.iter().map(|&offer| offer.min(level)).collect::<Vec<_>>());
    }
}

#[test]
fn a_users_machines_share_its_rate_and_leave_the_rest_to_others() {
    let of_ann = TenantRules { rate: Some(2 * MB), ..TenantRules::default() };
    let rules = Rules {
        groups: [("user:ann".parse().unwrap(), of_ann)].into_iter().collect(),
        ..relay_rate(10 * MB)
    };
    let mut world = World::new(rules)
        .with(1, "a", Stream, FLOOD)
        .with(2, "a", Datagrams(1400), FLOOD)
        .with(3, "a", Stream, FLOOD);
    for (source, user) in world.sources.iter().zip(["ann", "ann", "bob"]) {
        source.account.set_machine(Some(relayd_wire::machine::Machine::new("pc", Some(user), &[])));
    }
    for (got, want) in world.run(30).into_iter().zip([MB, MB, 8 * MB]) {
        assert!(got.abs_diff(want) < want / 20, "{got} is not {want}");
    }
}

#[test]
fn a_machines_quota_follows_it_to_a_new_key_and_ends_with_the_month() {
    let quota = TenantRules { quota: Some(MB), ..TenantRules::default() };
    let mut world = World::new(Rules {
        groups: [("laptop".parse().unwrap(), quota)].into_iter().collect(),
        ..Rules::default()
    });
    let [old, new, other] = [(1, "laptop"), (2, "laptop"), (3, "phone")].map(|(key, name)| {
        let account = world.account(key, "a");
        account.set_machine(Some(relayd_wire::machine::Machine::new(name, None, &[])));
        account
    });
    old.count(Protocol::Derp, MB);
    world.tick();
    assert!(world.limiter.is_over_quota(&new, world.now) && !world.limiter.is_over_quota(&other, world.now));
    world.begin_month(Rules::clone(&world.usage.rules));
    assert!(!world.limiter.is_over_quota(&new, world.now));
}
