package bench

import (
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"relayd/interop/rig"
)

// CUBIC takes about this long to leave slow start and settle, on any relay.
const settling, counted = 5 * time.Second, 15 * time.Second

var (
	rounds = flag.Int("rounds", 3, "runs of each link and relay")
	plotTo = flag.String("plot", "", "where to write the plot of the links")
)

var lossy = rig.Shape{Mbit: 50, RoundTrip: 40 * time.Millisecond, Loss: 0.01}

var links = []struct {
	name, about string
	shape       rig.Shape
}{
	{"clean", "40 ms, no loss", rig.Shape{Mbit: 50, RoundTrip: lossy.RoundTrip}},
	{"lossy", "40 ms, 1% lost", lossy},
	{"bursty", "80 ms, 2% lost in bursts", rig.Shape{Mbit: 50, RoundTrip: 80 * time.Millisecond, Loss: 0.02, Burst: 3}},
	{"policed", "UDP held to 2 Mbit/s", rig.Shape{Mbit: 50, RoundTrip: lossy.RoundTrip, UDPMbit: 2}},
	{"no-udp", "no UDP, 100 ms, 1% lost", rig.Shape{Mbit: 50, RoundTrip: 100 * time.Millisecond, Loss: 0.01, NoUDP: true}},
}

var contenders = []struct {
	name, about string
	start       func(*testing.B) network
	// congestion is the relay's host's, unless the relay chooses.
	congestion string
}{
	{"tailscale", "derper and a peer relay", tailscalePeerRelay, "cubic"},
	{"derper-bbr", "derper alone, tuned to BBR", derperAlone, "bbr"},
	{"relayd", "relayd", relaydPeerRelay, ""},
}

// pair is a server on a clean link, and a viewer on the link under test.
type pair struct {
	server, viewer *rig.Daemon
	link           *rig.Link
}

func (n network) joinPair(shape rig.Shape, congestion string) pair {
	// It logs in and finds its path before the link turns bad, so that every run measures the same path.
	host, link := n.internet.AttachBy(rig.Shape{RoundTrip: shape.RoundTrip, NoUDP: shape.NoUDP})
	if congestion != "" {
		host.UseCongestionControl("cubic", congestion)
	}
	p := pair{n.tailnet.JoinDaemon(n.internet.Attach().HearsOneAddress(), "server"), n.tailnet.JoinDaemon(host, "viewer"), link}
	p.viewer.AwaitPath(p.server, n.hasPeerRelay && !shape.NoUDP)
	if !shape.NoUDP {
		p.server.AwaitPath(p.viewer, n.hasPeerRelay)
	}
	link.Reshape(shape)
	return p
}

// download returns one stream's Mbit/s.
func (p pair) download(b *testing.B, congestion string) float64 {
	stream := p.server.StreamUnder(b, congestion, p.viewer, rig.RandomBytes(128<<10))
	defer stream.Close()
	mbit(b, stream, settling)
	return mbit(b, stream, counted)
}

// BenchmarkLinks is what a person gets: one CUBIC stream, the first that the relay sees on that link.
func BenchmarkLinks(b *testing.B) {
	medians := make([][]float64, len(links))
	for row, link := range links {
		for _, contender := range contenders {
			var rates []float64
			for range *rounds {
				b.Run(link.name+"/"+contender.name, func(b *testing.B) {
					rates = append(rates, contender.start(b).joinPair(link.shape, contender.congestion).download(b, "cubic"))
					report(b, "Mbit/s", rates[len(rates)-1])
				})
			}
			if len(rates) > 0 {
				medians[row] = append(medians[row], quantile(rates, 0.5))
				fmt.Printf("median of %s/%s: %.1f Mbit/s\n", link.name, contender.name, quantile(rates, 0.5))
			}
		}
	}
	if *plotTo != "" {
		rig.Check(b, plot(*plotTo, medians))
	}
}

// BenchmarkBridge shows what else the bridge does, and does not do, on the lossy link.
func BenchmarkBridge(b *testing.B) {
	for _, mode := range []string{"off", "auto"} {
		start := func(b *testing.B) pair { return relaydWith(b, rig.Flags{"bridge": {mode}}).joinPair(lossy, "") }
		b.Run("calls/"+mode, func(b *testing.B) {
			p := start(b)
			// The relay then knows that the bridge helps transfers on this link.
			earlier := p.server.StreamUnder(b, "cubic", p.viewer, rig.RandomBytes(128<<10))
			mbit(b, earlier, 8*time.Second)
			earlier.Close()
			time.Sleep(3 * time.Second)
			for _, size := range []int{160, 1200} {
				delays := p.call(size)
				report(b, fmt.Sprint("median-ms-", size), quantile(delays, 0.5))
				report(b, fmt.Sprint("p99-ms-", size), quantile(delays, 0.99))
			}
		})
		b.Run("bbr/"+mode, func(b *testing.B) { report(b, "Mbit/s", start(b).download(b, "bbr")) })
	}
	b.Run("again", func(b *testing.B) {
		p := relaydPeerRelay(b).joinPair(lossy, "")
		p.download(b, "cubic")
		time.Sleep(3 * time.Second)
		report(b, "Mbit/s", p.download(b, "cubic"))
	})
	b.Run("turning", func(b *testing.B) {
		n := relaydPeerRelay(b)
		p := n.joinPair(links[0].shape, "")
		stream := p.server.StreamUnder(b, "cubic", p.viewer, rig.RandomBytes(128<<10))
		for phase, shape := range []rig.Shape{links[0].shape, lossy, links[0].shape} {
			p.link.Reshape(shape)
			mbit(b, stream, settling)
			report(b, fmt.Sprint("Mbit/s-", phase), mbit(b, stream, counted))
			report(b, fmt.Sprint("switches-", phase), n.relayd.Metric("relayd_bridge_switches_total"))
		}
	})
}

// call sends 200 packets a second both ways for ten seconds, and returns the milliseconds that each took to the viewer.
func (p pair) call(size int) (delays []float64) {
	const packets, pause = 2000, 5 * time.Millisecond
	ends := [2]netip.AddrPort{netip.AddrPortFrom(p.viewer.IP, rig.FreePort()), netip.AddrPortFrom(p.server.IP, rig.FreePort())}
	viewer, server, start := p.viewer.Host.ListenUDP(ends[0]), p.server.Host.ListenUDP(ends[1]), time.Now()
	go func() {
		for packet, number := make([]byte, size), 0; number < packets; number++ {
			time.Sleep(time.Until(start.Add(time.Duration(number) * pause)))
			binary.BigEndian.PutUint64(packet, uint64(time.Since(start)))
			server.WriteToUDPAddrPort(packet, ends[0])
			// A quarter as many come back, as voice does beside video.
			if number%4 == 0 {
				viewer.WriteToUDPAddrPort(packet[:160], ends[1])
			}
		}
	}()
	viewer.SetReadDeadline(start.Add(packets*pause + time.Second))
	for packet := make([]byte, size); ; {
		if _, err := viewer.Read(packet); err != nil {
			return delays
		}
		delays = append(delays, (time.Since(start)-time.Duration(binary.BigEndian.Uint64(packet))).Seconds()*1e3)
	}
}

// BenchmarkFirstDatagram is how long pairs take to relay by UDP both ways, when one side's link loses 10%.
func BenchmarkFirstDatagram(b *testing.B) {
	const viewers, limit = 24, 70 * time.Second
	n := relaydPeerRelay(b)
	server := n.tailnet.JoinDaemon(n.internet.Attach(), "server")
	var daemons []*rig.Daemon
	var turnBad []*rig.Link
	for number := range viewers {
		host, link := n.internet.AttachBy(rig.Shape{RoundTrip: lossy.RoundTrip})
		daemons, turnBad = append(daemons, n.tailnet.JoinDaemon(host, fmt.Sprint("viewer", number))), append(turnBad, link)
	}
	time.Sleep(3 * time.Second)
	for number, viewer := range daemons {
		turnBad[number].Reshape(rig.Shape{RoundTrip: lossy.RoundTrip, Loss: 0.1})
		viewer.KeepPinging(server)
	}
	took := map[uint32]float64{}
	for start := time.Now(); len(took) < viewers && time.Since(start) < limit; time.Sleep(50 * time.Millisecond) {
		for _, endpoint := range n.relayd.Sessions().Endpoints {
			// More than pings and pongs has come from each side.
			if _, isDone := took[endpoint.VNI]; !isDone && min(endpoint.Sides[0].Received.Bytes, endpoint.Sides[1].Received.Bytes) > 2500 {
				took[endpoint.VNI] = time.Since(start).Seconds()
			}
		}
	}
	seconds, soon := slices.Repeat([]float64{limit.Seconds()}, viewers-min(len(took), viewers)), 0.0
	for _, time := range took {
		if seconds = append(seconds, time); time < 20 {
			soon++
		}
	}
	report(b, "median-s", quantile(seconds, 0.5))
	report(b, "%-at-first-try", 100*soon/viewers)
}

func quantile(values []float64, part float64) float64 {
	return slices.Sorted(slices.Values(values))[int(part*float64(len(values)))]
}

func report(b *testing.B, unit string, value float64) {
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(value, unit)
}

func mbit(b *testing.B, stream net.Conn, duration time.Duration) float64 {
	rig.Check(b, stream.SetReadDeadline(time.Now().Add(duration)))
	bytes, err := io.Copy(io.Discard, stream)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		b.Fatal("the stream ended: ", err)
	}
	return float64(bytes) * 8 / 1e6 / duration.Seconds()
}
