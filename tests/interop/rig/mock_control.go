package rig

import (
	byteorder "encoding/binary"
	"encoding/json"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"golang.org/x/net/http2"
	"tailscale.com/control/controlhttp/controlhttpserver"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// MockControl is a control server for one relay, made of Tailscale's Noise transport and types. It does what
// testcontrol cannot: delete a node, ask for a signature, and answer with any status.
type MockControl struct {
	URL string

	t           testing.TB
	key         key.MachinePrivate
	address     netip.AddrPort
	server      *http.Server
	connections sync.Map

	mu     sync.Mutex
	state  MockState
	stream chan any
}

// MockState is what a test may read and change.
type MockState struct {
	// Relay is nil until it has registered.
	Relay   *tailcfg.Node
	Peers   []*tailcfg.Node
	DERPMap *tailcfg.DERPMap

	// Register answers a registration. Without it, or with an empty answer, the key is accepted.
	Register func(*tailcfg.RegisterRequest) tailcfg.RegisterResponse
	// Intercept sees each request first, and says whether it has answered.
	Intercept func(w http.ResponseWriter, r *http.Request, overNoise bool) bool

	Registrations []*tailcfg.RegisterRequest
	MapRequests   []*tailcfg.MapRequest
}

// StartMockControl serves until Stop, or the end of the test.
func StartMockControl(t testing.TB) *MockControl {
	c := &MockControl{t: t, key: key.NewMachine(), address: netip.AddrPortFrom(Loopback, FreePort())}
	c.URL = "http://" + c.address.String()
	c.Start()
	return c
}

// Start serves again after Stop.
func (c *MockControl) Start() {
	listener, err := net.Listen("tcp", c.address.String())
	Check(c.t, err)
	c.server = &http.Server{
		Handler:   c.handler(false),
		ConnState: func(connection net.Conn, _ http.ConnState) { c.connections.Store(connection, nil) },
	}
	go c.server.Serve(listener)
	c.t.Cleanup(c.Stop)
}

// Stop closes the port and every connection.
func (c *MockControl) Stop() {
	c.server.Close()
	for connection := range c.connections.Range {
		connection.(net.Conn).Close()
	}
}

// NewRelay returns a relay that will join, and makes it the only DERP region. Its auth key is in Env.
func (c *MockControl) NewRelay(driver Driver, authKey string, flags Flags) *Relay {
	all := Flags{"control-url": {c.URL}}
	maps.Copy(all, flags)
	// The start that makes the certificate must not register.
	c.Stop()
	relay := NewRelay(c.t, driver, Options{Flags: all})
	derpMap := relay.DERPMap()
	c.Change(func(s *MockState) { s.DERPMap = derpMap })
	c.Start()
	relay.Env = []string{"TS_AUTHKEY=" + authKey}
	return relay
}

// Change gives access to the state.
func (c *MockControl) Change(change func(*MockState)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.state)
}

// State is a copy of it.
func (c *MockControl) State() (state MockState) {
	c.Change(func(s *MockState) {
		state = *s
		state.Relay = s.Relay.Clone()
	})
	return state
}

// AwaitRelay returns the relay's entry, once it has a home region and follows its netmap.
func (c *MockControl) AwaitRelay() (relay *tailcfg.Node) {
	c.t.Helper()
	Eventually(c.t, "the relay to join and name its home region", func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		relay = c.state.Relay.Clone()
		return relay != nil && relay.HomeDERP != 0 && c.stream != nil
	})
	return relay
}

// Send puts a map response on the relay's stream.
func (c *MockControl) Send(response any) {
	c.t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stream == nil {
		c.t.Fatal("the relay is not following its netmap")
	}
	c.stream <- response
}

// ChangeRelay changes the relay's own node, and tells it.
func (c *MockControl) ChangeRelay(change func(*tailcfg.Node)) {
	c.t.Helper()
	c.Change(func(s *MockState) { change(s.Relay) })
	c.Send(&tailcfg.MapResponse{Node: c.State().Relay})
}

// DeleteRelay forgets the node and ends its stream.
func (c *MockControl) DeleteRelay() {
	c.Change(func(s *MockState) {
		s.Relay = nil
		c.endStream()
	})
}

func (c *MockControl) endStream() {
	if c.stream != nil {
		close(c.stream)
		c.stream = nil
	}
}

func (c *MockControl) handler(overNoise bool) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if intercept := c.State().Intercept; intercept != nil && intercept(w, r, overNoise) {
			return
		}
		switch path := r.URL.Path; {
		case path == "/key":
			json.NewEncoder(w).Encode(tailcfg.OverTLSPublicKeyResponse{PublicKey: c.key.Public()})
		case path == "/ts2021":
			if connection, err := controlhttpserver.AcceptHTTP(r.Context(), w, r, c.key, nil); err == nil {
				defer connection.Close()
				new(http2.Server).ServeConn(connection, &http2.ServeConnOpts{Handler: c.handler(true)})
			}
		case path == "/machine/register" && overNoise:
			c.serveRegister(w, r)
		case path == "/machine/map" && overNoise:
			c.serveMap(w, r)
		default:
			http.NotFound(w, r)
		}
	}
}

func (c *MockControl) serveRegister(w http.ResponseWriter, r *http.Request) {
	request := new(tailcfg.RegisterRequest)
	if err := json.NewDecoder(r.Body).Decode(request); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	c.Change(func(s *MockState) { s.Registrations = append(s.Registrations, request) })
	var response tailcfg.RegisterResponse
	if register := c.State().Register; register != nil {
		response = register(request)
	}
	if response.Error == "" && response.AuthURL == "" && !response.NodeKeyExpired && response.NodeKeySignature == nil {
		c.Change(func(s *MockState) {
			s.Relay = &tailcfg.Node{
				ID:                1,
				Key:               request.NodeKey,
				KeySignature:      request.NodeKeySignature,
				Addresses:         []netip.Prefix{netip.MustParsePrefix("100.64.0.1/32")},
				MachineAuthorized: true,
			}
		})
	}
	json.NewEncoder(w).Encode(response)
}

func (c *MockControl) serveMap(w http.ResponseWriter, r *http.Request) {
	request := new(tailcfg.MapRequest)
	if err := json.NewDecoder(r.Body).Decode(request); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	stream, known := make(chan any, 64), false
	c.Change(func(s *MockState) {
		s.MapRequests = append(s.MapRequests, request)
		if known = s.Relay != nil && s.Relay.Key == request.NodeKey; !known {
			return
		}
		if !request.Stream {
			s.Relay.DiscoKey = request.DiscoKey
			if info := request.Hostinfo.NetInfo; info != nil {
				s.Relay.HomeDERP = info.PreferredDERP
			}
			return
		}
		c.endStream()
		c.stream = stream
		grant := tailcfg.CapGrant{Dsts: s.Relay.Addresses, CapMap: tailcfg.PeerCapMap{tailcfg.PeerCapabilityRelay: nil}}
		stream <- &tailcfg.MapResponse{
			Node:         s.Relay.Clone(),
			Peers:        slices.Clone(s.Peers),
			DERPMap:      s.DERPMap,
			PacketFilter: []tailcfg.FilterRule{{SrcIPs: []string{"*"}, CapGrant: []tailcfg.CapGrant{grant}}},
		}
	})
	if !known {
		http.Error(w, "node not found", http.StatusNotFound)
		return
	}
	if !request.Stream {
		return
	}
	defer c.Change(func(*MockState) {
		if c.stream == stream {
			c.stream = nil
		}
	})
	for {
		select {
		case response, open := <-stream:
			if !open {
				return
			}
			frame, _ := json.Marshal(response)
			w.Write(append(byteorder.LittleEndian.AppendUint32(nil, uint32(len(frame))), frame...))
			w.(http.Flusher).Flush()
		case <-r.Context().Done():
			return
		}
	}
}
