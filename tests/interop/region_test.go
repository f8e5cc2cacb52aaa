package interop

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/derp/derphttp"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

var regionMeshKey = strings.Repeat("5a", 32)

// regionNode is one of three meshed servers, each with a self-signed certificate.
type regionNode struct {
	*derperLine
	*rig.Process
	program string
	alone   *tailcfg.DERPRegion
}

type regionKind struct {
	hostname string
	// native gives relayd its own flags rather than derper's.
	native bool
	// trust is the variable through which the servers trust each other.
	trust string
}

// startRegion starts two relayd and then one derper.
func startRegion(t *testing.T, kind regionKind) (nodes []*regionNode) {
	roots, keyFile := t.TempDir(), rig.WriteFile(t, regionMeshKey+"\n")
	var peers, certificates []string
	for index, program := range []string{rig.DropIn(t), rig.DropIn(t), rig.RealDerper()} {
		line := newDerperLine(t, rig.Loopback, "-hostname", kind.hostname)
		if kind.hostname == "localhost" {
			rig.WriteSelfSigned(t, line.directory, kind.hostname)
		} else {
			first := line.start(program)
			first.Log.Await(t, "sha256-raw:")
			first.Stop()
		}
		certificates = append(certificates, filepath.Join(line.directory, kind.hostname+".crt"))
		rig.Check(t, os.Symlink(certificates[index], filepath.Join(roots, fmt.Sprint(index, ".pem"))))
		peers = append(peers, fmt.Sprint(kind.hostname, ":", line.address.Port()))
		nodes = append(nodes, &regionNode{derperLine: line, program: program})
	}
	if kind.trust == "SSL_CERT_FILE" {
		roots = rig.WriteFile(t, string(concatenate(t, certificates...)))
	}
	for index, node := range nodes {
		node.env = []string{kind.trust + "=" + roots}
		node.args = append(node.args, "-mesh-psk-file", keyFile)
		if kind.native && index < 2 {
			node.program, node.args = rig.Native(), []string{
				"--hostname", kind.hostname, "--listen", node.address.String(), "--state-dir", t.TempDir(),
				"--cert", certificates[index], "--key", strings.TrimSuffix(certificates[index], "crt") + "key",
				"--stun", netip.AddrPortFrom(rig.Loopback, node.stunPort).String(), "--peer-relay", "off",
				"--admin", "off", "--varz", "--io", []string{"uring", "epoll"}[index], "--mesh-key-file", keyFile,
			}
		}
		node.args = append(node.args, "--mesh-with", strings.Join(peers, ","))
		node.Process = node.start(node.program)
		node.alone = node.region(kind.hostname)
	}
	return nodes
}

func (n *regionNode) varz() map[string]float64 {
	// derper's manual mode insists on its hostname.
	return n.varzAt(fmt.Sprint("https://", n.alone.Nodes[0].HostName, ":", n.address.Port()))
}

// awaitRoutes waits until every node knows of every client, and of the other servers as clients.
func awaitRoutes(t *testing.T, nodes []*regionNode, clients int) {
	t.Helper()
	for _, node := range nodes {
		rig.Eventually(t, fmt.Sprint("the routes of ", node.address), func() bool {
			series := node.varz()
			return int(series["derp_watchers"]) == len(nodes)-1 && int(series["derp_clients_total"]) == clients+len(nodes)
		})
	}
}

func deliverEachWay(clients []*rig.DERPClient) {
	for _, from := range clients {
		for _, to := range clients {
			for _, size := range []int{1, 1400, 65536} {
				if from != to {
					from.Deliver(to, rig.RandomBytes(size))
				}
			}
		}
	}
}

func expectGone(t *testing.T, gone *rig.DERPClient, others ...*rig.DERPClient) {
	t.Helper()
	for _, other := range others {
		if other != gone {
			message := rig.Expect[derp.PeerGoneMessage](other)
			rig.Equal(t, "peer-gone", message, derp.PeerGoneMessage{Peer: gone.Key, Reason: derp.PeerGoneReasonDisconnected})
		}
	}
}

func withMeshKey(t *testing.T, node *regionNode, text string) *derphttp.Client {
	client := rig.NewDERPClient(t, node.alone, key.NewNode(), nil)
	meshKey, err := key.ParseDERPMesh(text)
	rig.Check(t, err)
	client.MeshKey = meshKey
	return client
}

func TestARegionOfRelaydAndDerper(t *testing.T) {
	t.Parallel()
	for name, kind := range map[string]regionKind{
		"drop-in by address": {"127.0.0.1", false, "SSL_CERT_DIR"},
		"drop-in by name":    {"localhost", false, "SSL_CERT_FILE"},
		"native":             {"localhost", true, "SSL_CERT_DIR"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			nodes := startRegion(t, kind)
			clients := make([]*rig.DERPClient, len(nodes))
			connect := func(index int) {
				clients[index] = rig.Dial(t, nodes[index].alone)
				if !slices.Contains(clients, nil) {
					awaitRoutes(t, nodes, len(clients))
					deliverEachWay(clients)
				}
			}
			for index := range nodes {
				connect(index)
			}

			for index, node := range nodes {
				t.Log("a wrong mesh key cannot close a client of node", index)
				impostor := rig.Login(t, withMeshKey(t, node, strings.Repeat("a5", 32)))
				rig.Check(t, impostor.ClosePeer(clients[index].Key))
				impostor.AwaitEnd()
				clients[index].Sync()

				t.Log("the right one can, and the other nodes' clients are told")
				peer := rig.Login(t, withMeshKey(t, node, regionMeshKey))
				rig.Check(t, peer.ClosePeer(clients[index].Key))
				clients[index].AwaitEnd()
				peer.Close()
				expectGone(t, clients[index], clients...)
				awaitRoutes(t, nodes, len(clients)-1)
				connect(index)
			}

			for _, index := range []int{0, 2} {
				t.Log("node", index, "is killed and brought back")
				nodes[index].Crash()
				expectGone(t, clients[index], clients...)
				awaitRoutes(t, slices.Delete(slices.Clone(nodes), index, index+1), len(clients)-1)
				deliverEachWay(slices.Delete(slices.Clone(clients), index, index+1))
				nodes[index].Process = nodes[index].start(nodes[index].program)
				connect(index)
			}

			// derpprobe insists on a server name, which TLS does not send for an address.
			if kind.hostname == "localhost" {
				runDerpprobe(t, nodes)
			}
		})
	}
}

func runDerpprobe(t *testing.T, nodes []*regionNode) {
	region := &tailcfg.DERPRegion{RegionID: 1, RegionCode: "mixed"}
	for index, node := range nodes {
		region.Nodes = append(region.Nodes, &tailcfg.DERPNode{
			Name: fmt.Sprint("node", index), RegionID: 1, HostName: "localhost", IPv4: rig.Loopback.String(),
			DERPPort: int(node.address.Port()), STUNPort: int(node.stunPort),
		})
	}
	derpMap, err := json.Marshal(tailcfg.DERPMap{Regions: map[int]*tailcfg.DERPRegion{1: region}})
	rig.Check(t, err)
	args := []string{"-once", "-spread=false", "-derp-map", "file://" + rig.WriteFile(t, string(derpMap)),
		"-mesh-psk-file", rig.WriteFile(t, regionMeshKey)}
	// It gives a new client's route only 100 ms to spread, which a loaded machine can miss.
	for attempt := 1; ; attempt++ {
		command := rig.Command(os.Getenv("INTEROP_DERPPROBE"), args...)
		command.Env = append(command.Env, nodes[0].env...)
		output, err := command.CombinedOutput()
		// The map, TLS and STUN for each node, and the mesh for each pair.
		if err == nil && strings.Count(string(output), "good: ") == 1+3+3+9 {
			return
		}
		t.Logf("derpprobe: %v\n%s", err, output)
		if attempt == 3 {
			t.FailNow()
		}
	}
}
