package rig

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Machine is what the relay calls a key.
type Machine struct {
	Name, User string
	Bytes      map[string]int
}

// Problem is one entry of the relay's list.
type Problem struct{ Kind, Check, Severity, Seen, Cause, Fix string }

// Status is the answer of /v1/status.
type Status struct {
	Problems []Problem
	Machines []Machine
	Mesh     []struct{ State string }
	Fleet    struct {
		Servers     []struct{ Name, Health, Version string }
		Connections []struct{ Name, Server string }
	}
	TopTalkers []struct{ Key, Path string } `json:"top_talkers"`
	Pairs      []struct {
		Names [2]string
		Path  string
	}
}

// LinksUp counts the mesh links that work.
func (s Status) LinksUp() (count int) {
	for _, link := range s.Mesh {
		if link.State == "up" {
			count++
		}
	}
	return count
}

// Status asks the relay about itself.
func (r *Relay) Status() (status Status) {
	r.t.Helper()
	answer, err := r.ask("GET", "/v1/status", nil)
	Check(r.t, err)
	Check(r.t, json.Unmarshal(answer, &status))
	return status
}

func (r *Relay) raised(kind string) bool {
	return r.Metric("relayd_problems", fmt.Sprintf("kind=%q", kind)) > 0
}

// AwaitProblem waits for a problem in the metrics, and checks that the status and the log give it with the phrases.
func (r *Relay) AwaitProblem(kind string, phrases ...string) Problem {
	r.t.Helper()
	var found Problem
	matches := func(problem Problem) bool {
		found = problem
		lacks := func(phrase string) bool { return !strings.Contains(problem.Seen+problem.Cause+problem.Fix, phrase) }
		return problem.Kind == kind && !slices.ContainsFunc(phrases, lacks)
	}
	poll(r.t, fmt.Sprint("the problem ", kind, phrases), Patience, time.Second, func() bool {
		return r.raised(kind) && slices.ContainsFunc(r.Status().Problems, matches)
	})
	r.Log.Await(r.t, found.Cause)
	return found
}

// AwaitCleared waits until no problem of the kind is left. Its evidence may have to age first.
func (r *Relay) AwaitCleared(kind string) {
	r.t.Helper()
	poll(r.t, kind+" to clear", 2*Patience, time.Second, func() bool { return !r.raised(kind) })
}

// Run runs one of relayd's commands with the relay's own options, and returns what it prints.
func (r *Relay) Run(args ...string) string {
	r.t.Helper()
	printed, err := r.Try(args...)
	if err != nil {
		r.t.Fatalf("relayd %v: %v: %s", args, err, printed)
	}
	return printed
}

// Try is Run for a command that may fail.
func (r *Relay) Try(args ...string) (string, error) {
	printed, err := r.host.Command(program(), append(args, r.args...)...).CombinedOutput()
	return string(printed), err
}
