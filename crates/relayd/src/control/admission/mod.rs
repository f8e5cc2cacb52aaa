//! Who may use DERP: the sources that are asked, and how their answers add up.

mod admit;
mod answers;
mod keys_file;
mod service;
mod sources;
mod verifier;

pub(crate) use self::service::Admission;
pub(crate) use self::sources::Sources;
