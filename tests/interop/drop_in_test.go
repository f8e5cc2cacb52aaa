package interop

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/net/stun"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// derperLine is one command line, which the tests give to derper and to relayd.
type derperLine struct {
	t                  *testing.T
	address            netip.AddrPort
	httpPort, stunPort uint16
	directory          string
	args, env          []string
}

// newDerperLine serves TLS with a self-signed certificate, unless the further flags say otherwise.
func newDerperLine(t *testing.T, ip netip.Addr, further ...string) *derperLine {
	l := &derperLine{t: t, address: netip.AddrPortFrom(ip, rig.FreePort()), directory: t.TempDir()}
	l.httpPort, l.stunPort = rig.FreePort(), rig.FreePort()
	l.args = append([]string{
		"-a", l.address.String(), fmt.Sprint("--http-port=", l.httpPort), "--stun-port", fmt.Sprint(l.stunPort),
		"-hostname=" + ip.String(), "-certmode", "manual", "-certdir", l.directory,
		"-c", filepath.Join(l.directory, "keys", "derper.key"), "-mesh-psk-file=",
	}, further...)
	return l
}

func (l *derperLine) start(program string) *rig.Process {
	return rig.StartServer(l.t, l.address, l.env, program, l.args...)
}

func (l *derperLine) url(path string) string {
	return fmt.Sprint("https://", l.address, path)
}

// region pins the certificate that is being served.
func (l *derperLine) region(hostname string) *tailcfg.DERPRegion {
	return &tailcfg.DERPRegion{RegionID: 1, Nodes: []*tailcfg.DERPNode{{
		Name: "node", RegionID: 1, HostName: hostname, IPv4: l.address.Addr().String(), IPv6: "none",
		DERPPort: int(l.address.Port()),
		CertName: fmt.Sprintf("sha256-raw:%x", sha256.Sum256(rig.Leaf(l.t, l.address, hostname).Raw)),
	}}}
}

func (l *derperLine) files() map[string]string {
	files := map[string]string{}
	rig.Check(l.t, filepath.WalkDir(l.directory, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			content, _ := os.ReadFile(path)
			files[path] = string(content)
		}
		return err
	}))
	return files
}

func (l *derperLine) varz() map[string]float64 {
	return l.varzAt(l.url(""))
}

// varzAt holds each series with its labels.
func (l *derperLine) varzAt(server string) map[string]float64 {
	_, page := rig.Page(l.t, server+"/debug/varz")
	series := map[string]float64{}
	for line := range strings.Lines(page) {
		if name, value, _ := strings.Cut(strings.TrimSpace(line), " "); name != "#" {
			number, err := strconv.ParseFloat(value, 64)
			rig.Check(l.t, err)
			series[name] += number
		}
	}
	return series
}

func TestDropInKeepsTheKeyAndThePin(t *testing.T) {
	t.Parallel()
	for name, programs := range map[string][]string{
		"from derper": {rig.RealDerper(), rig.DropIn(t)},
		"and back":    {rig.DropIn(t), rig.RealDerper()},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			line := newDerperLine(t, rig.HostV4)
			first := line.start(programs[0])
			region := line.region(rig.HostV4.String())
			serverKey, files := rig.Dial(t, region).ServerPublicKey(), line.files()
			first.Stop()

			second := line.start(programs[1])
			a, b := rig.Dial(t, region), rig.Dial(t, region)
			a.Deliver(b, []byte("as before"))
			rig.Equal(t, "the server's key", a.ServerPublicKey(), serverKey)
			rig.Equal(t, "the files are untouched", maps.Equal(line.files(), files), true)
			second.Log.Await(t, region.Nodes[0].CertName)
		})
	}
}

func TestDropInServesTheCertificateInAnAutocertCache(t *testing.T) {
	t.Parallel()
	authority := httptest.NewTLSServer(http.NotFoundHandler())
	defer authority.Close()
	line := newDerperLine(t, rig.Loopback, "-certmode=letsencrypt", "-hostname=localhost")
	line.address = netip.MustParseAddrPort("127.0.0.44:443")
	line.args = append(line.args, "-a", "127.0.0.44:https")
	issuer := rig.NewAuthority(t)
	line.env = []string{"RELAYD_ACME_DIRECTORY=" + authority.URL, "SSL_CERT_FILE=" + issuer.RootFile}
	chain, private := issuer.Issue("localhost")
	rig.Check(t, os.WriteFile(filepath.Join(line.directory, "localhost"), concatenate(t, private, chain), 0o600))

	line.start(rig.DropIn(t))
	rig.Equal(t, "the issuer", rig.Leaf(t, line.address, "localhost").Issuer.CommonName, "interop intermediate")
}

func concatenate(t *testing.T, paths ...string) (all []byte) {
	for _, path := range paths {
		content, err := os.ReadFile(path)
		rig.Check(t, err)
		all = append(all, content...)
	}
	return all
}

func TestDropInListensWhereDerperDoes(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		sockets int
		flags   string
	}{
		"one address":     {3, ""},
		"every interface": {3, "-a :PORT"},
		"0.0.0.0":         {3, "-a 0.0.0.0:PORT"},
		"plain":           {2, "-certmode letsencrypt"},
		"DERP alone":      {1, "-stun=false -http-port -1"},
		"dev":             {2, "-certmode letsencrypt -dev"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			line := newDerperLine(t, rig.HostV4)
			line.args = append(line.args, strings.Fields(strings.ReplaceAll(test.flags, "PORT", fmt.Sprint(line.address.Port())))...)
			if name == "dev" {
				line.address = netip.AddrPortFrom(rig.HostV4, 3340)
			}
			derper := line.start(rig.RealDerper())
			rig.Eventually(t, "derper's ports", func() bool { return strings.Count(derper.Listeners(), ",") == test.sockets-1 })
			wanted := derper.Listeners()
			derper.Stop()
			relayd := line.start(rig.DropIn(t))
			relayd.Log.Await(t, "is serving")
			rig.Equal(t, "listeners", relayd.Listeners(), wanted)
		})
	}
}

func TestDropInAnswersAsDerperDoes(t *testing.T) {
	t.Parallel()
	answers := func(program string, flags []string) (seen []string) {
		line := newDerperLine(t, rig.HostV4, flags...)
		line.env = []string{"TS_DEBUG_KEY_PATH=" + rig.WriteFile(t, "sesame\n")}
		if slices.Contains(flags, "-derp=false") {
			line.env = append(line.env, "TS_DEBUG_TRUSTED_CIDRS=10.0.0.0/8, 192.0.2.0/24")
		}
		defer line.start(program).Stop()
		var names map[string][]netip.Addr
		rig.Eventually(t, "bootstrap DNS", func() bool {
			_, body := rig.Page(t, line.url("/bootstrap-dns?q=localhost"))
			return json.Unmarshal([]byte(body), &names) == nil && slices.Contains(names["localhost"], rig.Loopback)
		})
		_, list := rig.Page(t, line.url("/bootstrap-dns"))
		seen = append(seen, fmt.Sprint("published ", strings.Contains(list, "localhost")))
		for _, path := range []string{"/", "/derp", "/derp/probe", "/debug/varz", "/debug/varz?debugkey=sesame", "/debug/varz?debugkey=no"} {
			direct, _ := rig.Page(t, line.url(path))
			proxied, _ := rig.Page(t, line.url(path), "X-Forwarded-For", "127.0.0.1")
			seen = append(seen, fmt.Sprint(path, " ", direct.StatusCode, proxied.StatusCode, " ", direct.Header.Get("Location")))
		}
		plain, _ := rig.Page(t, fmt.Sprintf("http://%v:%d/debug/varz", rig.HostV4, line.httpPort))
		return append(seen, fmt.Sprint("plain ", plain.StatusCode))
	}
	for _, flags := range [][]string{
		{"-bootstrap-dns-names=localhost", "-home=blank"},
		{"-unpublished-bootstrap-dns-names=localhost", "-home=https://example.test/", "-derp=false"},
	} {
		got, want := answers(rig.DropIn(t), flags), answers(rig.RealDerper(), flags)
		rig.Equal(t, "answers", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestDropInCountsAsDerperDoes(t *testing.T) {
	t.Parallel()
	exercise := func(program string) *derperLine {
		line := newDerperLine(t, rig.Loopback)
		line.start(program)
		region := line.region(rig.Loopback.String())
		a, b, twin := rig.Dial(t, region), rig.Dial(t, region), key.NewNode()
		for range 2 {
			rig.Login(t, rig.NewDERPClient(t, region, twin, nil))
		}
		second := region.Clone()
		second.Nodes = append(second.Nodes, second.Nodes[0].Clone())
		second.Nodes[0].DERPPort = int(rig.FreePort())
		rig.Dial(t, second)
		a.NotePreferred(true)
		a.Deliver(b, make([]byte, 1000))
		b.Deliver(a, make([]byte, 24))
		rig.Check(t, a.Send(key.NewNode().Public(), append([]byte("TS💬"), make([]byte, 94)...)))
		rig.Expect[derp.PeerGoneMessage](a)
		a.Sync()
		rig.Page(t, line.url("/bootstrap-dns?q=a.test"))
		socket := rig.DialUDP(t, netip.AddrPortFrom(rig.Loopback, line.stunPort))
		socket.Send([]byte("not STUN"))
		socket.Send(stun.Request(stun.NewTxID()))
		rig.Eventually(t, "the STUN reply", func() bool { return line.varz()[`stun_requests{disposition="success"}`] == 1 })
		return line
	}
	relayd, derper := exercise(rig.DropIn(t)), exercise(rig.RealDerper())
	shared := regexp.MustCompile(`^(derp|stun|bootstrap_dns)_`)
	var differences string
	defer func() { rig.Equal(t, "differences", differences, "") }()
	rig.Eventually(t, "equal counts", func() bool {
		got, want := relayd.varz(), derper.varz()
		differences = ""
		for name, value := range got {
			if shared.MatchString(name) && name != "derp_current_file_descriptors" && value != want[name] {
				differences += fmt.Sprintf("%s is %v, not %v\n", name, value, want[name])
			}
		}
		return differences == ""
	})

	manual := string(concatenate(t, "../../docs/migration.md"))
	families := func(line *derperLine) map[string]bool {
		names := map[string]bool{}
		for name := range line.varz() {
			names[regexp.MustCompile(`(_bucket|_sum|_count)?(\{.*)?$`).ReplaceAllString(name, "")] = true
		}
		return names
	}
	got, want := families(relayd), families(derper)
	for name := range got {
		rig.Equal(t, "derper has "+name, want[name], true)
	}
	for name := range want {
		if shared.MatchString(name) && !got[name] && !strings.Contains(manual, "`"+name) {
			t.Errorf("%s is neither served nor listed in the manual", name)
		}
	}
}

func TestDropInAdmitsOnlyWhomEveryCheckAdmits(t *testing.T) {
	t.Parallel()
	verifier := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"Allow":true}`)
	}))
	defer verifier.Close()
	unreachable := fmt.Sprint("http://127.0.0.1:", rig.FreePort())
	socket, err := net.Listen("unix", filepath.Join(t.TempDir(), "s"))
	rig.Check(t, err)
	defer socket.Close()
	var questions atomic.Int32
	go http.Serve(socket, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		questions.Add(1)
		http.NotFound(w, r)
	}))
	for flags, admitted := range map[string]bool{
		verifier.URL: true,
		unreachable:  true,
		unreachable + " -verify-client-url-fail-open=false":                 false,
		verifier.URL + " -verify-clients -socket " + socket.Addr().String(): false,
	} {
		for _, program := range []string{rig.RealDerper(), rig.DropIn(t)} {
			line := newDerperLine(t, rig.Loopback, strings.Fields("-verify-client-url "+flags)...)
			line.start(program)
			before := questions.Load()
			message, _ := rig.NewDERPClient(t, line.region(rig.Loopback.String()), key.NewNode(), nil).Recv()
			_, welcomed := message.(derp.ServerInfoMessage)
			rig.Equal(t, program+" admits with "+flags, welcomed, admitted)
			rig.Equal(t, program+" asks the socket", questions.Load() > before, strings.Contains(flags, "-socket"))
		}
	}
}

func TestDropInReadsItsRateConfigAgainOnSIGHUP(t *testing.T) {
	t.Parallel()
	config := rig.WriteFile(t, `{"PerClientRateLimitBytesPerSec": 1}`)
	line := newDerperLine(t, rig.Loopback, "-rate-config", config)
	relayd := line.start(rig.DropIn(t))
	region := line.region(rig.Loopback.String())
	a, b := rig.Dial(t, region), rig.Dial(t, region)
	a.Deliver(b, make([]byte, 1000))
	rig.Equal(t, "the burst", line.varz()["derp_rate_limit_per_client_burst_bytes"], 65568)

	rig.Check(t, os.WriteFile(config, []byte("{"), 0o600))
	relayd.HangUp("expected JSON")
	rig.Equal(t, "the rate", line.varz()["derp_rate_limit_per_client_bytes_per_second"], 1)

	rig.Check(t, os.WriteFile(config, []byte("{}"), 0o600))
	relayd.HangUp("reloaded on SIGHUP")
	rig.Equal(t, "the rate", line.varz()["derp_rate_limit_per_client_bytes_per_second"], 0)
	for range 5 {
		a.Deliver(b, make([]byte, 60000))
	}
}
