//! Who may use DERP.
//!
//! [`admit`] asks the [`sources`]: a [`keys_file`], the [`members`] that [`invitations`] have brought, a tailnet's netmap, or a [`verifier`], whose [`answers`] are kept. It
//! adds their opinions up, and asks again for as long as the key is connected. [`service`] holds the state, and reloads.

mod admit;
mod answers;
mod invitations;
mod keys_file;
mod members;
mod service;
mod sources;
mod verifier;

pub(crate) use self::service::Admission;
pub(crate) use self::sources::Sources;
