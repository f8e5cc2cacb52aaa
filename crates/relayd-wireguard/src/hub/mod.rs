//! Introduces WireGuard peers that both have the relay as their endpoint.
//!
//! An initiation's MAC1 names the member that it is for. The response links the two sides' indices, and the
//! initiator's first data message shows that it accepted that response. From then on data goes by address and
//! receiver index. The hub can verify none of this, so an accepted claim must never block a competing one.

mod router;
mod sessions;
mod shared;
mod state;
#[cfg(test)]
mod tests;

pub use self::router::{Delivery, Router};
pub use self::sessions::HubDrop;
pub use self::shared::{Hub, Member};
pub use self::state::SWEEP;
