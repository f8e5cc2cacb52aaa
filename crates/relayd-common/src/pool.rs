use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use crate::budget::POOL_BYTES;

/// What one connection may read in a turn.
pub const READ_BYTES: usize = 64 << 10;
/// Plaintext in one write.
pub const WRITE_BYTES: usize = 96 << 10;
/// Buffers in one write.
pub const WRITE_BUFFERS: usize = 64;
/// Buffer sizes: one packet, one TLS record, and one write with its TLS overhead.
pub const BUFFER_SIZES: [usize; 3] = [2 << 10, 16 << 10, WRITE_BYTES + (4 << 10)];

/// Free buffers that shards pass to each other. One-way traffic between two shards would otherwise
/// make one allocate and the other free without end.
#[derive(Clone, Debug)]
pub struct Reserve {
    free: Arc<[ArrayQueue<Vec<u8>>; BUFFER_SIZES.len()]>,
    pool_bytes: usize,
}

impl Reserve {
    /// Each pool keeps `pool_bytes` of each size, and the reserve twice that.
    pub fn new(pool_bytes: usize) -> Self {
        let free = BUFFER_SIZES.map(|size| ArrayQueue::new((2 * pool_bytes / size).max(1)));
        Self { free: Arc::new(free), pool_bytes }
    }
}

impl Default for Reserve {
    fn default() -> Self {
        Self::new(POOL_BYTES)
    }
}

/// One shard's free buffers. The last one in is the first out, because it is still in the CPU's cache.
#[derive(Debug, Default)]
pub struct Pool {
    free: [Vec<Vec<u8>>; BUFFER_SIZES.len()],
    reserve: Reserve,
}

impl Pool {
    pub fn new(reserve: Reserve) -> Self {
        Self { free: Default::default(), reserve }
    }

    /// An empty buffer with room for at least `bytes`.
    #[inline]
    pub fn take(&mut self, bytes: usize) -> Vec<u8> {
        let mut buffer = self.take_dirty(bytes);
        buffer.clear();
        buffer
    }

    /// The same, with its old contents, for a caller that needs initialised bytes to overwrite.
    #[inline]
    pub fn take_dirty(&mut self, bytes: usize) -> Vec<u8> {
        let Some(class) = BUFFER_SIZES.iter().position(|&size| size >= bytes) else {
            return Vec::with_capacity(bytes);
        };
        let recycled = self.free[class].pop().or_else(|| self.reserve.free[class].pop());
        recycled.unwrap_or_else(|| Vec::with_capacity(BUFFER_SIZES[class]))
    }

    #[inline]
    pub fn give(&mut self, buffer: Vec<u8>) {
        let Some(class) = BUFFER_SIZES.iter().position(|&size| size == buffer.capacity()) else { return };
        if self.free[class].len() * buffer.capacity() < self.reserve.pool_bytes {
            self.free[class].push(buffer);
        } else {
            // A full reserve hands the buffer back, which frees it.
            let _ = self.reserve.free[class].push(buffer);
        }
    }

    /// Frees every buffer, the reserve's too.
    pub fn release(&mut self) {
        self.free = Default::default();
        for class in self.reserve.free.iter() {
            while class.pop().is_some() {}
        }
    }

    /// Makes room for `more` bytes in `buffer`, trading it for a larger one if need be.
    #[inline]
    pub fn grow(&mut self, buffer: &mut Vec<u8>, more: usize) {
        if buffer.capacity() - buffer.len() < more {
            let mut larger = self.take(buffer.len() + more);
            larger.extend_from_slice(buffer);
            self.give(std::mem::replace(buffer, larger));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_shards_surplus_serves_another() {
        let reserve = Reserve::default();
        let (mut sender, mut receiver) = (Pool::new(reserve.clone()), Pool::new(reserve));
        let size = BUFFER_SIZES[1];
        let buffers: Vec<_> = (0..=POOL_BYTES / size).map(|_| sender.take(size)).collect();
        let surplus = buffers.last().unwrap().as_ptr();
        buffers.into_iter().for_each(|buffer| receiver.give(buffer));
        let reused = sender.take(size);
        assert_eq!(reused.as_ptr(), surplus);
    }
}
