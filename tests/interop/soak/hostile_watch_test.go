package soak

import (
	"context"
	"fmt"
	"time"
)

type footprint struct{ resident, charged, tcp int64 }

// total is what cgroup v2 would hold against the limit. Resident memory has the program's own pages, and the
// charge has the kernel's objects, so the greater counts.
func (f footprint) total() int64 {
	return max(f.resident, f.charged) + f.tcp
}

func (f footprint) String() string {
	return fmt.Sprintf("%.1f MiB (resident %.1f, charged %.1f, TCP buffers %.1f)",
		mib(f.total()), mib(f.resident), mib(f.charged), mib(f.tcp))
}

func mib(bytes int64) float64 {
	return float64(bytes) / (1 << 20)
}

func (t *target) footprint() footprint {
	charged, tcp := t.cgroup.Usage()
	return footprint{t.Resident(), charged, tcp}
}

// watchMemory samples until the context ends. If the relay ends first, it stops the load.
func (t *target) watchMemory(ctx context.Context, stopLoad func()) {
	start, first := time.Now(), t.footprint()
	peak, last, peakTCP := first, first, first.tcp
	every(ctx, 20*time.Millisecond, func() bool {
		if last = t.footprint(); last.total() > peak.total() {
			peak = last
		}
		peakTCP = max(peakTCP, last.tcp)
		return !t.HasExited()
	})
	t.logf("memory before the load: %v", first)
	t.logf("memory at its peak: %v", peak)
	t.logf("TCP buffers at their own peak: %.1f MiB", mib(max(peakTCP, t.cgroup.PeakTCP())))
	if peak.total() > memoryLimit {
		t.errorf("memory and TCP buffers together passed the limit of %.0f MiB", mib(memoryLimit))
	}
	if t.HasExited() {
		stopLoad()
		t.errorf("relayd ended after %v; kills for memory: %d", time.Since(start).Round(time.Second), t.cgroup.Kills())
		return
	}
	t.logf("memory %v after the load: %v", calm, last)
	t.logf("relayd used %.0f%% of a core", 100*t.CPUTime().Seconds()/time.Since(start).Seconds())
}
