//! What the control server has to tell this node's operator.

use std::collections::BTreeMap;

use blake2::{Blake2s256, Digest};

use crate::fault::one_line;
use crate::message::{DisplayMessage, MapResponse};

/// Health messages that are shown, in each of their two forms.
const HEALTH_MESSAGES: usize = 16;

/// The current messages of one netmap stream, escaped and cut to length.
#[derive(Default)]
pub struct Health {
    /// The older form, which replaces the whole list.
    plain: Vec<String>,
    /// By a digest of their id, which may be of any length.
    displayed: BTreeMap<[u8; 32], String>,
}

impl Health {
    /// Follows `controlclient.mapSession.updateStateFromResponse`.
    pub fn apply(&mut self, response: &mut MapResponse, secret: Option<&str>) {
        if !response.health.is_null() {
            let messages = std::mem::take(&mut response.health).items().take(HEALTH_MESSAGES);
            self.plain = messages.map(|text| one_line(&text, secret)).collect();
        }
        let mut changes = response.display_messages.take().unwrap_or_default();
        if changes.remove("*").is_some_and(|message| message.is_none()) {
            self.displayed.clear();
        }
        for (id, message) in changes {
            let id = Blake2s256::digest(id).into();
            self.displayed.remove(&id);
            if let Some(DisplayMessage { title, text, primary_action }) = message
                && self.displayed.len() < HEALTH_MESSAGES
            {
                let parts = [title, text, primary_action.unwrap_or_default().url];
                let parts = parts.iter().map(|part| one_line(part, secret)).filter(|part| !part.is_empty());
                self.displayed.insert(id, parts.collect::<Vec<_>>().join(": "));
            }
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let messages = self.displayed.values().chain(&self.plain);
        messages.map(|message| format!("the control server says: {message}"))
    }
}
