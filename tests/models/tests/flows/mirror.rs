use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use relayd_common::{Reason, UdpPath};
use relayd_sessions::{Flow, FlowEvent, FlowKind, FlowListener, Flows};
use relayd_wire::key::NodeKey;

pub const RELAY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 4000);

pub fn key(number: u8) -> NodeKey {
    NodeKey::from_bytes([number; 32])
}

pub fn path(port: u16) -> UdpPath {
    SocketAddr::from(([192, 0, 2, 1], port)).into()
}

/// Rebuilds the open flows from the events alone, and fails on an event that is out of order.
#[derive(Default)]
pub struct Mirror(Mutex<Seen>);

#[derive(Default)]
struct Seen {
    open: BTreeMap<u64, Arc<Flow>>,
    last_id: u64,
    changes: usize,
    closes: usize,
}

impl FlowListener for Mirror {
    fn on_flow(&self, event: FlowEvent<'_>) {
        // After a failed assertion the stores still close their flows as they are dropped.
        let Ok(mut seen) = self.0.lock() else { return };
        match event {
            FlowEvent::Opened(flow) => {
                assert!(flow.id > seen.last_id, "an ID was used again");
                seen.last_id = flow.id;
                seen.open.insert(flow.id, flow.clone());
            }
            FlowEvent::Changed { before, after } => {
                assert!(Arc::ptr_eq(&seen.open.insert(after.id, after.clone()).unwrap(), before));
                assert!(Arc::ptr_eq(&before.activity, &after.activity));
                seen.changes += 1;
            }
            FlowEvent::Closed(flow) => {
                assert!(Arc::ptr_eq(&seen.open.remove(&flow.id).unwrap(), flow));
                seen.closes += 1;
            }
        }
    }
}

impl Mirror {
    pub fn of(flows: &Flows) -> Arc<Self> {
        let mirror = Arc::new(Self::default());
        flows.subscribe(Arc::<Self>::downgrade(&mirror));
        mirror
    }

    /// The open flows, on which the events, a late subscriber and every lookup must agree.
    pub fn check(&self, flows: &Flows, kind: FlowKind) -> Vec<Arc<Flow>> {
        let all = flows.all();
        for mirror in [self, &Self::of(flows)] {
            assert!(mirror.0.lock().unwrap().open.values().map(Arc::as_ptr).eq(all.iter().map(Arc::as_ptr)));
        }
        for &counted in FlowKind::ALL {
            assert_eq!(flows.count(counted), if counted == kind { all.len() } else { 0 });
        }
        for party in (0..16).map(key) {
            let expected = all.iter().filter(|flow| flow.keys.contains(&party)).map(Arc::as_ptr);
            assert!(flows.of_key(&party).iter().map(Arc::as_ptr).eq(expected));
        }
        all
    }

    /// Checks that every flow was closed. Returns how many changes and closes there were.
    pub fn finish(&self) -> [usize; 2] {
        let seen = self.0.lock().unwrap();
        assert!(seen.open.is_empty());
        [seen.changes, seen.closes]
    }
}
