//! Who has sent what.
//!
//! 1. The packet path adds to its payer's account, with [`Account::count`](crate::Account::count). Nothing else counts.
//! 2. The [`Journal`] collects those counts, each under whom its account stood for when the bytes passed.
//! 3. [`Usage`] adds them up for each quota. The same entries are stored, so a restart adds up the same sums.

mod journal;
mod usage;

pub(crate) use journal::Counting;
pub use journal::{Bytes, HeldName, Journal, Protocol};
pub use usage::{Month, OTHERS, Quota, Usage};
