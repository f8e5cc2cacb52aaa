//! The `ktls` crate does not build against musl. There the probe fails, so neither type ever has a value.

use std::io;
use std::os::fd::BorrowedFd;

use rustls::SupportedCipherSuite;

use crate::ktls_sys::Direction;
use crate::tls::Tls;

pub struct KernelTls(std::convert::Infallible);

impl KernelTls {
    pub fn probe(_records_per_key: u64) -> io::Result<Self> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "the static build lacks it"))
    }

    pub fn rekeys(&self) -> bool {
        match self.0 {}
    }

    pub fn only_for_cards(self) -> Self {
        self
    }

    pub(crate) fn has(&self, _: SupportedCipherSuite) -> bool {
        match self.0 {}
    }

    pub(crate) fn take_over(&self, _: BorrowedFd<'_>, _: Tls) -> io::Result<Keys> {
        match self.0 {}
    }
}

pub(crate) struct Keys {
    kernel: KernelTls,
    pub rekeys: bool,
}

impl Keys {
    pub fn is_tls13(&self) -> bool {
        match self.kernel.0 {}
    }

    pub fn are_spent(&self, _: BorrowedFd<'_>) -> io::Result<bool> {
        match self.kernel.0 {}
    }

    pub fn update(&mut self, _: BorrowedFd<'_>, _: Direction) -> io::Result<()> {
        match self.kernel.0 {}
    }
}
