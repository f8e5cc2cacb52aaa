package rig

import (
	"encoding/binary"
	"fmt"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// Capture records the UDP packets and fragments that reach a host's links, whomever they are for.
type Capture struct {
	host   *Host
	socket int
}

// Frame is one of them.
type Frame struct {
	Link                     int
	Neighbour, Source        string
	SourcePort               uint16
	Class, HopLimit          uint8
	DontFragment, IsFragment bool
	Bytes                    int
	End                      string
}

// Against describes a frame in words that do not depend on the addresses and ports of a test. It leaves out Don't
// Fragment, which by default Linux itself sets on a single datagram and not on a train.
func (f Frame) Against(usual Frame) string {
	return fmt.Sprintf("usual link %v, neighbour %v, source %v, port %v; class %d, hop limit %d, fragment %v, %d bytes, %x",
		f.Link == usual.Link, f.Neighbour == usual.Neighbour, f.Source == usual.Source, f.SourcePort == usual.SourcePort,
		f.Class, f.HopLimit, f.IsFragment, f.Bytes, f.End)
}

// Capture starts to record.
func (h *Host) Capture() *Capture {
	c := &Capture{host: h}
	const everyProtocol = unix.ETH_P_ALL << 8
	Check(h.t, h.inside(func() (err error) {
		c.socket, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, everyProtocol)
		return err
	}))
	h.t.Cleanup(func() { unix.Close(c.socket) })
	Check(h.t, unix.SetsockoptInt(c.socket, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20))
	quiet := unix.NsecToTimeval(int64(700 * time.Millisecond))
	Check(h.t, unix.SetsockoptTimeval(c.socket, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &quiet))
	return c
}

// Take returns what has come since the last call, once the links are quiet.
func (c *Capture) Take() (frames []Frame) {
	for buffer := make([]byte, 1<<16); ; {
		size, from, err := unix.Recvfrom(c.socket, buffer, 0)
		if err == unix.EAGAIN {
			return frames
		} else if err == unix.EINTR {
			continue
		}
		Check(c.host.t, err)
		link := from.(*unix.SockaddrLinklayer)
		if frame, isUDP := parseFrame(buffer[:size]); isUDP && link.Pkttype != unix.PACKET_OUTGOING {
			frame.Link = link.Ifindex
			frames = append(frames, frame)
		}
	}
}

func parseFrame(bytes []byte) (f Frame, isUDP bool) {
	f = Frame{Neighbour: net.HardwareAddr(bytes[:6]).String(), Bytes: len(bytes)}
	// A shorter one may end in a VNI, which differs from run to run.
	if len(bytes) > 72 {
		f.End = string(bytes[len(bytes)-3:])
	}
	var udp []byte
	switch ip := bytes[14:]; binary.BigEndian.Uint16(bytes[12:]) {
	case unix.ETH_P_IP:
		flags := binary.BigEndian.Uint16(ip[6:])
		f.Class, f.HopLimit, f.Source = ip[1], ip[8], net.IP(ip[12:16]).String()
		f.DontFragment, f.IsFragment = flags&0x4000 != 0, flags&0x3fff != 0
		isUDP, udp = ip[9] == unix.IPPROTO_UDP, ip[20:]
	case unix.ETH_P_IPV6:
		f.Class, f.HopLimit, f.Source = ip[0]<<4|ip[1]>>4, ip[7], net.IP(ip[8:24]).String()
		f.IsFragment = ip[6] == unix.IPPROTO_FRAGMENT
		isUDP, udp = f.IsFragment || ip[6] == unix.IPPROTO_UDP, ip[40:]
	}
	if isUDP && !f.IsFragment {
		f.SourcePort = binary.BigEndian.Uint16(udp)
	}
	return f, isUDP
}
