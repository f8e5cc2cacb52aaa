//! Internal to relayd: peer-relay and STUN logic.
