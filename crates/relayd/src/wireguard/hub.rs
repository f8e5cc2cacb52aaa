//! The hub's members, and its loop on a shard.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use relayd_common::limits::udp::TRAIN_BYTES;
use relayd_common::limits::wireguard::MEMBERS;
use relayd_runtime::spawn_vital;
use relayd_runtime::udp::{BatchSocket, Receiver, Sender, Train};
use relayd_sessions::{Account, Table};
use relayd_wire::key::KEY_LEN;
use relayd_wire::wireguard::parse_key;
use relayd_wireguard::{Delivery, Hub, HubDrop, Router};
use socket2::Socket;

use super::{Counters, datagrams, invalid};
use crate::context::Context;
use crate::{Error, NodeKey};

pub(super) struct HubService {
    pub address: SocketAddr,
    pub logic: Hub,
    /// Each member's group, and the account of its public key.
    pub members: Vec<(String, Arc<Account>)>,
    pub shards: Box<[CachePadded<Counters<HubDrop>>]>,
}

impl HubService {
    pub fn new(
        configured: &[(String, String)],
        address: SocketAddr,
        shards: usize,
        sessions: usize,
        table: &Table,
    ) -> Result<Arc<Self>, Error> {
        let parsed = parse_members(configured)?;
        let account = |member: &Member| {
            let account = table.account(NodeKey::from_bytes(member.key), None);
            account.set_default_tenant(member.group.into());
            account
        };
        Ok(Arc::new(Self {
            address,
            logic: Hub::new(parsed.iter().map(|member| (member.key, member.group_number)))
                .with_room_for(sessions),
            members: parsed.iter().map(|member| (member.group.to_owned(), account(member))).collect(),
            shards: (0..shards).map(|_| CachePadded::default()).collect(),
        }))
    }
}

pub(super) struct Member<'a> {
    key: [u8; KEY_LEN],
    group: &'a str,
    group_number: usize,
}

/// Reads pairs of a group and a public key. A key that its group lists twice counts once.
pub(super) fn parse_members(configured: &[(String, String)]) -> Result<Vec<Member<'_>>, Error> {
    if configured.len() > MEMBERS {
        return Err(invalid(format!("too many WireGuard peers: a hub has at most {MEMBERS}")));
    }
    let (mut groups, mut numbers) = (BTreeMap::<&str, (usize, usize)>::new(), BTreeMap::new());
    let mut members = Vec::new();
    for (group, text) in configured {
        let next = groups.len();
        let (number, count) = groups.entry(group).or_insert((next, 0));
        *count += 1;
        let key = parse_key(text)
            .map_err(|cause| invalid(format!("WireGuard peer {count} of the group {group:?}: {cause}")))?;
        match numbers.insert(key, *number) {
            None => members.push(Member { key, group, group_number: *number }),
            Some(earlier) if earlier == *number => {}
            Some(_) => {
                let key = text.trim();
                return Err(invalid(format!("the WireGuard peer {key} is in two groups: keep it in one")));
            }
        }
    }
    Ok(members)
}

pub(super) fn serve(
    context: &Arc<Context>,
    hub: &Arc<HubService>,
    shard: usize,
    socket: Socket,
) -> io::Result<()> {
    let (mut receiver, watched) =
        (Receiver::new(context.driver, TRAIN_BYTES)?, hub.shards[shard].overflows.watch(&socket)?);
    let (context, hub, socket) = (context.clone(), hub.clone(), BatchSocket::new(socket)?);
    spawn_vital(move || async move {
        let (_watched, counters) = (watched, &hub.shards[shard]);
        let (mut router, mut sender) = (Router::new(&hub.logic), Sender::default());
        while receiver.receive(&socket, &counters.io_drops).await.is_ok() {
            let (now, limiter) = (context.clock.now(), context.metering.limiter.if_on());
            let mut sending = sender.begin(&socket, &counters.forwarded, &counters.io_drops);
            for Train { from, mut bytes, segment } in receiver.trains() {
                loop {
                    match router.judge(&from, &mut bytes, segment, now) {
                        (run, Err(why)) => counters.drops.add(why, datagrams(run, segment)),
                        (run, Ok(Delivery { to, sender })) => {
                            let account = sender.map(|member| &hub.members[member].1);
                            if account
                                .is_none_or(|account| counters.charge(limiter, account, run, segment, now))
                            {
                                account.inspect(|account| {
                                    account.relayed.add(datagrams(run, segment), run.len() as u64)
                                });
                                to.iter().for_each(|path| sending.push(path, run, segment));
                            }
                        }
                    }
                    if bytes.is_empty() {
                        break;
                    }
                }
            }
            sending.finish();
        }
    });
    Ok(())
}
