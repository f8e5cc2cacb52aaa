// Package links measures what docs/tuning.md explains. Run it with `cargo xtask bench-congestion` and
// `cargo xtask bench-udp-buffers`.
package links

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"relayd/interop/rig"
)

func TestMain(m *testing.M) {
	rig.Main(m)
}

const (
	nearHost      = "198.51.100.1"
	farHost       = "198.51.100.2"
	bitsPerSecond = 100e6
	// More packets than the longest path holds.
	packetsInFlight = 1 << 15
)

// path is a link between two namespaces, made of two TUN devices so that it needs no netem.
type path struct {
	roundTrip time.Duration
	// loss is the share of packets lost in each direction.
	loss float64
}

// dialFar builds the path, and returns a connection over it from a new namespace to a port in this one.
func (p path) dialFar(b *testing.B, port uint16) net.Conn {
	near, err := openTun(nearHost)
	rig.Check(b, err)
	b.Cleanup(func() { near.Close() })
	var conn net.Conn
	dialed := make(chan error)
	go func() {
		// Never unlocked, so that nothing else runs in this thread's namespace.
		runtime.LockOSThread()
		dialed <- func() error {
			if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
				return err
			}
			far, err := openTun(farHost)
			if err != nil {
				return err
			}
			b.Cleanup(func() { far.Close() })
			go p.carry(near, far, 1)
			go p.carry(far, near, 2)
			conn, err = net.DialTimeout("tcp4", fmt.Sprint(nearHost, ":", port), rig.Patience)
			return err
		}()
		// If the thread ended, any server that it had started earlier would get its parent-death signal.
		select {}
	}()
	rig.Check(b, <-dialed)
	return conn
}

// carry moves packets one way until a device is closed.
func (p path) carry(from, to *os.File, seed uint64) {
	type packet struct {
		bytes []byte
		due   time.Time
	}
	flying := make(chan packet, packetsInFlight)
	defer close(flying)
	go func() {
		for packet := range flying {
			time.Sleep(time.Until(packet.due))
			to.Write(packet.bytes)
		}
	}()
	random, buffer := rand.New(rand.NewPCG(seed, 0)), make([]byte, 2048)
	var busyUntil time.Time
	for {
		size, err := from.Read(buffer)
		if err != nil {
			return
		}
		now := time.Now()
		if busyUntil.Before(now) {
			busyUntil = now
		}
		// The bottleneck's queue holds one round trip, as routers customarily do.
		if random.Float64() >= p.loss && busyUntil.Sub(now) <= p.roundTrip {
			busyUntil = busyUntil.Add(timeOnWire(size))
			flying <- packet{bytes.Clone(buffer[:size]), busyUntil.Add(p.roundTrip / 2)}
		}
	}
}

func timeOnWire(size int) time.Duration {
	return time.Duration(float64(size) * 8 / bitsPerSecond * float64(time.Second))
}

// openTun makes a device in the calling thread's namespace. Closing the file removes it.
func openTun(address string) (*os.File, error) {
	request, err := unix.NewIfreq("path0")
	if err != nil {
		return nil, err
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err == nil {
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot make a device with /dev/net/tun: %w", err)
	}
	ip := rig.Command("ip", "-batch", "-")
	ip.Stdin = strings.NewReader("address add " + address + "/24 dev path0\nlink set path0 txqueuelen 10000 up\n")
	if output, err := ip.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("cannot set up the device: %w\n%s", err, output)
	}
	return os.NewFile(uintptr(fd), "path0"), nil
}

// dialer hands a client a connection that is already made.
func dialer(conn net.Conn) func(context.Context, string, string) (net.Conn, error) {
	return func(context.Context, string, string) (net.Conn, error) { return conn, nil }
}
