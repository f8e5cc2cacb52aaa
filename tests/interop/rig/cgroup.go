package rig

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

// Cgroup is a memory cgroup of either version, with no swap.
type Cgroup struct {
	t       testing.TB
	path    string
	unified bool
}

// NewCgroup makes one at the top of the hierarchy, and ends the test if it cannot.
func NewCgroup(t testing.TB, limit int64) *Cgroup {
	t.Helper()
	const root, need = "/sys/fs/cgroup", "this needs root, and the memory controller of cgroup v1 or v2"
	c, parent := &Cgroup{t: t}, filepath.Join(root, "memory")
	if _, err := os.Stat(filepath.Join(parent, "memory.limit_in_bytes")); err != nil {
		c.unified, parent = true, root
		if _, err := os.Stat(filepath.Join(root, "cgroup.controllers")); err != nil {
			t.Fatalf("%v; %s", err, need)
		}
	}
	var err error
	if c.path, err = os.MkdirTemp(parent, "relayd-soak-"); err != nil {
		t.Fatalf("%v; %s", err, need)
	}
	t.Cleanup(func() {
		Eventually(t, "the cgroup to be empty", func() bool { return os.Remove(c.path) == nil })
	})
	set := func(name string, value int64) {
		if err := os.WriteFile(filepath.Join(c.path, name), fmt.Append(nil, value), 0); err != nil {
			t.Fatalf("%v; %s", err, need)
		}
	}
	if !c.unified {
		set("memory.limit_in_bytes", limit)
		set("memory.swappiness", 0)
		// Version 1 counts TCP's buffers only once they have a limit. This one is never reached.
		set("memory.kmem.tcp.limit_in_bytes", 1<<40)
		return c
	}
	set("memory.max", limit)
	// A kernel without swap has no such file.
	if _, err := os.Stat(filepath.Join(c.path, "memory.swap.max")); err == nil {
		set("memory.swap.max", 0)
	}
	return c
}

// Enter is the shell command that moves its shell into the group.
func (c *Cgroup) Enter() string {
	return "echo $$ >" + filepath.Join(c.path, "cgroup.procs")
}

// Usage returns the bytes in TCP's buffers, and all else that is charged but the page cache, which can be reclaimed.
func (c *Cgroup) Usage() (charged, tcp int64) {
	cache := c.read("memory.stat", "active_file") + c.read("memory.stat", "inactive_file")
	if c.unified {
		tcp = c.read("memory.stat", "sock")
		return c.read("memory.current", "") - cache - tcp, tcp
	}
	return c.read("memory.usage_in_bytes", "") - cache, c.read("memory.kmem.tcp.usage_in_bytes", "")
}

// PeakTCP is the most that TCP's buffers ever held. Only version 1 keeps it, and version 2 gives 0.
func (c *Cgroup) PeakTCP() int64 {
	if c.unified {
		return 0
	}
	return c.read("memory.kmem.tcp.max_usage_in_bytes", "")
}

// Kills counts the processes that were killed for memory.
func (c *Cgroup) Kills() int64 {
	if c.unified {
		return c.read("memory.events", "oom_kill")
	}
	return c.read("memory.oom_control", "oom_kill")
}

// read returns the number after a name in a file, or with no name the file's only one.
func (c *Cgroup) read(file, name string) int64 {
	text, err := os.ReadFile(filepath.Join(c.path, file))
	for line := range strings.Lines(string(text)) {
		if rest, found := strings.CutPrefix(line, name); found {
			if number, err := strconv.ParseInt(strings.TrimSpace(rest), 10, 64); err == nil {
				return number
			}
		}
	}
	c.t.Errorf("no number %q in the cgroup's %s (%v)", name, file, err)
	return 0
}
