package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/types/key"
)

const (
	members, revokedAtOnce = 4500, 16
	// From the SIGHUP to the end of a revoked key's connection.
	revocationPatience = 10 * time.Second
)

// roll is a relay's file of keys.
type roll struct {
	path string
	// lasting is the lines of the keys that are never revoked, and unused those keys that no client has yet.
	lasting []byte
	unused  []key.NodePrivate
	// doomed are listed until the next write.
	doomed []key.NodePrivate
}

func newRoll(b *testing.B) *roll {
	r := &roll{path: rig.WriteFile(b, "")}
	r.unused, r.lasting = newKeys(members)
	rig.Check(b, r.write())
	return r
}

func newKeys(count int) (keys []key.NodePrivate, lines []byte) {
	for range count {
		private := key.NewNode()
		keys, lines = append(keys, private), fmt.Appendln(lines, private.Public())
	}
	return keys, lines
}

func (r *roll) take() key.NodePrivate {
	private := r.unused[0]
	r.unused = r.unused[1:]
	return private
}

// write puts new keys in the place of the doomed ones.
func (r *roll) write() error {
	var lines []byte
	r.doomed, lines = newKeys(revokedAtOnce)
	if err := os.WriteFile(r.path+".new", slices.Concat(r.lasting, lines), 0o600); err != nil {
		return err
	}
	return os.Rename(r.path+".new", r.path)
}

func (t *target) revokeDuringLogins(load context.Context) {
	for ; load.Err() == nil; pause(load, 2*time.Second) {
		t.revokeOnce()
	}
}

// revokeOnce logs half of the doomed keys in, and sends SIGHUP while the other half log in. All must go.
func (t *target) revokeOnce() {
	const gone = "revoked keys that had logged in, and went"
	t.count(gone, 0)
	ctx, cancel := context.WithCancel(t.b.Context())
	defer cancel()
	var clients sync.WaitGroup
	overdue := make(chan struct{})
	apply := func(place int, own key.NodePrivate) {
		client, err := t.logIn(ctx, transports[place%2], own)
		if err != nil {
			return
		}
		clients.Go(func() {
			closed := make(chan struct{})
			go func() { drain(client.reader); close(closed) }()
			select {
			case <-closed:
				t.count(gone, 1)
			case <-overdue:
				t.errorf("the revoked key %v stayed", own.Public())
			}
		})
	}
	var logins sync.WaitGroup
	early, late := t.roll.doomed[:revokedAtOnce/2], t.roll.doomed[revokedAtOnce/2:]
	for place, own := range early {
		logins.Go(func() { apply(place, own) })
	}
	logins.Wait()
	if err := t.roll.write(); err != nil {
		t.errorf("%v", err)
	}
	const spread = 100 * time.Millisecond
	for place, own := range late {
		logins.Go(func() { time.Sleep(rand.N(spread)); apply(place, own) })
	}
	time.Sleep(spread / 2)
	t.Signal(syscall.SIGHUP)
	logins.Wait()
	defer time.AfterFunc(revocationPatience, func() { close(overdue) }).Stop()
	clients.Wait()
}
