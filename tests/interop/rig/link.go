package rig

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Shape is what a link does to frames, in each direction.
type Shape struct {
	// Mbit is its rate, if it has one. Its queue then holds one round trip.
	Mbit      float64
	RoundTrip time.Duration
	// Loss is the part of the frames that is lost, in runs of Burst on average if that is set.
	Loss, Burst float64
	// UDPMbit is the rate to which UDP is policed, with a second's worth at once.
	UDPMbit float64
	NoUDP   bool
}

// Link is two TAP devices joined in user space, so that it needs no netem.
type Link struct {
	shape atomic.Pointer[Shape]
}

// Reshape changes the link from the next frame on.
func (l *Link) Reshape(shape Shape) {
	l.shape.Store(&shape)
}

// AttachBy is Attach over a link of this shape.
func (h *Host) AttachBy(shape Shape) (*Host, *Link) {
	number, child, link := linksMade.Add(1), newHost(h.t), new(Link)
	child.gateway = netip.AddrFrom4([4]byte{172, 16 + byte(number>>8), byte(number), 1})
	child.Address, child.parent, child.link = child.gateway, h, number
	near, far := h.openTap(child.Downlink()), child.openTap("uplink")
	h.ip("address add %v/24 dev %s", child.gateway, child.Downlink())
	child.Move()
	link.Reshape(shape)
	go link.carry(near, far)
	go link.carry(far, near)
	return child, link
}

// UseCongestionControl sets it for all TCP between an attached host and its parent, in what each of them sends.
func (h *Host) UseCongestionControl(own, parents string) {
	h.ip("route change default via %v congctl %s", h.gateway, own)
	h.parent.ip("route replace %v dev %s src %v congctl %s", h.Address, h.Downlink(), HostV4, parents)
}

// HearsOneAddress makes the internet answer an attached host from HostV4, as a server with one address would.
// Tailscale's peer relay leaves that choice to the routes.
func (h *Host) HearsOneAddress() *Host {
	h.parent.ip("route replace %v dev %s src %v", h.Address, h.Downlink(), HostV4)
	return h
}

func (h *Host) openTap(name string) *os.File {
	request, err := unix.NewIfreq(name)
	Check(h.t, err)
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
	var fd int
	Check(h.t, h.inside(func() (err error) {
		if fd, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err != nil {
			return fmt.Errorf("cannot open /dev/net/tun: %w", err)
		}
		return unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}))
	device := os.NewFile(uintptr(fd), name)
	h.t.Cleanup(func() { device.Close() })
	h.ip("link set %s txqueuelen 10000 up", name)
	return device
}

// carry moves frames one way until a device is closed.
func (l *Link) carry(from, to *os.File) {
	type frame struct {
		bytes []byte
		due   time.Time
	}
	flying := make(chan frame, 1<<15)
	defer close(flying)
	go func() {
		for frame := range flying {
			time.Sleep(time.Until(frame.due))
			to.Write(frame.bytes)
		}
	}()
	var wire, policer meter
	var losses runs
	for buffer := make([]byte, 2048); ; {
		size, err := from.Read(buffer)
		if err != nil {
			return
		}
		shape, now := l.shape.Load(), time.Now()
		if isUDP(buffer[:size]) && (shape.NoUDP || !policer.take(size, shape.UDPMbit, time.Second, now)) {
			continue
		}
		if wire.take(size, shape.Mbit, shape.RoundTrip, now) && !losses.next(shape) {
			flying <- frame{bytes.Clone(buffer[:size]), wire.freeAt.Add(shape.RoundTrip / 2)}
		}
	}
}

func isUDP(frame []byte) bool {
	const etherType, protocol = 12, 23
	return len(frame) > protocol && frame[etherType] == 0x08 && frame[etherType+1] == 0 && frame[protocol] == unix.IPPROTO_UDP
}

// meter admits bytes at a rate, up to a backlog.
type meter struct {
	freeAt time.Time
}

func (m *meter) take(size int, mbit float64, backlog time.Duration, now time.Time) bool {
	if mbit == 0 || m.freeAt.Before(now) {
		m.freeAt = now
	}
	if m.freeAt.Sub(now) > backlog {
		return false
	}
	if mbit > 0 {
		m.freeAt = m.freeAt.Add(time.Duration(float64(size*8) / mbit * float64(time.Microsecond)))
	}
	return true
}

// runs is Gilbert's model: a link is either passing frames or losing them.
type runs struct {
	isLosing bool
}

func (r *runs) next(shape *Shape) bool {
	length := max(shape.Burst, 1)
	if r.isLosing {
		r.isLosing = rand.Float64() >= 1/length
	} else {
		r.isLosing = rand.Float64() < shape.Loss/(1-shape.Loss)/length
	}
	return r.isLosing
}
