//! One server's admission: the real tickets and reviews, with every wait in them left open to other steps.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use rand::Rng;
use rand::rngs::StdRng;
use relayd_derp::Close;
use relayd_sessions::{AdmittedBy, Connection, Pass, Review, Table, Ticket};
use relayd_wire::key::NodeKey;

const ADDRESSES: u8 = 3;
const MOST_LOGINS: usize = 4;

/// What the source says of a key. One that has no rule is admitted from anywhere, with no tenant.
#[derive(Clone, Copy, Default)]
struct Rule {
    /// A bit for each address.
    barred: u8,
    tenant: Option<&'static str>,
}

enum Stage {
    Asking,
    Answered(Option<Pass>),
    Admitted,
}

struct Login {
    ticket: Ticket,
    address: SocketAddr,
    stage: Stage,
}

struct Recheck {
    review: Review,
    key: NodeKey,
    answer: Option<(SocketAddr, Option<Pass>)>,
}

#[derive(Default)]
pub struct Door {
    rules: BTreeMap<NodeKey, Rule>,
    logins: Vec<Login>,
    /// Keys whose recheck has not begun.
    due: Vec<NodeKey>,
    rechecks: Vec<Recheck>,
    /// The races that came up.
    pub met: BTreeSet<&'static str>,
}

impl Door {
    fn answer(&self, key: &NodeKey, address: SocketAddr) -> Option<Pass> {
        let rule = self.rules.get(key).copied().unwrap_or_default();
        let pass = Pass { admitted_by: AdmittedBy::Vouched, source: 1, tenant: rule.tenant.map(Into::into) };
        (rule.barred >> address.port() & 1 == 0).then_some(pass)
    }

    pub fn knock(&mut self, table: &Table, key: NodeKey, random: &mut StdRng) {
        if self.logins.len() < MOST_LOGINS {
            // The port repeats the address's number.
            let host = random.random_range(0..ADDRESSES);
            let address = ([192, 0, 2, host], host.into()).into();
            let ticket = Ticket::new(table.account(key, None), address);
            self.logins.push(Login { ticket, address, stage: Stage::Asking });
        }
    }

    /// Changes what the source says of `key`, and announces that as a reload, a netmap or an embedder would.
    pub fn change(&mut self, table: &Table, key: NodeKey, random: &mut StdRng) {
        let barred = [0, 0, 0, 1, 2, 6, u8::MAX][random.random_range(0..7)];
        let tenant = [None, Some("lab"), Some("guests")][random.random_range(0..3)];
        self.rules.insert(key, Rule { barred, tenant });
        match random.random_range(0..3) {
            0 => {
                table.void_answers();
                let accounts = table.accounts().into_iter().filter(|account| account.pass().is_some());
                self.due.extend(accounts.map(|account| account.key));
                // The table's order differs from run to run.
                self.due.sort();
            }
            1 => self.due.extend(table.find(&key).map(|account| account.key)),
            _ => drop(table.find(&key).map(|account| account.expel(Close::Disconnected))),
        }
    }

    pub fn is_quiet(&self) -> bool {
        self.logins.is_empty() && self.due.is_empty() && self.rechecks.is_empty()
    }

    /// Takes one login or recheck a step further. Returns a login that has reached its shard.
    pub fn step(&mut self, table: &Table, random: &mut StdRng) -> Option<(Ticket, SocketAddr)> {
        let mut pick = |count: usize| (count > 0).then(|| random.random_range(0..count));
        match pick(3)? {
            0 => return self.step_login(pick(self.logins.len())?),
            1 => {
                let key = self.due.swap_remove(pick(self.due.len())?);
                self.rechecks.push(Recheck { review: Review::begin(table.find(&key)?), key, answer: None });
            }
            _ => self.step_recheck(pick(self.rechecks.len())?),
        }
        None
    }

    fn step_login(&mut self, place: usize) -> Option<(Ticket, SocketAddr)> {
        let Login { ticket, address, stage } = self.logins.swap_remove(place);
        let stage = match stage {
            Stage::Asking => Stage::Answered(self.answer(&ticket.account().key, address)),
            Stage::Answered(None) => return None,
            Stage::Answered(pass) => {
                if ticket.grant(pass) {
                    Stage::Admitted
                } else {
                    self.met.insert("a login was overtaken");
                    Stage::Asking
                }
            }
            Stage::Admitted => return Some((ticket, address)),
        };
        self.logins.push(Login { ticket, address, stage });
        None
    }

    fn step_recheck(&mut self, place: usize) {
        let mut recheck = self.rechecks.swap_remove(place);
        match recheck.answer.take() {
            None => {
                let Some((address, _)) = recheck.review.next_address() else { return };
                recheck.answer = Some((address, self.answer(&recheck.key, address)));
            }
            Some((address, Some(pass))) => recheck.review.renew(address, &pass),
            Some((address, None)) => {
                let revocation = recheck.review.revoke(address, Close::Revoked);
                let closed = revocation.iter().flat_map(|revocation| &revocation.connections);
                assert!(closed.into_iter().all(|connection| connection.address == address));
                self.met.insert(match revocation {
                    None => "a recheck was overtaken",
                    Some(revocation) if revocation.is_total => "a key was revoked",
                    Some(_) => "one address was revoked",
                });
            }
        }
        self.rechecks.push(recheck);
    }

    /// For a connection that is still open once all is quiet.
    pub fn check(&self, connection: &Connection) {
        let account = &connection.account;
        let pass = self.answer(&account.key, connection.address).expect("a removed client stayed");
        assert_eq!(account.tenant(), pass.tenant, "the tenant is out of date");
        assert_eq!(account.pass(), Some(pass));
    }
}
