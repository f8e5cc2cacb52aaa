//! What the doctor found, printed as it goes or as JSON at the end.

use relayd_common::text::printable;
use serde::Serialize;
use serde_json::json;

use crate::process::{Failure, output, print};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    /// It could not be checked, or does not apply.
    Skip,
    /// It works, but not as well as it could, or the doctor cannot tell from here.
    Warn,
    Fail,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: String,
    pub outcome: Outcome,
    /// For a warning or a failure, the cause and then the fix.
    pub detail: String,
}

pub struct Report {
    /// Whether findings are kept back until the end.
    quiet: bool,
    /// Whether it runs on the relay's own host.
    pub is_inside: bool,
    findings: Vec<Finding>,
}

impl Report {
    pub fn new(quiet: bool) -> Self {
        Self { quiet, is_inside: false, findings: Vec::new() }
    }

    pub fn note(&mut self, outcome: Outcome, check: &str, detail: impl ToString) {
        let check = check.to_owned();
        let detail = detail.to_string();
        if !self.quiet {
            let label = match outcome {
                Outcome::Ok => "ok",
                Outcome::Skip => "skip",
                Outcome::Warn => "warn",
                Outcome::Fail => "FAIL",
            };
            // If this fails so does the last line, which is reported.
            let _ = print(&format!("{label:<6}{:<18}{}\n", printable(&check), printable(&detail)));
        }
        self.findings.push(Finding { check, outcome, detail });
    }

    pub fn pass(&mut self, check: &str, detail: impl ToString) {
        self.note(Outcome::Ok, check, detail);
    }

    /// For a step that reached a port.
    pub fn pass_port(&mut self, check: &str, detail: impl ToString) {
        let doubt = if self.is_inside { " (from this host: it did not cross the firewall)" } else { "" };
        self.pass(check, detail.to_string() + doubt);
    }

    pub fn skip(&mut self, check: &str, detail: impl ToString) {
        self.note(Outcome::Skip, check, detail);
    }

    pub fn warn(&mut self, check: &str, detail: impl ToString) {
        self.note(Outcome::Warn, check, detail);
    }

    pub fn fail(&mut self, check: &str, detail: impl ToString) {
        self.note(Outcome::Fail, check, detail);
    }

    /// Reports an error as a failure.
    pub fn unless_failed<T>(&mut self, check: &str, result: Result<T, impl ToString>) -> Option<T> {
        result.map_err(|cause| self.fail(check, cause)).ok()
    }

    pub fn finish(self) -> Result<(), Failure> {
        let named = |outcome| {
            let matching = self.findings.iter().filter(|finding| finding.outcome == outcome);
            matching.map(|finding| finding.check.as_str()).collect::<Vec<_>>()
        };
        let [passed, skipped, warned, failed] =
            [Outcome::Ok, Outcome::Skip, Outcome::Warn, Outcome::Fail].map(named);
        output(&if self.quiet {
            format!("{:#}\n", json!({ "ok": failed.is_empty(), "checks": self.findings }))
        } else {
            let [passed, skipped, warned, failed] = [&passed, &skipped, &warned, &failed].map(Vec::len);
            format!("\n{passed} ok, {skipped} skipped, {warned} with a warning, {failed} failed\n")
        })?;
        if failed.is_empty() {
            Ok(())
        } else {
            Err(Failure::Other(format!("broken: {}", printable(&failed.join(", ")))))
        }
    }
}
