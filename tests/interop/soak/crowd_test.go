package soak

import (
	"bytes"
	"crypto/sha256"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/derp/derphttp"
	"tailscale.com/net/netmon"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
	"tailscale.com/types/logger"
)

// member is a stock client.
type member struct {
	*derphttp.Client
	key key.NodePublic
}

// crowd is many of them. Each checks every packet that it gets.
type crowd struct {
	b       *testing.B
	region  *tailcfg.DERPRegion
	members []atomic.Pointer[member]

	sent, intact, wrong, failedLogins atomic.Int64
}

// logIn returns a client that does not read yet, or nil.
func (c *crowd) logIn() *member {
	region := func() *tailcfg.DERPRegion { return c.region }
	client := derphttp.NewRegionClient(key.NewNode(), logger.Discard, netmon.NewStatic(), region)
	if _, err := client.Recv(); err != nil {
		c.failedLogins.Add(1)
		c.b.Log("a login failed:", err)
		client.Close()
		return nil
	}
	return &member{client, client.SelfPublicKey()}
}

// replace gives a place to a new client, and closes the one that had it.
func (c *crowd) replace(place int) {
	if client := c.logIn(); client != nil {
		go c.read(client)
		if old := c.members[place].Swap(client); old != nil {
			old.Close()
		}
	}
}

func (c *crowd) fill(from, to int) {
	const atOnce = 32
	var workers sync.WaitGroup
	for worker := range atOnce {
		workers.Go(func() {
			for place := from + worker; place < to; place += atOnce {
				c.replace(place)
			}
		})
	}
	workers.Wait()
}

// seal ties a packet to its sender and its receiver.
func seal(from, to key.NodePublic, body []byte) []byte {
	sum := sha256.Sum256(slices.Concat(from.AppendTo(nil), to.AppendTo(nil), body))
	return append(sum[:], body...)
}

func (c *crowd) read(client *member) {
	for {
		message, err := client.Recv()
		if err != nil {
			return
		}
		if packet, ok := message.(derp.ReceivedPacket); ok {
			body := packet.Data[min(sha256.Size, len(packet.Data)):]
			if bytes.Equal(packet.Data, seal(packet.Source, client.key, body)) {
				c.intact.Add(1)
			} else {
				c.wrong.Add(1)
			}
		}
	}
}

// sendOne sends to one of the sender's peers. The relay keeps a little for each pair, so memory can level
// off only once the pairs do.
func (c *crowd) sendOne() {
	const peers = 8
	place := rand.N(len(c.members))
	from, to := c.members[place].Load(), c.members[(place+1+rand.N(peers))%len(c.members)].Load()
	if from.Send(to.key, seal(from.key, to.key, rig.RandomBytes(rand.N(1400)))) == nil {
		c.sent.Add(1)
	}
}
