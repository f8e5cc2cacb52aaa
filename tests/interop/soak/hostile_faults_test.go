package soak

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"time"

	"tailscale.com/derp"
	"tailscale.com/types/key"
)

const silentConnections = openFiles + 400

// A stall begins something on a new connection, which then stays silent until the context ends.
type stall func(ctx context.Context, own key.NodePrivate) error

// startFaults starts every fault. A relay may turn any of these connections away.
func (t *target) startFaults(ctx context.Context) {
	const second = time.Second
	t.keepStalled(ctx, "WebSockets stopped in a message before login", 600, 20*second, t.inMessageBeforeLogin)
	t.keepStalled(ctx, "HTTP heads stopped part-way", 100, 20*second, t.inHead)
	if t.TLS {
		t.keepStalled(ctx, "TLS handshakes stopped part-way", 100, 20*second, t.inHandshake)
	}
	t.keepStalled(ctx, "clients stopped in a WebSocket message", 100, 45*second, t.inMessage)
	for _, over := range transports {
		t.keepStalled(ctx, fmt.Sprint("logins stopped part-way, ", over), 50, 20*second, t.inLogin(over))
		t.keepStalled(ctx, fmt.Sprint("clients stopped in a 64 KiB frame, ", over), 250, 45*second, t.inFrame(over))
		t.floodDeaf(ctx, over)
	}
	t.askWithoutReading(ctx)
	t.crowdInSilence(ctx)
	t.burstAllToAll(ctx)
}

// repeat calls act once a period from a random moment within spread, with a context that ends with the period.
func (t *target) repeat(ctx context.Context, spread, period time.Duration, act func(context.Context)) {
	t.actors.Go(func() {
		for pause(ctx, rand.N(spread)); ctx.Err() == nil; {
			turn, cancel := context.WithTimeout(ctx, period)
			act(turn)
			<-turn.Done()
			cancel()
		}
	})
}

func pause(ctx context.Context, length time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(length):
	}
}

func (t *target) keepStalled(ctx context.Context, fault string, count int, period time.Duration, begin stall) {
	t.count(fault, 0)
	for range count {
		own := t.roll.take()
		t.repeat(ctx, 8*time.Second, period, func(ctx context.Context) {
			if begin(ctx, own) == nil {
				t.count(fault, 1)
			}
		})
	}
}

// zeros is the body of whatever is never finished.
var zeros = make([]byte, 256<<10)

// stopShort writes a header, and all but the end of the bytes that it announces.
func stopShort(conn net.Conn, header []byte, length int) error {
	_, err := (&net.Buffers{header, zeros[:length-100]}).WriteTo(conn)
	return err
}

func frameHeader(kind derp.FrameType, length int) []byte {
	return binary.BigEndian.AppendUint32([]byte{byte(kind)}, uint32(length))
}

// The first byte of a WebSocket frame.
const wholeMessage, firstFragment, lastFragment = 0x82, 0x02, 0x80

// webSocketHeader is for 64 KiB or more. Its mask is zero, and so changes nothing.
func webSocketHeader(first byte, length int) []byte {
	return append(binary.BigEndian.AppendUint64([]byte{first, 0x80 | 127}, uint64(length)), 0, 0, 0, 0)
}

// stopInMessage begins a message that holds one DERP frame.
func stopInMessage(wire net.Conn, kind derp.FrameType, length int) error {
	inner := frameHeader(kind, length)
	return stopShort(wire, append(webSocketHeader(wholeMessage, len(inner)+length), inner...), length)
}

func (t *target) inMessageBeforeLogin(ctx context.Context, _ key.NodePrivate) error {
	link, err := t.upgrade(ctx, webSocket)
	if err != nil {
		return err
	}
	// Just under the relay's limit for a frame. Half the time a whole fragment of that size comes first.
	const length = 131_000
	if rand.N(2) == 0 {
		return stopInMessage(link.wire, derp.FrameClientInfo, length)
	}
	inner := frameHeader(derp.FrameClientInfo, 2*length)
	first := slices.Concat(webSocketHeader(firstFragment, len(inner)+length), inner, zeros[:length])
	return stopShort(link.wire, append(first, webSocketHeader(lastFragment, length)...), length)
}

func (t *target) inMessage(ctx context.Context, own key.NodePrivate) error {
	client, err := t.logIn(ctx, webSocket, own)
	if err != nil {
		return err
	}
	return stopInMessage(client.wire, derp.FrameSendPacket, derp.MaxPacketSize)
}

func (t *target) inHead(ctx context.Context, _ key.NodePrivate) error {
	conn, err := t.dial(ctx)
	if err == nil {
		_, err = io.WriteString(conn, upgradeHead+"Cookie: "+strings.Repeat("a", 15_000))
	}
	return err
}

// inHandshake sends three whole records of a ClientHello of 60,000 bytes, and part of a fourth.
func (t *target) inHandshake(ctx context.Context, _ key.NodePrivate) error {
	conn, err := t.dialTCP(ctx)
	if err != nil {
		return err
	}
	const length = 15_000
	header := binary.BigEndian.AppendUint16([]byte{0x16, 3, 1}, length)
	records := slices.Repeat(slices.Concat(header, zeros[:length]), 3)
	binary.BigEndian.PutUint32(records[len(header):], 1<<24|(4*length-4))
	return stopShort(conn, append(records, header...), length)
}

func (t *target) inLogin(over transport) stall {
	return func(ctx context.Context, _ key.NodePrivate) error {
		link, err := t.upgrade(ctx, over)
		if err != nil {
			return err
		}
		length := []int{200, 15 << 10, 250 << 10}[rand.N(3)]
		return stopShort(link.stream, frameHeader(derp.FrameClientInfo, length), length)
	}
}

func (t *target) inFrame(over transport) stall {
	return func(ctx context.Context, own key.NodePrivate) error {
		client, err := t.logIn(ctx, over, own)
		if err != nil {
			return err
		}
		header := own.Public().AppendTo(frameHeader(derp.FrameSendPacket, key.NodePublicRawLen+derp.MaxPacketSize))
		return stopShort(client.stream, header, derp.MaxPacketSize)
	}
}

// floodDeaf sends 320 kB/s to each of some clients that never read, for longer than the relay waits for them.
func (t *target) floodDeaf(ctx context.Context, over transport) {
	fault := fmt.Sprint("clients flooded that never read, ", over)
	t.count(fault, 0)
	for range 15 {
		from, to := t.roll.take(), t.roll.take()
		t.repeat(ctx, time.Second, 80*time.Second, func(ctx context.Context) {
			sender, err := t.logIn(ctx, over, from)
			if err == nil {
				_, err = t.logIn(ctx, over, to)
			}
			if err == nil {
				t.count(fault, 1)
				receiver := to.Public()
				every(ctx, 50*time.Millisecond, func() bool { return sender.Send(receiver, zeros[:16_000]) == nil })
			}
		})
	}
}

func (t *target) askWithoutReading(ctx context.Context) {
	const fault = "admin connections that read no answer"
	t.count(fault, 0)
	for range 48 {
		t.repeat(ctx, 15*time.Second, 15*time.Second, func(ctx context.Context) {
			address := strings.TrimPrefix(t.AdminURL(), "http://")
			conn, err := dialTCP(ctx, address)
			if err == nil {
				_, err = io.WriteString(conn, strings.Repeat("GET /v1/sessions HTTP/1.1\r\nHost: "+address+"\r\n\r\n", 2))
			}
			if err == nil {
				t.count(fault, 1)
			}
		})
	}
}

// crowdInSilence opens more connections than the relay has descriptors, in waves.
func (t *target) crowdInSilence(ctx context.Context) {
	const fault = "silent connections"
	t.count(fault, 0)
	for range silentConnections {
		t.repeat(ctx, 2*time.Second, 25*time.Second, func(ctx context.Context) {
			// The gap lets the other faults' logins through, which would else wait behind these.
			if pause(ctx, 10*time.Second); ctx.Err() == nil {
				if _, err := t.dialTCP(ctx); err == nil {
					t.count(fault, 1)
				}
			}
		})
	}
}
