use std::io;
use std::ptr::null_mut;

const PAGE: usize = 4096;
/// An odd number of cache lines, about one packet's worth. Slots that began at the same offset in their
/// pages would all compete for the same few sets of the L1 cache.
const STAGGER: usize = 23 * 64;

/// Receive buffers. A page costs memory only once a datagram has reached it.
pub(super) struct Slots {
    start: *mut u8,
    stride: usize,
    count: usize,
}

impl Slots {
    pub fn new(count: usize, bytes: usize) -> io::Result<Self> {
        let stride = bytes.next_multiple_of(PAGE) + STAGGER;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, overlaps nothing.
        let start = unsafe { libc::mmap(null_mut(), count * stride, access, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the range is that mapping, and the advice changes none of its contents.
        unsafe { libc::madvise(start, count * stride, libc::MADV_NOHUGEPAGE) };
        Ok(Self { start: start.cast(), stride, count })
    }

    /// Where a slot begins, for `index` below the count.
    pub fn start_of(&self, index: usize) -> *mut u8 {
        self.start.wrapping_add(index * self.stride)
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and whatever borrowed from it also borrowed its owner.
        unsafe { libc::munmap(self.start.cast(), self.count * self.stride) };
    }
}
