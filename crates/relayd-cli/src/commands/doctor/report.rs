//! What the doctor found, printed as it goes or as JSON at the end.

use relayd_common::text::printable;
use relayd_wire::finding::{Finding, Severity};
use serde_json::json;

use crate::process::{Failure, output, print};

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

    pub fn add(&mut self, finding: Finding) {
        if !self.quiet {
            let (check, detail) = (printable(&finding.check), printable(&finding.to_string()));
            // If this fails so does the last line, which is reported.
            let _ = print(&format!("{:<6}{check:<18}{detail}\n", finding.severity.word()));
        }
        self.findings.push(finding);
    }

    pub fn note(&mut self, severity: Severity, check: &str, detail: impl ToString) {
        self.add(Finding { severity, ..Finding::new(check, detail.to_string(), None) });
    }

    pub fn pass(&mut self, check: &str, detail: impl ToString) {
        self.note(Severity::Ok, check, detail);
    }

    /// For a step that reached a port.
    pub fn pass_port(&mut self, check: &str, detail: impl ToString) {
        let doubt = if self.is_inside { " (from this host: it did not cross the firewall)" } else { "" };
        self.pass(check, detail.to_string() + doubt);
    }

    pub fn skip(&mut self, check: &str, detail: impl ToString) {
        self.note(Severity::Skip, check, detail);
    }

    pub fn warn(&mut self, check: &str, detail: impl ToString) {
        self.note(Severity::Warn, check, detail);
    }

    pub fn fail(&mut self, check: &str, detail: impl ToString) {
        self.note(Severity::Fail, check, detail);
    }

    /// Reports an error as a failure.
    pub fn unless_failed<T>(&mut self, check: &str, result: Result<T, impl ToString>) -> Option<T> {
        result.map_err(|cause| self.fail(check, cause)).ok()
    }

    pub fn finish(self) -> Result<(), Failure> {
        let named = |outcome| {
            let matching = self.findings.iter().filter(|finding| finding.severity == outcome);
            matching.map(|finding| finding.check.as_str()).collect::<Vec<_>>()
        };
        let [passed, skipped, warned, failed] =
            [Severity::Ok, Severity::Skip, Severity::Warn, Severity::Fail].map(named);
        output(&if self.quiet {
            let check =
                |it: &Finding| json!({ "check": it.check, "outcome": it.severity, "detail": it.to_string() });
            format!(
                "{:#}\n",
                json!({ "ok": failed.is_empty(), "checks": Vec::from_iter(self.findings.iter().map(check)) })
            )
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
