package rig

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"tailscale.com/tailcfg"
)

// Driver is a value of --io.
type Driver string

// EachDriver runs a test once for each I/O driver.
func EachDriver(t *testing.T, test func(t *testing.T, driver Driver)) {
	t.Parallel()
	for _, driver := range []Driver{"uring", "epoll"} {
		t.Run(string(driver), func(t *testing.T) {
			t.Parallel()
			test(t, driver)
		})
	}
}

// Flags are relayd's flags, without their dashes. Each is given once for each of its values.
type Flags map[string][]string

// Options say how a relay differs from the usual one: two shards, a self-signed certificate, and DERP,
// STUN and the peer relay on every interface.
type Options struct {
	// Host is where it runs, if not in the shared namespace.
	Host *Host
	// Hostname defaults to HostV4.
	Hostname string
	// Flags are added to the usual ones, or replace them. One with no values is left out.
	Flags Flags
	// Env holds variables, as NAME=value.
	Env []string
	// Prelude is shell commands that run in its process before it does, such as `ulimit`.
	Prelude string
}

// Relay is a relayd process.
type Relay struct {
	*Process
	DERPPort, STUNPort, PeerRelayPort uint16
	// Env applies from the next start.
	Env []string

	t       testing.TB
	host    *Host
	admin   netip.AddrPort
	args    []string
	prelude string
	// Where it keeps the admin token that it has made.
	tokenFile string
}

// StartRelay starts the binary under test.
func StartRelay(t testing.TB, driver Driver, options Options) *Relay {
	t.Helper()
	r := NewRelay(t, driver, options)
	r.Start()
	return r
}

// NewRelay returns a relay that has its ports and can print its DERP map, but has not started.
func NewRelay(t testing.TB, driver Driver, options Options) *Relay {
	r := &Relay{
		Env:           options.Env,
		DERPPort:      FreePort(),
		STUNPort:      FreePort(),
		PeerRelayPort: FreePort(),
		t:             t,
		host:          options.Host,
		prelude:       options.Prelude,
		admin:         netip.AddrPortFrom(Loopback, FreePort()),
	}
	flags := Flags{
		"hostname":   {cmp.Or(options.Hostname, HostV4.String())},
		"listen":     {fmt.Sprint(":", r.DERPPort)},
		"tls":        {"self-signed"},
		"stun":       {fmt.Sprint(":", r.STUNPort)},
		"peer-relay": {fmt.Sprint(":", r.PeerRelayPort)},
		"admin":      {r.admin.String()},
		"state-dir":  {t.TempDir()},
		"shards":     {"2"},
		"io":         {string(driver)},
	}
	maps.Copy(flags, options.Flags)
	if state := flags["state-dir"]; len(state) > 0 {
		r.tokenFile = filepath.Join(state[0], "admin.token")
	}
	for _, name := range slices.Sorted(maps.Keys(flags)) {
		for _, value := range flags[name] {
			r.args = append(r.args, "--"+name, value)
		}
	}
	return r
}

// Restart stops the relay and starts it at once with the same ports and state.
func (r *Relay) Restart() {
	r.t.Helper()
	r.Stop()
	r.Start()
}

// Start runs the relay and waits until it is healthy.
func (r *Relay) Start() {
	r.t.Helper()
	command := r.host.Command(program(), r.args...)
	if r.prelude != "" {
		command = r.host.Command("sh", append([]string{"-ec", r.prelude + `; exec "$0" "$@"`, program()}, r.args...)...)
	}
	command.Env = append(command.Env, r.Env...)
	if !r.namesItsClients() {
		command.Env = append(command.Env, "RELAYD_ADMIT_ANYONE=true")
	}
	r.Process = StartProcess(r.t, command, r.healthy)
	process := r.Process
	process.name = "relayd" // And not that of a shell in front of it.
	r.t.Cleanup(func() {
		if r.t.Failed() && !process.HasExited() {
			r.logMetrics()
			r.logSessions()
		}
		process.Stop()
		// A task can panic without ending the process.
		if strings.Contains(process.Log.String(), "panicked at") {
			r.t.Error("relayd panicked")
		}
	})
}

var admission = regexp.MustCompile(`control-url|AUTHKEY|\[\[tailnet|keys-file|verify-url|tailscaled-socket|ADMIT_ANYONE`)

// namesItsClients says whether the options have a source of admission. The usual relay of a test is open.
func (r *Relay) namesItsClients() bool {
	options := fmt.Sprint(r.args, r.Env)
	if place := slices.Index(r.args, "--config"); place >= 0 {
		config, _ := os.ReadFile(r.args[place+1])
		options += string(config)
	}
	return admission.MatchString(options)
}

// DERPMap is what `relayd derp-map` tells an operator to paste into a policy file.
func (r *Relay) DERPMap() *tailcfg.DERPMap {
	r.t.Helper()
	if r.Process == nil {
		// The first start makes the certificate that the map pins.
		r.Start()
		r.Stop()
	}
	printed := r.RunWithOptions("derp-map", "--format", "tailscale")
	derpMap := new(tailcfg.DERPMap)
	decoder := json.NewDecoder(strings.NewReader(printed))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(derpMap); err != nil || len(derpMap.Regions) != 1 {
		r.t.Fatalf("want a DERP map with one region (%v), got:\n%s", err, printed)
	}
	return derpMap
}

// RunWithOptions runs a command of relayd with this relay's options, and returns its standard output.
func (r *Relay) RunWithOptions(args ...string) string {
	r.t.Helper()
	command := Command(program(), append(args, r.args...)...)
	command.Stderr = NewLog(r.t, "relayd "+args[0])
	printed, err := command.Output()
	Check(r.t, err)
	return string(printed)
}

// Region is the one region of DERPMap.
func (r *Relay) Region() *tailcfg.DERPRegion {
	r.t.Helper()
	derpMap := r.DERPMap()
	return derpMap.Regions[derpMap.RegionIDs()[0]]
}

func program() string {
	return os.Getenv("INTEROP_RELAYD")
}
