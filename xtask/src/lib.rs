//! Development tasks for relayd.
