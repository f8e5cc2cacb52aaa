//! Datagrams in one buffer, so that queueing one allocates nothing.

use std::collections::VecDeque;

/// Each datagram has a label.
#[derive(Debug)]
pub(crate) struct Queue<Label> {
    entries: VecDeque<(Label, usize)>,
    bytes: Vec<u8>,
    /// Where the first datagram starts.
    start: usize,
}

impl<Label> Default for Queue<Label> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), bytes: Vec::new(), start: 0 }
    }
}

impl<Label: Copy> Queue<Label> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len() - self.start
    }

    /// `write` appends the datagram.
    pub fn push(&mut self, label: Label, write: impl FnOnce(&mut Vec<u8>)) {
        // This moves no more than has been taken since it was last done.
        if self.start >= self.bytes() {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        let before = self.bytes.len();
        write(&mut self.bytes);
        self.entries.push_back((label, self.bytes.len() - before));
    }

    pub fn first(&self) -> Option<Label> {
        self.entries.front().map(|&(label, _)| label)
    }

    pub fn pop(&mut self) -> Option<(Label, &[u8])> {
        let (label, length) = self.entries.pop_front()?;
        self.start += length;
        Some((label, &self.bytes[self.start - length..self.start]))
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.start = self.bytes.len();
    }

    pub fn iter(&self) -> impl Iterator<Item = (Label, &[u8])> {
        self.entries.iter().scan(self.start, |end, &(label, length)| {
            *end += length;
            Some((label, &self.bytes[*end - length..*end]))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_is_a_queue_and_keeps_little_that_was_taken(steps in prop::collection::vec(prop::option::of(0..40u8), 0..200)) {
            let (mut queue, mut model) = (Queue::default(), VecDeque::new());
            for step in steps {
                if let Some(length) = step {
                    let datagram = vec![length; length.into()];
                    queue.push(length, |bytes| bytes.extend(&datagram));
                    model.push_back((length, datagram));
                    prop_assert!(queue.bytes.len() <= 2 * queue.bytes());
                } else {
                    prop_assert_eq!(queue.pop().map(|(label, bytes)| (label, bytes.to_vec())), model.pop_front());
                }
                prop_assert!(queue.iter().eq(model.iter().map(|(label, bytes)| (*label, &bytes[..]))));
            }
        }
    }
}
