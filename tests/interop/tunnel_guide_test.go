package interop

import (
	"strings"
	"testing"

	"relayd/interop/rig"
)

// invited is a relay that was set up as the tunnel's guide says.
type invited struct {
	t        *testing.T
	guide    string
	internet *rig.Host
	operator operator
}

func setUpForTunnels(t *testing.T) invited {
	internet := rig.NewInternet(t)
	i := invited{t, string(concatenate(t, "../../docs/tunnel.md")), internet, newOperator(t, internet)}
	printed := i.operator.run(strings.ReplaceAll(i.line("relayd init"), "203.0.113.7", rig.HostV4.String()))
	rig.Equal(t, "a word of Headscale", strings.Contains(printed, "Headscale"), false)
	i.operator.start(find(t, printed, `Start the relay: (.*)`))
	return i
}

// line is the guide's first command that starts so.
func (i invited) line(start string) string {
	return strings.TrimSpace(find(i.t, i.guide, `\n(`+start+`[^#\n]*)`))
}

// join invites a new host behind a NAT of its own, and takes the invitation there.
func (i invited) join(name string, blocksUDP bool, flags string) *rig.Bare {
	router := i.internet.AttachNAT()
	if blocksUDP {
		router.BlockUDP()
	}
	host := rig.NewBare(i.t, router.Attach())
	printed := host.Run(find(i.t, i.operator.run(i.line("relayd invite "+name)), `\n(relayd tunnel join .*)`) + flags)
	rig.Contains(i.t, "the next step", printed, i.line("systemctl enable --now relayd-tunnel"))
	return host
}

func TestTheTunnelsGuideLeadsFromBareHostsToAPing(t *testing.T) {
	for path, blocksUDP := range map[string]bool{"udp": false, "tls": true} {
		t.Run(path, func(t *testing.T) {
			t.Parallel()
			relay := setUpForTunnels(t)
			home := relay.join("home", blocksUDP, "")
			home.StartTunnelUnit()
			laptop := relay.join("laptop", blocksUDP, "")
			laptop.StartTunnelUnit()
			laptop.Await(strings.Replace(relay.line("ping"), "ping", "ping -c 10 -i 0.1 -W 1", 1) +
				" | grep ' 0% packet loss'; " + relay.line("relayd tunnel status") + " | grep 'home .* " + path + " '")
		})
	}
}

func TestADefaultRouteThroughTheTunnelOutlastsAMove(t *testing.T) {
	t.Parallel()
	relay := setUpForTunnels(t)
	home := relay.join("home", false, "")
	home.StartTunnelUnit()
	home.Run("ip address add 198.51.100.9 dev lo")
	laptop := relay.join("laptop", false, " --exit home")
	laptop.StartTunnelUnit()
	const reach = "ping -c 10 -i 0.1 -W 1 198.51.100.9 | grep ' 0% packet loss'; relayd tunnel status | grep 'home .* udp '"
	laptop.Await(reach)
	laptop.Move()
	laptop.Await(reach)
}

func TestSSHAndIperfCrossAForwardedPort(t *testing.T) {
	t.Parallel()
	relay := setUpForTunnels(t)
	home, laptop := relay.join("home", false, ""), relay.join("laptop", false, "")
	laptop.Run("ssh-keygen -q -t ed25519 -N '' -f id; cp id.pub " + home.Directory)
	home.Run(`ssh-keygen -q -t ed25519 -N '' -f host
		/usr/sbin/sshd -f /dev/null -h "$PWD/host" -o ListenAddress=127.0.0.1 -o StrictModes=no -o UsePAM=yes -o "AuthorizedKeysFile=$PWD/id.pub"
		iperf3 --server --daemon --bind 127.0.0.1
		printf '[[offer]]\naddress = "127.0.0.1:5201"\nallow = ["laptop"]\n' >>/etc/relayd/tunnel.toml`)
	home.Start(relay.line("relayd tunnel offer"))
	home.Await("relayd tunnel status | grep laptop")

	// No tunnel runs here yet, and these all have one key.
	ssh := strings.Replace(relay.line("ssh -o"), "ssh", "ssh -F /dev/null -i id -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null", 1)
	laptop.Run("head -c 2000000 /dev/urandom >sent; for n in 1 2 3; do " + ssh + " cat <sent >back$n & done; wait; for n in 1 2 3; do cmp sent back$n; done")

	laptop.Run("relayd tunnel reach home:5201 --listen 5202 >reach.log 2>&1 &")
	laptop.Await("grep listening reach.log")
	for _, direction := range []string{"", " --reverse"} {
		rig.Contains(t, "iperf3", laptop.Await("iperf3 --client 127.0.0.1 --port 5202 --parallel 2 --bytes 4M"+direction), "receiver")
	}
}
