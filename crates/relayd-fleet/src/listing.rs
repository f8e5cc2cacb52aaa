//! What an operator asks of the whole fleet.

use relayd_common::limits::fleet::{PAGE, RELAYS, SILENCE};
use relayd_common::limits::operator::STATUS_ROWS;
use relayd_wire::machine::Machine;
use relayd_wire::status::{Fleet, FleetConnection, FleetServer, UsageReport, UsageRow};
use tokio_postgres::types::Type;

use crate::session::{Session, get, storable};

impl Session {
    /// The relays of the last day, and the newest connections of machines whose name or key starts with `machine`.
    pub async fn fleet(&self, machine: &str) -> Result<Fleet, String> {
        let sql = format!(
            "SELECT id, report, extract(epoch FROM now() - heard)::int8 FROM relayd_relays WHERE heard > now() - interval '1 day' ORDER BY heard DESC LIMIT {RELAYS}"
        );
        let mut servers = Vec::<(String, FleetServer)>::new();
        for row in self.query(&sql, &[]).await? {
            let mut server: FleetServer = serde_json::from_str(get(&row, 1)).unwrap_or_default();
            server.heard_seconds_ago = get::<i64>(&row, 2).max(0) as u64;
            if server.heard_seconds_ago > SILENCE.as_secs() && server.health != "stopped" {
                server.health = "silent".into();
            }
            // One that has lost its state has taken its own place.
            let is_replaced = server.heard_seconds_ago > SILENCE.as_secs()
                && servers.iter().any(|(_, it)| it.name == server.name);
            servers.extend((!is_replaced && !server.name.is_empty()).then(|| (get(&row, 0), server)));
        }
        let sql = format!(
            "SELECT key, name, tenant, relay FROM relayd_connections
             WHERE relay = ANY($1) AND (starts_with(lower(name), $2) OR starts_with(key, $2)) ORDER BY since DESC LIMIT {STATUS_ROWS}"
        );
        let live: Vec<_> = servers
            .iter()
            .filter(|(_, it)| it.heard_seconds_ago <= SILENCE.as_secs())
            .map(|(id, _)| id)
            .collect();
        let rows = self
            .query(&sql, &[(&live, Type::TEXT_ARRAY), (&storable(&machine.to_lowercase()), Type::TEXT)])
            .await?;
        let connections = rows.iter().filter_map(|row| {
            let (_, server) = servers.iter().find(|(id, _)| id == get::<&str>(row, 3))?;
            Some(FleetConnection {
                key: get::<&str>(row, 0).parse().ok()?,
                name: get(row, 1),
                tenant: get(row, 2),
                server: server.name.clone(),
            })
        });
        let connections = connections.collect();
        let mut servers: Vec<_> = servers.into_iter().map(|(_, server)| server).collect();
        servers.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Fleet { servers, connections })
    }

    /// Some of the machines that are connected, or have sent in `month`, and that have `term` in a column. Each is as in a row of
    /// usage, from the tenant to the former names.
    pub async fn candidates(&self, month: &str, term: &str) -> Result<Vec<[String; 7]>, String> {
        let sql = format!(
            "SELECT * FROM (
                SELECT coalesce(tenant, '') AS tenant, name, '' AS login, '[]' AS tags, key, '' AS address, '[]' AS former FROM relayd_connections
                UNION ALL SELECT tenant, name, login, tags, key, address, former_names FROM relayd_usage WHERE month = $1
             ) AS machines WHERE strpos(lower(concat_ws(' ', name, login, tags, key, address, former)), $2) > 0 ORDER BY length(name) LIMIT {PAGE}"
        );
        let rows = self.query(&sql, &[(&month, Type::TEXT), (&storable(term), Type::TEXT)]).await?;
        Ok(rows.iter().map(|row| std::array::from_fn(|column| get(row, column))).collect())
    }

    /// A month by machine, the heaviest first. Beyond `most`, each tenant's are one row, which is called `others`.
    pub async fn usage(&self, month: &str, most: usize, others: &str) -> Result<UsageReport, String> {
        let sql = format!(
            "WITH sums AS (
                SELECT tenant, name, login, tags, protocol, sum(bytes) AS bytes, max(extract(epoch FROM changed)::int8 || key) AS latest
                FROM relayd_usage WHERE month = $1 GROUP BY 1, 2, 3, 4, 5
             ), totals AS (
                SELECT *, sum(bytes) OVER (PARTITION BY tenant, name, login, tags) AS total FROM sums
             ), ranked AS (
                SELECT *, least(dense_rank() OVER (ORDER BY total DESC, tenant, name, login, tags), {most} + 1) AS place FROM totals
             )
             SELECT place, tenant, min(name), min(login), min(tags), protocol, least(sum(bytes), 1e18)::int8, max(latest)
             FROM ranked GROUP BY place, tenant, protocol ORDER BY place, tenant"
        );
        let mut machines = Vec::<(i64, UsageRow, String)>::new();
        for row in self.query(&sql, &[(&month, Type::TEXT)]).await? {
            let (place, tenant) =
                (get(&row, 0), Some(get::<String>(&row, 1)).filter(|tenant| !tenant.is_empty()));
            if machines.last().is_none_or(|(last, it, _)| (*last, &it.tenant) != (place, &tenant)) {
                let tags: Vec<String> = serde_json::from_str(get(&row, 4)).unwrap_or_default();
                let machine = match place > most as i64 {
                    true => Machine::new(others, None, &[]),
                    false => Machine::new(get(&row, 2), Some(get(&row, 3)), &tags),
                };
                machines.push((
                    place,
                    UsageRow { tenant, machine, key: None, bytes: Default::default() },
                    String::new(),
                ));
            }
            if let Some((_, sum, latest)) = machines.last_mut() {
                sum.bytes.insert(get(&row, 5), get::<i64>(&row, 6).max(0) as u64);
                // The time of the last change, and then the key.
                *latest = std::mem::take(latest).max(get(&row, 7));
                sum.key =
                    latest.trim_start_matches(char::is_numeric).parse().ok().filter(|_| place <= most as i64);
            }
        }
        // One lookup for each month.
        let sql = "WITH RECURSIVE months (month) AS (
                SELECT min(month) FROM relayd_usage
                UNION ALL SELECT (SELECT min(month) FROM relayd_usage WHERE month > months.month) FROM months WHERE month IS NOT NULL
            ) SELECT month FROM months WHERE month IS NOT NULL";
        let months = self.query(sql, &[]).await?.iter().map(|row| get(row, 0)).collect();
        let machines = machines.into_iter().map(|(_, row, _)| row).collect();
        Ok(UsageReport { month: month.into(), months, machines, is_fleets: true })
    }
}
