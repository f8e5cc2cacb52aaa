package rig

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
	"time"

	"tailscale.com/derp"
	"tailscale.com/disco"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// MockPeer is a node in a MockControl's netmap that asks for endpoints when a test says so.
type MockPeer struct {
	Node  key.NodePrivate
	Disco key.DiscoPrivate

	t    testing.TB
	derp *DERPClient
}

// AddPeer lists a new node in the netmaps of later streams.
func (c *MockControl) AddPeer() *MockPeer {
	peer := &MockPeer{Node: key.NewNode(), Disco: key.NewDisco(), t: c.t}
	c.Change(func(s *MockState) {
		id := len(s.Peers) + 2
		s.Peers = append(s.Peers, &tailcfg.Node{
			ID:        tailcfg.NodeID(id),
			Key:       peer.Node.Public(),
			DiscoKey:  peer.Disco.Public(),
			Addresses: []netip.Prefix{netip.PrefixFrom(netip.AddrFrom4([4]byte{100, 64, 0, byte(id)}), 32)},
		})
	})
	return peer
}

// Connect logs in to the region through which the peer asks from now on.
func (p *MockPeer) Connect(region *tailcfg.DERPRegion) {
	p.t.Helper()
	p.derp = Login(p.t, NewDERPClient(p.t, region, p.Node, nil))
}

// Ask sends one request for an endpoint.
func (p *MockPeer) Ask(relay *tailcfg.Node) {
	p.t.Helper()
	// The other side never binds, so any fixed key will do.
	pair := key.NewSortedPairOfDiscoPublic(p.Disco.Public(), relay.DiscoKey)
	request := disco.AllocateUDPRelayEndpointRequest{ClientDisco: pair.Get(), Generation: 1}
	box := p.Disco.Shared(relay.DiscoKey).Seal(request.AppendMarshal(nil))
	Check(p.t, p.derp.Send(relay.Key, slices.Concat([]byte(disco.Magic), p.Disco.Public().AppendTo(nil), box)))
}

// Allocate asks until it gets an endpoint, and returns its VNI.
func (p *MockPeer) Allocate(relay *tailcfg.Node) (vni uint32) {
	p.t.Helper()
	// Answers to earlier requests prove nothing.
	for len(p.derp.messages) > 0 {
		<-p.derp.messages
	}
	Eventually(p.t, "an endpoint", func() bool {
		p.Ask(relay)
		select {
		case message := <-p.derp.messages:
			packet, _ := message.(derp.ReceivedPacket)
			box, _ := bytes.CutPrefix(packet.Data, relay.DiscoKey.AppendTo([]byte(disco.Magic)))
			plain, _ := p.Disco.Shared(relay.DiscoKey).Open(box)
			parsed, _ := disco.Parse(plain)
			if response, ok := parsed.(*disco.AllocateUDPRelayEndpointResponse); ok {
				vni = response.VNI
			}
		case <-time.After(time.Second):
		}
		return vni != 0
	})
	return vni
}
