// Package rig starts relayd and Tailscale's clients for the interop tests. Whatever it starts ends with
// the test, and whatever that logged is shown if the test fails.
package rig

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	"tailscale.com/envknob"
	"tailscale.com/net/netns"
)

// The namespace's addresses. They are not loopback ones, because stock clients take a host that has
// nothing else to be offline.
var (
	HostV4       = netip.MustParseAddr("192.0.2.1")
	SecondHostV4 = netip.MustParseAddr("192.0.2.2")
	HostV6       = netip.MustParseAddr("2001:db8::1")
	Loopback     = netip.MustParseAddr("127.0.0.1")
)

// Main prepares the network namespace and runs the tests. Call it from TestMain.
func Main(m *testing.M) {
	if err := checkIsolation(); err != nil {
		fmt.Fprintf(os.Stderr, "%v: run these tests with `cargo xtask interop`\n", err)
		os.Exit(1)
	}
	if err := configureNetwork(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	ConfigureClients()
	os.Exit(m.Run())
}

// checkIsolation makes sure that no packet can leave, and that no network of the user's is changed.
func checkIsolation() error {
	own, err := os.Readlink("/proc/self/ns/net")
	if err != nil {
		return err
	}
	if outer := os.Getenv("INTEROP_OUTER_NETNS"); outer == "" || outer == own {
		return errors.New("not in a new network namespace")
	}
	links, err := net.Interfaces()
	if err != nil {
		return err
	}
	for _, link := range links {
		if link.Flags&net.FlagUp != 0 {
			return fmt.Errorf("the network namespace is not new, as %s is up", link.Name)
		}
	}
	return nil
}

func configureNetwork() error {
	ip := exec.Command("ip", "-batch", "-")
	ip.Stdin = strings.NewReader(fmt.Sprintf(`link set lo up
link add host0 type veth peer name host1
address add %v/24 dev host0
address add %v/24 dev host0
address add %v/64 dev host0 nodad
link set host0 up
link set host1 up
`, HostV4, SecondHostV4, HostV6))
	if output, err := ip.CombinedOutput(); err != nil {
		return fmt.Errorf("cannot set up the namespace, which needs iproute2, veth and IPv6: %w\n%s", err, output)
	}
	return nil
}

// RemoveHostV6 leaves the whole namespace with IPv4 alone.
func RemoveHostV6(t testing.TB) {
	Check(t, exec.Command("ip", "-6", "address", "flush", "dev", "host0", "scope", "global").Run())
}

// ConfigureClients sets what Tailscale's code keeps for the whole process.
func ConfigureClients() {
	for _, name := range []string{"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"} {
		os.Unsetenv(name)
		os.Unsetenv(strings.ToLower(name))
	}
	envknob.Setenv("TS_DEBUG_NEVER_DIRECT_UDP", "1")
	envknob.Setenv("TS_DISABLE_PORTMAPPER", "1")
	envknob.SetNoLogsNoSupport()
	// It would bind sockets to the interface of a default route, and there is none.
	netns.SetEnabled(false)
}

var portsGiven atomic.Uint32

// FreePort returns a port that is free for TCP and UDP, and stays so: nothing else lives in the
// namespace, and the kernel picks its own ports from 32768 up.
func FreePort() uint16 {
	return uint16(10000 + portsGiven.Add(1))
}
