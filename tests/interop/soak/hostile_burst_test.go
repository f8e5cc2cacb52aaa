package soak

import (
	"context"
	"crypto/tls"
	"net"
	"sync"
	"time"

	"tailscale.com/derp"
	"tailscale.com/types/key"
)

const (
	crowdSize, peersOfEach = 2000, 300
	// The crowd logs in over the first of these, and sends over the second.
	loginsLast, burstLasts = 6 * time.Second, 12 * time.Second

	burstAdmitted, burstRefused, burstPackets = "all-to-all clients admitted", "all-to-all clients turned away", "all-to-all packets"
)

// burst is the clients of one round that got in.
type burst struct {
	mu   sync.Mutex
	keys []key.NodePublic
}

// burstAllToAll logs a crowd in each minute. Each client sends one small packet to each of its peers, and stays.
func (t *target) burstAllToAll(ctx context.Context) {
	t.count(burstPackets, 0)
	keys := make([]key.NodePrivate, crowdSize)
	for place := range keys {
		keys[place] = t.roll.take()
	}
	t.repeat(ctx, time.Second, time.Minute, func(ctx context.Context) {
		var clients sync.WaitGroup
		round := new(burst)
		for place, own := range keys {
			clients.Go(func() { t.joinBurst(ctx, round, place, own) })
		}
		clients.Wait()
	})
}

// joinBurst keeps to its own times, so that no slow login holds up the others.
func (t *target) joinBurst(ctx context.Context, round *burst, place int, own key.NodePrivate) {
	turn := time.Now().Add(loginsLast + burstLasts*time.Duration(place)/crowdSize)
	pause(ctx, loginsLast*time.Duration(place)/crowdSize)
	over := raw
	if place%10 == 0 {
		over = webSocket
	}
	client, err := t.logIn(ctx, over, own)
	if err != nil {
		if ctx.Err() == nil {
			t.count(burstRefused, 1)
		}
		return
	}
	t.count(burstAdmitted, 1)
	go drainSocket(client.wire)
	round.mu.Lock()
	rank := len(round.keys)
	round.keys = append(round.keys, client.PublicKey())
	round.mu.Unlock()

	pause(ctx, time.Until(turn))
	round.mu.Lock()
	crowd := round.keys
	round.mu.Unlock()
	const size = 32
	var frames []byte
	peers := min(peersOfEach, len(crowd)-1)
	for step := range peers {
		frames = append(frames, frameHeader(derp.FrameSendPacket, key.NodePublicRawLen+size)...)
		frames = append(crowd[(rank+1+step)%len(crowd)].AppendTo(frames), zeros[:size]...)
	}
	if _, err := client.stream.Write(frames); err == nil {
		t.count(burstPackets, peers)
	}
}

// drainSocket reads everything, four times a second and without decrypting it. Waking for each packet would take so
// much of this process that its checked receivers stopped reading too.
func drainSocket(wire net.Conn) {
	if secure, ok := wire.(*tls.Conn); ok {
		wire = secure.NetConn()
	}
	for space := make([]byte, 16<<10); ; time.Sleep(250 * time.Millisecond) {
		if _, err := wire.Read(space); err != nil {
			return
		}
	}
}
