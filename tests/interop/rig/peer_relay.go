package rig

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	"tailscale.com/disco"
	"tailscale.com/net/packet"
	"tailscale.com/net/udprelay/endpoint"
	"tailscale.com/types/key"
)

// Leg is one side of a peer-relay endpoint, built from Tailscale's disco and Geneve code.
type Leg struct {
	*Socket
	endpoint   endpoint.ServerEndpoint
	self       key.DiscoPrivate
	generation uint32
}

// NewLeg opens a socket to the relay, and does not bind it.
func NewLeg(t testing.TB, allocated endpoint.ServerEndpoint, self key.DiscoPrivate, relay netip.AddrPort) *Leg {
	t.Helper()
	return &Leg{Socket: DialUDP(t, relay), endpoint: allocated, self: self}
}

// NewLegOn is the same on a socket that may carry other endpoints too.
func NewLegOn(socket *Socket, allocated endpoint.ServerEndpoint, self key.DiscoPrivate) *Leg {
	return &Leg{Socket: socket, endpoint: allocated, self: self}
}

// BindPair allocates an endpoint, and binds a side on each socket.
func (r *Relay) BindPair(first, second *Socket) (a, b *Leg) {
	r.t.Helper()
	keyA, keyB := key.NewDisco(), key.NewDisco()
	allocated := r.Allocate(keyA.Public(), keyB.Public())
	a, b = NewLegOn(first, allocated, keyA), NewLegOn(second, allocated, keyB)
	a.Bind()
	b.Bind()
	return a, b
}

// Moved returns the same side on a new socket, which is not bound.
func (l *Leg) Moved(relay netip.AddrPort) *Leg {
	l.t.Helper()
	moved := *l
	moved.Socket = DialUDP(l.t, relay)
	return &moved
}

// Bind runs the three-way handshake.
func (l *Leg) Bind() {
	l.t.Helper()
	l.Send(l.AskToBind())
	// Nothing acknowledges an answer. But one socket's datagrams are handled in order, so a further
	// challenge shows that the answer has been.
	l.AskToBind()
}

// AskToBind starts a handshake, checks the challenge, and returns the answer without sending it.
func (l *Leg) AskToBind() []byte {
	l.t.Helper()
	l.generation++
	common := disco.BindUDPRelayEndpointCommon{VNI: l.endpoint.VNI, Generation: l.generation, RemoteKey: l.remote()}
	l.Send(l.seal(&disco.BindUDPRelayEndpoint{BindUDPRelayEndpointCommon: common}))
	challenge, ok := l.open(l.Receive()).(*disco.BindUDPRelayEndpointChallenge)
	if !ok {
		l.t.Fatal("the reply to a bind is not a challenge")
	}
	common.Challenge = challenge.Challenge
	Equal(l.t, "challenge", challenge.BindUDPRelayEndpointCommon, common)
	return l.seal(&disco.BindUDPRelayEndpointAnswer{BindUDPRelayEndpointCommon: common})
}

// Frame puts a payload behind the endpoint's Geneve header, without the control bit.
func (l *Leg) Frame(protocol uint16, payload []byte) []byte {
	return append(l.header(protocol, false), payload...)
}

// Deliver sends a WireGuard payload, which must be the next thing that the receiver gets.
func (l *Leg) Deliver(receiver *Leg, payload []byte) {
	l.t.Helper()
	datagram := l.Frame(packet.GeneveProtocolWireGuard, payload)
	l.Send(datagram)
	receiver.Expect(datagram)
}

// Expect checks the next datagram, header and all.
func (l *Leg) Expect(want []byte) {
	l.t.Helper()
	if got := l.Receive(); !bytes.Equal(got, want) {
		l.t.Fatalf("got %d bytes (%.24x), want %d (%.24x)", len(got), got, len(want), want)
	}
}

func (l *Leg) remote() key.DiscoPublic {
	if l.endpoint.ClientDisco[0] == l.self.Public() {
		return l.endpoint.ClientDisco[1]
	}
	return l.endpoint.ClientDisco[0]
}

func (l *Leg) header(protocol uint16, control bool) []byte {
	header := packet.GeneveHeader{Protocol: protocol, Control: control}
	header.VNI.Set(l.endpoint.VNI)
	encoded := make([]byte, packet.GeneveFixedHeaderLength)
	Check(l.t, header.Encode(encoded))
	return encoded
}

// controlPrefix is all that comes before the box in a handshake message.
func (l *Leg) controlPrefix(sender key.DiscoPublic) []byte {
	return slices.Concat(l.header(packet.GeneveProtocolDisco, true), []byte(disco.Magic), sender.AppendTo(nil))
}

func (l *Leg) seal(message disco.Message) []byte {
	box := l.self.Shared(l.endpoint.ServerDisco).Seal(message.AppendMarshal(nil))
	return append(l.controlPrefix(l.self.Public()), box...)
}

func (l *Leg) open(datagram []byte) disco.Message {
	l.t.Helper()
	box, fromRelay := bytes.CutPrefix(datagram, l.controlPrefix(l.endpoint.ServerDisco))
	plain, opened := l.self.Shared(l.endpoint.ServerDisco).Open(box)
	if !fromRelay || !opened {
		l.t.Fatalf("not a control message sealed by ServerDisco: %x", datagram)
	}
	message, err := disco.Parse(plain)
	Check(l.t, err)
	return message
}
