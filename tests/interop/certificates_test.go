package interop

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/crypto/acme"
	"golang.org/x/crypto/acme/autocert"
	"tailscale.com/types/key"

	"relayd/interop/rig"
)

const certificateDaysLeft = "relayd_certificate_days_left"

func acmeRelay(t *testing.T, pebble *rig.Pebble, hostname string, port uint16, more rig.Flags) *rig.Relay {
	flags := rig.Flags{
		"tls": {"acme"}, "acme-directory": {pebble.Directory}, "acme-ca": {pebble.CAFile},
		"listen": {fmt.Sprint(":", port)}, "http": {"off"}, "peer-relay": {"off"},
	}
	maps.Copy(flags, more)
	relay := rig.StartRelay(t, "auto", rig.Options{Hostname: hostname, Flags: flags})
	relay.DERPPort = port
	return relay
}

func dialRelayTLS(relay *rig.Relay, config *tls.Config) (*tls.Conn, error) {
	return tls.DialWithDialer(&net.Dialer{Timeout: rig.Patience}, "tcp", fmt.Sprint("127.0.0.1:", relay.DERPPort), config)
}

// awaitLeaf waits until the relay shows a trusted certificate other than the old one, which may be nil.
func awaitLeaf(t *testing.T, relay *rig.Relay, roots *x509.CertPool, hostname string, old *x509.Certificate) (leaf *x509.Certificate) {
	t.Helper()
	rig.Eventually(t, "a new certificate", func() bool {
		connection, err := dialRelayTLS(relay, &tls.Config{RootCAs: roots, ServerName: hostname})
		if err != nil {
			return false
		}
		defer connection.Close()
		leaf = connection.ConnectionState().PeerCertificates[0]
		return !leaf.Equal(old)
	})
	return leaf
}

func loginTrusting(t *testing.T, relay *rig.Relay, roots *x509.CertPool) *rig.DERPClient {
	t.Helper()
	region := relay.Region()
	rig.Equal(t, "pin", region.Nodes[0].CertName, "")
	if region.Nodes[0].IPv4 == "" {
		region.Nodes[0].IPv4 = rig.HostV4.String() // There is no DNS.
	}
	return rig.Login(t, rig.NewDERPClient(t, region, key.NewNode(), &tls.Config{RootCAs: roots}))
}

func TestACMEIssuesAndRenewsByEachChallenge(t *testing.T) {
	t.Parallel()
	for _, hostname := range []string{"localhost", rig.HostV4.String()} {
		for _, open := range []string{"httpPort", "tlsPort"} {
			t.Run(hostname+"/"+open, func(t *testing.T) {
				t.Parallel()
				// The authority finds one port closed. If that is the HTTP one, the relay must fall back.
				ports := map[string]uint16{"httpPort": rig.FreePort(), "tlsPort": rig.FreePort()}
				pebble := rig.StartPebble(t, map[string]any{open: ports[open], "certificateValidityPeriod": 18})
				relay := acmeRelay(t, pebble, hostname, ports["tlsPort"], rig.Flags{"http": {fmt.Sprint(":", ports["httpPort"])}})
				first := awaitLeaf(t, relay, pebble.Roots, hostname, nil)
				early := loginTrusting(t, relay, pebble.Roots)
				awaitLeaf(t, relay, pebble.Roots, hostname, first)
				exchange(t, early, loginTrusting(t, relay, pebble.Roots))

				rig.Equal(t, "accounts made", strings.Count(relay.Log.String(), "made an ACME account"), 1)
				rig.Equal(t, "short-lived profile", strings.Contains(pebble.Log.String(), `"profile":"shortlived"`), hostname != "localhost")
				checks := relay.Metric("relayd_derp_closed_connections_total", `reason="acme_challenge"`)
				rig.Equal(t, "checked by TLS-ALPN-01", checks > 0, open == "tlsPort")
			})
		}
	}
}

func TestACMEOutlastsAnOutageAndBindsItsAccount(t *testing.T) {
	t.Parallel()
	port, hmac := rig.FreePort(), rig.RandomBytes(32)
	pebble := rig.StartPebble(t, map[string]any{
		"tlsPort": port, "externalAccountBindingRequired": true,
		"externalAccountMACKeys": map[string]string{"kid-1": base64.RawURLEncoding.EncodeToString(hmac)},
	})
	unbound := acmeRelay(t, pebble, "localhost", rig.FreePort(), nil)
	const refusal = "HMAC key that the authority issued"
	unbound.Log.Await(t, refusal)
	unbound.HangUp(refusal) // The signal ends a pause of five minutes.

	pebble.Down.Store(true)
	relay := acmeRelay(t, pebble, "localhost", port, rig.Flags{
		"acme-eab-kid": {"kid-1"}, "acme-email": {"ops@example.com"},
		"acme-eab-key-file": {rig.WriteFile(t, base64.StdEncoding.EncodeToString(hmac)+"\r\n")},
	})
	relay.Log.Await(t, "503")
	rig.Equal(t, "days left without a certificate", relay.Metric(certificateDaysLeft), 0)
	pebble.Down.Store(false)
	issued := awaitLeaf(t, relay, pebble.Roots, "localhost", nil)
	rig.Equal(t, "over a day left", relay.Metric(certificateDaysLeft) > 1, true)

	pebble.Down.Store(true)
	relay.Restart()
	rig.Equal(t, "the same after a restart", awaitLeaf(t, relay, pebble.Roots, "localhost", nil).Equal(issued), true)
	exchange(t, loginTrusting(t, relay, pebble.Roots), loginTrusting(t, relay, pebble.Roots))

	check, err := dialRelayTLS(relay, &tls.Config{RootCAs: pebble.Roots, ServerName: "localhost", NextProtos: []string{acme.ALPNProto}})
	rig.Check(t, err)
	defer check.Close()
	fmt.Fprint(check, "GET /derp HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: DERP\r\n\r\n")
	reply, _ := io.ReadAll(check)
	rig.Equal(t, "reply on a challenge connection", string(reply), "")
	relay.AwaitMetric(1, "relayd_derp_closed_connections_total", `reason="acme_challenge"`)
}

func TestAutocertCacheIsSharedBothWays(t *testing.T) {
	t.Parallel()
	const hostname = "relay.test"
	pebble, directory := rig.StartPebble(t, nil, "PEBBLE_VA_ALWAYS_VALID=1"), t.TempDir()
	fromAutocert := func() *x509.Certificate {
		manager := &autocert.Manager{
			Prompt: autocert.AcceptTOS,
			Cache:  autocert.DirCache(directory),
			Client: &acme.Client{DirectoryURL: pebble.Directory, HTTPClient: pebble.Client},
		}
		suites := []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256}
		certificate, err := manager.GetCertificate(&tls.ClientHelloInfo{ServerName: hostname, CipherSuites: suites})
		rig.Check(t, err)
		return certificate.Leaf
	}
	theirs := fromAutocert()
	flags := rig.Flags{"derper-cert-dir": {directory}}
	relay := acmeRelay(t, pebble, hostname, rig.FreePort(), flags)
	rig.Equal(t, "serves autocert's", awaitLeaf(t, relay, pebble.Roots, hostname, nil).Equal(theirs), true)

	rig.Check(t, os.Remove(filepath.Join(directory, hostname)))
	relay.Restart()
	ours := awaitLeaf(t, relay, pebble.Roots, hostname, theirs)
	rig.Equal(t, "made an account", strings.Contains(relay.Log.String(), "made an ACME account"), false)
	rig.Equal(t, "autocert serves ours", fromAutocert().Equal(ours), true)

	// derper keeps an IP certificate in other files, and reads them with these calls.
	address := rig.HostV6.String()
	awaitLeaf(t, acmeRelay(t, pebble, address, rig.FreePort(), flags), pebble.Roots, address, nil)
	_, err := tls.LoadX509KeyPair(filepath.Join(directory, "2001.db8..1.crt"), filepath.Join(directory, "2001.db8..1.key"))
	rig.Check(t, err)
	text, err := os.ReadFile(filepath.Join(directory, "acme-account.key"))
	rig.Check(t, err)
	block, _ := pem.Decode(text)
	_, err = x509.ParseECPrivateKey(block.Bytes)
	rig.Check(t, err)
}

func TestClientsStayThroughACertificateReload(t *testing.T) {
	t.Parallel()
	const hostname = "relay.test"
	authority, directory := rig.NewAuthority(t), t.TempDir()
	link := func(name, target string) {
		rig.Check(t, os.Symlink(target, filepath.Join(directory, "draft")))
		rig.Check(t, os.Rename(filepath.Join(directory, "draft"), filepath.Join(directory, name)))
	}
	chainFile, keyFile := authority.Issue(hostname)
	link("cert", chainFile)
	link("key", keyFile)
	flags := rig.Flags{"tls": {"files"}, "cert": {directory + "/cert"}, "key": {directory + "/key"}, "peer-relay": {"off"}}
	relay := rig.StartRelay(t, "auto", rig.Options{Hostname: hostname, Flags: flags})
	early, old := loginTrusting(t, relay, authority.Roots), awaitLeaf(t, relay, authority.Roots, hostname, nil)
	servesOld := func(reason string) {
		relay.Log.Await(t, reason)
		rig.Equal(t, "the old one, when "+reason, awaitLeaf(t, relay, authority.Roots, hostname, nil).Equal(old), true)
	}

	chainFile, keyFile = authority.Issue(hostname)
	link("key", keyFile)
	servesOld("the key does not belong")
	chain, err := os.ReadFile(chainFile)
	rig.Check(t, err)
	rig.Check(t, os.Truncate(chainFile, int64(len(chain)-100)))
	link("cert", chainFile)
	servesOld("a certificate is cut short")
	relay.HangUp("a certificate is cut short")
	leaf, _ := pem.Decode(chain)
	rig.Check(t, os.WriteFile(chainFile, pem.EncodeToMemory(leaf), 0o600))
	servesOld("its issuer's certificate no longer follows it")
	otherChain, otherKey := authority.Issue("other.test")
	link("cert", otherChain)
	link("key", otherKey)
	servesOld("it does not name relay.test")
	link("cert", chainFile)
	link("key", keyFile)
	rig.Check(t, os.WriteFile(chainFile, chain, 0o600))
	renewed := awaitLeaf(t, relay, authority.Roots, hostname, old)
	exchange(t, early, loginTrusting(t, relay, authority.Roots))

	for _, name := range []string{"", "other.test"} {
		connection, err := dialRelayTLS(relay, &tls.Config{ServerName: name, InsecureSkipVerify: true})
		rig.Check(t, err)
		rig.Equal(t, "the default for SNI "+name, connection.ConnectionState().PeerCertificates[0].Equal(renewed), true)
		connection.Close()
	}
}
