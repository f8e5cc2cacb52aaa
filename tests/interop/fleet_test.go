package interop

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/tstest/integration/testcontrol"
)

// server is a relay of a region that was set up by the commands of docs/fleet.md.
type server struct {
	operator
	*rig.Process
}

func (s *server) status() (status rig.Status) {
	rig.Check(s.t, json.Unmarshal([]byte(s.run("relayd status --json")), &status))
	return status
}

// metric is the value of a series.
func (s *server) metric(series string) string {
	return find(s.t, s.run("curl -s http://127.0.0.1:9340/metrics"), `\n`+series+` (.*)`)
}

func (s *server) restart() {
	s.Stop()
	s.Process = s.start("relayd")
}

func (s *server) write(name, text string) {
	rig.Check(s.t, os.WriteFile(filepath.Join(s.directory, name), []byte(text), 0o600))
}

type plainRegion struct {
	t        testing.TB
	internet *rig.Host
	tailnet  *rig.Tailnet
	servers  []*server
	printMap string
}

func followFleetGuide(t testing.TB, hasPeerRelay bool) *plainRegion {
	guide, err := os.ReadFile("../../docs/fleet.md")
	rig.Check(t, err)
	r := &plainRegion{t: t, internet: rig.NewInternet(t), printMap: find(t, string(guide), `\n(relayd derp-map --with.*)`)}
	r.tailnet = rig.NewTailnetOn(r.internet, &testcontrol.Server{PeerRelayGrants: hasPeerRelay, RequireAuthKey: authKey})
	setUp := strings.Replace(find(t, string(guide), `\n(relayd init --.*)`), "https://headscale.example.com", r.tailnet.Control.BaseURL(), 1)
	for _, last := range []byte{7, 8, 9} {
		s := &server{operator: newOperator(t, r.internet.AttachAt(netip.AddrFrom4([4]byte{203, 0, 113, last})))}
		s.write("auth-key.txt", authKey)
		s.write("mesh-key.txt", regionMeshKey+"\r\n")
		s.run(setUp)
		s.run("rm auth-key.txt mesh-key.txt")
		s.Process = s.start("relayd")
		r.servers = append(r.servers, s)
	}
	r.tailnet.Control.DERPMap = headscaleMap(t, r.servers[0].run(r.printMap))
	r.tailnet.Start()
	r.awaitMesh()
	return r
}

func (r *plainRegion) awaitMesh() {
	r.t.Helper()
	for _, s := range r.servers {
		rig.Eventually(r.t, fmt.Sprint("the links of ", s.host.Address), func() bool { return s.metric(`relayd_mesh_links{state="up"}`) == "2" })
	}
}

// joinPair returns two nodes, of which the second cannot reach the first server, so that the mesh is between them.
func (r *plainRegion) joinPair() (a, b *rig.Daemon) {
	apart := r.internet.AttachNAT().Attach()
	apart.Shell("ip route add unreachable %v", r.servers[0].host.Address)
	return r.tailnet.JoinDaemon(r.internet.AttachNAT().Attach(), "a"), r.tailnet.JoinDaemon(apart, "b")
}

func TestTheGuideLeadsToARegionThatOutlivesNewKeysAndADrain(t *testing.T) {
	t.Parallel()
	r := followFleetGuide(t, false)
	first, second := r.servers[0], r.servers[1]
	nodes := r.tailnet.Control.DERPMap.Regions[900].Nodes
	rig.Equal(t, "the names", fmt.Sprint(len(nodes), nodes[0].Name, nodes[2].Name), "3900-203.0.113.7900-203.0.113.9")
	a, b := r.joinPair()
	a.AwaitPath(b, false)
	arrived := a.Metronome(b)

	t.Log("the mesh key is replaced, and no link ends")
	newKey := strings.Repeat("c3", 32)
	for _, s := range r.servers {
		s.write("mesh.key", newKey+"\n"+regionMeshKey+"\n")
		s.run("relayd reload")
	}
	for _, s := range r.servers {
		rig.Eventually(t, "the new key to be shown", func() bool { return strings.Count(s.Log.String(), "has the new mesh key") == 2 })
	}
	for _, s := range r.servers {
		s.write("mesh.key", newKey)
		s.run("relayd reload")
	}
	rig.AwaitMore(t, "traffic under the new key", arrived)
	for _, s := range r.servers {
		rig.Equal(t, "a link ended", strings.Contains(s.Log.String(), "the link ended"), false)
	}

	t.Log("a certificate is rotated, with no edit on the others")
	second.run("relayd rotate")
	second.Log.Await(t, "also serving the next certificate")
	r.tailnet.Publish(headscaleMap(t, first.run(r.printMap)))
	second.run("relayd rotate --finish --force")
	second.Log.Await(t, "serving a new certificate")
	r.tailnet.Publish(headscaleMap(t, first.run(r.printMap)))
	second.restart()
	r.awaitMesh()
	rig.AwaitMore(t, "traffic after the rotation", arrived)

	t.Log("the first server drains")
	rig.Contains(t, "the drain", first.run("relayd drain --over 1s"), "drained")
	rig.Equal(t, "readiness", first.run("curl -s http://127.0.0.1:9340/readyz"), "draining\n")
	rig.AwaitMore(t, "traffic by the others", arrived)
	first.run("relayd drain --undo")
	rig.Equal(t, "readiness", first.run("curl -s http://127.0.0.1:9340/readyz"), "ok\n")
	first.run(fmt.Sprintf("curl -fsk https://%v/derp/probe", first.host.Address))

	t.Log("a server that starts while control is down has its mesh")
	r.tailnet.Stop()
	second.restart()
	r.awaitMesh()
	r.tailnet.Start()

	t.Log("a server dies, and the rest say so and stay ready")
	r.servers[2].Kill()
	rig.Eventually(t, "the split", func() bool { return strings.Contains(fmt.Sprint(first.status().Problems), "region_split") })
	rig.Equal(t, "readiness", first.run("curl -s http://127.0.0.1:9340/readyz"), "ok\n")
}

// BenchmarkFleetInterruptions reports the longest gap between two stock clients.
func BenchmarkFleetInterruptions(b *testing.B) {
	drain := func(s *server) { s.run("relayd drain") }
	for _, event := range []struct {
		name  string
		cause func(r *plainRegion, inUse *server)
	}{
		{"drain", func(_ *plainRegion, inUse *server) { drain(inUse) }},
		{"rolling-upgrade", func(r *plainRegion, _ *server) {
			for _, s := range r.servers {
				drain(s)
				s.restart()
				r.awaitMesh()
			}
		}},
		{"rolling-restart", func(r *plainRegion, _ *server) {
			for _, s := range r.servers {
				s.restart()
				r.awaitMesh()
			}
		}},
		{"silent-loss", func(_ *plainRegion, inUse *server) { inUse.host.Unplug() }},
	} {
		for _, path := range []string{"derp", "peer-relay"} {
			b.Run(event.name+"/"+path, func(b *testing.B) {
				r := followFleetGuide(b, path != "derp")
				join := func(name string) *rig.Daemon { return r.tailnet.JoinDaemon(r.internet.AttachNAT().Attach(), name) }
				from, to := join("a"), join("b")
				from.AwaitPath(to, path != "derp")
				arrived := from.Metronome(to)
				// Each server has an endpoint for the pair, which takes a while to choose among them.
				time.Sleep(10 * time.Second)
				carried := func(s *server) (packets int) {
					fmt.Sscan(s.metric("relayd_peer_relay_forwarded_packets_total"), &packets)
					return packets
				}
				inUse := r.servers[0]
				for _, s := range r.servers {
					before := carried(s)
					if time.Sleep(1500 * time.Millisecond); carried(s) > before+25 {
						inUse = s
					}
				}
				isOver, gap := make(chan struct{}), make(chan time.Duration)
				go func() { gap <- longestGapUntil(arrived, isOver) }()
				event.cause(r, inUse)
				time.Sleep(5 * time.Second)
				close(isOver)
				b.ReportMetric(0, "ns/op")
				b.ReportMetric((<-gap).Seconds(), "gap-s")
			})
		}
	}
}

// longestGapUntil goes on past the end while the count stands still, for up to five minutes.
func longestGapUntil(count func() int64, end <-chan struct{}) (longest time.Duration) {
	for last, lastAt := count(), time.Now(); ; time.Sleep(2 * time.Millisecond) {
		if now := count(); now != last || time.Since(lastAt) > 5*time.Minute {
			last, lastAt, longest = now, time.Now(), max(longest, time.Since(lastAt))
			select {
			case <-end:
				return longest
			default:
			}
		}
	}
}
