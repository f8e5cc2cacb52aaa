//! Benchmarks for relayd.
