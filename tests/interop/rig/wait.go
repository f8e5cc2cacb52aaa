package rig

import (
	"context"
	"strings"
	"testing"
	"time"
)

// Patience bounds every wait. It is long so that a loaded machine fails no test.
const Patience = 60 * time.Second

// Context ends with the test, or when Patience runs out.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Eventually polls until done returns true.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	poll(t, what, Patience, 10*time.Millisecond, done)
}

// Soon tells whether done returns true within a few seconds. It is for a step that the caller tries again.
func Soon(done func() bool) bool {
	return within(5*time.Second, 10*time.Millisecond, done)
}

func poll(t testing.TB, what string, limit, pause time.Duration, done func() bool) {
	t.Helper()
	if !within(limit, pause, done) {
		t.Fatalf("timed out waiting for %s", what)
	}
}

func within(limit, pause time.Duration, done func() bool) bool {
	// A long wait asks less often, or the asking would starve what it waits for.
	for began := time.Now(); !done(); time.Sleep(max(pause, time.Since(began)/20)) {
		if time.Since(began) > limit {
			return false
		}
	}
	return true
}

// Check ends the test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Equal fails the test if got is not want.
func Equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// Contains fails the test if text lacks the part.
func Contains(t testing.TB, what, text, part string) {
	t.Helper()
	if !strings.Contains(text, part) {
		t.Errorf("%s: want %q in %q", what, part, text)
	}
}
