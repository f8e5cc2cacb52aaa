//! What decides who may use the relay, and its links to other servers. It runs on the front door.

pub(crate) mod admission;
pub(crate) mod allocator;
pub(crate) mod directory;
pub(crate) mod drain;
pub(crate) mod fleet;
pub(crate) mod kick;
pub(crate) mod mesh;
pub(crate) mod stored_endpoints;
#[cfg(feature = "tailnet")]
pub(crate) mod tailnet;

use std::sync::Arc;

/// The services that decide who may do what.
#[derive(Clone)]
pub(crate) struct Control {
    pub admission: Arc<admission::Admission>,
    pub allocator: Arc<allocator::Allocator>,
    pub directory: Arc<dyn directory::Directory>,
    pub mesh: Arc<mesh::Mesh>,
    /// If there is a shared database.
    pub fleet: Option<Arc<fleet::Fleet>>,
}
