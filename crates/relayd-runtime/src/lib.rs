//! Internal to relayd: shards, I/O drivers, TLS and UDP batching.
