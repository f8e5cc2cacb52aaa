package interop

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/derp/derpserver"
	"tailscale.com/net/tlsdial"
)

func TestHTTPRoutes(t *testing.T) {
	const cors, response = "Access-Control-Allow-Origin", derpserver.NoContentResponseHeader
	routes := []struct {
		method, path, challenge string
		status                  int
		header, value, body     string
	}{
		{method: "GET", path: "/", status: 200, body: "DERP"},
		{method: "GET", path: "/robots.txt", status: 200, body: "User-agent: *\nDisallow: /"},
		{method: "GET", path: "/derp", status: 426},
		{method: "GET", path: "/derp/probe", status: 200, header: cors, value: "*"},
		{method: "HEAD", path: "/derp/probe", status: 200, header: cors, value: "*"},
		{method: "POST", path: "/derp/probe", status: 405},
		{method: "GET", path: "/derp/latency-check", status: 200, header: cors, value: "*"},
		{method: "GET", path: "/generate_204", status: 204, header: response},
		{method: "GET", path: "/generate_204?t=1", challenge: "ts_a.b-c:1", status: 204, header: response, value: "response ts_a.b-c:1"},
		{method: "GET", path: "/generate_204", challenge: "<b>", status: 204, header: response},
		{method: "GET", path: "/generate_204", challenge: strings.Repeat("a", 65), status: 204, header: response},
		{method: "GET", path: "/metrics", status: 404},
	}
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		secure := rig.StartRelay(t, driver, rig.Options{})
		plain := rig.StartRelay(t, driver, rig.Options{Flags: rig.Flags{"tls": {"off"}}})
		pinned := new(tls.Config)
		tlsdial.SetConfigExpectedCertHash(pinned, strings.TrimPrefix(secure.Region().Nodes[0].CertName, "sha256-raw:"))
		client := http.Client{Timeout: rig.Patience, Transport: &http.Transport{TLSClientConfig: pinned}}
		defer client.CloseIdleConnections()

		for scheme, relay := range map[string]*rig.Relay{"https": secure, "http": plain} {
			for _, route := range routes {
				url := fmt.Sprintf("%s://%v%s", scheme, netip.AddrPortFrom(rig.HostV4, relay.DERPPort), route.path)
				request, err := http.NewRequest(route.method, url, nil)
				rig.Check(t, err)
				if route.challenge != "" {
					request.Header.Set(derpserver.NoContentChallengeHeader, route.challenge)
				}
				answer, err := client.Do(request)
				rig.Check(t, err)
				body, err := io.ReadAll(answer.Body)
				rig.Check(t, err)
				answer.Body.Close()

				what := route.method + " " + url
				rig.Equal(t, what, answer.StatusCode, route.status)
				rig.Equal(t, what+": "+route.header, answer.Header.Get(route.header), route.value)
				if !strings.Contains(string(body), route.body) {
					t.Errorf("%s: no %q in %q", what, route.body, body)
				}
			}
		}
	})
}
