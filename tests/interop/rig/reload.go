package rig

import (
	"strings"
	"syscall"
)

// HangUp sends SIGHUP, and waits until the log holds the answer once more.
func (p *Process) HangUp(answer string) {
	p.t.Helper()
	before := strings.Count(p.Log.String(), answer)
	Check(p.t, p.command.Process.Signal(syscall.SIGHUP))
	Eventually(p.t, answer, func() bool { return strings.Count(p.Log.String(), answer) > before })
}
