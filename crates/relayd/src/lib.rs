//! An embeddable DERP, STUN and UDP peer relay.
