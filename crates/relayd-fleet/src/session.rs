//! One connection, and what a relay writes and reads on it to keep in step. No statement leaves a transaction open, so several tasks can share it.

use std::error::Error as _;
use std::time::Duration;

use relayd_common::limits::admission::KICKS;
use relayd_common::limits::fleet::{BLOCKS_OUTLAST, RELAYS};
use relayd_common::limits::metering::USAGE_MONTHS;
use relayd_common::text::printable;
use relayd_wire::status::{FleetConnection, FleetServer};
use tokio::time::timeout;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use crate::address::Address;
use crate::records::{Exchange, SharedKick, Totals, UsageRecord};

const SCHEMA: &str = include_str!("schema.sql");
const VERSION: i32 = 1;
/// Any number that no other program locks.
const MIGRATION_LOCK: i64 = 0x7265_6c61_7964;
/// How long connecting, or one statement, may take.
const PATIENCE: Duration = Duration::from_secs(8);

pub struct Session {
    client: Client,
    _connection: AbortOnDropHandle<()>,
}

pub(crate) type Value<'a> = &'a (dyn ToSql + Sync);

fn explain(error: tokio_postgres::Error) -> String {
    let cause = error
        .as_db_error()
        .map(|it| it.message().to_owned())
        .or_else(|| error.source().map(ToString::to_string));
    printable(&cause.unwrap_or_else(|| error.to_string()))
}

async fn bounded<T>(work: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T, String> {
    timeout(PATIENCE, work).await.map_err(|_| format!("no answer in {PATIENCE:?}"))?.map_err(explain)
}

fn json(value: &(impl serde::Serialize + ?Sized)) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

/// PostgreSQL's text cannot hold a NUL.
pub(crate) fn storable(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

pub(crate) fn get<'a, T: tokio_postgres::types::FromSql<'a> + Default>(row: &'a Row, column: usize) -> T {
    row.try_get(column).unwrap_or_default()
}

impl Session {
    pub async fn open(Address { config, trust }: &Address) -> Result<Self, String> {
        let tls = MakeRustlsConnect::new(trust.client_config().map_err(|error| error.to_string())?);
        let (client, connection) = bounded(config.connect(tls)).await?;
        // Its end shows as an error of the next statement.
        Ok(Self {
            client,
            _connection: AbortOnDropHandle::new(tokio::spawn(async { drop(connection.await) })),
        })
    }

    /// In one round trip, and with nothing prepared, so that it passes a pooler.
    pub(crate) async fn query(
        &self,
        sql: &str,
        parameters: &[(Value<'_>, Type)],
    ) -> Result<Vec<Row>, String> {
        bounded(self.client.query_typed(sql, parameters)).await
    }

    /// Makes the tables if no other relay has, and removes what is too old to keep.
    pub async fn migrate(&self) -> Result<(), String> {
        let migration = format!(
            "SELECT pg_advisory_xact_lock({MIGRATION_LOCK});
             CREATE TABLE IF NOT EXISTS relayd_schema (version INTEGER NOT NULL);
             DO $$ BEGIN IF NOT EXISTS (SELECT FROM relayd_schema) THEN {SCHEMA} END IF; END $$"
        );
        bounded(self.client.batch_execute(&migration)).await?;
        let version = self
            .query("SELECT max(version) FROM relayd_schema", &[])
            .await?
            .first()
            .map_or(0, |row| get(row, 0));
        if version != VERSION {
            return Err(format!(
                "its schema has version {version}, and this relayd knows {VERSION}; upgrade relayd"
            ));
        }
        let tidy = format!(
            "DELETE FROM relayd_usage WHERE month < to_char(now() - interval '{USAGE_MONTHS} months', 'YYYY-MM');
             DELETE FROM relayd_kicks WHERE until < now() - interval '400 days';
             DELETE FROM relayd_connections WHERE relay IN (SELECT id FROM relayd_relays WHERE heard < now() - interval '1 day');
             DELETE FROM relayd_relays WHERE heard < now() - interval '{USAGE_MONTHS} months 31 days'"
        );
        bounded(self.client.batch_execute(&tidy)).await
    }

    /// How far the relay's rows have come. `None` if the database has never heard of it.
    pub async fn pushed(&self, relay: &str) -> Result<Option<i64>, String> {
        let rows =
            self.query("SELECT pushed FROM relayd_relays WHERE id = $1", &[(&relay, Type::TEXT)]).await?;
        Ok(rows.first().map(|row| get(row, 0)))
    }

    /// Says whether it now stands. One of unknown age does only if the database has never known it.
    pub async fn push_kick(&self, kick: &SharedKick) -> Result<bool, String> {
        let sql = "INSERT INTO relayd_kicks AS old
            SELECT $1, $2, $3, until, coalesce(now() - make_interval(secs => $5), 'epoch'), until
            FROM (SELECT now() + make_interval(secs => $4) AS until) AS given
            ON CONFLICT (selector) DO UPDATE SET who = $2, keys = $3, until = excluded.until,
                made = greatest(old.made, excluded.made), covers = greatest(old.covers, excluded.until)
            WHERE CASE WHEN $5 IS NULL THEN old.until <= now() AND old.covers + interval '10 s' < excluded.until
                ELSE old.made <= excluded.made END
            RETURNING 1";
        let (left, age) = (kick.left.as_secs_f64(), kick.age.map(|age| age.as_secs_f64()));
        let [selector, who] = [&kick.selector, &kick.who].map(|text| storable(text));
        let texts = [&selector, &who, &kick.keys].map(|text| (text as Value, Type::TEXT));
        self.query(sql, &[&texts[..], &[(&left, Type::FLOAT8), (&age, Type::FLOAT8)]].concat())
            .await
            .map(|rows| !rows.is_empty())
    }

    /// Gives the relay's sums and blocks, and takes the others'.
    pub async fn exchange(
        &self,
        relay: &str,
        totals: &Totals,
        blocks: &[String],
    ) -> Result<Exchange, String> {
        let sql = format!(
            "WITH own AS (INSERT INTO relayd_relays (id, totals, blocks) VALUES ($1, $2, $3)
                ON CONFLICT (id) DO UPDATE SET heard = now(), totals = $2, blocks = $3)
             SELECT id, pushed, totals, CASE WHEN heard > now() - make_interval(secs => {}) THEN blocks END
             FROM relayd_relays WHERE id != $1 AND heard > now() - interval '32 days' ORDER BY heard DESC LIMIT {RELAYS}",
            BLOCKS_OUTLAST.as_secs()
        );
        let (totals, blocks) = (json(totals), json(blocks));
        let mut exchange = Exchange::default();
        for row in
            self.query(&sql, &[(&relay, Type::TEXT), (&totals, Type::TEXT), (&blocks, Type::TEXT)]).await?
        {
            exchange.totals.extend(
                serde_json::from_str(get(&row, 2)).map(|totals| (get(&row, 0), get(&row, 1), totals)),
            );
            exchange.blocks.extend(serde_json::from_str::<Vec<String>>(get(&row, 3)).unwrap_or_default());
        }
        let sql = format!(
            "SELECT selector, who, keys, extract(epoch FROM until - now())::float8 FROM relayd_kicks WHERE until > now() ORDER BY made DESC LIMIT {KICKS}"
        );
        for row in self.query(&sql, &[]).await? {
            let left = Duration::try_from_secs_f64(get(&row, 3)).unwrap_or_default();
            exchange.kicks.push(SharedKick {
                selector: get(&row, 0),
                who: get(&row, 1),
                keys: get(&row, 2),
                left,
                age: None,
            });
        }
        Ok(exchange)
    }

    pub async fn push_usage(&self, relay: &str, records: &[UsageRecord]) -> Result<(), String> {
        let sql = "INSERT INTO relayd_usage
            SELECT month, $1, sha256(convert_to(ROW(tenant, name, login, tags, key, address, former, protocol)::text, 'UTF8')),
                tenant, name, login, tags, key, address, former, protocol, bytes
            FROM unnest($2, $3, $4, $5, $6, $7, $8, $9, $10, $11) AS given (month, tenant, name, login, tags, key, address, former, protocol, bytes)
            ON CONFLICT (month, relay, id) DO UPDATE SET bytes = excluded.bytes, changed = now() WHERE relayd_usage.bytes < excluded.bytes";
        let columns: [Vec<_>; 9] =
            std::array::from_fn(|column| records.iter().map(|it| storable(&it.columns[column])).collect());
        let bytes: Vec<_> = records.iter().map(|record| record.bytes).collect();
        let columns = columns.each_ref().map(|column| (column as Value, Type::TEXT_ARRAY));
        self.query(
            sql,
            &[&[(&relay as Value, Type::TEXT)], &columns[..], &[(&bytes, Type::INT8_ARRAY)]].concat(),
        )
        .await
        .map(drop)
    }

    /// Call it once all rows up to that stamp are written.
    pub async fn note_pushed(&self, relay: &str, stamp: i64) -> Result<(), String> {
        let sql = "UPDATE relayd_relays SET pushed = $2 WHERE id = $1";
        self.query(sql, &[(&relay, Type::TEXT), (&stamp, Type::INT8)]).await.map(drop)
    }

    /// A page of another relay's rows, after the one with this ID. Each comes with its own.
    pub async fn usage_of(
        &self,
        relay: &str,
        month: &str,
        after: &[u8],
        most: usize,
    ) -> Result<Vec<(Vec<u8>, UsageRecord)>, String> {
        let sql = format!(
            "SELECT month, tenant, name, login, tags, key, address, former_names, protocol, bytes, id FROM relayd_usage
             WHERE month = $1 AND relay = $2 AND id > $3 ORDER BY id LIMIT {most}"
        );
        let rows =
            self.query(&sql, &[(&month, Type::TEXT), (&relay, Type::TEXT), (&after, Type::BYTEA)]).await?;
        Ok(rows
            .iter()
            .map(|row| {
                (
                    get(row, 10),
                    UsageRecord { columns: std::array::from_fn(|at| get(row, at)), bytes: get(row, 9) },
                )
            })
            .collect())
    }

    pub async fn push_report(&self, relay: &str, report: &FleetServer) -> Result<(), String> {
        let sql = "UPDATE relayd_relays SET report = $2 WHERE id = $1";
        self.query(sql, &[(&relay, Type::TEXT), (&json(report), Type::TEXT)]).await.map(drop)
    }

    /// Removes these keys, or all of the relay's.
    pub async fn remove_connections(&self, relay: &str, keys: Option<&[String]>) -> Result<(), String> {
        let sql = "DELETE FROM relayd_connections WHERE relay = $1 AND ($2 IS NULL OR key = ANY($2))";
        self.query(sql, &[(&relay, Type::TEXT), (&keys, Type::TEXT_ARRAY)]).await.map(drop)
    }

    pub async fn add_connections(&self, relay: &str, connections: &[&FleetConnection]) -> Result<(), String> {
        let sql = "INSERT INTO relayd_connections SELECT $1, * FROM unnest($2, $3, $4)
            ON CONFLICT (relay, key) DO UPDATE SET name = excluded.name, tenant = excluded.tenant";
        let keys: Vec<_> = connections.iter().map(|it| it.key.to_string()).collect();
        let names: Vec<_> = connections.iter().map(|it| storable(&it.name)).collect();
        let tenants: Vec<_> = connections.iter().map(|it| it.tenant.as_deref().map(storable)).collect();
        let texts = Type::TEXT_ARRAY;
        self.query(
            sql,
            &[(&relay, Type::TEXT), (&keys, texts.clone()), (&names, texts.clone()), (&tenants, texts)],
        )
        .await
        .map(drop)
    }
}
