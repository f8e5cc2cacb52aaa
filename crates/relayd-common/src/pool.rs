use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use crate::limits::shard::{BUFFER_SIZES, POOL_BYTES, RESERVE_BYTES};

/// Free buffers that shards pass to each other. One-way traffic between two shards would otherwise
/// make one allocate and the other free without end.
#[derive(Clone, Debug)]
pub struct Reserve(Arc<[ArrayQueue<Vec<u8>>; BUFFER_SIZES.len()]>);

impl Default for Reserve {
    fn default() -> Self {
        Self(Arc::new(BUFFER_SIZES.map(|size| ArrayQueue::new(RESERVE_BYTES / size))))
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
        let recycled = self.free[class].pop().or_else(|| self.reserve.0[class].pop());
        recycled.unwrap_or_else(|| Vec::with_capacity(BUFFER_SIZES[class]))
    }

    #[inline]
    pub fn give(&mut self, buffer: Vec<u8>) {
        let Some(class) = BUFFER_SIZES.iter().position(|&size| size == buffer.capacity()) else { return };
        if self.free[class].len() * buffer.capacity() < POOL_BYTES {
            self.free[class].push(buffer);
        } else {
            // A full reserve hands the buffer back, which frees it.
            let _ = self.reserve.0[class].push(buffer);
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
