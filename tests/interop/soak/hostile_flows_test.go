package soak

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"sync"
	"sync/atomic"
	"time"

	"tailscale.com/derp"
	"tailscale.com/types/key"
)

const (
	bulkSenders = 16
	// Bytes a second that a slow receiver reads. The bulk senders offer three times as much.
	slowRate = 1_000_000
)

// flow is numbered packets, which must all arrive, whole and in order.
type flow struct {
	name     string
	from, to *client
	size     int
	// If there are any, the receiver is slow.
	bulk []*client

	intact atomic.Int64
	// delay is the longest from sending to receiving.
	delay atomic.Int64
}

// connectFlows logs in the clients of the checked traffic, before the load.
func connectFlows(ctx context.Context, relay listener, keys []key.NodePrivate) (flows []*flow) {
	member := func(over transport) *client {
		client, err := relay.logIn(ctx, over, keys[0])
		if keys = keys[1:]; err != nil {
			log.Fatal(err)
		}
		return client
	}
	for _, to := range transports {
		for _, from := range transports {
			name := fmt.Sprintf("checked pair, %s to %s", from, to)
			flows = append(flows, &flow{name: name, from: member(from), to: member(to), size: 1400})
		}
		light := &flow{name: fmt.Sprint("light sender, ", to), from: member(to), to: member(to), size: 160}
		for place := range bulkSenders {
			light.bulk = append(light.bulk, member(transports[place%2]))
		}
		flows = append(flows, light)
	}
	return flows
}

func (f *flow) packet(number int64, at time.Time) []byte {
	packet := binary.BigEndian.AppendUint64(nil, uint64(at.UnixNano()))
	return append(packet, bytes.Repeat(binary.BigEndian.AppendUint64(nil, uint64(number)), f.size/8-1)...)
}

// run sends 50 packets a second until the load ends, and then judges what came.
func (f *flow) run(load context.Context) {
	ended := make(chan error, 1)
	go func() { ended <- f.receive(load) }()
	var senders sync.WaitGroup
	for _, sender := range append(f.bulk, f.from) {
		go drain(sender.reader)
		// A relay that reads no more must not keep the soak from ending.
		context.AfterFunc(load, func() { sender.wire.SetWriteDeadline(time.Now().Add(5 * time.Second)) })
	}
	for _, sender := range f.bulk {
		const size = 15_000
		senders.Go(func() {
			every(load, time.Second*size*bulkSenders/(3*slowRate), func() bool {
				for range 10 {
					if sender.Send(f.to.PublicKey(), zeros[:size/10]) != nil {
						return false
					}
				}
				return true
			})
		})
	}
	var sent int64
	var err error
	every(load, 20*time.Millisecond, func() bool {
		err = f.from.Send(f.to.PublicKey(), f.packet(sent, time.Now()))
		sent++
		return err == nil
	})
	senders.Wait()
	for deadline := time.Now().Add(10 * time.Second); f.intact.Load() < sent && len(ended) == 0 && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	if err == nil && len(ended) > 0 {
		err = <-ended
	}
	result := fmt.Sprintf("%s: %d of %d packets came, within %v", f.name, f.intact.Load(), sent,
		time.Duration(f.delay.Load()).Round(time.Millisecond))
	switch {
	case err != nil:
		printFailure("%s; %v", result, err)
	case f.intact.Load() != sent:
		printFailure("%s", result)
	default:
		fmt.Println(result)
	}
}

func (f *flow) receive(load context.Context) error {
	due, last := time.Now(), int64(-1)
	for {
		message, err := f.to.Recv()
		if err != nil {
			return fmt.Errorf("the receiver's connection ended: %w", err)
		}
		packet, ok := message.(derp.ReceivedPacket)
		if ok && packet.Source == f.from.PublicKey() {
			if len(packet.Data) != f.size {
				return fmt.Errorf("a packet has %d bytes", len(packet.Data))
			}
			at := time.Unix(0, int64(binary.BigEndian.Uint64(packet.Data)))
			number := int64(binary.BigEndian.Uint64(packet.Data[8:]))
			if number <= last || !bytes.Equal(packet.Data, f.packet(number, at)) {
				return fmt.Errorf("the packet after number %d is corrupt or out of order", last)
			}
			last = number
			f.delay.Store(max(f.delay.Load(), int64(time.Since(at))))
			f.intact.Add(1)
		}
		if len(f.bulk) > 0 && load.Err() == nil {
			due = due.Add(time.Second * time.Duration(len(packet.Data)) / slowRate)
			if ahead := time.Until(due); ahead > 5*time.Millisecond {
				time.Sleep(ahead)
			}
		}
	}
}
