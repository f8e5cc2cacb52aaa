package rig

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"log"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"testing"

	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
)

// RelayName is the name under which a relay joins.
const RelayName = "relay"

// Tailnet is Tailscale's test control server. It keeps its port and its nodes when it is stopped.
type Tailnet struct {
	Control *testcontrol.Server

	t       testing.TB
	host    *Host
	address netip.AddrPort
	tls     *tls.Config
	server  *http.Server
	// http.Server forgets a connection once it is upgraded to Noise.
	connections sync.Map
}

// NewTailnet gives control a URL, but does not serve it yet.
func NewTailnet(t testing.TB, control *testcontrol.Server) *Tailnet {
	n := &Tailnet{Control: control, t: t, address: netip.AddrPortFrom(Loopback, FreePort())}
	control.Logf = NewLog(t, "the control server").Logf
	control.ExplicitBaseURL = "http://" + n.address.String()
	return n
}

// NewTailnetOn is the same on the host that NewInternet made, where attached hosts can reach it.
func NewTailnetOn(internet *Host, control *testcontrol.Server) *Tailnet {
	n := NewTailnet(internet.t, control)
	n.host, n.address = internet, netip.AddrPortFrom(HostV4, n.address.Port())
	control.ExplicitBaseURL = "http://" + n.address.String()
	return n
}

// StartTailnet serves control, which must have a DERP map.
func StartTailnet(t testing.TB, control *testcontrol.Server) *Tailnet {
	n := NewTailnet(t, control)
	n.Start()
	return n
}

// UseTLS changes the URL to an https one, with a certificate from the authority.
func (n *Tailnet) UseTLS(authority *Authority) {
	n.UseTLSAs("localhost", authority)
}

// UseTLSAs is the same under another name.
func (n *Tailnet) UseTLSAs(name string, authority *Authority) {
	certificate, err := tls.LoadX509KeyPair(authority.Issue(name))
	Check(n.t, err)
	n.tls = &tls.Config{Certificates: []tls.Certificate{certificate}}
	n.Control.ExplicitBaseURL = fmt.Sprint("https://", name, ":", n.address.Port())
}

// Start serves until Stop, or the end of the test.
func (n *Tailnet) Start() {
	n.t.Helper()
	listener, err := n.host.Listen(n.address)
	Check(n.t, err)
	if n.tls != nil {
		listener = tls.NewListener(listener, n.tls)
	}
	n.server = &http.Server{
		Handler:   n.Control,
		ErrorLog:  log.New(NewLog(n.t, "the control server's listener"), "", 0),
		ConnState: func(connection net.Conn, _ http.ConnState) { n.connections.Store(connection, nil) },
	}
	go n.server.Serve(listener)
	n.t.Cleanup(n.Stop)
}

// Stop closes the port and every connection.
func (n *Tailnet) Stop() {
	n.server.Close()
	for connection := range n.connections.Range {
		connection.(net.Conn).Close()
	}
}

// NewRelay returns a relay that will join this tailnet, with the auth key that control requires.
func (n *Tailnet) NewRelay(driver Driver, options Options) *Relay {
	flags := Flags{"control-url": {n.Control.BaseURL()}, "node-name": {RelayName}}
	if authKey := n.Control.RequireAuthKey; authKey != "" {
		flags["auth-key-file"] = []string{WriteFile(n.t, authKey+"\n")}
	}
	maps.Copy(flags, options.Flags)
	options.Flags, options.Host = flags, cmp.Or(options.Host, n.host)
	return NewRelay(n.t, driver, options)
}

// StartRelay starts control, and a relay that is both a node and the only DERP region.
func (n *Tailnet) StartRelay(driver Driver, options Options) *Relay {
	n.t.Helper()
	relay := n.NewRelay(driver, options)
	n.Control.DERPMap = relay.DERPMap()
	n.Start()
	relay.Start()
	return relay
}

// Publish sends every node a new DERP map.
func (n *Tailnet) Publish(derpMap *tailcfg.DERPMap) {
	n.Control.DERPMap = derpMap
	n.Control.SetGlobalAppCaps(nil)
}

// AwaitRelay returns control's entry for the relay, once that has all that clients need to call it.
func (n *Tailnet) AwaitRelay() (relay *tailcfg.Node) {
	n.t.Helper()
	Eventually(n.t, "the relay to join and name its home region", func() bool {
		for _, node := range n.Control.AllNodes() {
			if node.Name == RelayName && node.HomeDERP != 0 && !node.DiscoKey.IsZero() {
				relay = node
			}
		}
		return relay != nil
	})
	return relay
}

// TellRelay sends the relay a change to its netmap. Control sends it no changes of its own afterwards.
func (n *Tailnet) TellRelay(change *tailcfg.MapResponse) {
	n.t.Helper()
	if !n.Control.AddRawMapResponse(n.AwaitRelay().Key, change) {
		n.t.Fatal("the relay is not following its netmap")
	}
}
