// Forwards the datagrams of proven flows at tc ingress. Whatever it is not sure of goes on up to the shard.
//
// `cargo xtask bpf` compiles this into forward.o. The types match those in src/abi.rs.
//
// It writes only through helpers. A direct write would make the kernel unshare every packet on the interface.
// It zeroes what helpers fill, or the verifier would want CAP_PERFMON.
// Calls to helpers are most of its cost, so it reads all headers at once.

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// Lets the interface's other programs, and then the stack, have the packet.
#define PASS TC_ACT_UNSPEC

#define HOP_LIMIT 64
#define IP_DF 0x4000
// The kernel's UDP_MAX_SEGMENTS.
#define MAX_SEGMENTS 128
#define GENEVE_BYTES 8
#define GENEVE_CONTROL 0x80
#define WIREGUARD_DATA 4
#define WIREGUARD_DATA_BYTES 32
#define PORTS_PER_WORD 8

enum framing { NONE, GENEVE, WIREGUARD_INDEX, WIREGUARD, ANY };

// Source and then destination, as on the wire. An IPv4 address is in its IPv6-mapped form.
struct tuple {
	__be32 addresses[2][4];
	__be16 ports[2];
};

struct key {
	struct tuple tuple;
	__u32 framing;
	// The VNI or the receiver's index.
	__u32 tag;
};

struct route {
	struct tuple tuple;
	struct bpf_redir_neigh next_hop;
	__u32 interface;
	__u32 mtu;
	__u32 slot;
};

// Shared with relayd through mmap.
struct slot {
	__u64 packets;
	__u64 bytes;
	// What `bytes` may rise to under the payer's rate and quota.
	__u64 ceiling;
	// The end of the lease, on the monotonic clock.
	__u64 until;
	// Set to send one datagram through the stack.
	__u64 detour;
	__u64 padding[3];
};

struct map {
	__u32 type, key_size, value_size, max_entries, flags;
};

// relayd sets each map's size.
#define MAP(name, type, key, value, flags) struct map name SEC("maps") = {type, sizeof(key), sizeof(value), 1, flags}

// Each port's framing, in a byte. An array, because every UDP packet to the host looks here.
MAP(relayd_ports, BPF_MAP_TYPE_ARRAY, __u32, __u64, 0);
MAP(relayd_routes, BPF_MAP_TYPE_HASH, struct key, struct route, BPF_F_NO_PREALLOC);
MAP(relayd_slots, BPF_MAP_TYPE_ARRAY, __u32, struct slot, BPF_F_MMAPABLE);
// What went up to the shard, as it was before netfilter. If the shard saw the same, the host does no NAT for it.
MAP(relayd_seen, BPF_MAP_TYPE_LRU_HASH, struct tuple, __u32, 0);

union header {
	__u8 bytes[8];
	__u32 words[2];
};

// What follows the IP header.
struct datagram {
	struct udphdr udp;
	union header first;
};

struct packet {
	struct key key;
	// The IP header's length.
	__u32 ip_bytes;
	__u32 payload_bytes;
	// The size of each datagram but the last.
	__u32 segment_bytes;
	__u32 datagrams;
};

static __always_inline __u16 ip_checksum(struct iphdr *ip)
{
	__u32 words[5];

	__builtin_memcpy(words, ip, sizeof(words));
	__u64 sum = (__u64)words[0] + words[1] + words[2] + words[3] + words[4];
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

// What to add to a checksum that covered `old`'s addresses.
static __always_inline __u32 addresses_difference(struct tuple *old, struct tuple *new)
{
	__u64 sum = 0;

#pragma unroll
	for (int word = 0; word < 4; word++) {
		sum += (__u64)~old->addresses[0][word] + ~old->addresses[1][word];
		sum += (__u64)new->addresses[0][word] + new->addresses[1][word];
	}
	sum = (sum & 0xffffffff) + (sum >> 32);
	return sum + (sum >> 32);
}

// `headers` ends in a `struct datagram`, whose `first` stays zero if the payload is shorter.
static __always_inline int read_headers(struct __sk_buff *skb, void *headers, __u32 bytes)
{
	return bpf_skb_load_bytes(skb, ETH_HLEN, headers, bytes) &&
	       bpf_skb_load_bytes(skb, ETH_HLEN, headers, bytes - sizeof(union header));
}

static __always_inline __u8 framing_of(__u32 port)
{
	__u32 place = port / PORTS_PER_WORD;
	__u64 *word = bpf_map_lookup_elem(&relayd_ports, &place);

	return word ? *word >> port % PORTS_PER_WORD * 8 : NONE;
}

// Reads the tag of a packet whose every datagram is data with the same header.
static __always_inline int read_tag(struct __sk_buff *skb, struct packet *packet, union header *first)
{
	__u32 at = ETH_HLEN + packet->ip_bytes + sizeof(struct udphdr);
	__u32 framing = packet->key.framing;
	__u32 last_bytes = packet->payload_bytes - (packet->datagrams - 1) * packet->segment_bytes;
	union header next = {};

	if (framing == ANY)
		return 0;
	if (last_bytes < (framing == GENEVE ? GENEVE_BYTES : WIREGUARD_DATA_BYTES))
		return -1;
	if (framing == GENEVE ? first->bytes[1] & GENEVE_CONTROL : first->bytes[0] != WIREGUARD_DATA)
		return -1;
	if (framing == GENEVE)
		packet->key.tag = bpf_ntohl(first->words[1]) >> 8;
	else if (framing == WIREGUARD_INDEX)
		packet->key.tag = first->words[1];

	// A train is one 4-tuple, not one flow: a client with two peers sends to both from one port.
	for (__u32 place = 1; place < MAX_SEGMENTS && place < packet->datagrams; place++) {
		at += packet->segment_bytes;
		if (bpf_skb_load_bytes(skb, at, &next, sizeof(next)))
			return -1;
		if (next.words[0] != first->words[0] || next.words[1] != first->words[1])
			return -1;
	}
	return 0;
}

// Finds where a packet goes, and counts it. `packet` has its addresses, and `length` is what its IP header claims.
static __always_inline struct route *admit(struct __sk_buff *skb, struct packet *packet, struct datagram *datagram,
					   __u32 length)
{
	struct udphdr *udp = &datagram->udp;

	packet->key.tuple.ports[0] = udp->source;
	packet->key.tuple.ports[1] = udp->dest;
	packet->key.framing = framing_of(bpf_ntohs(udp->dest));
	if (packet->key.framing == NONE)
		return 0;

	packet->payload_bytes = length - packet->ip_bytes - sizeof(*udp);
	if (length != skb->len - ETH_HLEN || bpf_ntohs(udp->len) != length - packet->ip_bytes)
		goto unknown;
	packet->segment_bytes = packet->payload_bytes;
	packet->datagrams = 1;
	__u32 gso_size = skb->gso_size;
	if (gso_size && gso_size < packet->payload_bytes) {
		packet->segment_bytes = gso_size;
		packet->datagrams = (packet->payload_bytes + gso_size - 1) / gso_size;
	}
	if (packet->datagrams > MAX_SEGMENTS || read_tag(skb, packet, &datagram->first))
		goto unknown;
	// A zero checksum is invalid over IPv6.
	if (packet->ip_bytes == sizeof(struct ipv6hdr) && !udp->check)
		return 0;

	struct route *route = bpf_map_lookup_elem(&relayd_routes, &packet->key);
	if (!route)
		goto unknown;
	struct slot *slot = bpf_map_lookup_elem(&relayd_slots, &route->slot);
	if (!slot || packet->ip_bytes + sizeof(*udp) + packet->segment_bytes > route->mtu)
		goto unknown;
	if (slot->bytes + packet->payload_bytes > slot->ceiling || bpf_ktime_get_coarse_ns() >= slot->until)
		goto unknown;
	if (slot->detour) {
		slot->detour = 0;
		goto unknown;
	}
	__sync_fetch_and_add(&slot->packets, packet->datagrams);
	__sync_fetch_and_add(&slot->bytes, packet->payload_bytes);
	return route;

unknown:
	if (!bpf_map_lookup_elem(&relayd_seen, &packet->key.tuple))
		bpf_map_update_elem(&relayd_seen, &packet->key.tuple, &packet->key.framing, BPF_ANY);
	return 0;
}

// Sends a packet that has its new addresses and ports. It keeps its flow hash, as under the kernel's own NAT.
// The checksum helper knows whether the field is final or, from GRO or a virtual device, only the pseudo-header's.
static __always_inline int send(struct __sk_buff *skb, struct packet *packet, struct route *route)
{
	__u32 check_at = ETH_HLEN + packet->ip_bytes + offsetof(struct udphdr, check);
	struct tuple *old = &packet->key.tuple, *new = &route->tuple;

	if (bpf_l4_csum_replace(skb, check_at, 0, addresses_difference(old, new),
				BPF_F_PSEUDO_HDR | BPF_F_MARK_MANGLED_0) ||
	    bpf_l4_csum_replace(skb, check_at, *(__be32 *)old->ports, *(__be32 *)new->ports,
				sizeof(new->ports) | BPF_F_MARK_MANGLED_0))
		return TC_ACT_SHOT;
	return bpf_redirect_neigh(route->interface, &route->next_hop, sizeof(route->next_hop), 0);
}

static __always_inline int forward_v4(struct __sk_buff *skb)
{
	struct {
		struct iphdr ip;
		struct datagram datagram;
	} headers = {};
	struct iphdr *ip = &headers.ip;

	if (read_headers(skb, &headers, sizeof(headers)) || ip->protocol != IPPROTO_UDP)
		return PASS;
	if (ip->version != 4 || ip->ihl != 5 || ip->frag_off & ~bpf_htons(IP_DF) || ip_checksum(ip))
		return PASS;
	struct packet packet = {
		.key.tuple.addresses = {{0, 0, bpf_htonl(0xffff), ip->saddr}, {0, 0, bpf_htonl(0xffff), ip->daddr}},
		.ip_bytes = sizeof(*ip),
	};
	struct route *route = admit(skb, &packet, &headers.datagram, bpf_ntohs(ip->tot_len));
	if (!route)
		return PASS;

	// As the shard's socket would send it.
	ip->tos = 0;
	ip->frag_off = bpf_htons(IP_DF);
	ip->ttl = HOP_LIMIT;
	ip->saddr = route->tuple.addresses[0][3];
	ip->daddr = route->tuple.addresses[1][3];
	ip->check = 0;
	ip->check = ip_checksum(ip);
	headers.datagram.udp.source = route->tuple.ports[0];
	headers.datagram.udp.dest = route->tuple.ports[1];
	if (bpf_skb_store_bytes(skb, ETH_HLEN, &headers, sizeof(*ip) + sizeof(route->tuple.ports), 0))
		return PASS;
	return send(skb, &packet, route);
}

static __always_inline int forward_v6(struct __sk_buff *skb)
{
	struct {
		struct ipv6hdr ip;
		struct datagram datagram;
	} headers = {};
	struct ipv6hdr *ip = &headers.ip;

	if (read_headers(skb, &headers, sizeof(headers)) || ip->nexthdr != IPPROTO_UDP || ip->version != 6)
		return PASS;
	// A mapped address must not pass for an IPv4 flow's.
	if (!ip->saddr.in6_u.u6_addr32[0] && !ip->saddr.in6_u.u6_addr32[1])
		return PASS;
	struct packet packet = {.ip_bytes = sizeof(*ip)};
	__builtin_memcpy(packet.key.tuple.addresses[0], &ip->saddr, sizeof(ip->saddr));
	__builtin_memcpy(packet.key.tuple.addresses[1], &ip->daddr, sizeof(ip->daddr));
	struct route *route = admit(skb, &packet, &headers.datagram, sizeof(*ip) + bpf_ntohs(ip->payload_len));
	if (!route)
		return PASS;

	// No traffic class and no flow label.
	*(__be32 *)ip = bpf_htonl(6 << 28);
	ip->hop_limit = HOP_LIMIT;
	__builtin_memcpy(&ip->saddr, route->tuple.addresses[0], sizeof(ip->saddr));
	__builtin_memcpy(&ip->daddr, route->tuple.addresses[1], sizeof(ip->daddr));
	if (bpf_skb_store_bytes(skb, ETH_HLEN, ip, sizeof(*ip), BPF_F_RECOMPUTE_CSUM))
		return PASS;
	// Stored apart: the UDP checksum makes up for the ports, so the packet's sum must not change with them.
	if (bpf_skb_store_bytes(skb, ETH_HLEN + sizeof(*ip), route->tuple.ports, sizeof(route->tuple.ports), 0))
		return TC_ACT_SHOT;
	return send(skb, &packet, route);
}

SEC("classifier")
int relayd(struct __sk_buff *skb)
{
	// A tagged packet comes by again on its VLAN's own interface.
	if (skb->pkt_type != PACKET_HOST || skb->vlan_present)
		return PASS;
	if (skb->protocol == bpf_htons(ETH_P_IP))
		return forward_v4(skb);
	if (skb->protocol == bpf_htons(ETH_P_IPV6))
		return forward_v6(skb);
	return PASS;
}

char program_license[] SEC("license") = "MIT";
