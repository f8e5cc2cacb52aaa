//! What one verifier has said and is being asked. It merges, caps and caches, and touches no socket or clock.

#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use hashlink::LruCache;
use relayd_common::Moment;
use relayd_common::limits::admission::{
    ALLOWED_FOR, ALLOWED_KEYS, DENIED_FOR, QUEUED_CHECKS, REMEMBERED_FOR, RUNNING_CHECKS,
};

use crate::NodeKey;

/// How long one may wait and still be asked. With `CHECK` it must fit into a login.
const QUEUE_WAIT: Duration = Duration::from_secs(2);
/// Logins that share the answer to one question.
const MERGED_CHECKS: usize = 64;
/// Denied keys that are kept for each verifier, apart so that strangers cannot push members out.
const DENIED_KEYS: usize = 4096;

/// A verifier may go by the address too, so an answer is reused only for the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Question {
    pub key: NodeKey,
    pub ip: IpAddr,
    /// The reloads before it was asked. A reload may announce a revocation, so no answer is shared across one.
    pub edition: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Occasion {
    Login,
    /// Takes no cached answer.
    Recheck,
}

/// Why a verifier said neither yes nor no, in words for the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// No HTTP reply came.
    Transport(String),
    /// One came that is no answer, such as a proxy's 502.
    Reply(String),
    /// This host lacked the means to ask, which says nothing about the verifier.
    Shortage(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Allowed,
    Denied,
    /// The verifier gave no answer, but its last one was a yes.
    Remembered,
    /// A stranger, and a transport error.
    Unreachable,
    /// A stranger, and a verifier that is broken.
    Unavailable,
    /// A stranger, about whom the relay could not ask.
    Busy,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// The waiter is not kept.
    Done(Answer),
    /// Put the question to the verifier, and report to [`Answers::finish`].
    Start,
    Wait,
}

/// `W` stands for someone who waits for an answer.
pub(super) struct Answers<W> {
    allowed: Recent,
    denied: Recent,
    /// Questions that are running or queued.
    open: HashMap<Question, Vec<W>>,
    queue: VecDeque<(Question, Moment)>,
    /// Whether the latest reply was no answer.
    is_down: bool,
    edition: u32,
}

impl<W> Answers<W> {
    pub fn new() -> Self {
        Self {
            allowed: Recent::new(REMEMBERED_FOR, ALLOWED_KEYS),
            denied: Recent::new(DENIED_FOR, DENIED_KEYS),
            open: HashMap::new(),
            queue: VecDeque::new(),
            is_down: false,
            edition: 0,
        }
    }

    pub fn is_down(&self) -> bool {
        self.is_down
    }

    /// Returns the edition for questions from now on. Earlier answers then serve only in an outage.
    pub fn next_edition(&mut self) -> u32 {
        self.edition = self.edition.wrapping_add(1);
        self.edition
    }

    pub fn ask(&mut self, question: Question, occasion: Occasion, waiter: W, now: Moment) -> Step {
        let cached = |recent: &Recent| {
            let entry = recent.get(&question.key, now).filter(|_| occasion == Occasion::Login);
            entry.filter(|&(_, asked)| asked == (question.ip, question.edition)).map(|(age, _)| age)
        };
        if cached(&self.allowed).is_some_and(|age| age < ALLOWED_FOR) {
            return Step::Done(Answer::Allowed);
        }
        if cached(&self.denied).is_some() {
            return Step::Done(Answer::Denied);
        }
        let running = self.open.len() - self.queue.len();
        match self.open.get_mut(&question) {
            Some(waiters) if waiters.len() < MERGED_CHECKS => {
                waiters.push(waiter);
                Step::Wait
            }
            None if self.queue.len() < QUEUED_CHECKS => {
                self.open.insert(question, vec![waiter]);
                if running < RUNNING_CHECKS {
                    return Step::Start;
                }
                self.queue.push_back((question, now));
                Step::Wait
            }
            _ => Step::Done(self.unasked(&question, now)),
        }
    }

    /// Records a reply and gives out the answers that are due. Returns the question to start in its place.
    pub fn finish(
        &mut self,
        question: Question,
        reply: Result<bool, Fault>,
        now: Moment,
        mut tell: impl FnMut(W, Answer),
    ) -> Option<Question> {
        if !matches!(reply, Err(Fault::Shortage(_))) {
            self.is_down = reply.is_err();
        }
        let asked = (question.ip, question.edition);
        let answer = match reply {
            // It must not undo a no that was asked for later.
            Ok(true) if question.edition != self.edition => Answer::Allowed,
            Ok(true) => {
                self.denied.remove(&question.key);
                self.allowed.insert(question.key, asked, now);
                Answer::Allowed
            }
            Ok(false) => {
                self.allowed.remove(&question.key);
                self.denied.insert(question.key, asked, now);
                Answer::Denied
            }
            Err(Fault::Transport(_)) => self.remembered_or(Answer::Unreachable, &question, now),
            Err(Fault::Reply(_)) => self.remembered_or(Answer::Unavailable, &question, now),
            Err(Fault::Shortage(_)) => self.remembered_or(Answer::Busy, &question, now),
        };
        let mut due = (question, answer);
        loop {
            for waiter in self.open.remove(&due.0).into_iter().flatten() {
                tell(waiter, due.1);
            }
            let (next, since) = self.queue.pop_front()?;
            if now.since(since) <= QUEUE_WAIT {
                return Some(next);
            }
            due = (next, self.unasked(&next, now));
        }
    }

    /// A full queue is never a transport error, or a flood of strangers could open the door to itself.
    fn unasked(&self, question: &Question, now: Moment) -> Answer {
        self.remembered_or(if self.is_down { Answer::Unavailable } else { Answer::Busy }, question, now)
    }

    fn remembered_or(&self, stranger: Answer, question: &Question, now: Moment) -> Answer {
        if self.allowed.get(&question.key, now).is_some() { Answer::Remembered } else { stranger }
    }
}

/// The address and the edition of a question.
type Asked = (IpAddr, u32);

/// When and from where keys were last seen, within a bound on their age and their number.
pub(super) struct Recent {
    entries: LruCache<NodeKey, (Moment, Asked)>,
    lifetime: Duration,
}

impl Recent {
    pub fn new(lifetime: Duration, capacity: usize) -> Self {
        Self { entries: LruCache::new(capacity), lifetime }
    }

    /// The entry's age, and what was asked.
    pub fn get(&self, key: &NodeKey, now: Moment) -> Option<(Duration, Asked)> {
        self.entries
            .peek(key)
            .map(|&(at, asked)| (now.since(at), asked))
            .filter(|&(age, _)| age < self.lifetime)
    }

    pub fn insert(&mut self, key: NodeKey, asked: Asked, now: Moment) {
        while self.entries.iter().next().is_some_and(|(_, &(at, _))| now.since(at) >= self.lifetime) {
            self.entries.remove_lru();
        }
        self.entries.insert(key, (now, asked));
    }

    pub fn remove(&mut self, key: &NodeKey) {
        self.entries.remove(key);
    }
}

#[cfg(test)]
mod recent_tests {
    use super::*;

    #[test]
    fn the_entry_that_was_renewed_longest_ago_makes_room() {
        let (mut recent, key) = (Recent::new(Duration::MAX, 2), |byte| NodeKey::from_bytes([byte; 32]));
        for (micros, byte) in [(0, 1), (1, 2), (2, 1), (3, 3)] {
            recent.insert(key(byte), ([127, 0, 0, 1].into(), 0), Moment::from_micros(micros));
        }
        assert_eq!(
            [1, 2, 3].map(|byte| recent.get(&key(byte), Moment::START).is_some()),
            [true, false, true]
        );
    }
}
