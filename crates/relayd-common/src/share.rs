use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A part of the budget that several threads draw on, in bytes or in descriptors. The default has no limit.
#[derive(Clone, Debug)]
pub struct Share(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    limit: usize,
    used: AtomicUsize,
}

impl Default for Share {
    fn default() -> Self {
        Self::new(usize::MAX)
    }
}

impl Share {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Inner { limit, used: AtomicUsize::new(0) }))
    }

    pub fn limit(&self) -> usize {
        self.0.limit
    }

    pub fn used(&self) -> usize {
        self.0.used.load(Relaxed)
    }

    pub fn free(&self) -> usize {
        self.limit().saturating_sub(self.used())
    }

    pub fn take(&self, amount: usize) -> Option<Charge> {
        self.take_leaving(amount, 0)
    }

    /// Fails unless `headroom` stays free for callers of higher priority.
    pub fn take_leaving(&self, amount: usize, headroom: usize) -> Option<Charge> {
        self.add_up_to(amount, self.limit().saturating_sub(headroom))
            .then(|| Charge { share: self.clone(), amount })
    }

    /// For what exists already or cannot be refused. It may overdraw the share, which others then find full.
    pub fn force(&self, amount: usize) -> Charge {
        self.0.used.fetch_add(amount, Relaxed);
        Charge { share: self.clone(), amount }
    }

    fn add_up_to(&self, amount: usize, most: usize) -> bool {
        let add = |used: usize| used.checked_add(amount).filter(|&total| total <= most);
        self.0.used.fetch_update(Relaxed, Relaxed, add).is_ok()
    }
}

/// An amount drawn from a [`Share`], which gets it back when this is dropped.
#[derive(Debug)]
pub struct Charge {
    share: Share,
    amount: usize,
}

impl Charge {
    pub fn amount(&self) -> usize {
        self.amount
    }

    pub fn share(&self) -> &Share {
        &self.share
    }

    /// Says whether the share had room. Shrinking always succeeds.
    #[must_use]
    pub fn try_resize(&mut self, amount: usize) -> bool {
        if amount <= self.amount {
            self.resize(amount);
        } else if self.share.add_up_to(amount - self.amount, self.share.limit()) {
            self.amount = amount;
        }
        self.amount == amount
    }

    /// May overdraw the share, as [`Share::force`] does.
    pub fn resize(&mut self, amount: usize) {
        if amount != self.amount {
            self.share.0.used.fetch_add(amount.wrapping_sub(self.amount), Relaxed);
            self.amount = amount;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_force_overdraws_and_everything_comes_back() {
        let share = Share::new(10);
        let mut first = share.take(6).unwrap();
        assert!(share.take(5).is_none() && share.take_leaving(2, 3).is_none() && !first.try_resize(11));
        let forced = share.force(7);
        assert_eq!((share.used(), share.free()), (13, 0));
        assert!(!first.try_resize(7) && first.try_resize(1));
        drop((first, forced));
        assert_eq!(share.used(), 0);
    }
}
