package rig

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"strings"
	"sync/atomic"
	"testing"
)

// Pebble is Let's Encrypt's test authority. It stands behind a proxy that can play an outage, and that adds
// two things which Debian's release lacks: a list of profiles, and the Location of a finalized order.
type Pebble struct {
	// Directory is the URL to give a client, and CAFile holds the root of that URL's server.
	Directory, CAFile string
	// Client trusts that server.
	Client *http.Client
	// Roots trusts what it issues.
	Roots *x509.CertPool
	// Log holds pebble's output, and a line for each order's payload.
	Log *Log
	// Down makes it answer every request with 503.
	Down atomic.Bool
	// Intercept sees each request first.
	Intercept atomic.Pointer[Interceptor]
	// Handler passes a request to pebble itself.
	Handler http.Handler
}

// Interceptor says whether it has answered.
type Interceptor func(http.ResponseWriter, *http.Request) bool

// StartPebble starts an authority. The settings are keys of its config file, such as the ports that it
// checks challenges on.
func StartPebble(t testing.TB, settings map[string]any, env ...string) *Pebble {
	t.Helper()
	p := &Pebble{Log: NewLog(t, "pebble"), Roots: x509.NewCertPool()}
	authority := NewAuthority(t)
	chainFile, keyFile := authority.Issue("pebble.test")
	address, management := fmt.Sprint("127.0.0.1:", FreePort()), fmt.Sprint("127.0.0.1:", FreePort())
	config := map[string]any{
		"listenAddress": address, "managementListenAddress": management,
		"certificate": chainFile, "privateKey": keyFile,
		"httpPort": FreePort(), "tlsPort": FreePort(),
	}
	maps.Copy(config, settings)
	text, err := json.Marshal(map[string]any{"pebble": config})
	Check(t, err)
	command := Command("pebble", "-config", WriteFile(t, string(text)))
	command.Env = append(command.Env, "PEBBLE_VA_NOSLEEP=1", "PEBBLE_WFE_NONCEREJECT=0", "PEBBLE_AUTHZREUSE=0")
	command.Env = append(command.Env, env...)
	command.Stdout, command.Stderr = p.Log, p.Log
	Check(t, command.Start())
	t.Cleanup(func() {
		command.Process.Kill()
		command.Wait()
	})

	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: authority.Roots, ServerName: "pebble.test"}}
	fetch := func(url string) []byte {
		reply, err := (&http.Client{Transport: transport}).Get(url)
		if err != nil {
			return nil
		}
		defer reply.Body.Close()
		body, _ := io.ReadAll(reply.Body)
		return body
	}
	Eventually(t, "pebble to start", func() bool {
		return fetch("https://"+address+"/dir") != nil && p.Roots.AppendCertsFromPEM(fetch("https://"+management+"/roots/0"))
	})

	p.Handler = &httputil.ReverseProxy{
		Transport:      transport,
		Rewrite:        func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "https", address },
		ModifyResponse: modernize,
	}
	front := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if p.Down.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		if r.URL.Path == "/order-plz" {
			p.logOrder(r)
		}
		if intercept := p.Intercept.Load(); intercept == nil || *intercept == nil || !(*intercept)(w, r) {
			p.Handler.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(front.Close)
	p.Directory, p.Client = front.URL+"/dir", front.Client()
	p.CAFile = WriteFile(t, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw})))
	return p
}

func (p *Pebble) logOrder(r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	var signed struct{ Payload string }
	json.Unmarshal(body, &signed)
	payload, _ := base64.RawURLEncoding.DecodeString(signed.Payload)
	p.Log.Logf("new order: %s", payload)
}

func modernize(reply *http.Response) error {
	if id, found := strings.CutPrefix(reply.Request.URL.Path, "/finalize-order/"); found {
		reply.Header.Set("Location", "https://"+reply.Request.Host+"/my-order/"+id)
	}
	if reply.Request.URL.Path != "/dir" {
		return nil
	}
	defer reply.Body.Close()
	var directory map[string]any
	if err := json.NewDecoder(reply.Body).Decode(&directory); err != nil {
		return err
	}
	directory["meta"].(map[string]any)["profiles"] = map[string]string{"shortlived": "Six days"}
	body, err := json.Marshal(directory)
	reply.Body, reply.ContentLength = io.NopCloser(bytes.NewReader(body)), -1
	reply.Header.Del("Content-Length")
	return err
}
