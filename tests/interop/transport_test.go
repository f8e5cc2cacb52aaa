package interop

import (
	"crypto/tls"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/derp/derpconst"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// exchange passes the smallest packet, the largest, and sizes about a TLS record, both ways.
func exchange(t *testing.T, a, b *rig.DERPClient) {
	t.Helper()
	for _, size := range []int{0, 1, 1400, 16383, 16384, 16385, derp.MaxPacketSize} {
		a.Deliver(b, rig.RandomBytes(size))
		b.Deliver(a, rig.RandomBytes(size))
	}
}

func dialTLS(t *testing.T, region *tailcfg.DERPRegion, config *tls.Config) (*rig.DERPClient, *tls.ConnectionState) {
	t.Helper()
	client := rig.Login(t, rig.NewDERPClient(t, region, key.NewNode(), config))
	state, ok := client.TLSConnectionState()
	if !ok {
		t.Fatal("the client did not use TLS")
	}
	return client, state
}

func TestPinnedCertificate(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		region := rig.StartRelay(t, driver, rig.Options{}).Region()
		if node := region.Nodes[0]; !strings.HasPrefix(node.CertName, "sha256-raw:") || node.InsecureForTests {
			t.Fatalf("the printed node has no pin: %+v", node)
		}
		client, state := dialTLS(t, region, nil)
		rig.Equal(t, "TLS version", state.Version, tls.VersionTLS13)
		// The first clients that could pin refuse a meta certificate.
		rig.Equal(t, "certificates", len(state.PeerCertificates), 1)
		exchange(t, client, rig.Dial(t, region))
	})
}

func TestWrongPinIsRefused(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		region := relay.Region()
		region.Nodes[0].CertName = rig.StartRelay(t, driver, rig.Options{}).Region().Nodes[0].CertName
		err := rig.NewDERPClient(t, region, key.NewNode(), nil).Connect(rig.Context(t))
		if err == nil || !strings.Contains(err.Error(), "cert hash does not match") {
			t.Fatalf("connecting with another relay's pin: %v", err)
		}
		rig.Dial(t, relay.Region())
		relay.AwaitMetric(1, derpLogins)
	})
}

func TestPinAndKeySurviveARestart(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		region := relay.Region()
		before := rig.Dial(t, region).ServerPublicKey()
		relay.Restart()
		client := rig.Dial(t, region)
		rig.Equal(t, "server key", client.ServerPublicKey(), before)
		exchange(t, client, rig.Dial(t, region))
	})
}

func TestTLS12CipherSuites(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		region := rig.StartRelay(t, driver, rig.Options{}).Region()
		for _, suite := range []uint16{
			tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
			tls.TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
			tls.TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
		} {
			client, state := dialTLS(t, region, &tls.Config{MaxVersion: tls.VersionTLS12, CipherSuites: []uint16{suite}})
			rig.Equal(t, "cipher suite", state.CipherSuite, suite)
			exchange(t, client, rig.Dial(t, region))
		}
	})
}

func TestFastStartWithCertificateFiles(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		const hostname = "relay.test"
		authority := rig.NewAuthority(t)
		chainFile, keyFile := authority.Issue(hostname)
		flags := rig.Flags{"tls": {"files"}, "cert": {chainFile}, "key": {keyFile}, "peer-relay": {"off"}}
		region := rig.StartRelay(t, driver, rig.Options{Hostname: hostname, Flags: flags}).Region()
		region.Nodes[0].IPv4 = rig.HostV4.String() // There is no DNS.

		// Given this certificate over TLS 1.3, the client sends its login with its request, and would
		// take a 101 reply for a broken frame.
		fast, state := dialTLS(t, region, &tls.Config{RootCAs: authority.Roots})
		rig.Equal(t, "TLS version", state.Version, tls.VersionTLS13)
		meta := state.PeerCertificates[len(state.PeerCertificates)-1]
		rig.Equal(t, "protocol version", meta.SerialNumber.Int64(), derp.ProtocolVersion)

		// Over TLS 1.2 it upgrades, and learns the key from the server's first frame.
		slow, _ := dialTLS(t, region, &tls.Config{RootCAs: authority.Roots, MaxVersion: tls.VersionTLS12})
		wantName := derpconst.MetaCertCommonNamePrefix + slow.ServerPublicKey().UntypedHexString()
		rig.Equal(t, "meta certificate", meta.Subject.CommonName, wantName)
		exchange(t, fast, slow)
	})
}

func TestPlainHTTPBetweenIPv4AndIPv6(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{Flags: rig.Flags{"tls": {"off"}}})
		dial := func(host netip.Addr) *rig.DERPClient {
			return rig.DialURL(t, fmt.Sprintf("http://%v/derp", netip.AddrPortFrom(host, relay.DERPPort)))
		}
		exchange(t, dial(rig.HostV4), dial(rig.HostV6))
	})
}

func TestIPv6Hostname(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		region := rig.StartRelay(t, driver, rig.Options{Hostname: rig.HostV6.String()}).Region()
		client := rig.Dial(t, region)
		local, err := client.LocalAddr()
		rig.Check(t, err)
		rig.Equal(t, "the client's address", local.Addr(), rig.HostV6)
		exchange(t, client, rig.Dial(t, region))
	})
}
