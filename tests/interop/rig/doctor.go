package rig

import (
	"encoding/json"
	"strings"
	"testing"
)

// Diagnosis is what `relayd doctor --json` prints.
type Diagnosis struct {
	OK     bool
	Checks []struct{ Check, Outcome, Detail string }
}

// Doctor runs `relayd doctor` on a host.
func Doctor(t testing.TB, host *Host, args ...string) (diagnosis Diagnosis) {
	t.Helper()
	command := host.Command(program(), append([]string{"doctor", "--json"}, args...)...)
	printed, err := command.Output()
	NewLog(t, "relayd doctor").Write(printed)
	Check(t, json.Unmarshal(printed, &diagnosis))
	Equal(t, "whether the doctor exits with 0", err == nil, diagnosis.OK)
	return diagnosis
}

// Doctor runs it beside the relay, with the relay's own options.
func (r *Relay) Doctor() Diagnosis {
	r.t.Helper()
	return Doctor(r.t, r.host, r.args...)
}

// Has says whether some finding matches, with the phrase in its detail.
func (d Diagnosis) Has(check, outcome, phrase string) bool {
	for _, found := range d.Checks {
		if found.Check == check && found.Outcome == outcome && strings.Contains(found.Detail, phrase) {
			return true
		}
	}
	return false
}

// StartBench keeps two clients of the host busy until the test ends.
func (h *Host) StartBench(url, pin string) {
	command := h.Command(program(), "bench", url, "--pin", pin, "--rate", "0.1", "--duration", "600")
	Check(h.t, command.Start())
	h.t.Cleanup(func() {
		command.Process.Kill()
		command.Wait()
	})
}
