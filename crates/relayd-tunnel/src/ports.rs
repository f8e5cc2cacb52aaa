//! Moves datagrams between the local UDP ports and the client, a batch at a time.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::rc::Rc;
use std::{fmt, iter};

use futures_util::stream::{FuturesUnordered, StreamExt};
use relayd_client::{Batch, Client, Error, NodeKey};
use relayd_common::{Reason, Tally, reasons};
use relayd_dial::{Arrivals, TrainSocket};
use tokio::task::yield_now;

use crate::peers::Peer;

reasons! {
    enum Dropped {
        UnknownPeer = "unknown_peer",
        NoLocalAddress = "no_local_address",
        LocalError = "local_error",
        NotSent = "not_sent",
    }
}

pub struct Port {
    socket: Rc<TrainSocket>,
    /// As the settings give it, perhaps with port 0, and as it is bound.
    wanted: SocketAddr,
    pub address: SocketAddr,
    /// The last local sender.
    application: Cell<Option<SocketAddr>>,
    pub sent: Cell<u64>,
    pub received: Cell<u64>,
    pub dropped: Cell<u64>,
}

#[derive(Default)]
pub struct Ports {
    by_peer: BTreeMap<NodeKey, Rc<Port>>,
    to: Option<SocketAddr>,
    drops: Rc<Tally<Dropped>>,
}

impl Ports {
    /// The ports for these peers. What is the same as here is not disturbed.
    pub fn rebind(&self, peers: &[Peer], to: Option<SocketAddr>) -> Result<Self, String> {
        let mut by_peer = BTreeMap::new();
        for (key, wanted) in peers.iter().filter_map(|peer| Some((peer.key, peer.local?))) {
            let same = self.by_peer.get(&key).filter(|port| port.wanted == wanted && self.to == to);
            let port = match same {
                Some(port) => port.clone(),
                None => Rc::new(self.bind(key, wanted, to).map_err(|cause| {
                    format!("cannot listen on {wanted}: {cause}; choose a free port that is not WireGuard's ListenPort")
                })?),
            };
            by_peer.insert(key, port);
        }
        Ok(Self { by_peer, to, drops: self.drops.clone() })
    }

    fn bind(&self, key: NodeKey, wanted: SocketAddr, to: Option<SocketAddr>) -> std::io::Result<Port> {
        if !wanted.ip().to_canonical().is_loopback() {
            tracing::warn!(
                "{wanted} is not loopback: whoever reaches it can send to {key} and get its replies"
            );
        }
        let socket = match self.by_peer.values().find(|port| port.address == wanted) {
            Some(port) => port.socket.clone(),
            None => Rc::new(TrainSocket::bind(wanted)?),
        };
        let [sent, received, dropped] = Default::default();
        Ok(Port {
            address: socket.local_addr()?,
            socket,
            wanted,
            application: to.into(),
            sent,
            received,
            dropped,
        })
    }

    pub fn of(&self, peer: &NodeKey) -> Option<&Port> {
        self.by_peer.get(peer).map(Rc::as_ref)
    }

    /// Runs until the client fails for good. `takes` is offered what comes from a key that has no port. Dropping the future
    /// loses nothing.
    pub async fn forward(&self, client: &Client, takes: impl Fn(NodeKey, &[u8]) -> bool) -> Error {
        let arrivals = RefCell::default();
        let outward =
            self.by_peer.iter().map(|(&peer, port)| self.forward_to_peer(port, client, peer, &arrivals));
        // Only the ports that are ready get polled, and none of them ever ends.
        let mut outward: FuturesUnordered<_> = outward.collect();
        tokio::select! {
            error = self.forward_from_peers(client, takes) => error,
            Some(never) = outward.next() => match never {},
        }
    }

    async fn forward_to_peer(
        &self,
        port: &Port,
        client: &Client,
        peer: NodeKey,
        arrivals: &RefCell<Arrivals>,
    ) -> Infallible {
        loop {
            let ready = port.socket.readable().await;
            if let Err(cause) = ready.and_then(|()| port.socket.try_receive(&mut arrivals.borrow_mut())) {
                self.count(
                    Some(port),
                    Dropped::LocalError,
                    format_args!("cannot read {}: {cause}", port.address),
                );
            } else if let Err(cause) =
                client.send_batch(peer, arrivals.borrow().iter().map(|arrival| port.note(arrival)))
            {
                self.count(Some(port), Dropped::NotSent, format_args!("cannot send to {peer}: {cause}"));
            }
            // A port that is always ready must not starve the way back.
            yield_now().await;
        }
    }

    async fn forward_from_peers(&self, client: &Client, takes: impl Fn(NodeKey, &[u8]) -> bool) -> Error {
        let mut batch = Batch::default();
        loop {
            if let Err(error) = client.recv_batch(&mut batch).await {
                return error;
            }
            let mut datagrams = batch.iter().peekable();
            while let Some(&(peer, _)) = datagrams.peek() {
                let run = iter::from_fn(|| Some(datagrams.next_if(|&(next, _)| next == peer)?.1));
                match self.of(&peer) {
                    Some(port) => self.deliver(port, run),
                    None => {
                        for _ in run.filter(|datagram| !takes(peer, datagram)) {
                            self.count(None, Dropped::UnknownPeer, format_args!("no --peer names {peer}"));
                        }
                    }
                }
            }
        }
    }

    fn deliver<'a>(&self, port: &Port, run: impl Iterator<Item = &'a [u8]>) {
        let run = run.inspect(|_| port.received.update(|count| count + 1));
        let Some(application) = port.application.get() else {
            for _ in run {
                let why = format_args!(
                    "nothing has sent to {} yet; --to says where to deliver until then",
                    port.address
                );
                self.count(Some(port), Dropped::NoLocalAddress, why);
            }
            return;
        };
        port.socket.try_send_all(application, &[], run, |cause, _| {
            self.count(
                Some(port),
                Dropped::LocalError,
                format_args!("cannot send to {application}: {cause}"),
            );
        });
    }

    /// Logs the first drop of a kind, the tenth, the hundredth and so on.
    fn count(&self, port: Option<&Port>, reason: Dropped, why: fmt::Arguments<'_>) {
        if let Some(port) = port {
            port.dropped.update(|count| count + 1);
        }
        self.drops.add(reason, 1);
        let total = self.drops.get(reason);
        if total == 10u64.pow(total.ilog10()) {
            tracing::warn!(reason = reason.label(), total, "dropped a datagram: {why}");
        }
    }

    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Dropped::ALL.iter().map(|&reason| (reason.label(), self.drops.get(reason)))
    }
}

impl Port {
    fn note<'a>(&self, (sender, datagram): (SocketAddr, &'a [u8])) -> &'a [u8] {
        self.application.set(Some(sender));
        self.sent.update(|count| count + 1);
        datagram
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.by_peer.iter().try_for_each(|(peer, port)| writeln!(f, "  peer  {peer} at {}", port.address))
    }
}
