package rig

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
)

// Host is a network namespace with its own /etc/hosts. A nil one is the namespace that all tests share,
// where a new interface would make every stock client rebind.
type Host struct {
	// Address is that of its uplink.
	Address netip.Addr

	t         testing.TB
	namespace *os.File
	hostsFile string
	gateway   netip.Addr
	parent    *Host
	link      uint32
}

const threadNamespace = "/proc/thread-self/ns/net"

var linksMade atomic.Uint32

// NewInternet returns a host for a relay, at HostV4. It forwards nothing, so the hosts that are attached to
// it reach each other through the relay or not at all.
func NewInternet(t testing.TB) *Host {
	h := newHost(t)
	h.Address = HostV4
	h.ip("address add %v dev lo", HostV4)
	return h
}

func newHost(t testing.TB) *Host {
	h := &Host{t: t, hostsFile: WriteFile(t, "")}
	Check(t, onBorrowedThread(func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
			h.namespace, err = os.Open(threadNamespace)
		}
		return err
	}))
	t.Cleanup(func() { h.namespace.Close() })
	h.ip("link set lo up")
	return h
}

// Attach returns a new host whose default route leads to this one.
func (h *Host) Attach() *Host {
	link, child := linksMade.Add(1), newHost(h.t)
	child.gateway = netip.AddrFrom4([4]byte{172, 16 + byte(link>>8), byte(link), 1})
	child.Address, child.parent, child.link = child.gateway, h, link
	h.ip("link add down%d up type veth peer name uplink netns %s\naddress add %v/24 dev down%[1]d", link, child.path(), child.gateway)
	child.Move()
	return child
}

// AttachAt returns a new host that has this address beside its private one, and that other hosts can reach there.
func (h *Host) AttachAt(address netip.Addr) *Host {
	child := h.Attach()
	h.run("1", "tee", "/proc/sys/net/ipv4/ip_forward")
	h.ip("route add %v via %v", address, child.Address)
	child.ip("address add %v dev uplink\nroute replace default via %v src %[1]v", address, child.gateway)
	child.Address = address
	return child
}

// Unplug makes an attached host vanish, with no word to anybody.
func (h *Host) Unplug() {
	h.nft(`add table inet unplugged
		add chain inet unplugged in { type filter hook prerouting priority raw; }
		add chain inet unplugged out { type filter hook postrouting priority filter; }
		add rule inet unplugged in iifname != lo drop
		add rule inet unplugged out oifname != lo drop`)
}

// AttachAgain adds a second link to an attached host, which calls it "spare". It returns the name on this side, where
// the link has an address of no use but to make it routable.
func (h *Host) AttachAgain(child *Host) string {
	name := fmt.Sprint("spare", child.link)
	h.ip("link add %s up type veth peer name spare netns %s\naddress add 10.255.255.1/32 dev %[1]s", name, child.path())
	h.Shell("ethtool -K %s tx off", name)
	child.ip("link set spare up")
	return name
}

// Downlink is the name of the interface by which its parent reaches it.
func (h *Host) Downlink() string {
	return fmt.Sprint("down", h.link)
}

// EnableV6 gives an attached host an IPv6 address and route, and its parent HostV6.
func (h *Host) EnableV6() netip.Addr {
	gateway := netip.MustParseAddr(fmt.Sprintf("fd00:%x::1", h.link))
	// A link finds no neighbour until it has a link-local address that has passed, or skipped, its check.
	h.parent.ip("address replace %v dev lo\naddress add %v/64 dev %s nodad\naddress add fe80::1/64 dev %[3]s nodad",
		HostV6, gateway, h.Downlink())
	h.ip("address add %v/64 dev uplink nodad\naddress add fe80::2/64 dev uplink nodad\nroute add default via %v",
		gateway.Next(), gateway)
	return gateway.Next()
}

// Shell runs commands on the host, and ends the test if one fails.
func (h *Host) Shell(format string, args ...any) {
	h.run(fmt.Sprintf(format, args...), "sh", "-e")
}

// AttachNAT returns a router that hides its hosts behind random ports, and lets in only replies.
func (h *Host) AttachNAT() *Host {
	router := h.Attach()
	router.run("1", "tee", "/proc/sys/net/ipv4/ip_forward")
	router.nft(`add table ip nat
		add chain ip nat out { type nat hook postrouting priority srcnat; }
		add rule ip nat out oifname uplink masquerade fully-random`)
	return router
}

// Move gives the host the next address of its network, and takes the old one away.
func (h *Host) Move() {
	h.Address = h.Address.Next()
	h.ip("link set uplink up\naddress flush dev uplink\naddress add %v/24 dev uplink\nroute add default via %v", h.Address, h.gateway)
}

// Remap makes a NAT router give every flow another port, as after a timeout.
func (h *Host) Remap() {
	// Masquerading forgets the flows of an address that goes away.
	h.ip("address flush dev uplink\naddress add %v/24 dev uplink\nroute add default via %v", h.Address, h.gateway)
}

// BlockUDP makes a router drop UDP in silence, until the result is called.
func (h *Host) BlockUDP() (unblock func()) {
	h.nft(`add table ip firewall
		add chain ip firewall through { type filter hook forward priority filter; }
		add rule ip firewall through meta l4proto udp drop`)
	return func() { h.nft("delete table ip firewall") }
}

// ClosePort makes the host's own firewall drop what other hosts send to a port, until the result is called.
func (h *Host) ClosePort(protocol string, port uint16) (open func()) {
	table := fmt.Sprint("inet closed_", protocol, port)
	h.nft(fmt.Sprintf(`add table %s
		add chain %[1]s in { type filter hook input priority filter; }
		add rule %[1]s in iifname != lo %s dport %d drop`, table, protocol, port))
	return func() { h.nft("delete table " + table) }
}

// Resolve makes this the only name that the host's programs know, including those that already run.
func (h *Host) Resolve(name string, address netip.Addr) {
	Check(h.t, os.WriteFile(h.hostsFile, fmt.Appendln(nil, address, name), 0o600))
}

// Command runs a program on the host, with the process ID of the command itself.
func (h *Host) Command(program string, args ...string) *exec.Cmd {
	if h == nil {
		return Command(program, args...)
	}
	const script = `mount --bind "$0" /etc/hosts && exec "$@"`
	enter := []string{"--net=" + h.path(), "unshare", "--mount", "sh", "-c", script, h.hostsFile, program}
	return Command("nsenter", append(enter, args...)...)
}

func (h *Host) ip(format string, args ...any) {
	h.run(fmt.Sprintf(format, args...), "ip", "-batch", "-")
}

func (h *Host) nft(rules string) {
	h.run(rules, "nft", "-f", "-")
}

func (h *Host) run(input, program string, args ...string) {
	command := h.Command(program, args...)
	command.Stdin = strings.NewReader(input + "\n")
	if output, err := command.CombinedOutput(); err != nil {
		h.t.Fatalf("%s failed (%v) on:\n%s\n%s", program, err, input, output)
	}
}

func (h *Host) path() string {
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), h.namespace.Fd())
}

// inside calls open so that the sockets it makes are the host's.
func (h *Host) inside(open func() error) error {
	if h == nil {
		return open()
	}
	return onBorrowedThread(func() error {
		if err := unix.Setns(int(h.namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return open()
	})
}

// Dial opens a TCP connection from the host.
func (h *Host) Dial(address netip.AddrPort) (conn net.Conn, err error) {
	err = h.inside(func() error {
		conn, err = net.DialTimeout("tcp", address.String(), Patience)
		return err
	})
	return conn, err
}

// Listen opens a TCP port on the host.
func (h *Host) Listen(address netip.AddrPort) (listener net.Listener, err error) {
	err = h.inside(func() error {
		listener, err = net.Listen("tcp", address.String())
		return err
	})
	return listener, err
}

// HTTPClient makes its requests from the host.
func (h *Host) HTTPClient() *http.Client {
	dial := func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		err = h.inside(func() error {
			conn, err = new(net.Dialer).DialContext(ctx, network, address)
			return err
		})
		return conn, err
	}
	return &http.Client{Timeout: Patience, Transport: &http.Transport{DisableKeepAlives: true, DialContext: dial}}
}

// onBorrowedThread lets visit change its thread's network namespace, and changes it back.
func onBorrowedThread(visit func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		return err
	}
	defer home.Close()
	defer func() {
		if err := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET); err != nil {
			panic(err) // Any goroutine could run here next.
		}
	}()
	return visit()
}
