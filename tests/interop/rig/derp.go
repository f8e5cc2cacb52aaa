package rig

import (
	"bytes"
	"crypto/tls"
	"testing"
	"time"

	"tailscale.com/derp"
	"tailscale.com/derp/derphttp"
	"tailscale.com/net/netmon"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// DERPClient is Tailscale's DERP client, on one connection: where the real one would reconnect and
// hide a fault, this one fails the test.
type DERPClient struct {
	*derphttp.Client
	Key key.NodePublic

	t        testing.TB
	messages chan derp.ReceivedMessage
	// ended is set before messages is closed.
	ended error
}

// NewDERPClient returns a client of a region that has not connected yet. A nil config is the default one.
func NewDERPClient(t testing.TB, region *tailcfg.DERPRegion, private key.NodePrivate, config *tls.Config) *derphttp.Client {
	getRegion := func() *tailcfg.DERPRegion { return region }
	client := derphttp.NewRegionClient(private, NewLog(t, "a DERP client").Logf, netmon.NewStatic(), getRegion)
	client.TLSConfig = config
	t.Cleanup(func() { client.Close() })
	return client
}

// Dial logs in to a region with a new key.
func Dial(t testing.TB, region *tailcfg.DERPRegion) *DERPClient {
	t.Helper()
	return Login(t, NewDERPClient(t, region, key.NewNode(), nil))
}

// DialURL logs in to a URL with a new key.
func DialURL(t testing.TB, url string) *DERPClient {
	t.Helper()
	client, err := derphttp.NewClient(key.NewNode(), url, NewLog(t, "a DERP client").Logf, netmon.NewStatic())
	Check(t, err)
	t.Cleanup(func() { client.Close() })
	return Login(t, client)
}

// Login connects and waits for the server's info, after which the key must be reachable.
func Login(t testing.TB, client *derphttp.Client) *DERPClient {
	t.Helper()
	Check(t, client.Connect(Context(t)))
	c := &DERPClient{Client: client, Key: client.SelfPublicKey(), t: t, messages: make(chan derp.ReceivedMessage, 1024)}
	go c.read()
	Expect[derp.ServerInfoMessage](c)
	return c
}

func (c *DERPClient) read() {
	defer close(c.messages)
	for {
		message, err := c.Recv()
		if err != nil {
			c.ended = err
			return
		}
		switch m := message.(type) {
		case derp.KeepAliveMessage, derp.ServerRestartingMessage:
			continue
		case derp.ReceivedPacket:
			m.Data = bytes.Clone(m.Data)
			message = m
		}
		select {
		case c.messages <- message:
		case <-c.t.Context().Done():
			return
		}
	}
}

// Expect returns the next message, which must be an M. Keep-alives and restart notices are passed over.
func Expect[M derp.ReceivedMessage](c *DERPClient) (wanted M) {
	c.t.Helper()
	select {
	case message, open := <-c.messages:
		if !open {
			c.t.Fatalf("want %T, but the connection ended: %v", wanted, c.ended)
		}
		if typed, ok := message.(M); ok {
			return typed
		}
		c.t.Fatalf("want %T, got %T %.200v", wanted, message, message)
	case <-time.After(Patience):
		c.t.Fatalf("timed out waiting for %T", wanted)
	}
	return wanted
}

// Deliver sends a packet, which must be the next thing that the receiver gets.
func (c *DERPClient) Deliver(receiver *DERPClient, payload []byte) {
	c.t.Helper()
	Check(c.t, c.Send(receiver.Key, payload))
	packet := Expect[derp.ReceivedPacket](receiver)
	if packet.Source != c.Key || !bytes.Equal(packet.Data, payload) {
		c.t.Fatalf("%v sent %d bytes (%.16x), and %d (%.16x) came from %v",
			c.Key, len(payload), payload, len(packet.Data), packet.Data, packet.Source)
	}
}

// Sync waits until the relay has read all that the client sent. No message may be waiting.
func (c *DERPClient) Sync() {
	c.t.Helper()
	ping := [8]byte(RandomBytes(8))
	Check(c.t, c.SendPing(ping))
	Equal(c.t, "pong", Expect[derp.PongMessage](c), ping)
}
