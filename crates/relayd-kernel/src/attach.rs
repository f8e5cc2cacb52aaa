//! Keeps the program attached to the host's interfaces as they come and go.

use std::collections::BTreeMap;
use std::io;

use aya::programs::tc::{NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle, qdisc_add_clsact};
use aya::programs::{Link, LinkOrder, TcAttachType};

use crate::capabilities::has_tcx;
use crate::error::{Error, innermost};
use crate::netlink::Interface;
use crate::program::Program;

/// Late, so that a firewall at tc goes first.
const FILTER_PRIORITY: u16 = 0xde00;

pub(crate) struct Attachments {
    program: Program,
    /// The same after a restart, and another for each relay on the host.
    handle: TcHandle,
    /// Each interface's name. Dropping its link detaches the program.
    links: BTreeMap<u32, (String, SchedClassifierLink)>,
}

impl Attachments {
    pub fn new(program: Program, handle: u32) -> Self {
        Self { program, handle: handle.max(1).into(), links: BTreeMap::new() }
    }

    pub fn names(&self) -> Vec<String> {
        self.links.values().map(|(name, _)| name.clone()).collect()
    }

    /// Attaches to these interfaces and to no others. One failure does not stop the rest.
    pub fn set(&mut self, interfaces: &BTreeMap<u32, Interface>) -> Result<(), Error> {
        self.links.retain(|index, _| interfaces.contains_key(index));
        let mut outcome = Ok(());
        for (index, Interface { name, .. }) in interfaces {
            if !self.links.contains_key(index) {
                match self.attach(name) {
                    Ok(link) => drop(self.links.insert(*index, (name.clone(), link))),
                    Err(cause) => outcome = Err(Error::Attach { interface: name.clone(), cause }),
                }
            }
        }
        outcome
    }

    fn attach(&mut self, interface: &str) -> io::Result<SchedClassifierLink> {
        let ingress = TcAttachType::Ingress;
        let options = if has_tcx() {
            TcAttachOptions::TcxOrder(LinkOrder::last())
        } else {
            // The qdisc may be there already, and so may the filter of a relayd that was killed.
            let _ = qdisc_add_clsact(interface);
            let _ = SchedClassifierLink::attached(interface, ingress, FILTER_PRIORITY, self.handle, None)?
                .detach();
            TcAttachOptions::Netlink(NlOptions {
                priority: FILTER_PRIORITY,
                handle: self.handle,
                classid: None,
            })
        };
        let classifier = self.program.classifier()?;
        let link = classifier.attach_with_options(interface, ingress, options).map_err(innermost)?;
        classifier.take_link(link).map_err(innermost)
    }
}
