//! The locks and atomics of what shards share. The models swap them for loom's.

#[cfg(not(feature = "loom"))]
pub use std::sync::atomic::AtomicU64;

#[cfg(feature = "loom")]
pub use loom::sync::atomic::AtomicU64;
#[cfg(not(feature = "loom"))]
pub use parking_lot::{Mutex, RwLock};

#[cfg(feature = "loom")]
pub use self::modelled::{Mutex, RwLock};

#[cfg(feature = "loom")]
mod modelled {
    use std::sync::PoisonError;

    use loom::sync::{self, MutexGuard, RwLockReadGuard, RwLockWriteGuard};

    #[derive(Debug, Default)]
    pub struct Mutex<T>(sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap_or_else(PoisonError::into_inner)
        }
    }

    #[derive(Debug, Default)]
    pub struct RwLock<T>(sync::RwLock<T>);

    impl<T> RwLock<T> {
        pub fn new(value: T) -> Self {
            Self(sync::RwLock::new(value))
        }

        pub fn read(&self) -> RwLockReadGuard<'_, T> {
            self.0.read().unwrap_or_else(PoisonError::into_inner)
        }

        pub fn write(&self) -> RwLockWriteGuard<'_, T> {
            self.0.write().unwrap_or_else(PoisonError::into_inner)
        }
    }
}
