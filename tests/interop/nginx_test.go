package interop

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

const proxiedName = "relay.example.com"

// proxied is a relay behind nginx, both set up as a section of the manual says.
type proxied struct {
	relay  *rig.Relay
	port   uint16
	config *tls.Config
}

// startProxied changes only ports and paths, and then makes the edits, which are pairs of old and new text.
func startProxied(t *testing.T, driver rig.Driver, heading string, edits ...string) proxied {
	t.Helper()
	manual, err := os.ReadFile("../../docs/proxies.md")
	rig.Check(t, err)
	blocks := regexp.MustCompile("(?s)## " + heading + "\n.*?```sh\nrelayd (.*?)```.*?```nginx\n(.*?)```").FindStringSubmatch(string(manual))
	if blocks == nil {
		t.Fatalf("the manual has no command and config under %q", heading)
	}

	authority, port, upstream := rig.NewAuthority(t), rig.FreePort(), fmt.Sprint("127.0.0.1:", rig.FreePort())
	chain, private := authority.Issue(proxiedName)
	local := strings.NewReplacer(append(edits, "127.0.0.1:3340", upstream, "listen 443", fmt.Sprint("listen ", port),
		"/etc/ssl/relay/fullchain.pem", chain, "/etc/ssl/relay/privkey.pem", private)...)
	flags := rig.Flags{"tls": {"files"}, "cert": {chain}, "key": {private}}
	for words := strings.Fields(strings.ReplaceAll(local.Replace(blocks[1]), "\\", "")); len(words) > 0; words = words[2:] {
		flags[strings.TrimPrefix(words[0], "--")] = words[1:2]
	}
	delete(flags, "verify-url") // No Headscale runs here.
	relay := rig.StartRelay(t, driver, rig.Options{Flags: flags})

	// In place of the system's directories, which a test must not write to.
	directory, ownPaths := t.TempDir(), "http { access_log off;"
	for _, use := range []string{"client_body", "proxy", "fastcgi", "uwsgi", "scgi"} {
		ownPaths += fmt.Sprintf(" %s_temp_path %s;", use, directory)
	}
	config := "load_module /usr/lib/nginx/modules/ngx_stream_module.so; daemon off; master_process off; pid nginx.pid; events {}\n" +
		strings.Replace(local.Replace(blocks[2]), "http {", ownPaths, 1)
	rig.StartProcess(t, rig.Command("/usr/sbin/nginx", "-p", directory, "-c", rig.WriteFile(t, config)), func() bool {
		conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", port))
		return err == nil && conn.Close() == nil
	})
	return proxied{relay, port, &tls.Config{RootCAs: authority.Roots, ServerName: proxiedName}}
}

func (p proxied) region() *tailcfg.DERPRegion {
	node := &tailcfg.DERPNode{Name: "1", HostName: proxiedName, IPv4: rig.HostV4.String(), IPv6: "none", DERPPort: int(p.port)}
	return &tailcfg.DERPRegion{RegionID: 1, Nodes: []*tailcfg.DERPNode{node}}
}

func (p proxied) url(scheme, path string) string {
	return fmt.Sprintf("%s://%v:%d%s", scheme, rig.HostV4, p.port, path)
}

func (p proxied) get(t *testing.T, path string) (int, string, error) {
	client := http.Client{Timeout: rig.Patience, Transport: &http.Transport{TLSClientConfig: p.config, DisableKeepAlives: true}}
	request, err := http.NewRequest("GET", p.url("https", path), nil)
	rig.Check(t, err)
	request.Header.Set("Upgrade", "DERP")
	response, err := client.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return response.StatusCode, string(body), err
}

func TestNginx(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		for _, heading := range []string{"nginx ends TLS", "nginx passes TLS through"} {
			p := startProxied(t, driver, heading)
			native := rig.Login(t, rig.NewDERPClient(t, p.region(), key.NewNode(), p.config))
			dialBrowser(t, p.url("wss", "/derp"), p.config).exchange(native, 60_000)
			clients := p.relay.Sessions().Clients
			rig.Equal(t, heading+": clients", len(clients), 2)
			for _, client := range clients {
				// Neither nginx's address, nor the one that the browser's own header claims.
				rig.Equal(t, heading+": address", client.Address.Addr(), rig.HostV4)
			}
			status, _, err := p.get(t, "/derp/probe")
			rig.Check(t, err)
			rig.Equal(t, heading+": probe", status, 200)
		}
	})
}

func TestNginxMistakesAreExplained(t *testing.T) {
	t.Parallel()
	for _, mistake := range []struct{ heading, right, wrong, reason, fix string }{
		{"nginx ends TLS", "proxy_set_header Upgrade $http_upgrade;", "", "missing_upgrade", "pass the Upgrade and Connection"},
		{"nginx ends TLS", "proxy_pass http:", "proxy_pass https:", "tls_to_plain_port", "connect with http://"},
		{"nginx passes TLS through", "--trusted-proxy 127.0.0.1", "--trusted-proxy 10.0.0.0/8", "unexpected_proxy_header", "list it in trusted-proxy"},
		{"nginx passes TLS through", "proxy_protocol on;", "", "bad_proxy_header", "Turn the PROXY protocol on"},
	} {
		t.Run(mistake.reason, func(t *testing.T) {
			t.Parallel()
			p := startProxied(t, "epoll", mistake.heading, mistake.right, mistake.wrong)
			for range 3 {
				p.get(t, "/derp")
			}
			rig.Eventually(t, "three closes", func() bool {
				return p.relay.Metric(closedConnections, `reason="`+mistake.reason+`"`) >= 3
			})
			p.relay.Stop()
			rig.Equal(t, "messages", strings.Count(p.relay.Log.String(), mistake.fix), 1)
		})
	}
}
