//! Internal to relayd: keys and wire formats.
