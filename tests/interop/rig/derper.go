package rig

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"tailscale.com/tailcfg"
)

// Derper is Tailscale's own DERP server, with STUN and a self-signed certificate.
type Derper struct {
	*Process
	DERPMap *tailcfg.DERPMap
}

// StartDerper starts the derper binary.
func StartDerper(t testing.TB) *Derper {
	t.Helper()
	return StartDerperOn(t, nil)
}

// StartDerperOn starts it on a host that has HostV4.
func StartDerperOn(t testing.TB, host *Host) *Derper {
	t.Helper()
	const regionID = 7
	address, stunPort, state := netip.AddrPortFrom(HostV4, FreePort()), FreePort(), t.TempDir()
	command := host.Command(os.Getenv("INTEROP_DERPER"),
		"-a", address.String(), "-http-port", "-1", "-stun-port", fmt.Sprint(stunPort),
		"-hostname", HostV4.String(), "-certmode", "manual", "-certdir", state, "-c", filepath.Join(state, "key"))
	process := StartProcess(t, command, func() bool {
		connection, err := host.Dial(address)
		return err == nil && connection.Close() == nil
	})
	process.Log.Await(t, "sha256-raw:")
	node := &tailcfg.DERPNode{
		Name:     "derper",
		RegionID: regionID,
		HostName: HostV4.String(),
		IPv4:     HostV4.String(),
		IPv6:     "none",
		DERPPort: int(address.Port()),
		STUNPort: int(stunPort),
		CertName: regexp.MustCompile("sha256-raw:[0-9a-f]+").FindString(process.Log.String()),
	}
	region := &tailcfg.DERPRegion{RegionID: regionID, RegionCode: "derper", Nodes: []*tailcfg.DERPNode{node}}
	return &Derper{process, &tailcfg.DERPMap{Regions: map[int]*tailcfg.DERPRegion{regionID: region}}}
}
