//! The relayd command.
