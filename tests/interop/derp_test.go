package interop

import (
	"bytes"
	"slices"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/disco"
	"tailscale.com/types/key"
)

// dialShard logs in until a connection lands on the given shard.
func dialShard(t *testing.T, relay *rig.Relay, shard int) (client *rig.DERPClient) {
	t.Helper()
	region := relay.Region()
	rig.Eventually(t, "a connection on the wanted shard", func() bool {
		client = rig.Dial(t, region)
		return relay.Connections(client.Key)[0].Shard == shard
	})
	return client
}

func TestOrderWithinAndAcrossShards(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		clients := []*rig.DERPClient{dialShard(t, relay, 0), dialShard(t, relay, 0), dialShard(t, relay, 1), dialShard(t, relay, 1)}
		// A burst fits in the socket buffers, so that a slow machine gives no reason to drop.
		const rounds, burst = 30, 24
		type flow struct{ from, to key.NodePublic }
		packets := 0
		for round := range rounds {
			inFlight := map[flow][][]byte{}
			for i := range burst {
				for _, sender := range clients {
					for _, receiver := range clients {
						if sender != receiver {
							payload, way := rig.RandomBytes(16+(round*burst+i)*37%1400), flow{sender.Key, receiver.Key}
							inFlight[way] = append(inFlight[way], payload)
							rig.Check(t, sender.Send(receiver.Key, payload))
							packets++
						}
					}
				}
			}
			for _, receiver := range clients {
				for range burst * (len(clients) - 1) {
					packet := rig.Expect[derp.ReceivedPacket](receiver)
					way := flow{packet.Source, receiver.Key}
					if len(inFlight[way]) == 0 || !bytes.Equal(packet.Data, inFlight[way][0]) {
						t.Fatalf("round %d: a packet is out of order or damaged", round)
					}
					inFlight[way] = inFlight[way][1:]
				}
			}
		}
		relay.AwaitMetric(float64(packets), derpSentPackets)
		rig.Equal(t, "drops", relay.Metric(droppedPackets), 0)
	})
}

func TestPing(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		client := rig.Dial(t, rig.StartRelay(t, driver, rig.Options{}).Region())
		rig.Check(t, client.Ping(rig.Context(t)))
	})
}

func TestPreferred(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		client := rig.Dial(t, relay.Region())
		for _, home := range []bool{true, false, true} {
			client.NotePreferred(home)
			client.Sync()
			rig.Equal(t, "home", relay.Connections(client.Key)[0].Home, home)
		}
		relay.AwaitMetric(1, derpHomeClients)
		client.Close()
		relay.AwaitMetric(0, derpHomeClients)
	})
}

func TestPeerGoneWhenASenderDisconnects(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		leaver, bystander := dialShard(t, relay, 0), dialShard(t, relay, 0)
		receivers := []*rig.DERPClient{dialShard(t, relay, 0), dialShard(t, relay, 1)}
		for _, receiver := range receivers {
			leaver.Deliver(receiver, []byte("hello"))
		}
		leaver.Close()
		for _, receiver := range receivers {
			want := derp.PeerGoneMessage{Peer: leaver.Key, Reason: derp.PeerGoneReasonDisconnected}
			rig.Equal(t, "peer-gone", rig.Expect[derp.PeerGoneMessage](receiver), want)
		}
		bystander.Sync()
	})
}

func TestPeerGoneAnswersOnlyDiscoToAnAbsentKey(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		client, absent := rig.Dial(t, relay.Region()), key.NewNode().Public()
		self := key.NewDisco()
		box := self.Shared(key.NewDisco().Public()).Seal(new(disco.Ping).AppendMarshal(nil))
		rig.Check(t, client.Send(key.NewNode().Public(), rig.RandomBytes(100)))
		rig.Check(t, client.Send(absent, slices.Concat([]byte(disco.Magic), self.Public().AppendTo(nil), box)))
		want := derp.PeerGoneMessage{Peer: absent, Reason: derp.PeerGoneReasonNotHere}
		rig.Equal(t, "peer-gone", rig.Expect[derp.PeerGoneMessage](client), want)
		relay.AwaitMetric(2, droppedPackets, `service="derp"`)
	})
}

func TestDuplicateKeys(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		relay := rig.StartRelay(t, driver, rig.Options{})
		region, shared := relay.Region(), key.NewNode()
		peer := rig.Dial(t, region)
		older := rig.Login(t, rig.NewDERPClient(t, region, shared, nil))
		peer.Deliver(older, []byte("to the only one"))

		newer := rig.Login(t, rig.NewDERPClient(t, region, shared, nil))
		peer.Deliver(newer, []byte("to the newest"))
		older.Deliver(peer, []byte("still open"))
		for _, rival := range []*rig.DERPClient{older, newer} {
			rig.Contains(t, "the health problem", rig.Expect[derp.HealthMessage](rival).Problem, "another client")
		}
		peer.Deliver(older, []byte("to the last that spoke"))

		// The key is not gone while one connection is left.
		older.Close()
		rig.Equal(t, "the survivor's health problem", rig.Expect[derp.HealthMessage](newer).Problem, "")
		peer.Deliver(newer, []byte("to the one that is left"))
		peer.Sync()

		newer.Close()
		want := derp.PeerGoneMessage{Peer: shared.Public(), Reason: derp.PeerGoneReasonDisconnected}
		rig.Equal(t, "peer-gone", rig.Expect[derp.PeerGoneMessage](peer), want)
	})
}
