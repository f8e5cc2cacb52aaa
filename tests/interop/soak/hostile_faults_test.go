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
	"sync"
	"time"

	"tailscale.com/derp"
	"tailscale.com/types/key"
)

const (
	crowdSize, peersOfEach = 2000, 300
	silentConnections      = openFiles + 400
)

// A stall begins something on a new connection, which then stays silent until the context ends.
type stall func(ctx context.Context, own key.NodePrivate) error

// startFaults starts every fault. A relay may turn any of these connections away.
func (t *target) startFaults(ctx context.Context) {
	const second = time.Second
	t.keepStalled(ctx, "WebSockets stopped in a message before login", 600, 20*second, t.inMessageBeforeLogin)
	t.keepStalled(ctx, "HTTP heads stopped part-way", 100, 20*second, t.inHead)
	if t.tls {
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

// stopInMessage begins a binary message that holds one DERP frame. Its mask is zero, and so changes nothing.
func stopInMessage(wire net.Conn, kind derp.FrameType, length int) error {
	inner := frameHeader(kind, length)
	outer := binary.BigEndian.AppendUint64([]byte{0x82, 0x80 | 127}, uint64(len(inner)+length))
	return stopShort(wire, slices.Concat(outer, make([]byte, 4), inner), length)
}

func (t *target) inMessageBeforeLogin(ctx context.Context, _ key.NodePrivate) error {
	link, err := t.upgrade(ctx, webSocket)
	if err != nil {
		return err
	}
	return stopInMessage(link.wire, derp.FrameClientInfo, []int{64 << 10, 128 << 10, 250 << 10}[rand.N(3)])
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
				_, err = io.WriteString(conn, strings.Repeat("GET /v1/sessions HTTP/1.1\r\nHost: "+address+"\r\n\r\n", 4))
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

// burstAllToAll logs a crowd in each minute. Each client sends one small packet to each of its peers, and stays.
func (t *target) burstAllToAll(ctx context.Context) {
	const admitted, refused, sent = "all-to-all clients admitted", "all-to-all clients turned away", "all-to-all packets"
	t.count(sent, 0)
	keys := make([]key.NodePrivate, crowdSize)
	for place := range keys {
		keys[place] = t.roll.take()
	}
	t.repeat(ctx, time.Second, time.Minute, func(ctx context.Context) {
		var logins sync.WaitGroup
		crowd := make([]*client, crowdSize)
		for place, own := range keys {
			pause(ctx, 3*time.Millisecond)
			over := raw
			if place%10 == 0 {
				over = webSocket
			}
			logins.Go(func() {
				if client, err := t.logIn(ctx, over, own); err == nil {
					t.count(admitted, 1)
					crowd[place] = client
					go drain(client.reader)
				} else if ctx.Err() == nil {
					t.count(refused, 1)
				}
			})
		}
		logins.Wait()
		crowd = slices.DeleteFunc(crowd, func(client *client) bool { return client == nil })
		peers := min(peersOfEach, len(crowd)-1)
		for place, sender := range crowd {
			var frames []byte
			for step := range peers {
				frames = append(frames, frameHeader(derp.FrameSendPacket, key.NodePublicRawLen+32)...)
				frames = append(crowd[(place+1+step)%len(crowd)].PublicKey().AppendTo(frames), zeros[:32]...)
			}
			if _, err := sender.stream.Write(frames); err == nil {
				t.count(sent, peers)
			}
			pause(ctx, 10*time.Millisecond)
		}
	})
}
