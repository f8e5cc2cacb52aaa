//! Which nodes are online, and where. It changes too often to be part of the netmap, which is stored.

use std::collections::BTreeMap;

use relayd_common::limits::tailnet::PEERS;

use crate::message::MapResponse;

#[derive(Clone, Copy, Default)]
struct Presence {
    is_online: bool,
    home: i64,
}

#[derive(Default)]
pub struct Census {
    peers: BTreeMap<i64, Presence>,
    is_begun: bool,
    /// Counts the nodes that have come online. Each asks every region's STUN as it starts.
    pub arrivals: u64,
}

impl Census {
    /// The first response of a stream tells who is there already.
    pub(crate) fn begin_stream(&mut self) {
        self.peers.clear();
        self.is_begun = false;
    }

    pub(crate) fn apply(&mut self, response: &MapResponse) {
        let listed: std::collections::BTreeSet<_> = response.peers.iter().map(|node| node.id).collect();
        if !listed.is_empty() {
            self.peers.retain(|id, _| listed.contains(id));
        }
        response.peers_removed.iter().for_each(|id| _ = self.peers.remove(id));
        for node in response.peers.iter().chain(response.peers_changed.iter()) {
            if self.peers.len() < PEERS {
                self.peers.entry(node.id).or_default();
            }
            self.update(node.id, node.online, node.home);
        }
        response.peers_changed_patch.iter().for_each(|patch| self.update(patch.id, patch.online, patch.home));
        response
            .online_change
            .iter()
            .flatten()
            .for_each(|(&id, &online)| self.update(id, Some(online), None));
        self.is_begun |= response.node.is_some();
    }

    fn update(&mut self, id: i64, online: Option<bool>, home: Option<i64>) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        self.arrivals += u64::from(self.is_begun && !peer.is_online && online == Some(true));
        peer.is_online = online.unwrap_or(peer.is_online);
        peer.home = home.filter(|&home| home != 0).unwrap_or(peer.home);
    }

    /// The nodes that are online, or only those of them whose home is `region`.
    pub fn online(&self, region: Option<u32>) -> usize {
        let counts =
            |peer: &&Presence| peer.is_online && region.is_none_or(|region| peer.home == i64::from(region));
        self.peers.values().filter(counts).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_node_that_comes_online_later_is_an_arrival() {
        let mut census = Census::default();
        let mut apply = |json: &str| {
            census.apply(&serde_json::from_str(json).unwrap());
            (census.online(None), census.online(Some(900)), census.arrivals)
        };
        assert_eq!(
            apply(r#"{"Node":{},"Peers":[{"ID":1,"Online":true,"HomeDERP":900},{"ID":2}]}"#),
            (1, 1, 0)
        );
        assert_eq!(apply(r#"{"OnlineChange":{"2":true,"7":true}}"#), (2, 1, 1));
        assert_eq!(
            apply(r#"{"PeersRemoved":[1],"PeersChangedPatch":[{"NodeID":2,"DERPRegion":900}]}"#),
            (1, 1, 1)
        );
    }
}
