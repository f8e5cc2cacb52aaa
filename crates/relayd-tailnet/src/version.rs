/// The version of the control protocol that this node claims, which is that of Tailscale 1.106. Clients use a relay
/// from 121 on, and Headscale serves only the last ten releases. Before raising it, read what each step promises at
/// `tailcfg.CurrentCapabilityVersion`.
pub const CAPABILITY_VERSION: u16 = 152;
