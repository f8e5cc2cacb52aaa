//! Drives a [`Ledger`] with a real service and the real clock.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use relayd_common::limits::admission::{CHECK, NAMED_KEYS};
use relayd_runtime::Clock;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::ledger::{Answer, Fault, Ledger, Occasion, Question, Step};
use super::tailscaled::Tailscaled;
use super::verify_url::VerifyUrl;
use crate::{Machine, NodeKey};

type Names = Mutex<BTreeMap<NodeKey, Machine>>;

pub(super) enum Service {
    Url(VerifyUrl),
    Tailscaled(Tailscaled),
}

impl Service {
    async fn allows(&self, question: Question, names: &Names) -> Result<bool, Fault> {
        let reply = match self {
            Self::Url(url) => timeout(CHECK, url.allows(question)).await,
            Self::Tailscaled(socket) => {
                let known = timeout(CHECK, socket.knows(question.key)).await;
                known.map(|known| known.map(|node| remember(names, question.key, node)))
            }
        };
        reply.unwrap_or_else(|_| Err(Fault::Transport(format!("no answer in {CHECK:?}"))))
    }
}

/// Keeps what a tailscaled calls a node, and says whether it knows the node.
fn remember(names: &Names, key: NodeKey, node: Option<Option<Machine>>) -> bool {
    let mut names = names.lock();
    names.remove(&key);
    if names.len() >= NAMED_KEYS {
        names.pop_first();
    }
    node.map(|machine| names.extend(machine.map(|machine| (key, machine)))).is_some()
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Url(url) => url.fmt(f),
            Self::Tailscaled(socket) => socket.fmt(f),
        }
    }
}

pub(super) struct Verifier {
    pub service: Service,
    ledger: Arc<Mutex<Ledger<oneshot::Sender<Answer>>>>,
    names: Arc<Names>,
    edition: u32,
}

impl Verifier {
    pub fn new(service: Service) -> Self {
        Self { service, ledger: Arc::new(Mutex::new(Ledger::new())), names: Arc::default(), edition: 0 }
    }

    pub fn inherit(&mut self, before: &Self) {
        self.ledger = before.ledger.clone();
        self.names = before.names.clone();
        self.edition = self.ledger.lock().next_edition();
    }

    pub fn machine(&self, key: &NodeKey) -> Option<Machine> {
        self.names.lock().get(key).cloned()
    }

    pub fn is_down(&self) -> bool {
        self.ledger.lock().is_down()
    }

    pub async fn ask(self: Arc<Self>, key: NodeKey, ip: IpAddr, occasion: Occasion, clock: Clock) -> Answer {
        let question = Question { key, ip, edition: self.edition };
        let (waiter, answer) = oneshot::channel();
        let step = self.ledger.lock().ask(question, occasion, waiter, clock.now());
        match step {
            Step::Done(answer) => return answer,
            // A task of its own, because others may wait for the answer after this client has left.
            Step::Start => drop(tokio::spawn(self.work(question, clock))),
            Step::Wait => {}
        }
        answer.await.unwrap_or(Answer::Unavailable)
    }

    async fn work(self: Arc<Self>, first: Question, clock: Clock) {
        let mut next = Some(first);
        while let Some(question) = next {
            let reply = self.service.allows(question, &self.names).await;
            let was_down = {
                let mut ledger = self.ledger.lock();
                let was_down = ledger.is_down();
                next = ledger.finish(question, reply.clone(), clock.now(), |waiter, answer| {
                    let _ = waiter.send(answer);
                });
                was_down
            };
            match reply {
                Err(Fault::Transport(cause) | Fault::Reply(cause)) if !was_down => {
                    tracing::warn!(
                        ?cause,
                        "{} is down; keys that it allowed lately still get in",
                        self.service
                    );
                }
                Err(Fault::Shortage(cause)) => {
                    tracing::warn!(
                        ?cause,
                        "this host lacks the descriptors, memory or ports to ask {}",
                        self.service
                    );
                }
                Ok(_) if was_down => tracing::info!("{} answers again", self.service),
                _ => {}
            }
        }
    }
}
