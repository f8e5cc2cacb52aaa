package rig

import (
	"crypto/ecdh"
	"crypto/rand"
	"encoding/base64"
	endian "encoding/binary"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun/tuntest"
)

const (
	// ChunkBytes is the size of a transfer's packets: the MTU that fits every mode.
	ChunkBytes = 1412
	// StepChunks is how many of them Transfer.Advance waits for.
	StepChunks = 200

	// A packet is an IPv4 header, a byte that says whether it is an echo, and random bytes.
	sourceAt, echoAt, bodyAt = 12, 20, 21
)

// WireGuard is an unmodified wireguard-go. It echoes the chunks that it gets.
type WireGuard struct {
	// Port is its ListenPort.
	Port uint16

	t       testing.TB
	key     *ecdh.PrivateKey
	address netip.Addr
	device  *device.Device
	tun     *tuntest.ChannelTUN
	// awaited maps a chunk's body to the channel that its echo closes.
	awaited sync.Map
}

type hostBind struct {
	conn.Bind
	host *Host
}

func (b hostBind) Open(wanted uint16) (receivers []conn.ReceiveFunc, port uint16, err error) {
	err = b.host.inside(func() error {
		receivers, port, err = b.Bind.Open(wanted)
		return err
	})
	return receivers, port, err
}

var devicesMade atomic.Uint32

// StartWireGuard starts a device with no peers. On a host of its own it has the usual port.
func StartWireGuard(t testing.TB, host *Host) *WireGuard {
	key, err := ecdh.X25519().GenerateKey(rand.Reader)
	Check(t, err)
	number := devicesMade.Add(1)
	w := &WireGuard{Port: 51820, t: t, key: key, tun: tuntest.NewChannelTUN()}
	w.address = netip.AddrFrom4([4]byte{10, 9, byte(number >> 8), byte(number)})
	if host == nil {
		w.Port = FreePort()
	}
	log := NewLog(t, fmt.Sprint("WireGuard ", w.address, " ", w.PublicKey()))
	w.device = device.NewDevice(w.tun.TUN(), hostBind{conn.NewDefaultBind(), host}, &device.Logger{Verbosef: log.Logf, Errorf: log.Logf})
	t.Cleanup(w.device.Close)
	Check(t, w.device.IpcSet(fmt.Sprintf("private_key=%x\nlisten_port=%d\n", key.Bytes(), w.Port)))
	Check(t, w.device.Up())
	go w.echo()
	return w
}

// PublicKey is in base64, as `wg pubkey` prints it.
func (w *WireGuard) PublicKey() string {
	return base64.StdEncoding.EncodeToString(w.key.PublicKey().Bytes())
}

// Accept adds a peer that has no endpoint until it calls.
func (w *WireGuard) Accept(peer *WireGuard) {
	w.addPeer(peer, "")
}

// Call adds a peer with an endpoint and the usual keep-alive, which starts a handshake.
func (w *WireGuard) Call(peer *WireGuard, endpoint netip.AddrPort) {
	w.addPeer(peer, fmt.Sprintf("endpoint=%v\npersistent_keepalive_interval=25\n", endpoint))
}

func (w *WireGuard) addPeer(peer *WireGuard, more string) {
	Check(w.t, w.device.IpcSet(fmt.Sprintf("public_key=%x\nallowed_ip=%v/32\n%s", peer.key.PublicKey().Bytes(), peer.address, more)))
}

// Rekey ends the session with a peer, so that the next packet starts a handshake.
func (w *WireGuard) Rekey(peer *WireGuard) {
	w.device.LookupPeer(device.NoisePublicKey(peer.key.PublicKey().Bytes())).ExpireCurrentKeypairs()
}

// Endpoint is where the device sees a peer.
func (w *WireGuard) Endpoint(peer *WireGuard) netip.AddrPort {
	w.t.Helper()
	state, err := w.device.IpcGet()
	Check(w.t, err)
	pattern := regexp.MustCompile(fmt.Sprintf(`(?s)public_key=%x.*?endpoint=(\S+)`, peer.key.PublicKey().Bytes()))
	return netip.MustParseAddrPort(pattern.FindStringSubmatch(state)[1])
}

// Handshakes is when the device last completed one with each peer.
func (w *WireGuard) Handshakes() string {
	state, err := w.device.IpcGet()
	Check(w.t, err)
	times := regexp.MustCompile(`last_handshake_time_nsec=\d+`).FindAllString(state, -1)
	slices.Sort(times)
	return fmt.Sprint(times)
}

func (w *WireGuard) echo() {
	for {
		select {
		case <-w.t.Context().Done():
			return
		case packet := <-w.tun.Inbound:
			if packet[echoAt] == 0 {
				w.send(netip.AddrFrom4([4]byte(packet[sourceAt:])), 1, packet[bodyAt:])
			} else if echoed, ok := w.awaited.LoadAndDelete(string(packet[bodyAt:])); ok {
				close(echoed.(chan struct{}))
			}
		}
	}
}

func (w *WireGuard) send(to netip.Addr, isEcho byte, body []byte) {
	packet := slices.Concat(tuntest.Ping(to, w.address)[:echoAt], []byte{isEcho}, body)
	endian.BigEndian.PutUint16(packet[2:], uint16(len(packet)))
	select {
	case w.tun.Outbound <- packet:
	case <-w.t.Context().Done():
	}
}

// Transfer is a stream of random chunks that runs until the test ends. Each is sent again and again until
// the very same bytes have come back.
type Transfer struct {
	t    testing.TB
	done atomic.Int64
}

// Transfer starts one, at a pace that leaves the CPUs to other tests.
func (w *WireGuard) Transfer(peer *WireGuard) *Transfer {
	const window, pause = 8, 25 * time.Millisecond
	transfer := &Transfer{t: w.t}
	for range window {
		go func() {
			for w.deliver(peer, RandomBytes(ChunkBytes-bodyAt)) {
				transfer.done.Add(1)
				time.Sleep(pause)
			}
		}()
	}
	return transfer
}

func (w *WireGuard) deliver(peer *WireGuard, body []byte) bool {
	echoed := make(chan struct{})
	w.awaited.Store(string(body), echoed)
	for {
		w.send(peer.address, 0, body)
		select {
		case <-echoed:
			return true
		case <-w.t.Context().Done():
			return false
		case <-time.After(250 * time.Millisecond):
		}
	}
}

// Done counts the chunks that have gone there and back.
func (tr *Transfer) Done() int64 {
	return tr.done.Load()
}

// Advance waits until StepChunks more have gone there and back.
func (tr *Transfer) Advance(when string) {
	tr.t.Helper()
	goal := tr.done.Load() + StepChunks
	Eventually(tr.t, "the transfer to advance "+when, func() bool { return tr.done.Load() >= goal })
}
