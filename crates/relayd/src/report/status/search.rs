//! Finds the rows of a listing that an operator is looking for.

use relayd_common::limits::operator::STATUS_ROWS;
use serde::Serialize;
use serde_json::Value;

/// A text in lower case. Every row has an empty one.
pub(crate) struct Search(String);

impl Search {
    pub fn new(text: &str) -> Self {
        Self(text.trim().to_lowercase())
    }

    /// As many as a status has room for, of those that have it in any of their texts.
    pub fn first<Row: Serialize>(&self, rows: Vec<Row>) -> Vec<Row> {
        let is_wanted =
            |row: &Row| self.0.is_empty() || serde_json::to_value(row).is_ok_and(|row| self.is_in(&row));
        rows.into_iter().filter(is_wanted).take(STATUS_ROWS).collect()
    }

    fn is_in(&self, value: &Value) -> bool {
        match value {
            Value::String(text) => text.to_lowercase().contains(&self.0),
            Value::Array(items) => items.iter().any(|item| self.is_in(item)),
            Value::Object(fields) => fields.values().any(|field| self.is_in(field)),
            _ => false,
        }
    }
}
