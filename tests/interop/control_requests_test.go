package interop

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/tailcfg"
)

func TestRetryAfterIsObeyed(t *testing.T) {
	t.Parallel()
	const wait = 2 * time.Second
	// The second map request is the one that names the home region.
	for name, busy := range map[string]struct {
		path        string
		nth, status int
	}{
		"key":      {"/key", 1, 503},
		"upgrade":  {"/ts2021", 1, 429},
		"register": {"/machine/register", 1, 429},
		"stream":   {"/machine/map", 1, 503},
		"home":     {"/machine/map", 2, 429},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			control := rig.StartMockControl(t)
			relay := control.NewRelay("epoll", authKey, nil)
			var seen atomic.Int32
			var refused atomic.Pointer[time.Time]
			control.Change(func(s *rig.MockState) {
				s.Intercept = func(w http.ResponseWriter, r *http.Request, _ bool) bool {
					if at := refused.Load(); at != nil && time.Since(*at) < wait {
						t.Errorf("%s came after %v", r.URL.Path, time.Since(*at))
					}
					if r.URL.Path != busy.path || int(seen.Add(1)) != busy.nth {
						return false
					}
					refused.Store(new(time.Now()))
					w.Header().Set("Retry-After", "2")
					http.Error(w, "busy", busy.status)
					return true
				}
			})
			relay.Start()
			control.AwaitRelay()
			relay.Log.Await(t, "asked to wait 2 s")
			state := control.State()
			rig.Equal(t, "registrations", len(state.Registrations), 1)
			if version := state.Registrations[0].Version; version < tailcfg.CurrentCapabilityVersion {
				t.Errorf("relayd claims capability version %d", version)
			}
		})
	}
}

func TestControlsPingsAreAnswered(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		m := startMember(t, driver, authKey)
		var plain, noise, foreign atomic.Int32
		other := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { foreign.Add(1) }))
		defer other.Close()
		m.control.Change(func(s *rig.MockState) {
			s.Intercept = func(_ http.ResponseWriter, r *http.Request, overNoise bool) bool {
				if r.Method == "HEAD" && r.URL.RequestURI() == "/ping?id=1" && !overNoise {
					plain.Add(1)
				} else if r.Method == "HEAD" && r.URL.RequestURI() == "/ping?id=2" && overNoise {
					noise.Add(1)
				}
				return r.URL.Path == "/ping"
			}
		})
		for _, ping := range []tailcfg.PingRequest{
			{URL: other.URL},
			{URL: "no URL"},
			{URL: m.control.URL + "/ping?id=0", Types: "c2n", Payload: []byte("no request")},
			{URL: m.control.URL + "/ping?id=1"},
			{URL: m.control.URL + "/ping?id=1"},
			{URL: "https://unused/ping?id=2", URLIsNoise: true},
		} {
			m.control.Send(&tailcfg.MapResponse{KeepAlive: true, PingRequest: &ping})
		}
		rig.Eventually(t, "both answers", func() bool { return plain.Load() > 0 && noise.Load() > 0 })
		m.relay.AwaitTailnet("the relay to be well", isWell)
		m.relay.Stop()
		rig.Equal(t, "answers to a repeated ping", plain.Load(), 1)
		rig.Equal(t, "plain requests to another server", foreign.Load(), 0)
	})
}

func TestC2N(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		tailnet := grantingTailnet(t)
		tailnet.StartRelay(driver, rig.Options{})
		node := tailnet.AwaitRelay().Key
		ask := func(path string, body io.Reader) (status int, text string) {
			request, err := http.NewRequest("POST", path, body)
			rig.Check(t, err)
			var answered atomic.Bool
			rig.Check(t, tailnet.Control.SendC2N(node, request, func(response *http.Response) {
				answer, _ := io.ReadAll(response.Body)
				status, text = response.StatusCode, string(answer)
				answered.Store(true)
			}))
			rig.Eventually(t, "an answer to "+path, answered.Load)
			return status, text
		}
		// The second has no length, and so goes in chunks.
		for _, body := range []io.Reader{strings.NewReader("hello"), io.MultiReader(strings.NewReader("hello"))} {
			status, text := ask("/echo", body)
			rig.Equal(t, "status", status, 200)
			rig.Equal(t, "echo", text, "hello")
		}
		status, _ := ask("/debug/netmap", nil)
		rig.Equal(t, "status of another path", status, 400)
	})
}

func TestDisableRelayServer(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		m := startMember(t, driver, authKey)
		m.peer.Connect(m.relay.Region())
		vni := m.peer.Allocate(m.node)

		m.control.ChangeRelay(func(node *tailcfg.Node) {
			node.CapMap = tailcfg.NodeCapMap{tailcfg.NodeAttrDisableRelayServer: nil}
		})
		awaitProblem(m.relay, "disable-relay-server")
		rig.Equal(t, "VNI that ended", m.relay.AwaitOutcome("ended").VNI, vni)
		m.peer.Ask(m.node)
		rig.Contains(t, "the reason", m.relay.AwaitOutcome("denied").Reason, "relay_disabled")
		m.relay.AwaitMetric(0, endpoints)

		m.control.ChangeRelay(func(node *tailcfg.Node) { node.CapMap = nil })
		m.relay.AwaitTailnet("the problem to clear", isWell)
		m.peer.Allocate(m.node)
	})
}

func TestControlsHealthMessagesAreShown(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		type messages = map[tailcfg.DisplayMessageID]*tailcfg.DisplayMessage
		m := startMember(t, driver, authKey)
		m.control.Send(&tailcfg.MapResponse{Health: []string{"too old\nforged " + authKey}})
		awaitProblem(m.relay, `too old\nforged [auth key]`)
		m.relay.Log.Await(t, "the control server says: too old")
		// tailcfg cannot write an empty list.
		m.control.Send(map[string][]string{"Health": {}})
		m.relay.AwaitTailnet("the problem to clear", isWell)

		m.control.Send(&tailcfg.MapResponse{DisplayMessages: messages{
			"a": {Title: "Trial", Text: "It ends soon.", PrimaryAction: &tailcfg.DisplayMessageAction{URL: "https://example.com/pay"}},
			"b": {Title: "Second"},
		}})
		awaitProblem(m.relay, "Trial: It ends soon: https://example.com/pay")
		m.control.Send(&tailcfg.MapResponse{DisplayMessages: messages{"a": nil}})
		m.relay.AwaitTailnet("one message to remain", func(s rig.TailnetStatus) bool {
			return s.Problem == "the control server says: Second" && s.State == "connected"
		})
		m.control.Send(&tailcfg.MapResponse{DisplayMessages: messages{"*": nil}})
		m.relay.AwaitTailnet("the problem to clear", isWell)
		rig.Equal(t, "log lines of one message", strings.Count(m.relay.Log.String(), "says: Second"), 1)
	})
}
