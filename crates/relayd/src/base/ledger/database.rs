//! The SQLite file: opening it, and going on when it is damaged or the disk takes no writes.

use std::fs::{self, File};
use std::path::Path;

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::types::Value;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, ffi, params_from_iter};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::base::state_dir::StateDir;

pub(super) const FILE: &str = "ledger.db";
const SCHEMA: &str = include_str!("schema.sql");
/// SQLite would take a shorter file for a new one, and write over it.
const SMALLEST_PAGE: u64 = 512;
const TABLES: [&str; 5] = ["usage", "held_names", "kicks", "flows", "relay"];
/// The state directory has one relay, so SQLite needs no shared memory, which a full disk would refuse it.
const EXCLUSIVE: &str = "PRAGMA locking_mode = EXCLUSIVE";
/// A commit survives `kill -9` at once, and a power cut once the system has written it out.
const SETTINGS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; \
    PRAGMA cache_size = -512; PRAGMA journal_size_limit = 4194304; PRAGMA temp_store = MEMORY";

pub(super) struct Database {
    pub state: Option<StateDir>,
    /// Keeps a second relay out of the state directory.
    lock: Option<File>,
    connection: Option<Connection>,
    /// Why the connection is only a stand-in, to read from.
    fault: Option<String>,
    /// Set when a damaged file has been replaced, which then lacks what is only in memory.
    pub is_replaced: bool,
    is_closed: bool,
}

fn is_damage(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

fn no_ledger() -> rusqlite::Error {
    rusqlite::Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_NOTADB), Some("it holds no ledger".into()))
}

impl Database {
    /// Fails only if another relay has the directory.
    pub fn new(state: Option<StateDir>) -> Result<Self, Error> {
        let lock = state.as_ref().map(StateDir::occupy).transpose()?.flatten();
        Ok(Self { state, lock, connection: None, fault: None, is_replaced: false, is_closed: false })
    }

    /// Runs `act` in one transaction. If that finds the file damaged, it runs again on a new one.
    pub fn read<T>(&mut self, mut act: impl FnMut(&Connection) -> rusqlite::Result<T>) -> Result<T, String> {
        if self.is_closed {
            return Err("the relay has stopped".into());
        }
        let outcome = match self.transact(&mut act) {
            Err(error) if is_damage(&error) && self.fault.is_none() => {
                self.replace_damaged(&error);
                self.transact(&mut act)
            }
            outcome => outcome,
        };
        outcome.map_err(|error| match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => "No space left on device".into(),
            _ => error.to_string(),
        })
    }

    /// The same for a change that must last.
    pub fn write<T>(&mut self, act: impl FnMut(&Connection) -> rusqlite::Result<T>) -> Result<T, String> {
        if self.fault.take().is_some() {
            self.connection = None;
        }
        self.read(|_| Ok(()))?;
        self.fault.clone().map_or_else(|| self.read(act), Err)
    }

    /// Waits until every commit is on the disk.
    pub fn sync(&mut self) -> Result<(), String> {
        self.write(|_| Ok(()))?;
        let synced =
            self.connection.iter().try_for_each(|it| it.execute_batch("PRAGMA wal_checkpoint(FULL)"));
        synced.map_err(|error| error.to_string())
    }

    fn transact<T>(&mut self, act: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> rusqlite::Result<T> {
        let connection = self.connection.take().map_or_else(|| self.connect(), Ok)?;
        let transaction = self.connection.insert(connection).transaction()?;
        let outcome = act(&transaction)?;
        transaction.commit().map(|()| outcome)
    }

    fn connect(&mut self) -> rusqlite::Result<Connection> {
        let Some(state) = &self.state else { return in_memory() };
        let path = state.path().join(FILE);
        match create(state).map(|()| open(&path)) {
            Ok(Err(error)) if !is_damage(&error) => self.fault = Some(error.to_string()),
            Ok(opened) => return opened,
            Err(cause) => self.fault = Some(cause),
        }
        // What is stored still counts, also on a disk that has turned read-only.
        open_to_read(&path).or_else(|_| in_memory())
    }

    /// Moves the file aside, and copies what can still be read of it into a new one.
    fn replace_damaged(&mut self, cause: &rusqlite::Error) {
        self.connection = None;
        let Some(aside) = self.state.as_ref().and_then(|state| state.set_aside(FILE, &["-wal"])) else {
            return;
        };
        tracing::error!("the ledger is damaged, and is kept as {}: {cause}", aside.display());
        self.is_replaced = true;
        let _ = self.transact(|new| salvage(&aside, new));
    }

    pub fn close(&mut self) {
        self.is_closed = true;
        // The file alone then holds everything.
        let _ = self.connection.take().map(|it| it.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false));
        // Closing is not enough while a child of the embedding program, between fork and exec, has a copy.
        let _ = self.lock.take().map(|file| file.unlock());
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.close();
    }
}

fn in_memory() -> rusqlite::Result<Connection> {
    let connection = Connection::open_in_memory()?;
    connection.execute_batch(SCHEMA).map(|()| connection)
}

/// The file comes into being whole, so one without the schema is damaged.
fn create(state: &StateDir) -> Result<(), String> {
    state.upgrade_format().map_err(|error| error.to_string())?;
    if fs::symlink_metadata(state.path().join(FILE)).is_ok() {
        return Ok(());
    }
    // The log of a file that was removed must not be played into this one.
    state.remove(&format!("{FILE}-wal"));
    let empty = in_memory().and_then(|mut it| Ok(it.serialize(rusqlite::MAIN_DB)?.to_vec()));
    state.replace(FILE, &empty.map_err(|error| error.to_string())?).map_err(|error| error.to_string())
}

fn open(path: &Path) -> rusqlite::Result<Connection> {
    if fs::metadata(path).is_ok_and(|file| file.len() < SMALLEST_PAGE) {
        return Err(no_ledger());
    }
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    // A file that turns out to be damaged must stay as it is.
    connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.execute_batch(EXCLUSIVE)?;
    if connection.query_row("PRAGMA user_version", [], |row| row.get::<_, u32>(0))? != 2 {
        return Err(no_ledger());
    }
    connection.execute_batch(SETTINGS).map(|()| connection)
}

/// Needs no write, not even for a lock, and so leaves out what is only in the log.
fn open_to_read(path: &Path) -> rusqlite::Result<Connection> {
    let uri = path.to_string_lossy().replace('%', "%25").replace('?', "%3f").replace('#', "%23");
    Connection::open_with_flags(
        format!("file:{uri}?immutable=1"),
        OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI,
    )
}

/// Takes each table's rows from both ends, up to the first that cannot be read.
fn salvage(damaged: &Path, new: &Connection) -> rusqlite::Result<()> {
    let old = open_to_read(damaged)?;
    // This makes SQLite read a file that is shorter than its header says.
    old.execute_batch("PRAGMA writable_schema = ON")?;
    let copy = |table| -> rusqlite::Result<()> {
        let mut select = old.prepare(&format!("SELECT * FROM {table}"))?;
        let columns = select.column_count();
        let mut insert =
            new.prepare(&format!("INSERT OR IGNORE INTO {table} VALUES ({})", vec!["?"; columns].join(",")))?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            let values: Vec<Value> = (0..columns).map(|column| row.get(column)).collect::<Result<_, _>>()?;
            insert.execute(params_from_iter(values))?;
        }
        Ok(())
    };
    for table in TABLES {
        if copy(table).is_err() {
            old.execute_batch("PRAGMA reverse_unordered_selects = ON")?;
            let _ = copy(table);
            old.execute_batch("PRAGMA reverse_unordered_selects = OFF")?;
        }
    }
    Ok(())
}

/// One of the relay's single values. One that cannot be read counts as absent.
pub(super) fn get<T: DeserializeOwned>(db: &Connection, name: &str) -> rusqlite::Result<Option<T>> {
    let text: Option<String> =
        db.query_row("SELECT value FROM relay WHERE name = ?", [name], |row| row.get(0)).optional()?;
    Ok(text.and_then(|text| serde_json::from_str(&text).ok()))
}

pub(super) fn set(db: &Connection, name: &str, value: impl Serialize) -> rusqlite::Result<()> {
    let sql = "INSERT INTO relay VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2 WHERE value != ?2";
    db.prepare_cached(sql)?.execute((name, json(&value))).map(drop)
}

pub(super) fn json(value: &(impl Serialize + ?Sized)) -> String {
    serde_json::to_string(value).unwrap_or_default()
}
