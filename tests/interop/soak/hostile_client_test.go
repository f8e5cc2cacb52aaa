package soak

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"syscall"
	"time"

	"github.com/coder/websocket"
	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/types/key"
	"tailscale.com/types/logger"
)

// transport is what carries DERP, inside TLS if the relay has it.
type transport string

const (
	raw       transport = "raw"
	webSocket transport = "WebSocket"

	upgradeHead = "GET /derp HTTP/1.1\r\nHost: relay\r\nConnection: Upgrade\r\nUpgrade: DERP\r\n"
	// A login may wait in the accept queue before the relay's own 10 s begin.
	loginPatience = 20 * time.Second
)

var transports = []transport{raw, webSocket}

// dialTCP returns a connection that ends with the context. Its receive buffer is small, so that what it does not
// read stays with the relay.
func dialTCP(ctx context.Context, address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: loginPatience, Control: func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) {
			syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, 64<<10)
		})
	}}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err == nil {
		// A reset leaves no socket behind to use up the ports.
		conn.(*net.TCPConn).SetLinger(0)
		context.AfterFunc(ctx, func() { conn.Close() })
	}
	return conn, err
}

// listener is a relay's DERP port.
type listener struct {
	Port uint16
	TLS  bool
}

func (l listener) dialTCP(ctx context.Context) (net.Conn, error) {
	return dialTCP(ctx, netip.AddrPortFrom(rig.HostV4, l.Port).String())
}

// dial takes the TLS handshake too, if the relay has one.
func (l listener) dial(ctx context.Context) (net.Conn, error) {
	conn, err := l.dialTCP(ctx)
	if err != nil || !l.TLS {
		return conn, err
	}
	secured := tls.Client(conn, &tls.Config{InsecureSkipVerify: true, CurvePreferences: []tls.CurveID{tls.X25519}})
	return secured, secured.HandshakeContext(ctx)
}

// link is an upgraded connection.
type link struct {
	// wire carries the WebSocket's frames, and stream DERP's. Without a WebSocket they are the same.
	wire, stream net.Conn
	reader       *bufio.Reader
}

func (l listener) upgrade(ctx context.Context, over transport) (*link, error) {
	wire, err := l.dial(ctx)
	if err != nil {
		return nil, err
	}
	if over == webSocket {
		dialed := func(context.Context, string, string) (net.Conn, error) { return wire, nil }
		socket, _, err := websocket.Dial(ctx, "ws://relay/derp", &websocket.DialOptions{
			Subprotocols: []string{"derp"},
			HTTPClient:   &http.Client{Transport: &http.Transport{DialContext: dialed}},
		})
		if err != nil {
			return nil, err
		}
		context.AfterFunc(ctx, func() { socket.CloseNow() })
		stream := websocket.NetConn(ctx, socket, websocket.MessageBinary)
		return &link{wire, stream, bufio.NewReader(stream)}, nil
	}
	reader := bufio.NewReader(wire)
	io.WriteString(wire, upgradeHead+"\r\n")
	response, err := http.ReadResponse(reader, nil)
	if err == nil && response.StatusCode != http.StatusSwitchingProtocols {
		err = fmt.Errorf("the upgrade got %s", response.Status)
	}
	return &link{wire, wire, reader}, err
}

// client is Tailscale's DERP client on one link, which ends with the context of its login.
type client struct {
	*derp.Client
	*link
}

func (l listener) logIn(ctx context.Context, over transport, private key.NodePrivate) (_ *client, err error) {
	ctx, cancel := context.WithCancel(ctx)
	overdue := time.AfterFunc(loginPatience, cancel)
	defer func() {
		if overdue.Stop(); err != nil {
			cancel()
		}
	}()
	link, err := l.upgrade(ctx, over)
	if err != nil {
		return nil, err
	}
	buffers := bufio.NewReadWriter(link.reader, bufio.NewWriter(link.stream))
	stock, err := derp.NewClient(private, link.stream, buffers, logger.Discard)
	if err != nil {
		return nil, err
	}
	answer, err := stock.Recv()
	// Recv leaves a deadline behind.
	link.stream.SetReadDeadline(time.Time{})
	if _, admitted := answer.(derp.ServerInfoMessage); err == nil && !admitted {
		err = fmt.Errorf("refused: %v", answer)
	}
	return &client{stock, link}, err
}

// drain reads and drops all that comes, until the connection ends.
func drain(reader io.Reader) {
	for buffer := make([]byte, 2048); ; {
		if _, err := reader.Read(buffer); err != nil {
			return
		}
	}
}
