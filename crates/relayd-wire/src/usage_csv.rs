//! A month's usage for a spreadsheet.

use crate::status::UsageReport;

pub const PROTOCOLS: [&str; 6] =
    ["derp", "mesh", "peer_relay", "wireguard_hub", "wireguard_forward", "unknown"];

pub fn to_csv(report: &UsageReport) -> csv::Result<String> {
    let mut bytes = Vec::new();
    let mut writer = csv::Writer::from_writer(&mut bytes);
    writer.write_record(
        ["month", "tenant", "machine", "user", "tags", "key"].iter().chain(&PROTOCOLS).chain(&["total"]),
    )?;
    for row in &report.machines {
        let machine = &row.machine;
        let tenant = row.tenant.as_deref().unwrap_or_default();
        let key = row.key.map(|key| key.to_string()).unwrap_or_default();
        let tags = machine.tags().join(" ");
        let texts = [&report.month, tenant, machine.name(), machine.user().unwrap_or_default(), &tags, &key];
        let counts =
            PROTOCOLS.iter().map(|name| row.bytes.get(*name).copied().unwrap_or(0)).chain([row.total()]);
        writer.write_record(texts.map(as_text).into_iter().chain(counts.map(|count| count.to_string())))?;
    }
    writer.flush()?;
    drop(writer);
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A spreadsheet runs a cell that starts like a formula.
fn as_text(cell: &str) -> String {
    let cell = relayd_common::text::printable(cell);
    if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell }
}
