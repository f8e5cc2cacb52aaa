package rig

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

// RealDerper is the path of Tailscale's DERP server.
func RealDerper() string {
	return os.Getenv("INTEROP_DERPER")
}

// DropIn is the path of the binary under test, by the name derper.
func DropIn(t testing.TB) string {
	path := filepath.Join(t.TempDir(), "derper")
	Check(t, os.Symlink(program(), path))
	return path
}

// Native is the path of the binary under test, by its own name.
func Native() string {
	return program()
}

// StartServer starts a program, and waits until it listens on a TCP address.
func StartServer(t testing.TB, address netip.AddrPort, env []string, program string, args ...string) *Process {
	t.Helper()
	command := Command(program, args...)
	command.Env = append(command.Env, env...)
	return StartProcess(t, command, func() bool {
		connection, err := net.Dial("tcp", address.String())
		return err == nil && connection.Close() == nil
	})
}

// Crash ends the server with no chance to say goodbye.
func (p *Process) Crash() {
	p.stopped = true
	Check(p.t, p.command.Process.Kill())
	<-p.exited
}

// AwaitEnd waits for the server to end the connection. No message may come first.
func (c *DERPClient) AwaitEnd() {
	c.t.Helper()
	select {
	case message, open := <-c.messages:
		if open {
			c.t.Fatalf("want the connection to end, got %T", message)
		}
	case <-time.After(Patience):
		c.t.Fatal("timed out waiting for the connection to end")
	}
}

// Listeners are the server's listening sockets, such as "udp *:3478", in order.
func (p *Process) Listeners() string {
	p.t.Helper()
	table, err := exec.Command("ss", "-Htulpn").Output()
	Check(p.t, err)
	var found []string
	for line := range strings.Lines(string(table)) {
		if fields := strings.Fields(line); strings.Contains(line, fmt.Sprintf("pid=%d,", p.command.Process.Pid)) {
			found = append(found, fields[0]+" "+fields[4])
		}
	}
	slices.Sort(found)
	return strings.Join(slices.Compact(found), ", ")
}

// Leaf is the certificate that a server shows for a name.
func Leaf(t testing.TB, address netip.AddrPort, name string) *x509.Certificate {
	t.Helper()
	connection, err := tls.Dial("tcp", address.String(), &tls.Config{ServerName: name, InsecureSkipVerify: true})
	Check(t, err)
	defer connection.Close()
	return connection.ConnectionState().PeerCertificates[0]
}

// Page fetches a URL, trusting any certificate and following no redirect. Headers come as names and values.
func Page(t testing.TB, url string, headers ...string) (*http.Response, string) {
	t.Helper()
	request, err := http.NewRequestWithContext(Context(t), "GET", url, nil)
	Check(t, err)
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	transport := http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}
	response, err := transport.RoundTrip(request)
	Check(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	Check(t, err)
	return response, string(body)
}

// WriteSelfSigned writes NAME.crt and NAME.key, as derper's manual mode reads them.
func WriteSelfSigned(t testing.TB, directory, name string) {
	made, writer := sign(t, &x509.Certificate{Subject: pkix.Name{CommonName: name}, DNSNames: []string{name}}, nil), Authority{t: t}
	key, err := x509.MarshalECPrivateKey(made.key)
	Check(t, err)
	Check(t, os.Rename(writer.writePEM("CERTIFICATE", made.certificate.Raw), filepath.Join(directory, name+".crt")))
	Check(t, os.Rename(writer.writePEM("EC PRIVATE KEY", key), filepath.Join(directory, name+".key")))
}
