// Forwards a flow's datagrams at tc ingress, but only in the way that the host's own stack has just been seen to.
//
// 1. A direction of a flow starts with no lease. Its datagrams go up to the shard, through the firewall, routing and
//    IPsec. `relayd_ingress` keeps the fingerprint of one of them, the sample.
// 2. If `relayd_egress` sees that very datagram leave as plain UDP, it copies its headers and grants a lease.
// 3. Under the lease, a datagram that arrives as the sample did and is no larger gets those headers, and is sent.
// 4. Whatever goes up takes later datagrams with it until the shard has caught up, so that none is overtaken.
//
// `cargo xtask bpf` compiles this into forward.o. The types match those in src/abi.rs.
//
// Without CAP_PERFMON the verifier follows speculative paths too. So there is no loop, and the working memory is a
// map: it would put a barrier after each first store to the stack. Packets are touched only through helpers, since a
// direct write makes the kernel unshare every packet on the interface.

#include <linux/bpf.h>
#include <linux/errno.h>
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

// From the sample's arrival. A change on the host takes effect within this time.
#define LEASE_NANOS 1000000000ULL
// A sample that has not left by then is taken as dropped.
#define SAMPLE_NANOS 100000000ULL
// A flow that is faster than its shard never lets it catch up. After so many datagrams it overtakes.
#define MAX_FOLLOWERS 1024
// The most that GRO joins.
#define MAX_SEGMENTS 64
// Reaches well into the ciphertext of a WireGuard packet, also behind a Geneve header.
#define FINGERPRINT_BYTES 64

#define IP_DF 0x4000
#define GENEVE_BYTES 8
#define GENEVE_CONTROL 0x80
#define WIREGUARD_DATA 4
#define WIREGUARD_DATA_BYTES 32
// The byte with which Tailscale ends a train of equal datagrams, in `coalesceMessages`.
#define TRAIN_TAIL 0x07
#define PORTS_PER_WORD 8

enum framing { NONE, GENEVE, WIREGUARD_INDEX, WIREGUARD, ANY };
enum trains { NO_TRAINS, UNEQUAL_TRAINS, ALL_TRAINS };
enum end { SOURCE, DESTINATION };

// Each pair is indexed by `enum end`. An IPv4 address is in its IPv6-mapped form.
struct key {
	__be32 addresses[2][4];
	__be16 ports[2];
	__u32 framing;
	// The VNI or the receiver's index.
	__u32 tag;
};

// The start of a payload: a Geneve header, or WireGuard's type and index.
union prefix {
	__u8 bytes[8];
	__u32 words[2];
};

struct datagram {
	struct udphdr udp;
	union prefix prefix;
};

struct headers {
	// Aligns the IP header.
	__u16 padding;
	__u8 destination[ETH_ALEN];
	// The source's link address and the EtherType.
	__u64 source;
	union {
		struct {
			struct iphdr ip;
			struct datagram datagram;
		} v4;
		struct {
			struct ipv6hdr ip;
			struct datagram datagram;
		} v6;
	};
};

// One direction of a flow. relayd sets `slot`, and all else starts as zero.
struct direction {
	__u32 slot;
	// The lease: the largest payload that it covers, and its end.
	__u32 largest;
	__u64 until;

	// How its datagrams arrive.
	__u32 in_interface, in_mark;
	__u64 in_neighbour;

	// The fingerprints of the last datagram that went up, and of that datagram once it has left.
	__u64 last_up, last_out;

	// How the sample left.
	__u32 out_interface, out_mark, out_priority;
	// What the new addresses add to the UDP checksum.
	__u32 checksum_difference;
	struct headers out;

	// The sample's fingerprint, or zero.
	__u64 sample;
	__u64 sampled_at;
	__u64 no_sample_until;
	__u32 sample_bytes;
	// Datagrams that went up only to stay in order.
	__u32 followers;
};

// What a direction shares with relayd, through mmap.
struct slot {
	__u64 packets;
	__u64 bytes;
	// `bytes` stays below this, under the payer's rate and quota. It is zero while relayd does not watch the slot.
	__u64 ceiling;
	// Set when relayd is asked to watch it.
	__u64 is_watched;
	__u64 trains;
	__u64 padding[3];
};

// The packet in hand, which is one datagram or a train.
struct packet {
	struct headers headers;
	__u64 start[FINGERPRINT_BYTES / 8];
	struct key key;
	// The first datagram's, and a later one's.
	union prefix first, other;
	__u32 payload_at, payload_bytes;
	// These leave a tail out. Each datagram but the last has `segment_bytes`.
	__u32 datagrams, segment_bytes, last_bytes;
	__u32 has_tail;
	// Whether it ends where its headers say.
	__u32 is_exact;
	__u32 port_word;
};

struct map {
	__u32 type, key_size, value_size, max_entries, flags;
};

// relayd sets each map's size.
#define MAP(name, type, key, value, flags) struct map name SEC("maps") = {type, sizeof(key), sizeof(value), 1, flags}

MAP(relayd_packet, BPF_MAP_TYPE_PERCPU_ARRAY, __u32, struct packet, 0);
// Each port's framing, in a byte. An array, because every UDP packet of the host looks here.
MAP(relayd_ports, BPF_MAP_TYPE_ARRAY, __u32, __u64, 0);
// By the key with which a datagram arrives.
MAP(relayd_entries, BPF_MAP_TYPE_HASH, struct key, struct direction, BPF_F_NO_PREALLOC);
// From the key with which the shard sends a datagram to that with which it arrived.
MAP(relayd_exits, BPF_MAP_TYPE_HASH, struct key, struct key, BPF_F_NO_PREALLOC);
MAP(relayd_slots, BPF_MAP_TYPE_ARRAY, __u32, struct slot, BPF_F_MMAPABLE);
// The slots that relayd is asked to watch.
struct map relayd_busy SEC("maps") = {BPF_MAP_TYPE_RINGBUF, 0, 0, 1 << 16, 0};

static __always_inline __u16 ip_checksum(struct iphdr *ip)
{
	__u32 *words = (__u32 *)ip;
	__u64 sum = (__u64)words[0] + words[1] + words[2] + words[3] + words[4];

	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

// What to add to a checksum that covered `old`'s addresses.
static __always_inline __u32 addresses_difference(struct key *old, struct key *new)
{
	__u64 sum = 0;

#pragma unroll
	for (int word = 0; word < 4; word++) {
		sum += (__u64)~old->addresses[SOURCE][word] + ~old->addresses[DESTINATION][word];
		sum += (__u64)new->addresses[SOURCE][word] + new->addresses[DESTINATION][word];
	}
	sum = (sum & 0xffffffff) + (sum >> 32);
	return sum + (sum >> 32);
}

// Reading a packet

// `bytes` end in a prefix, which a short payload lacks.
static __always_inline int read_headers(struct __sk_buff *skb, struct headers *headers, __u32 bytes)
{
	return bpf_skb_load_bytes(skb, 0, headers->destination, ETH_HLEN + bytes) &&
	       bpf_skb_load_bytes(skb, 0, headers->destination, ETH_HLEN + bytes - sizeof(union prefix));
}

// Fails unless the port at `own_end` has flows. `length` is what the IP header claims.
static __always_inline int read_udp(struct __sk_buff *skb, struct packet *packet, struct datagram *datagram,
				    __u32 ip_bytes, __u32 length, enum end own_end)
{
	struct udphdr *udp = &datagram->udp;
	__u32 port = bpf_ntohs(own_end == SOURCE ? udp->source : udp->dest);

	packet->port_word = port / PORTS_PER_WORD;
	__u64 *framings = bpf_map_lookup_elem(&relayd_ports, &packet->port_word);
	if (!framings)
		return -1;
	packet->key.framing = (__u8)(*framings >> port % PORTS_PER_WORD * 8);
	if (packet->key.framing == NONE || length < ip_bytes + sizeof(*udp))
		return -1;
	packet->key.ports[SOURCE] = udp->source;
	packet->key.ports[DESTINATION] = udp->dest;
	packet->first = datagram->prefix;
	packet->payload_at = ETH_HLEN + ip_bytes + sizeof(*udp);
	packet->payload_bytes = length - ip_bytes - sizeof(*udp);
	packet->is_exact = length == skb->len - ETH_HLEN && bpf_ntohs(udp->len) == length - ip_bytes;
	return 0;
}

static __always_inline int read_v4(struct __sk_buff *skb, struct packet *packet, enum end own_end)
{
	struct iphdr *ip = &packet->headers.v4.ip;

	if (read_headers(skb, &packet->headers, sizeof(packet->headers.v4)) || ip->protocol != IPPROTO_UDP)
		return -1;
	if (ip->version != 4 || ip->ihl != 5 || ip->frag_off & ~bpf_htons(IP_DF) || ip_checksum(ip))
		return -1;
#pragma unroll
	for (int end = SOURCE; end <= DESTINATION; end++) {
		__be32 *address = packet->key.addresses[end];

		address[0] = address[1] = 0;
		address[2] = bpf_htonl(0xffff);
		address[3] = end == SOURCE ? ip->saddr : ip->daddr;
	}
	return read_udp(skb, packet, &packet->headers.v4.datagram, sizeof(*ip), bpf_ntohs(ip->tot_len), own_end);
}

static __always_inline int read_v6(struct __sk_buff *skb, struct packet *packet, enum end own_end)
{
	struct ipv6hdr *ip = &packet->headers.v6.ip;
	struct datagram *datagram = &packet->headers.v6.datagram;

	if (read_headers(skb, &packet->headers, sizeof(packet->headers.v6)) || ip->nexthdr != IPPROTO_UDP)
		return -1;
	// A zero checksum is invalid here, and a mapped address must not pass for an IPv4 flow's.
	if (ip->version != 6 || !datagram->udp.check || !(ip->saddr.in6_u.u6_addr32[0] | ip->saddr.in6_u.u6_addr32[1]))
		return -1;
	__builtin_memcpy(packet->key.addresses[SOURCE], &ip->saddr, sizeof(ip->saddr));
	__builtin_memcpy(packet->key.addresses[DESTINATION], &ip->daddr, sizeof(ip->daddr));
	return read_udp(skb, packet, datagram, sizeof(*ip), sizeof(*ip) + bpf_ntohs(ip->payload_len), own_end);
}

static __always_inline void count_datagrams(struct __sk_buff *skb, struct packet *packet)
{
	__u32 bytes = packet->payload_bytes, segment = skb->gso_size;

	packet->has_tail = 0;
	packet->datagrams = 1;
	packet->segment_bytes = packet->last_bytes = bytes;
	if (!segment || segment >= bytes)
		return;
	if (bytes % segment == 1 && !bpf_skb_load_bytes(skb, packet->payload_at + bytes - 1, &packet->other, 1))
		packet->has_tail = packet->other.bytes[0] == TRAIN_TAIL;
	bytes -= packet->has_tail;
	packet->datagrams = (bytes + segment - 1) / segment;
	packet->segment_bytes = segment;
	packet->last_bytes = bytes - (packet->datagrams - 1) * segment;
}

// Returns null unless it is plain UDP, with a port that has flows at `own_end`.
static __always_inline struct packet *read_packet(struct __sk_buff *skb, enum end own_end)
{
	__u32 only = 0;
	struct packet *packet = bpf_map_lookup_elem(&relayd_packet, &only);

	// A tagged packet also comes by on its VLAN's own interface.
	if (!packet || skb->vlan_present)
		return 0;
	if (skb->protocol == bpf_htons(ETH_P_IP) ? read_v4(skb, packet, own_end) :
	    skb->protocol != bpf_htons(ETH_P_IPV6) || read_v6(skb, packet, own_end))
		return 0;
	count_datagrams(skb, packet);
	return packet;
}

static __always_inline __u32 least_data_bytes(__u32 framing)
{
	return framing == ANY ? 0 : framing == GENEVE ? GENEVE_BYTES : WIREGUARD_DATA_BYTES;
}

// Completes the key. Fails unless the datagram is data.
static __always_inline int read_tag(struct key *key, union prefix *prefix, __u32 bytes)
{
	key->tag = 0;
	if (key->framing == ANY)
		return 0;
	if (bytes < least_data_bytes(key->framing))
		return -1;
	if (key->framing == GENEVE) {
		key->tag = bpf_ntohl(prefix->words[1]) >> 8;
		return prefix->bytes[1] & GENEVE_CONTROL;
	}
	if (key->framing == WIREGUARD_INDEX)
		key->tag = prefix->words[1];
	return prefix->bytes[0] != WIREGUARD_DATA;
}

// A train is one 4-tuple, not one flow: a client with two peers sends to both from one port.
static __always_inline int is_one_flow(struct __sk_buff *skb, struct packet *packet)
{
	__u32 at = packet->payload_at;

	if (packet->key.framing == ANY)
		return 1;
	if (packet->datagrams > MAX_SEGMENTS || packet->last_bytes < least_data_bytes(packet->key.framing))
		return 0;
#pragma unroll
	for (__u32 place = 1; place < MAX_SEGMENTS; place++) {
		if (place >= packet->datagrams)
			return 1;
		at += packet->segment_bytes;
		// A failure leaves zeros, which no data starts with.
		bpf_skb_load_bytes(skb, at, &packet->other, sizeof(packet->other));
		if ((packet->other.words[0] ^ packet->first.words[0]) | (packet->other.words[1] ^ packet->first.words[1]))
			return 0;
	}
	return 1;
}

static __always_inline __u32 last_at(struct packet *packet)
{
	return packet->payload_at + (packet->datagrams - 1) * packet->segment_bytes;
}

// Tells one datagram of a direction from the others. Never zero.
static __always_inline __u64 fingerprint(struct __sk_buff *skb, struct packet *packet, __u32 at, __u32 bytes)
{
	__u64 print = bytes, more = (bytes < FINGERPRINT_BYTES ? bytes : FINGERPRINT_BYTES) - 1;

	__builtin_memset(packet->start, 0, sizeof(packet->start));
	// The verifier must see the mask. For an empty datagram the read fails, and leaves zeros.
	asm volatile("" : "+r"(more));
	bpf_skb_load_bytes(skb, at, packet->start, (more & (FINGERPRINT_BYTES - 1)) + 1);
#pragma unroll
	for (int word = 0; word < FINGERPRINT_BYTES / 8; word++) {
		print = (print ^ packet->start[word]) * 0x9e3779b97f4a7c15ULL;
		print ^= print >> 32;
	}
	return print | 1;
}

// Ingress

static __always_inline int arrives_as_before(struct __sk_buff *skb, struct packet *packet, struct direction *direction)
{
	return skb->ifindex == direction->in_interface && skb->mark == direction->in_mark &&
	       packet->headers.source == direction->in_neighbour;
}

static __always_inline int is_leased(struct packet *packet, struct direction *direction, __u64 now)
{
	return now < direction->until && packet->segment_bytes <= direction->largest;
}

// What IPsec has decrypted comes by a second time, and says nothing of the same datagram in the clear.
static __always_inline int was_decrypted(struct __sk_buff *skb, struct packet *packet)
{
	return !bpf_skb_get_xfrm_state(skb, 0, (void *)packet->start, sizeof(struct bpf_xfrm_state), 0);
}

// Leaves a packet to the shard, and takes its first datagram as the sample if one is needed.
static __always_inline int go_up(struct __sk_buff *skb, struct packet *packet, struct direction *direction, __u64 now)
{
	int is_decrypted = was_decrypted(skb, packet);

	if (is_decrypted || !arrives_as_before(skb, packet, direction)) {
		// While datagrams come by two ways, one that the host lets in could earn a lease for the other way.
		if (is_decrypted || direction->in_interface)
			direction->no_sample_until = now + LEASE_NANOS;
		direction->until = direction->sample = 0;
		direction->in_interface = skb->ifindex;
		direction->in_mark = skb->mark;
		direction->in_neighbour = packet->headers.source;
	}
	int is_best = !direction->sample || now > direction->sampled_at + SAMPLE_NANOS ||
		      packet->segment_bytes > direction->sample_bytes;
	if (is_best && !is_leased(packet, direction, now) && now >= direction->no_sample_until) {
		direction->sampled_at = now;
		direction->sample_bytes = packet->segment_bytes;
		direction->sample = fingerprint(skb, packet, packet->payload_at, packet->segment_bytes);
	}
	direction->last_up = fingerprint(skb, packet, last_at(packet), packet->last_bytes);
	return PASS;
}

// Whether the packet must follow others that are still on their way through the shard.
static __always_inline int must_follow(struct packet *packet, struct direction *direction)
{
	if (direction->last_up == direction->last_out)
		return 0;
	direction->followers += packet->datagrams;
	if (direction->followers <= MAX_FOLLOWERS)
		return 1;
	direction->last_up = direction->last_out;
	direction->followers = 0;
	return 0;
}

// relayd watches only the slots that carry something, so that idle flows cost it nothing.
static __always_inline int is_allowed(struct packet *packet, struct direction *direction, struct slot *slot)
{
	if (slot->bytes + packet->payload_bytes < slot->ceiling)
		return 1;
	if (!slot->is_watched) {
		slot->is_watched = 1;
		if (bpf_ringbuf_output(&relayd_busy, &direction->slot, sizeof(direction->slot), 0))
			slot->is_watched = 0;
	}
	return 0;
}

static __always_inline int may_send_train(struct __sk_buff *skb, struct packet *packet, struct slot *slot)
{
	int is_equal = !packet->has_tail && packet->last_bytes == packet->segment_bytes;

	return slot->trains >= (is_equal ? ALL_TRAINS : UNEQUAL_TRAINS) && is_one_flow(skb, packet);
}

static __always_inline int rewrite_v4(struct __sk_buff *skb, struct headers *headers, struct headers *out)
{
	struct iphdr *ip = &headers->v4.ip;
	__be16 length = ip->tot_len, id = ip->id;

	__builtin_memcpy(headers, out, offsetof(struct headers, v4.datagram.udp.len));
	ip->tot_len = length;
	// Fragments are joined by their ID, which a sender that forbids them may leave at zero.
	ip->id = ip->frag_off ? id : bpf_get_prandom_u32();
	ip->check = 0;
	ip->check = ip_checksum(ip);
	return bpf_skb_store_bytes(skb, 0, headers->destination, ETH_HLEN + sizeof(*ip) + 2 * sizeof(__be16), 0);
}

// Only the IP header changes the sum that a card may have taken of the packet: the link header is not in it, and the
// UDP checksum makes up for the ports.
static __always_inline int rewrite_v6(struct __sk_buff *skb, struct headers *headers, struct headers *out)
{
	struct ipv6hdr *ip = &headers->v6.ip;
	__be16 length = ip->payload_len;

	*ip = out->v6.ip;
	ip->payload_len = length;
	return bpf_skb_store_bytes(skb, 0, out->destination, ETH_HLEN, 0) ||
	       bpf_skb_store_bytes(skb, ETH_HLEN, ip, sizeof(*ip), BPF_F_RECOMPUTE_CSUM) ||
	       bpf_skb_store_bytes(skb, ETH_HLEN + sizeof(*ip), &out->v6.datagram, 2 * sizeof(__be16), 0);
}

// The packet keeps its flow hash, as under the kernel's own NAT. The checksum helper knows whether the field is final
// or, from GRO or a virtual device, only the pseudo-header's.
static __always_inline int send(struct __sk_buff *skb, struct packet *packet, struct direction *direction)
{
	__u32 check_at = packet->payload_at - sizeof(__sum16);
	struct headers *out = &direction->out;
	__be32 ports;

	if (skb->protocol == bpf_htons(ETH_P_IP)) {
		ports = *(__be32 *)&out->v4.datagram;
		if (rewrite_v4(skb, &packet->headers, out))
			return TC_ACT_SHOT;
	} else {
		ports = *(__be32 *)&out->v6.datagram;
		if (rewrite_v6(skb, &packet->headers, out))
			return TC_ACT_SHOT;
	}
	if (bpf_l4_csum_replace(skb, check_at, 0, direction->checksum_difference,
				BPF_F_PSEUDO_HDR | BPF_F_MARK_MANGLED_0) ||
	    bpf_l4_csum_replace(skb, check_at, *(__be32 *)packet->key.ports, ports, sizeof(ports) | BPF_F_MARK_MANGLED_0))
		return TC_ACT_SHOT;
	skb->mark = direction->out_mark;
	skb->priority = direction->out_priority;
	return bpf_redirect(direction->out_interface, 0);
}

SEC("classifier")
int relayd_ingress(struct __sk_buff *skb)
{
	if (skb->pkt_type != PACKET_HOST)
		return PASS;
	struct packet *packet = read_packet(skb, DESTINATION);
	if (!packet || read_tag(&packet->key, &packet->first, packet->segment_bytes))
		return PASS;
	struct direction *direction = bpf_map_lookup_elem(&relayd_entries, &packet->key);
	if (!direction)
		return PASS;
	struct slot *slot = bpf_map_lookup_elem(&relayd_slots, &direction->slot);
	if (!slot)
		return PASS;

	__u64 now = bpf_ktime_get_coarse_ns();
	if (!packet->is_exact || !is_leased(packet, direction, now) || !arrives_as_before(skb, packet, direction) ||
	    !is_allowed(packet, direction, slot) ||
	    (packet->segment_bytes != packet->payload_bytes && !may_send_train(skb, packet, slot)) ||
	    must_follow(packet, direction))
		return go_up(skb, packet, direction, now);

	__sync_fetch_and_add(&slot->packets, packet->datagrams + packet->has_tail);
	__sync_fetch_and_add(&slot->bytes, packet->payload_bytes);
	return send(skb, packet, direction);
}

// Egress

// A route can tell a tunnel device where to send, which no header shows.
static __always_inline int has_tunnel_key(struct __sk_buff *skb, struct packet *packet)
{
	return bpf_skb_get_tunnel_key(skb, (void *)packet->start, offsetof(struct bpf_tunnel_key, tunnel_label), 0) !=
	       -EINVAL;
}

// Looks at one datagram of a packet that the shard sent.
static __always_inline void see_leave(struct __sk_buff *skb, struct packet *packet, union prefix *prefix, __u32 at,
				      __u32 bytes)
{
	if (read_tag(&packet->key, prefix, bytes))
		return;
	struct key *entry = bpf_map_lookup_elem(&relayd_exits, &packet->key);
	if (!entry)
		return;
	struct direction *direction = bpf_map_lookup_elem(&relayd_entries, entry);
	if (!direction)
		return;

	__u64 print = fingerprint(skb, packet, at, bytes);
	if (print == direction->sample && !has_tunnel_key(skb, packet)) {
		direction->out = packet->headers;
		direction->out_interface = skb->ifindex;
		direction->out_mark = skb->mark;
		direction->out_priority = skb->priority;
		direction->checksum_difference = addresses_difference(entry, &packet->key);
		direction->largest = bytes;
		direction->sample = direction->followers = 0;
		// The lease comes last, for a reader on another CPU.
		asm volatile("" ::: "memory");
		direction->until = direction->sampled_at + LEASE_NANOS;
	}
	// The shard has caught up, so a sample that has not left never will.
	if (print == direction->last_up) {
		direction->last_out = print;
		direction->sample = direction->followers = 0;
	}
}

// Changes nothing. A datagram in the middle of a train is missed, and the next that goes up takes its place.
SEC("classifier")
int relayd_egress(struct __sk_buff *skb)
{
	// It did not come from a socket of this host.
	if (skb->ingress_ifindex)
		return PASS;
	struct packet *packet = read_packet(skb, SOURCE);
	if (!packet)
		return PASS;
	see_leave(skb, packet, &packet->first, packet->payload_at, packet->segment_bytes);
	if (packet->datagrams > 1) {
		bpf_skb_load_bytes(skb, last_at(packet), &packet->other, sizeof(packet->other));
		see_leave(skb, packet, &packet->other, last_at(packet), packet->last_bytes);
	}
	return PASS;
}

char program_license[] SEC("license") = "MIT";
