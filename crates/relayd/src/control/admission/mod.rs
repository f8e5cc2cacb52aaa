//! Who may use DERP: the sources that are asked, and how their answers add up.

mod admit;
mod decide;
mod guests;
mod http;
mod keys_file;
mod ledger;
mod outcome;
mod recent;
mod recheck;
mod refused;
mod service;
mod sources;
mod tailscaled;
mod verifier;
mod verify_url;

pub(crate) use self::service::Admission;
pub(crate) use self::sources::Sources;
