//! STUN and the peer relay.
