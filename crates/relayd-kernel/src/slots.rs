//! The program's counters and ceilings, mapped into this process so that reading them takes no system call.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::null_mut;

use aya::maps::MapData;

use crate::abi::Slot;

pub(crate) struct Slots {
    start: *const Slot,
    count: usize,
}

// SAFETY: the mapping belongs to no thread, and holds only atomics.
unsafe impl Send for Slots {}

impl Slots {
    /// `array` must have at least `count` slots, or the kernel refuses.
    pub fn map(array: &MapData, count: usize) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let fd = array.fd().as_fd().as_raw_fd();
        // SAFETY: the kernel picks the address, so no other memory is touched.
        match unsafe { libc::mmap(null_mut(), count * size_of::<Slot>(), access, libc::MAP_SHARED, fd, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { start: start.cast(), count }),
        }
    }
}

impl Deref for Slots {
    type Target = [Slot];

    fn deref(&self) -> &[Slot] {
        // SAFETY: the mapping is page-aligned, has `count` slots and lasts as long as `self`. Any bytes are a
        // valid slot, and the program writes only whole aligned words.
        unsafe { std::slice::from_raw_parts(self.start, self.count) }
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no borrow of it is left.
        unsafe { libc::munmap(self.start.cast_mut().cast(), self.count * size_of::<Slot>()) };
    }
}
