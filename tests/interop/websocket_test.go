package interop

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"fmt"
	"net/http"
	"testing"

	"github.com/coder/websocket"
	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/net/wsconn"
	"tailscale.com/types/key"
)

// browser is put together as derphttp does it when built for js, which is the only released build that can.
type browser struct {
	*derp.Client
	t      *testing.T
	socket *websocket.Conn
}

func dialBrowser(t *testing.T, url string, config *tls.Config) browser {
	t.Helper()
	ctx := rig.Context(t)
	socket, _, err := websocket.Dial(ctx, url, &websocket.DialOptions{
		Subprotocols: []string{"derp"},
		HTTPClient:   &http.Client{Transport: &http.Transport{TLSClientConfig: config}},
		HTTPHeader:   http.Header{"Origin": {"https://app.example"}, "X-Forwarded-For": {"203.0.113.99"}},
	})
	rig.Check(t, err)
	t.Cleanup(func() { socket.CloseNow() })
	rig.Equal(t, "subprotocol", socket.Subprotocol(), "derp")
	conn := wsconn.NetConn(ctx, socket, websocket.MessageBinary, url)
	client, err := derp.NewClient(key.NewNode(), conn, bufio.NewReadWriter(bufio.NewReader(conn), bufio.NewWriter(conn)), t.Logf)
	rig.Check(t, err)
	b := browser{client, t, socket}
	receive[derp.ServerInfoMessage](b)
	return b
}

func receive[M derp.ReceivedMessage](b browser) M {
	b.t.Helper()
	for {
		message, err := b.Recv()
		rig.Check(b.t, err)
		if wanted, ok := message.(M); ok {
			return wanted
		}
	}
}

func (b browser) exchange(native *rig.DERPClient, size int) {
	b.t.Helper()
	payload := rig.RandomBytes(size)
	rig.Check(b.t, b.Send(native.Key, payload))
	there := rig.Expect[derp.ReceivedPacket](native)
	rig.Check(b.t, native.Send(there.Source, there.Data))
	back := receive[derp.ReceivedPacket](b)
	rig.Equal(b.t, "sender", back.Source, native.Key)
	rig.Equal(b.t, "same bytes", bytes.Equal(back.Data, payload), true)
}

func TestWebSocket(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		url, unverified := fmt.Sprintf("wss://%v:%d/derp", rig.HostV4, relay.DERPPort), &tls.Config{InsecureSkipVerify: true}
		native, b := rig.Dial(t, relay.Region()), dialBrowser(t, url, unverified)
		for _, size := range []int{0, 1, 1400, 16 << 10, 40_000, derp.MaxPacketSize} {
			b.exchange(native, size)
		}

		rig.Check(t, dialBrowser(t, url, unverified).socket.Close(websocket.StatusNormalClosure, ""))
		relay.AwaitMetric(1, closedConnections, `reason="client_closed"`)

		ended := make(chan error)
		go func() {
			_, _, err := b.socket.Read(rig.Context(t))
			for err == nil {
				_, _, err = b.socket.Read(rig.Context(t))
			}
			ended <- err
		}()
		relay.Stop()
		rig.Equal(t, "close code", websocket.CloseStatus(<-ended), websocket.StatusGoingAway)
	})
}
