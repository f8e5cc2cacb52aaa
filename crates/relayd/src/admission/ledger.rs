//! What one verifier has said and is being asked. It merges, caps and caches, and touches no socket or clock.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;

use relayd_common::Moment;
use relayd_common::limits::admission::{
    ALLOWED_FOR, ALLOWED_KEYS, DENIED_FOR, DENIED_KEYS, MERGED_CHECKS, QUEUE_WAIT, QUEUED_CHECKS,
    REMEMBERED_FOR, RUNNING_CHECKS,
};

use super::recent::Recent;
use crate::NodeKey;

/// A verifier may go by the address too, so an answer is reused only for the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Question {
    pub key: NodeKey,
    pub ip: IpAddr,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Allowed,
    Denied,
    /// The verifier gave no answer, but its last one was a yes.
    Remembered,
    /// A stranger, and a transport error.
    Unreachable,
    /// A stranger, and a verifier that is broken or busy.
    Unavailable,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// The waiter is not kept.
    Done(Answer),
    /// Put the question to the verifier, and report to [`Ledger::finish`].
    Start,
    Wait,
}

/// `W` stands for someone who waits for an answer.
pub(super) struct Ledger<W> {
    allowed: Recent,
    denied: Recent,
    /// Questions that are running or queued.
    open: HashMap<Question, Vec<W>>,
    queue: VecDeque<(Question, Moment)>,
    /// That of the latest reply.
    fault: Option<Fault>,
}

impl<W> Ledger<W> {
    pub fn new() -> Self {
        Self {
            allowed: Recent::new(REMEMBERED_FOR, ALLOWED_KEYS),
            denied: Recent::new(DENIED_FOR, DENIED_KEYS),
            open: HashMap::new(),
            queue: VecDeque::new(),
            fault: None,
        }
    }

    pub fn is_down(&self) -> bool {
        self.fault.is_some()
    }

    pub fn ask(&mut self, question: Question, occasion: Occasion, waiter: W, now: Moment) -> Step {
        let cached = |recent: &Recent| {
            let entry = recent.get(&question.key, now);
            entry.filter(|&(_, ip)| ip == question.ip && occasion == Occasion::Login).map(|(age, _)| age)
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
            _ => Step::Done(self.without_reply(&question, now)),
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
        self.fault = reply.clone().err();
        let answer = match reply {
            Ok(true) => {
                self.denied.remove(&question.key);
                self.allowed.insert(question.key, question.ip, now);
                Answer::Allowed
            }
            Ok(false) => {
                self.allowed.remove(&question.key);
                self.denied.insert(question.key, question.ip, now);
                Answer::Denied
            }
            Err(_) => self.without_reply(&question, now),
        };
        let mut due = (question, answer);
        loop {
            self.open.remove(&due.0).into_iter().flatten().for_each(|waiter| tell(waiter, due.1));
            let (next, since) = self.queue.pop_front()?;
            if now.since(since) <= QUEUE_WAIT {
                return Some(next);
            }
            due = (next, self.without_reply(&next, now));
        }
    }

    /// A full queue alone is no transport error, or a flood of strangers could open the door to itself.
    fn without_reply(&self, question: &Question, now: Moment) -> Answer {
        match self.fault {
            _ if self.allowed.get(&question.key, now).is_some() => Answer::Remembered,
            Some(Fault::Transport(_)) => Answer::Unreachable,
            _ => Answer::Unavailable,
        }
    }
}

#[cfg(test)]
mod tests;
