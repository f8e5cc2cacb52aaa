//! Internal to relayd: limits, time, counters and buffers.
