//! Invites hosts to tunnels, lets them join, and tells each member of the others.

use std::sync::Arc;
use std::time::Duration;

use relayd_common::limits::admission::INVITATION_TIME;
use relayd_wire::key::SecretKey;
use relayd_wire::members::{self, Listed, Reply, Request};
use tokio::task::block_in_place;

use super::members::Members;
use super::service::Admission;
use crate::api::invalid;
use crate::{Error, ErrorKind, NodeKey};

/// How long a used invitation's connection stays, for its answer to arrive.
const FAREWELL: Duration = Duration::from_secs(5);

impl Admission {
    pub fn has_invitations(&self) -> bool {
        self.sources().members().is_some()
    }

    fn members(&self) -> Result<Arc<Members>, Error> {
        let off = || invalid("this relay takes no invitations; set invitations = true, and restart it");
        self.sources().members().ok_or_else(off)
    }

    pub fn invited(&self) -> Result<Vec<Listed>, Error> {
        Ok(self.members()?.hosts().list(self.core.now()))
    }

    /// Returns the invitation's key, and the host's address. Waits for the disk.
    pub fn invite(
        self: &Arc<Self>,
        invite: &members::Invite,
    ) -> Result<(SecretKey, std::net::Ipv4Addr), Error> {
        if !(1..=INVITATION_TIME.as_secs()).contains(&invite.seconds) {
            return Err(invalid("an invitation lasts from a second to 30 days"));
        }
        let (secret, now) = (SecretKey::generate(), self.core.now());
        let expires = now.wall + 1000 * invite.seconds as i64;
        let address = self
            .members()?
            .change(now, |hosts| hosts.invite(&invite.name, invite.address, secret.node_key(), expires))?;
        tracing::info!(name = invite.name, %address, seconds = invite.seconds, "invited");
        Ok((secret, address))
    }

    /// Waits for the disk.
    pub fn revoke_member(self: &Arc<Self>, name: &str) -> Result<(), Error> {
        let key = self.members()?.change(self.core.now(), |hosts| hosts.revoke(name))?;
        tracing::info!(name, "a member is removed");
        self.recheck_after(Duration::ZERO, key);
        Ok(())
    }

    fn recheck_after(self: &Arc<Self>, pause: Duration, key: NodeKey) {
        let admission = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(pause).await;
            if let Some(account) = admission.core.table.find(&key) {
                admission.recheck_soon(account);
            }
        });
    }

    /// The packets that answer one for the server's key. `None` unless it is a request of a member or an invited host.
    pub fn answer_member(
        self: &Arc<Self>,
        server: &SecretKey,
        from: NodeKey,
        packet: &[u8],
    ) -> Option<Vec<(NodeKey, Vec<u8>)>> {
        let (members, now) = (self.members().ok()?, self.core.now());
        members.entry(&from, now)?;
        let seal =
            |to: NodeKey, reply: &Reply| (to, members::seal(reply, &server.shared_with(to.as_bytes())));
        let roster = || {
            let addresses = self.peer_relay.advertised().iter().map(|address| address.ip()).collect();
            Reply::Roster(members.hosts().roster.clone(), addresses)
        };
        match members::open(packet, &server.shared_with(from.as_bytes()))? {
            Request::List { revision } => {
                let hosts = members.hosts();
                hosts.member(&from)?;
                Some(vec![seal(
                    from,
                    &if revision == hosts.roster.revision { Reply::Unchanged } else { roster() },
                )])
            }
            Request::Join { key, wireguard_key, proof } => {
                server.shared_with(key.as_bytes()).open(&proof).filter(|opened| opened == from.as_bytes())?;
                let name = match block_in_place(|| {
                    members.change(now, |hosts| hosts.join(&from, key, wireguard_key))
                }) {
                    Ok(name) => name,
                    Err(error) if error.kind() == ErrorKind::Invalid => {
                        return Some(vec![seal(from, &Reply::Refused(error.to_string()))]);
                    }
                    Err(error) => {
                        tracing::error!("a host cannot join: {error}");
                        return Some(vec![seal(
                            from,
                            &Reply::Refused("the relay cannot store it; its log says why".into()),
                        )]);
                    }
                };
                tracing::info!(name, %key, "joined");
                self.recheck_after(FAREWELL, from);
                let hosts = members.hosts();
                let is_here =
                    |key: &NodeKey| self.core.table.find(key).is_some_and(|account| account.is_present());
                let others = hosts.roster.members.iter().map(|member| member.key).filter(is_here);
                Some(
                    [seal(from, &roster())]
                        .into_iter()
                        .chain(others.map(|other| seal(other, &Reply::Changed)))
                        .collect(),
                )
            }
        }
    }
}
