//! Waking less: pauses that let DERP packets gather, and moves between shards.

use std::time::Duration;

/// The most that `--batch-delay` may be, and its default.
pub const BATCH_DELAY: Duration = Duration::from_millis(1);
/// What the kernel may add to a sleep. A pause is shorter by this much, so that it ends within the delay.
pub const SLEEP_OVERSHOOT: Duration = Duration::from_micros(100);
/// Wake-ups in close succession, each for a packet that answered none, before a shard begins to pause.
pub const BUSY_WAKEUPS: u32 = 4;
/// Packets in one wake-up from which a shard that is not pausing has no need to.
pub const NATURAL_BATCH: u32 = 8;
/// Packets that are worth a wake-up. Pauses that gather more shrink towards half of the delay.
pub const GOOD_BATCH: u32 = 10;
/// Packets that one pause should gather at most. More make the next pause shorter.
pub const FULL_BATCH: u32 = 64;
/// Pauses in a row that gathered too little, after which a shard stops pausing.
pub const IDLE_PAUSES: u32 = 2;
/// How long a shard does not pause after pauses that never gathered anything.
pub const PAUSE_BACKOFF: Duration = Duration::from_millis(100);

/// Connections that may be away from the shard where they logged in.
pub const MOVED_CONNECTIONS: usize = 4096;
/// The least time over which a connection's traffic is judged.
pub const MOVE_WINDOW: Duration = Duration::from_millis(250);
/// Packets a second that a connection must send to be worth moving.
pub const MOVE_RATE: u64 = 100;
/// How long a connection stays after its first move. Each further move doubles that.
pub const MOVE_HOLD: Duration = Duration::from_secs(30);
/// Packets a second, in and out, that one shard takes with ease. Above it a move must even the load, and above twice that a shard gives connections away.
pub const EASY_LOAD: u64 = 100_000;
