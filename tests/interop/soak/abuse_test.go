package soak

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"time"

	"relayd/interop/rig"
)

// every calls act at an interval, until the context ends or act returns false.
func every(ctx context.Context, interval time.Duration, act func() bool) {
	ticks := time.NewTicker(interval)
	defer ticks.Stop()
	for ctx.Err() == nil && act() {
		<-ticks.C
	}
}

// logInSlowly drips a TLS record that never ends, until the relay hangs up.
func logInSlowly(ctx context.Context, relay *rig.Relay) {
	connection, err := net.Dial("tcp", netip.AddrPortFrom(rig.HostV4, relay.DERPPort).String())
	if err != nil {
		return
	}
	defer connection.Close()
	next := []byte{0x16, 3, 1, 0x20, 0}
	every(ctx, time.Second, func() bool {
		_, err := connection.Write(next)
		next = []byte{1}
		return err == nil
	})
}

// stall floods a client that never reads, for longer than the relay waits for it.
func (c *crowd) stall(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 80*time.Second)
	defer cancel()
	sender, deaf, packet := c.logIn(), c.logIn(), rig.RandomBytes(16_000)
	if sender != nil && deaf != nil {
		defer sender.Close()
		defer deaf.Close()
		every(ctx, 20*time.Millisecond, func() bool { return sender.Send(deaf.key, packet) == nil })
	}
}

// junk is random bytes, half the time behind the header of a live endpoint.
func junk(header []byte) []byte {
	datagram := rig.RandomBytes(rand.N(1400))
	if rand.N(2) == 0 {
		copy(datagram, header)
	}
	return datagram
}
