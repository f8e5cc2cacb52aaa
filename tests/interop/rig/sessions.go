package rig

import (
	"encoding/json"
	"net/netip"
	"slices"
	"strings"
	"time"

	"tailscale.com/types/key"
)

// Sessions is the answer of /v1/sessions.
type Sessions struct {
	Clients   []ClientSession
	Endpoints []EndpointSession
	History   []EndpointOutcome `json:"endpoint_history"`
	Tailnets  []TailnetStatus
	Links     []MachineLink

	ForwardedPorts []struct{ Address netip.AddrPort } `json:"forwarded_ports"`
	HubMembers     []HubMember                        `json:"hub_members"`
}

// MachineLink is one machine's link, and the way by which it receives.
type MachineLink struct {
	Machine          struct{ Name string }
	Way, Why, Advice string
	RoundTrip        float64 `json:"round_trip_ms"`
	Loss             float64 `json:"loss_percent"`
}

// HubMember is one member of the WireGuard hub.
type HubMember struct {
	PublicKey string `json:"public_key"`
	Address   netip.AddrPort
}

// ClientSession is one DERP connection.
type ClientSession struct {
	Address netip.AddrPort
	Key     key.NodePublic
	Tenant  string
	Shard   int
	Home    bool
}

// EndpointSession is one peer-relay endpoint.
type EndpointSession struct {
	VNI           uint32
	Tenant, Stage string
	Sides         [2]struct {
		Address  netip.AddrPort
		Received struct{ Bytes uint64 }
	}
}

// EndpointOutcome is a request that was denied, or an endpoint that has ended.
type EndpointOutcome struct {
	VNI                     uint32
	Requester               key.NodePublic
	Tenant, Outcome, Reason string
}

// TailnetStatus is the relay's view of one tailnet.
type TailnetStatus struct {
	Name, State, Problem string
	NodeKey              key.NodePublic `json:"node_key"`
	HomeRegion           int            `json:"home_region"`
	LoginURL             string         `json:"login_url"`
	Peers                int
}

// Sessions asks the relay who is connected.
func (r *Relay) Sessions() (sessions Sessions) {
	r.t.Helper()
	answer, err := r.ask("GET", "/v1/sessions", nil)
	Check(r.t, err)
	Check(r.t, json.Unmarshal(answer, &sessions))
	return sessions
}

func (r *Relay) logSessions() {
	if answer, err := r.ask("GET", "/v1/sessions", nil); err == nil {
		r.t.Logf("sessions: %s", answer)
	}
}

// Connections lists the DERP connections of one key.
func (r *Relay) Connections(client key.NodePublic) []ClientSession {
	r.t.Helper()
	return slices.DeleteFunc(r.Sessions().Clients, func(session ClientSession) bool { return session.Key != client })
}

// AwaitTailnet returns the first tailnet that matches.
func (r *Relay) AwaitTailnet(what string, matches func(TailnetStatus) bool) TailnetStatus {
	r.t.Helper()
	return awaitEntry(r, what, func(s Sessions) []TailnetStatus { return s.Tailnets }, matches)
}

// AwaitEndpoint returns the first endpoint that matches.
func (r *Relay) AwaitEndpoint(what string, matches func(EndpointSession) bool) EndpointSession {
	r.t.Helper()
	return awaitEntry(r, what, func(s Sessions) []EndpointSession { return s.Endpoints }, matches)
}

// AwaitLink returns a machine's link, once it receives this way and its reason or its advice holds the words.
func (r *Relay) AwaitLink(name, way, words string) MachineLink {
	r.t.Helper()
	matches := func(link MachineLink) bool {
		return link.Machine.Name == name && link.Way == way && strings.Contains(link.Why+link.Advice, words)
	}
	return awaitEntry(r, name+" to be "+way+": "+words, func(s Sessions) []MachineLink { return s.Links }, matches)
}

// AwaitOutcome returns the first entry of the history that is "denied", or "ended".
func (r *Relay) AwaitOutcome(outcome string) EndpointOutcome {
	r.t.Helper()
	matches := func(entry EndpointOutcome) bool { return entry.Outcome == outcome }
	return awaitEntry(r, "an endpoint to be "+outcome, func(s Sessions) []EndpointOutcome { return s.History }, matches)
}

func awaitEntry[T any](r *Relay, what string, list func(Sessions) []T, matches func(T) bool) (found T) {
	r.t.Helper()
	poll(r.t, what, Patience, 50*time.Millisecond, func() bool {
		entries := list(r.Sessions())
		index := slices.IndexFunc(entries, matches)
		if index >= 0 {
			found = entries[index]
		}
		return index >= 0
	})
	return found
}
