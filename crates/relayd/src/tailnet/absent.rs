//! What stands for the tailnets in a build without the `tailnet` feature: there are none.

use std::sync::Arc;

use crate::builder::Settings;
use crate::context::Context;
use crate::{Error, NodeKey, Stats, TailnetSession};

pub(crate) struct Tailnets;

impl Tailnets {
    pub fn load(_: &Settings) -> Result<Self, Error> {
        Ok(Self)
    }

    pub fn spawn(&self, _: &Arc<Context>) {}

    pub fn finish(&self) {}

    pub fn is_empty(&self) -> bool {
        true
    }

    pub fn tenant_of(&self, _: &NodeKey) -> Option<Arc<str>> {
        None
    }

    pub async fn await_tenant_of(&self, _: &NodeKey) -> Option<Arc<str>> {
        None
    }

    pub fn missing_grant(&self, _: &NodeKey) -> Option<&'static str> {
        Some("This relayd was built without the tailnet feature.")
    }

    pub fn lease(&self, _: NodeKey, _: u32) {}

    pub fn endpoints_of(&self, _: &NodeKey) -> Vec<u32> {
        Vec::new()
    }

    pub fn sides_of(&self, _: u32) -> Vec<NodeKey> {
        Vec::new()
    }

    pub fn sessions(&self) -> Vec<TailnetSession> {
        Vec::new()
    }

    pub fn add_stats(&self, _: &mut Stats) {}
}
