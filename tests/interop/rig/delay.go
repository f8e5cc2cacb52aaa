package rig

import (
	"bytes"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// AttachFar is Attach over a link with this round trip. It is two TUN devices, so that it needs no netem.
func (h *Host) AttachFar(roundTrip time.Duration) *Host {
	link, child := linksMade.Add(1), newHost(h.t)
	child.gateway = netip.AddrFrom4([4]byte{172, 16 + byte(link>>8), byte(link), 1})
	child.Address, child.parent, child.link = child.gateway, h, link
	near, far := h.openTun(child.Downlink()), child.openTun("uplink")
	h.ip("address add %v/24 dev %s", child.gateway, child.Downlink())
	child.Move()
	go delay(near, far, roundTrip/2)
	go delay(far, near, roundTrip/2)
	return child
}

func (h *Host) openTun(name string) *os.File {
	request, err := unix.NewIfreq(name)
	Check(h.t, err)
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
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

// delay carries packets one way until a device is closed.
func delay(from, to *os.File, by time.Duration) {
	type packet struct {
		bytes []byte
		due   time.Time
	}
	flying := make(chan packet, 1<<15)
	defer close(flying)
	go func() {
		for packet := range flying {
			time.Sleep(time.Until(packet.due))
			to.Write(packet.bytes)
		}
	}()
	for buffer := make([]byte, 2048); ; {
		size, err := from.Read(buffer)
		if err != nil {
			return
		}
		flying <- packet{bytes.Clone(buffer[:size]), time.Now().Add(by)}
	}
}
