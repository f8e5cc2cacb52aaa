-- Format 2. An empty text stands for none, so that it can be part of a key.

-- What was sent, by who paid when the bytes passed. A row holds its running total, and never changes hands.
CREATE TABLE usage (
    month TEXT NOT NULL,
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    login TEXT NOT NULL,
    tags TEXT NOT NULL, -- A JSON array, as are the former names.
    key TEXT NOT NULL,
    address TEXT NOT NULL,
    former_names TEXT NOT NULL,
    protocol TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    changed BIGINT NOT NULL,
    PRIMARY KEY (month, tenant, name, login, tags, key, address, former_names, protocol)
) WITHOUT ROWID;

-- The keys that stay under the rules for a name.
CREATE TABLE held_names (
    tenant TEXT NOT NULL,
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    PRIMARY KEY (tenant, key, name)
) WITHOUT ROWID;

CREATE TABLE kicks (who TEXT NOT NULL, keys TEXT NOT NULL, until BIGINT NOT NULL);

-- `state` is JSON, in the form that the port's service gives it.
CREATE TABLE flows (id INTEGER PRIMARY KEY, port TEXT NOT NULL, state TEXT NOT NULL);

-- Single values, as JSON: the clock, the last IDs, and which files of format 1 have been taken in.
CREATE TABLE relay (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

PRAGMA user_version = 2;
