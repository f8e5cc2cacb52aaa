package rig

import (
	"encoding/binary"
	"net"
	"net/netip"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Socket is a UDP socket that talks to one address and hears only from that one, as if behind a NAT.
type Socket struct {
	*net.UDPConn
	t testing.TB
}

// DialUDP opens a socket. Its own address is the first of its family, so that a reply from any other
// server address arrives only if the server chose its source on purpose.
func DialUDP(t testing.TB, server netip.AddrPort) *Socket {
	t.Helper()
	local := HostV4
	if server.Addr().Is6() {
		local = HostV6
	}
	conn, err := net.DialUDP("udp", &net.UDPAddr{IP: local.AsSlice()}, net.UDPAddrFromAddrPort(server))
	Check(t, err)
	t.Cleanup(func() { conn.Close() })
	return &Socket{conn, t}
}

// DialUDP opens a socket on the host.
func (h *Host) DialUDP(server netip.AddrPort) *Socket {
	return h.openUDP(func() (*net.UDPConn, error) { return net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(server)) })
}

// ListenUDP opens a socket on the host that hears anyone.
func (h *Host) ListenUDP(address netip.AddrPort) *Socket {
	return h.openUDP(func() (*net.UDPConn, error) { return net.ListenUDP("udp", net.UDPAddrFromAddrPort(address)) })
}

func (h *Host) openUDP(open func() (*net.UDPConn, error)) *Socket {
	h.t.Helper()
	socket := &Socket{t: h.t}
	Check(h.t, h.inside(func() (err error) {
		socket.UDPConn, err = open()
		return err
	}))
	h.t.Cleanup(func() { socket.Close() })
	Check(h.t, socket.SetReadBuffer(4<<20))
	return socket
}

// Address is where the server sees the socket.
func (s *Socket) Address() netip.AddrPort {
	return s.LocalAddr().(*net.UDPAddr).AddrPort()
}

// Send writes one datagram.
func (s *Socket) Send(datagram []byte) {
	s.t.Helper()
	_, err := s.Write(datagram)
	Check(s.t, err)
}

// SendTrain writes datagrams of one size, of which the last may be shorter, in one call.
func (s *Socket) SendTrain(train []byte, size int) {
	control := make([]byte, unix.CmsgSpace(2))
	message := (*unix.Cmsghdr)(unsafe.Pointer(&control[0]))
	message.Level, message.Type = unix.SOL_UDP, unix.UDP_SEGMENT
	message.SetLen(unix.CmsgLen(2))
	binary.NativeEndian.PutUint16(control[unix.CmsgLen(0):], uint16(size))
	s.WriteMsgUDP(train, control, nil)
}

// ClearError forgets what ICMP has reported.
func (s *Socket) ClearError() {
	raw, err := s.SyscallConn()
	Check(s.t, err)
	Check(s.t, raw.Control(func(fd uintptr) { unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR) }))
}

// Receive waits for one datagram.
func (s *Socket) Receive() []byte {
	s.t.Helper()
	datagram := make([]byte, 1<<16)
	Check(s.t, s.SetReadDeadline(time.Now().Add(Patience)))
	size, err := s.Read(datagram)
	Check(s.t, err)
	return datagram[:size]
}
