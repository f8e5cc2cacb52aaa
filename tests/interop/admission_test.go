package interop

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/safesocket"
	"tailscale.com/tailcfg"
	"tailscale.com/tsnet"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"
)

const admissionChecks = "relayd_admission_checks_total"

// verifyServer allows one key, over HTTPS and behind a password.
type verifyServer struct {
	t          *testing.T
	member     key.NodePublic
	address    netip.AddrPort
	authority  *rig.Authority
	server     *http.Server
	badGateway atomic.Bool
}

func startVerifyServer(t *testing.T, member key.NodePublic) *verifyServer {
	v := &verifyServer{t: t, member: member, address: netip.AddrPortFrom(rig.Loopback, rig.FreePort()), authority: rig.NewAuthority(t)}
	v.start()
	return v
}

func (v *verifyServer) start() {
	certificate, err := tls.LoadX509KeyPair(v.authority.Issue("localhost"))
	rig.Check(v.t, err)
	listener, err := tls.Listen("tcp", v.address.String(), &tls.Config{Certificates: []tls.Certificate{certificate}})
	rig.Check(v.t, err)
	v.server = &http.Server{Handler: v}
	go v.server.Serve(listener)
	v.t.Cleanup(func() { v.server.Close() })
}

func (v *verifyServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var request tailcfg.DERPAdmitClientRequest
	_, password, _ := r.BasicAuth()
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil || request.Source != rig.HostV4 || password != "sesame/1" {
		v.t.Errorf("a wrong request (%v) with password %q: %+v", err, password, request)
	}
	if v.badGateway.Load() {
		http.Error(w, "no upstream for "+r.URL.String(), http.StatusBadGateway)
		return
	}
	json.NewEncoder(w).Encode(tailcfg.DERPAdmitClientResponse{Allow: request.NodePublic == v.member})
}

func (v *verifyServer) startRelay(driver rig.Driver, failOpen bool) *rig.Relay {
	url := fmt.Sprintf("lab=https://relay:sesame%%2F1@localhost:%d/verify?token=sesame", v.address.Port())
	return rig.StartRelay(v.t, driver, rig.Options{
		Flags: rig.Flags{"verify-url": {url}, "log-level": {"trace"}},
		Env:   []string{"SSL_CERT_FILE=" + v.authority.RootFile, fmt.Sprint("RELAYD_FAIL_OPEN=", failOpen)},
	})
}

func loginAs(t *testing.T, relay *rig.Relay, private key.NodePrivate) *rig.DERPClient {
	t.Helper()
	return rig.Login(t, rig.NewDERPClient(t, relay.Region(), private, nil))
}

func TestAVerifyURLThroughAnOutage(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		member := key.NewNode()
		verifier := startVerifyServer(t, member.Public())
		relay := verifier.startRelay(driver, false)
		client := loginAs(t, relay, member)
		rig.Equal(t, "tenant", relay.Connections(client.Key)[0].Tenant, "lab")
		rig.Contains(t, "the refusal", refusal(t, relay), "does not allow")

		for count, outage := range []func(){func() { verifier.badGateway.Store(true) }, func() { verifier.server.Close() }} {
			outage()
			rig.Contains(t, "the refusal", refusal(t, relay), "verifier is down")
			relay.HangUp("reloaded on SIGHUP")
			relay.AwaitMetric(float64(count+1), admissionChecks, `outcome="remembered"`)
			client.Sync()
		}
		loginAs(t, relay, member)
		relay.Log.Await(t, "502")

		verifier.badGateway.Store(false)
		verifier.member = key.NodePublic{}
		verifier.start()
		relay.HangUp("reloaded on SIGHUP")
		relay.AwaitMetric(2, "relayd_derp_closed_connections_total", `reason="revoked"`)
		rig.Equal(t, "a password in the log", strings.Contains(relay.Log.String(), "sesame"), false)
	})
}

func TestFailOpenIsNotForA502(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		verifier := startVerifyServer(t, key.NodePublic{})
		relay := verifier.startRelay(driver, true)
		verifier.badGateway.Store(true)
		rig.Contains(t, "the refusal", refusal(t, relay), "verifier is down")
		verifier.server.Close()
		rig.Dial(t, relay.Region()).Deliver(rig.Dial(t, relay.Region()), []byte("hello"))
		rig.Equal(t, "checks that failed open", relay.Metric(admissionChecks, `outcome="fail_open"`), 2)
	})
}

// serveLocalAPI puts a node's LocalAPI on a Unix socket, as tailscaled does, and returns what stops both.
func serveLocalAPI(t *testing.T, node *tsnet.Server, path string) (stop func()) {
	client, err := node.LocalClient()
	rig.Check(t, err)
	listener, err := safesocket.Listen(path)
	rig.Check(t, err)
	t.Cleanup(func() { listener.Close() })
	splice := func(outer net.Conn) {
		defer outer.Close()
		if inner, err := client.Dial(t.Context(), "tcp", "local-tailscaled.sock:80"); err == nil {
			defer inner.Close()
			go io.Copy(outer, inner)
			io.Copy(inner, outer)
		}
	}
	go func() {
		for outer, err := listener.Accept(); err == nil; outer, err = listener.Accept() {
			go splice(outer)
		}
	}()
	return func() {
		listener.Close()
		node.Close()
	}
}

func TestATailscaledSocketAcrossARestart(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		socket := filepath.Join(t.TempDir(), "s")
		relay := rig.StartRelay(t, driver, rig.Options{Flags: rig.Flags{"tailscaled-socket": {"home=" + socket}}})
		rig.Contains(t, "the refusal", refusal(t, relay), "verifier is down")
		tailnet := rig.StartTailnet(t, &testcontrol.Server{DERPMap: relay.DERPMap()})
		daemon := tailnet.Join("daemon")
		stop := serveLocalAPI(t, daemon.Server, socket)
		first := tailnet.Join("first")
		awaitAdmission(t, relay, first)
		rig.Equal(t, "tenant", relay.Connections(first.Key())[0].Tenant, "home")
		rig.Contains(t, "the refusal", refusal(t, relay), "does not know")

		// Without control the new one has no netmap, and answers that it knows nobody.
		stop()
		tailnet.Stop()
		log := rig.NewLog(t, "the restarted daemon").Logf
		restarted := &tsnet.Server{Hostname: "daemon", Dir: daemon.Dir, ControlURL: daemon.ControlURL, Logf: log, UserLogf: log}
		t.Cleanup(func() { restarted.Close() })
		serveLocalAPI(t, restarted, socket)
		rig.Contains(t, "the refusal", refusal(t, relay), "verifier is down")
		relay.HangUp("reloaded on SIGHUP")
		rig.Eventually(t, "a recheck", func() bool { return relay.Metric(admissionChecks, `outcome="remembered"`) > 0 })

		tailnet.Start()
		awaitAdmission(t, relay, tailnet.Join("second"))
		rig.Contains(t, "the refusal", refusal(t, relay), "does not know")
		rig.Equal(t, "revoked", relay.Metric("relayd_derp_closed_connections_total", `reason="revoked"`), 0)
	})
}
