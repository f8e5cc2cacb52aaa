package soak

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"relayd/interop/rig"
)

const (
	memoryLimit = 128 << 20
	openFiles   = 4096
	// What the load itself may have open, against both relays.
	ownFiles = 18_000
	// How long the relay gets to give memory back.
	calm = 15 * time.Second
)

// target is one relay in its own cgroup.
type target struct {
	*rig.Relay
	listener
	b      *testing.B
	name   string
	cgroup *rig.Cgroup
	roll   *roll
	actors sync.WaitGroup

	mu sync.Mutex
	// done counts, for each fault, how often it was brought about.
	done map[string]int
}

func BenchmarkHostile(b *testing.B) {
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err != nil || files.Cur < ownFiles {
		b.Fatalf("the hard limit on open files must be over %d (%v)", ownFiles, err)
	}
	targets := []*target{startTarget(b, "TLS", "self-signed"), startTarget(b, "plain", "off")}
	watching, stopWatching := context.WithCancel(b.Context())
	defer stopWatching()
	var watchers sync.WaitGroup
	for _, t := range targets {
		t.startCheckedTraffic()
	}

	start, cpuBefore := time.Now(), ownCPUTime()
	for _, t := range targets {
		load, stop := context.WithTimeout(b.Context(), *duration)
		defer stop()
		watchers.Go(func() { t.watchMemory(watching, stop) })
		t.actors.Go(func() { t.revokeDuringLogins(load) })
		t.startFaults(load)
	}
	for _, t := range targets {
		t.actors.Wait()
	}
	b.Logf("the load used %.0f%% of a core", 100*(ownCPUTime()-cpuBefore).Seconds()/time.Since(start).Seconds())
	time.Sleep(calm)
	stopWatching()
	watchers.Wait()
	for _, t := range targets {
		t.report()
	}
}

func ownCPUTime() time.Duration {
	var usage syscall.Rusage
	syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func startTarget(b *testing.B, name, tls string) *target {
	t := &target{b: b, name: name, done: map[string]int{}}
	t.cgroup, t.roll = rig.NewCgroup(b, memoryLimit), newRoll(b)
	t.Relay = rig.StartRelay(b, rig.Driver(*driver), rig.Options{
		Flags:   rig.Flags{"log-level": {"warn"}, "tls": {tls}, "allow-keys-file": {t.roll.path}},
		Prelude: fmt.Sprintf("%s; ulimit -n %d", t.cgroup.Enter(), openFiles),
	})
	t.listener = listener{t.DERPPort, tls != "off"}
	return t
}

func (t *target) logf(format string, args ...any) {
	t.b.Helper()
	t.b.Logf(t.name+": "+format, args...)
}

func (t *target) errorf(format string, args ...any) {
	t.b.Helper()
	t.b.Errorf(t.name+": FAILED: "+format, args...)
}

// count notes that a fault was brought about. With 0 it only demands that it will be.
func (t *target) count(fault string, times int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.done[fault] += times
}

func (t *target) report() {
	alive := !t.HasExited()
	for _, fault := range slices.Sorted(maps.Keys(t.done)) {
		if t.logf("%8d %s", t.done[fault], fault); t.done[fault] == 0 && alive {
			t.errorf("never brought about, so not tested: %s", fault)
		}
	}
	if !alive {
		return
	}
	const closes = "relayd_derp_closed_connections_total"
	t.logf("closes and drops:\n%s", t.Series(closes, "relayd_dropped_packets_total"))
	if t.Metric(closes, `reason="revoked"`) == 0 {
		t.errorf("no connection was closed as revoked")
	}
}
