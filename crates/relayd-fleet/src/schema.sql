-- Version 1. Times are the database's, so no relay's clock matters.

-- A relay is a ledger: one that has lost its state directory is another.
CREATE TABLE relayd_relays (
    id TEXT PRIMARY KEY,
    heard TIMESTAMPTZ NOT NULL DEFAULT now(),
    -- Its rows of usage are here up to this stamp of its own.
    pushed BIGINT NOT NULL DEFAULT 0,
    -- JSON, as are the next two: what its options block, its month's sums for quotas, and how it is doing.
    blocks TEXT NOT NULL DEFAULT '[]',
    totals TEXT NOT NULL DEFAULT 'null',
    report TEXT NOT NULL DEFAULT '{}'
) WITH (fillfactor = 20);

-- The ledger's own table, for each relay. A row holds its running total, so writing it again counts nothing twice.
CREATE TABLE relayd_usage (
    month TEXT NOT NULL,
    relay TEXT NOT NULL,
    -- A hash of the next eight, which can be too long for an index.
    id BYTEA NOT NULL,
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    login TEXT NOT NULL,
    tags TEXT NOT NULL,
    key TEXT NOT NULL,
    address TEXT NOT NULL,
    former_names TEXT NOT NULL,
    protocol TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    changed TIMESTAMPTZ NOT NULL DEFAULT now(),
    PRIMARY KEY (month, relay, id)
) WITH (fillfactor = 50);

-- A kick that was lifted stays for a while, so that a relay which was cut off cannot bring it back.
CREATE TABLE relayd_kicks (
    selector TEXT PRIMARY KEY,
    who TEXT NOT NULL,
    keys TEXT NOT NULL,
    until TIMESTAMPTZ NOT NULL,
    made TIMESTAMPTZ NOT NULL,
    -- The latest end that it has had. A kick that ends later is one that this row never knew.
    covers TIMESTAMPTZ NOT NULL
);

CREATE TABLE relayd_connections (
    relay TEXT NOT NULL,
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    tenant TEXT,
    since TIMESTAMPTZ NOT NULL DEFAULT now(),
    PRIMARY KEY (relay, key)
);

INSERT INTO relayd_schema VALUES (1);
