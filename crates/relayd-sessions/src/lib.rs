//! Internal to relayd: the key-to-session table.
