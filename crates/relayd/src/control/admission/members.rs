//! The hosts that were invited to tunnels, as the state directory keeps them.

use std::net::Ipv4Addr;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use relayd_common::limits::admission::MEMBERS;
use relayd_wire::members::{Listed, Member, Roster, is_name};
use serde::{Deserialize, Serialize};

use crate::api::{invalid, storage};
use crate::base::ledger::Now;
use crate::base::state_dir::StateDir;
use crate::config::StateOptions;
use crate::{Error, NodeKey};

const FILE: &str = "members.json";
/// The first host's address, unless the operator gives another.
const FIRST: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);

pub(super) struct Members {
    state: StateDir,
    hosts: RwLock<Arc<Hosts>>,
    /// Held over a change, so that no login waits for the disk.
    changing: Mutex<()>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Hosts {
    pub roster: Roster,
    invitations: Vec<Open>,
}

/// An invitation that nobody has taken. Only its public key is kept.
#[derive(Clone, Deserialize, Serialize)]
struct Open {
    name: String,
    address: Ipv4Addr,
    key: NodeKey,
    /// Milliseconds since 1970.
    expires: i64,
}

impl Members {
    pub fn load(options: &StateOptions) -> Result<Self, Error> {
        let state = StateDir::of(options)?
            .ok_or_else(|| invalid("invitations need a state directory; set state-dir"))?;
        let damaged = |cause| {
            storage(format!(
                "{} is damaged: {cause}; restore it from a backup",
                state.path().join(FILE).display()
            ))
        };
        let hosts = state.read(FILE)?.map(|text| serde_json::from_str(&text)).transpose().map_err(damaged)?;
        Ok(Self { state, hosts: RwLock::new(Arc::new(hosts.unwrap_or_default())), changing: Mutex::new(()) })
    }

    pub fn hosts(&self) -> Arc<Hosts> {
        self.hosts.read().clone()
    }

    /// As a file of keys would list it, with no tenant.
    pub fn entry(&self, key: &NodeKey, now: Now) -> Option<Option<Arc<str>>> {
        let hosts = self.hosts();
        (hosts.member(key).is_some() || hosts.open(now).any(|open| open.key == *key)).then_some(None)
    }

    pub fn name_of(&self, key: &NodeKey) -> Option<String> {
        self.hosts().member(key).map(|member| member.name.clone())
    }

    /// A change holds only once it is on disk.
    pub fn change<T>(
        &self,
        now: Now,
        edit: impl FnOnce(&mut Hosts) -> Result<T, String>,
    ) -> Result<T, Error> {
        let _alone = self.changing.lock();
        let before = self.hosts();
        let mut hosts =
            Hosts { roster: before.roster.clone(), invitations: before.open(now).cloned().collect() };
        let outcome = edit(&mut hosts).map_err(invalid)?;
        if hosts.roster != before.roster {
            // By the clock, so that it also rises after a backup is restored.
            hosts.roster.revision = (hosts.roster.revision + 1).max(now.wall.unsigned_abs());
        }
        self.state.replace(
            FILE,
            &serde_json::to_string_pretty(&hosts).map_err(|cause| storage(cause.to_string()))?,
        )?;
        *self.hosts.write() = Arc::new(hosts);
        Ok(outcome)
    }
}

impl Hosts {
    pub fn member(&self, key: &NodeKey) -> Option<&Member> {
        self.roster.members.iter().find(|member| member.key == *key)
    }

    fn open(&self, now: Now) -> impl Iterator<Item = &Open> {
        self.invitations.iter().filter(move |open| now.wall < open.expires)
    }

    pub fn list(&self, now: Now) -> Vec<Listed> {
        let row = |name: &str, address, key, expires_in_seconds| Listed {
            name: name.into(),
            address,
            key,
            expires_in_seconds,
        };
        let members = self
            .roster
            .members
            .iter()
            .map(|member| row(&member.name, member.address, Some(member.key), None));
        let open = self
            .open(now)
            .map(|open| row(&open.name, open.address, None, Some(open.expires.abs_diff(now.wall) / 1000)));
        members.chain(open).collect()
    }

    /// Replaces an earlier invitation of that name. Returns the host's address.
    pub fn invite(
        &mut self,
        name: &str,
        wanted: Option<Ipv4Addr>,
        key: NodeKey,
        expires: i64,
    ) -> Result<Ipv4Addr, String> {
        if !is_name(name) {
            return Err(
                "a host's name has up to 63 lower-case letters, digits and -, and does not start with -"
                    .into(),
            );
        }
        if self.roster.members.iter().any(|member| member.name == name) {
            return Err(format!(
                "{name} has joined already; choose another name, or first run `relayd invite {name} --revoke`"
            ));
        }
        self.invitations.retain(|open| open.name != name);
        let taken: Vec<_> = self
            .roster
            .members
            .iter()
            .map(|member| member.address)
            .chain(self.invitations.iter().map(|open| open.address))
            .collect();
        let [a, b, c, _] = taken.first().copied().or(wanted).unwrap_or(FIRST).octets();
        let mut free =
            (1..=MEMBERS as u8).map(|last| Ipv4Addr::new(a, b, c, last)).filter(|it| !taken.contains(it));
        let address =
            free.find(|&free| wanted.is_none_or(|wanted| wanted == free)).ok_or_else(|| match wanted {
                Some(wanted) => format!(
                    "{wanted} is not a free address in {a}.{b}.{c}.0/24; `relayd invite` lists those in use"
                ),
                None => format!("there are {MEMBERS} hosts already; revoke one"),
            })?;
        self.invitations.push(Open { name: name.into(), address, key, expires });
        Ok(address)
    }

    /// Uses the invitation up. Returns the host's name.
    pub fn join(
        &mut self,
        invitation: &NodeKey,
        key: NodeKey,
        wireguard_key: String,
    ) -> Result<String, String> {
        let place = self.invitations.iter().position(|open| open.key == *invitation);
        let Open { name, address, .. } =
            self.invitations.remove(place.ok_or("the invitation was used, or has expired")?);
        let member = Member { name: name.clone(), key, wireguard_key, address };
        let is_same = |other: &&Member| other.key == key || other.wireguard_key == member.wireguard_key;
        if let Some(other) = self.roster.members.iter().find(is_same) {
            return Err(format!("this host has joined already, as {}", other.name));
        }
        if !member.is_sound() || key == *invitation {
            return Err("the host's keys are not valid".into());
        }
        self.roster.members.push(member);
        Ok(name)
    }

    /// Returns the key that no longer gets in.
    pub fn revoke(&mut self, name: &str) -> Result<NodeKey, String> {
        let member =
            self.roster.members.extract_if(.., |member| member.name == name).map(|member| member.key).next();
        let open = self.invitations.extract_if(.., |open| open.name == name).map(|open| open.key).next();
        member.or(open).ok_or_else(|| format!("no host is called {name:?}; `relayd invite` lists them"))
    }
}

#[cfg(test)]
mod tests {
    use relayd_common::Moment;
    use relayd_wire::wireguard::key_text;

    use super::*;

    #[test]
    fn an_invitation_works_once_and_until_it_expires_also_over_a_restart() {
        let home = tempfile::tempdir().unwrap();
        let load =
            || Members::load(&StateOptions { directory: Some(home.path().into()), dry_run: false }).unwrap();
        let (at, key) = (|wall| Now { moment: Moment::START, wall }, |byte| NodeKey::from_bytes([byte; 32]));
        let invite =
            |name, wanted, byte| load().change(at(0), |hosts| hosts.invite(name, wanted, key(byte), 1000));
        let join = |wall, invitation, own| {
            load().change(at(wall), |hosts| hosts.join(&key(invitation), key(own), key_text(&[own; 32])))
        };

        assert_eq!(invite("a", Some([10, 9, 8, 7].into()), 1).unwrap(), Ipv4Addr::new(10, 9, 8, 7));
        assert_eq!(invite("b", None, 2).unwrap(), Ipv4Addr::new(10, 9, 8, 1));
        assert!(invite("c", Some([10, 9, 9, 2].into()), 3).is_err() && invite("c\n[Peer]", None, 3).is_err());
        assert!(load().entry(&key(1), at(999)).is_some() && load().entry(&key(1), at(1000)).is_none());
        assert!(join(1000, 1, 11).is_err());
        assert_eq!(join(999, 1, 11).unwrap(), "a");
        assert!(join(999, 1, 12).is_err() && join(999, 2, 11).is_err() && invite("a", None, 4).is_err());
        assert_eq!([1, 2, 11].map(|byte| load().entry(&key(byte), at(999)).is_some()), [false, true, true]);
        assert_eq!(load().change(at(5), |hosts| hosts.revoke("a")).unwrap(), key(11));
        assert_eq!(load().hosts().roster, Roster { revision: 1000, members: Vec::new() });
    }
}
