use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A count that any thread may read. The packet path gives each shard its own and adds once a batch.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Packets and their payload bytes.
#[derive(Debug, Default)]
pub struct Volume {
    pub packets: Counter,
    pub bytes: Counter,
}

impl Volume {
    #[inline]
    pub fn add(&self, packets: u64, bytes: u64) {
        if packets > 0 || bytes > 0 {
            self.packets.add(packets);
            self.bytes.add(bytes);
        }
    }
}

/// Why something was dropped or closed. Declare one with [`reasons!`](crate::reasons).
pub trait Reason: Copy + 'static {
    const ALL: &'static [Self];

    fn index(self) -> usize;

    /// The metric label, which must never change.
    fn label(self) -> &'static str;
}

/// Declares an enum of [`Reason`]s: `Variant = "label"`.
#[macro_export]
macro_rules! reasons {
    ($(#[$meta:meta])* $vis:vis enum $name:ident { $($(#[$doc:meta])* $variant:ident = $label:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        $vis enum $name { $($(#[$doc])* $variant,)+ }

        impl $crate::Reason for $name {
            const ALL: &'static [Self] = &[$(Self::$variant,)+];

            #[inline]
            fn index(self) -> usize {
                self as usize
            }

            fn label(self) -> &'static str {
                match self { $(Self::$variant => $label,)+ }
            }
        }
    };
}

/// A counter for each reason.
#[derive(Debug)]
pub struct Tally<R>(Box<[Counter]>, PhantomData<R>);

impl<R: Reason> Default for Tally<R> {
    fn default() -> Self {
        Self(R::ALL.iter().map(|_| Counter::default()).collect(), PhantomData)
    }
}

impl<R: Reason> Tally<R> {
    #[inline]
    pub fn add(&self, reason: R, count: u64) {
        self.0[reason.index()].add(count);
    }

    pub fn get(&self, reason: R) -> u64 {
        self.0[reason.index()].get()
    }
}
