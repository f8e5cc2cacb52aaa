package rig

import (
	"fmt"
	"strings"
	"syscall"
)

// Reload runs `relayd reload`, and returns what it prints.
func (r *Relay) Reload() string {
	r.t.Helper()
	printed, err := r.host.Command(program(), "reload", "--pid", fmt.Sprint(r.ID())).CombinedOutput()
	if err != nil {
		r.t.Fatalf("relayd reload: %v: %s", err, printed)
	}
	return string(printed)
}

// HangUp sends SIGHUP, and waits until the log holds the answer once more.
func (p *Process) HangUp(answer string) {
	p.t.Helper()
	before := strings.Count(p.Log.String(), answer)
	Check(p.t, p.command.Process.Signal(syscall.SIGHUP))
	Eventually(p.t, answer, func() bool { return strings.Count(p.Log.String(), answer) > before })
}
