package interop

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"
)

// member is a relay that has joined a mock control server, and one peer.
type member struct {
	control *rig.MockControl
	relay   *rig.Relay
	node    *tailcfg.Node
	peer    *rig.MockPeer
}

func startMember(t *testing.T, driver rig.Driver, authKey string) member {
	t.Helper()
	control := rig.StartMockControl(t)
	peer := control.AddPeer()
	relay := control.NewRelay(driver, authKey, nil)
	relay.Start()
	return member{control, relay, control.AwaitRelay(), peer}
}

func (m member) expire() {
	m.control.ChangeRelay(func(node *tailcfg.Node) { node.KeyExpiry = time.Now().Add(-time.Minute) })
}

func (m member) onRegister(answer func(*tailcfg.RegisterRequest) tailcfg.RegisterResponse) {
	m.control.Change(func(s *rig.MockState) { s.Register = answer })
}

// awaitNewKey waits until both sides agree on another node key.
func (m member) awaitNewKey() *tailcfg.Node {
	m.relay.AwaitTailnet("a new node key", func(s rig.TailnetStatus) bool {
		return isWell(s) && s.NodeKey != m.node.Key && s.NodeKey == m.control.State().Relay.Key
	})
	return m.control.AwaitRelay()
}

func isWell(status rig.TailnetStatus) bool {
	return status.State == "connected" && status.Problem == ""
}

func awaitProblem(relay *rig.Relay, part string) rig.TailnetStatus {
	return relay.AwaitTailnet("the problem "+part, func(s rig.TailnetStatus) bool { return strings.Contains(s.Problem, part) })
}

func TestADeletedRelayStaysOut(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		m := startMember(t, driver, authKey)
		m.peer.Connect(m.relay.Region())
		vni := m.peer.Allocate(m.node)

		m.control.DeleteRelay()
		status := awaitProblem(m.relay, "was deleted")
		rig.Equal(t, "state", status.State, "rejected")
		rig.Equal(t, "peers", status.Peers, 0)
		m.relay.Log.Await(t, "restart it with a new auth key")
		rig.Equal(t, "VNI that ended", m.relay.AwaitOutcome("ended").VNI, vni)
		rig.Eventually(t, "the peer to lose DERP", func() bool { return len(m.relay.Connections(m.peer.Node.Public())) == 0 })

		m.control.Stop()
		m.relay.Crash()
		m.relay.Start()
		rig.Equal(t, "peers in the stored netmap", awaitProblem(m.relay, "cannot follow").Peers, 0)
		refusal(t, m.relay)
		m.control.Start()
		awaitProblem(m.relay, "was deleted")
		rig.Equal(t, "registrations", len(m.control.State().Registrations), 1)

		m.relay.Env = []string{"TS_AUTHKEY=" + authKey + "-new"}
		m.relay.Restart()
		node := m.awaitNewKey()
		rig.Equal(t, "old node key", m.control.State().Registrations[1].OldNodeKey, key.NodePublic{})
		m.peer.Connect(m.relay.Region())
		m.peer.Allocate(node)
	})
}

func TestADeletionThatLeavesTheStreamOpen(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		m := startMember(t, driver, authKey)
		m.control.Change(func(s *rig.MockState) { s.Relay = nil })
		m.control.Send(&tailcfg.MapResponse{PeersRemoved: []tailcfg.NodeID{m.node.ID}})
		rig.Equal(t, "peers", awaitProblem(m.relay, "was deleted").Peers, 0)
	})
}

func TestAnAuthKeyFromBeforeTheDeletionDoesNotUndoIt(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		m := startMember(t, driver, authKey)
		m.relay.Env = []string{"TS_AUTHKEY=" + authKey + "-rotated"}
		m.relay.Restart()
		m.relay.AwaitTailnet("the relay to connect", isWell)
		m.relay.Stop()
		m.control.DeleteRelay()
		m.relay.Start()
		rig.Equal(t, "peers", awaitProblem(m.relay, "was deleted").Peers, 0)
		rig.Equal(t, "registrations", len(m.control.State().Registrations), 1)

		m.onRegister(func(*tailcfg.RegisterRequest) tailcfg.RegisterResponse {
			return tailcfg.RegisterResponse{AuthURL: m.control.URL + "/login"}
		})
		m.relay.Env = nil
		m.relay.Restart()
		rig.Equal(t, "state", awaitProblem(m.relay, "/login").State, "needs_login")
	})
}

func TestOtherRefusalsOfANetmapAreNoDeletion(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		m := startMember(t, driver, authKey)
		for path, status := range map[string]int{"/machine/map": 500, "/key": 404, "/ts2021": 404} {
			m.control.Change(func(s *rig.MockState) {
				s.Intercept = func(w http.ResponseWriter, r *http.Request, _ bool) bool {
					if r.URL.Path == path {
						http.Error(w, "no "+path, status)
					}
					return r.URL.Path == path
				}
			})
			m.relay.Restart()
			rig.Equal(t, "peers", awaitProblem(m.relay, "no "+path).Peers, 1)
		}
		m.control.Change(func(s *rig.MockState) { s.Intercept = nil })
		m.relay.AwaitTailnet("the relay to connect", isWell)
		rig.Equal(t, "registrations", len(m.control.State().Registrations), 1)
	})
}

// spentKey answers as a server does whose one-off auth key has been used.
func spentKey(expired key.NodePublic, withoutKey func(*tailcfg.RegisterRequest) tailcfg.RegisterResponse) func(*tailcfg.RegisterRequest) tailcfg.RegisterResponse {
	return func(request *tailcfg.RegisterRequest) tailcfg.RegisterResponse {
		switch {
		case request.Auth != nil:
			return tailcfg.RegisterResponse{Error: "authkey already used"}
		case request.NodeKey == expired:
			return tailcfg.RegisterResponse{NodeKeyExpired: true}
		case request.OldNodeKey != expired:
			return tailcfg.RegisterResponse{Error: "unknown node"}
		}
		return withoutKey(request)
	}
}

func TestAnExpiredKeyIsRenewedWithoutTheSpentAuthKey(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		m := startMember(t, driver, authKey)
		var opened atomic.Bool
		m.onRegister(spentKey(m.node.Key, func(request *tailcfg.RegisterRequest) (response tailcfg.RegisterResponse) {
			if request.Followup == "" || !opened.Load() {
				response.AuthURL = m.control.URL + "/login"
			}
			return response
		}))
		m.expire()
		awaitProblem(m.relay, "/login")
		opened.Store(true)
		node := m.awaitNewKey()
		m.peer.Connect(m.relay.Region())
		m.peer.Allocate(node)
	})
}

func TestAnExpiredKeyCanBeExtended(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		m := startMember(t, driver, authKey)
		m.onRegister(spentKey(m.node.Key, func(*tailcfg.RegisterRequest) tailcfg.RegisterResponse {
			return tailcfg.RegisterResponse{AuthURL: m.control.URL + "/login"}
		}))
		m.expire()
		awaitProblem(m.relay, "/login")
		// This fails unless the stream is still open.
		m.control.ChangeRelay(func(node *tailcfg.Node) { node.KeyExpiry = time.Time{} })
		status := m.relay.AwaitTailnet("the relay to recover", isWell)
		rig.Equal(t, "node key", status.NodeKey, m.node.Key)
		rig.Equal(t, "login link", status.LoginURL, "")
	})
}

// The server knows only the new key then, and calls the old one deleted.
func TestARenewalThatEndsWhileTheRelayIsDownIsNoDeletion(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		m := startMember(t, driver, authKey)
		m.onRegister(spentKey(m.node.Key, func(*tailcfg.RegisterRequest) tailcfg.RegisterResponse {
			return tailcfg.RegisterResponse{AuthURL: m.control.URL + "/login"}
		}))
		m.expire()
		awaitProblem(m.relay, "/login")
		m.relay.Crash()
		m.control.Change(func(s *rig.MockState) {
			s.Relay.Key, s.Relay.KeyExpiry = s.Registrations[len(s.Registrations)-1].NodeKey, time.Time{}
		})
		m.relay.Start()
		m.awaitNewKey()
	})
}

func TestKeyExpiryOnTestcontrol(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		tailnet := rig.NewTailnet(t, &testcontrol.Server{PeerRelayGrants: true})
		relay := tailnet.StartRelay(driver, rig.Options{})
		old := tailnet.AwaitRelay()
		old.KeyExpiry = time.Now().Add(-time.Minute)
		tailnet.Control.UpdateNode(old)
		relay.Restart()
		renewed := relay.AwaitTailnet("a new node key", func(s rig.TailnetStatus) bool { return s.NodeKey != old.Key })
		rig.Equal(t, "node ID", tailnet.Control.Node(renewed.NodeKey).ID, old.ID)
	})
}
