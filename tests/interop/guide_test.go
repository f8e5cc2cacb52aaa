package interop

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/creack/pty"
	"go.yaml.in/yaml/v2"
	"relayd/interop/rig"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"
)

// operator types commands on the relay's host. The config and the state go to a directory of the test.
type operator struct {
	t         testing.TB
	host      *rig.Host
	directory string
}

func newOperator(t testing.TB, host *rig.Host) operator {
	o := operator{t, host, t.TempDir()}
	rig.Check(t, os.Symlink(rig.Native(), filepath.Join(o.directory, "relayd")))
	return o
}

func (o operator) command(line string) *exec.Cmd {
	command := o.host.Command("sh", "-c", "exec "+line)
	command.Dir = o.directory
	command.Env = append(command.Env, "PATH="+o.directory+":"+os.Getenv("PATH"), "HOME="+o.directory,
		"RELAYD_CONFIG="+filepath.Join(o.directory, "relayd.toml"))
	return command
}

func (o operator) run(line string) string {
	o.t.Helper()
	command := o.command(line)
	command.Stderr = rig.NewLog(o.t, line)
	printed, err := command.Output()
	if err != nil {
		o.t.Fatalf("%s: %v\n%s", line, err, printed)
	}
	return string(printed)
}

func (o operator) start(line string) *rig.Process {
	return rig.StartProcess(o.t, o.command(line), func() bool { return o.command("relayd status").Run() == nil })
}

func find(t testing.TB, text, pattern string) string {
	t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(text)
	if match == nil {
		t.Fatalf("no %s in:\n%s", pattern, text)
	}
	return match[1]
}

// headscaleMap reads it as Headscale does.
func headscaleMap(t testing.TB, printed string) (derpMap *tailcfg.DERPMap) {
	rig.Check(t, yaml.UnmarshalStrict([]byte(find(t, printed, `(?s)(regions:.*?)(\n\n|$)`)), &derpMap))
	return derpMap
}

const policyPattern = `(?s)\n(\{\n.*?\n\})`

func TestTheGuideLeadsToThePeerRelay(t *testing.T) {
	t.Parallel()
	guide := string(concatenate(t, "../../docs/tailnet.md"))
	internet := rig.NewInternet(t)
	internet.Shell("ip address add %v dev lo", rig.HostV6)
	tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{PeerRelayGrants: true, RequireAuthKey: authKey})
	operator := newOperator(t, internet)
	rig.Check(t, os.WriteFile(filepath.Join(operator.directory, "auth-key.txt"), []byte(authKey+"\r\n"), 0o644))
	inGuide := strings.NewReplacer("https://headscale.example.com", tailnet.Control.BaseURL(), "203.0.113.7", rig.HostV4.String())

	printed := operator.run(inGuide.Replace(find(t, guide, `\n(relayd init --.*)`)))
	rig.Contains(t, "the ports", printed, "TCP 443 (DERP), UDP 3478 (STUN), UDP 7777 (peer relay)")
	rig.Equal(t, "the policy", find(t, printed, policyPattern), find(t, guide, policyPattern))
	tailnet.Control.DERPMap = headscaleMap(t, printed)
	rig.Equal(t, "the IPv6 address", tailnet.Control.DERPMap.Regions[900].Nodes[0].IPv6, rig.HostV6.String())
	tailnet.Start()
	relay := operator.start(find(t, printed, `Start the relay: (.*)`))
	relay.Log.Await(t, find(t, guide, "The log says `(.*?)`"))

	a, b := tailnet.JoinDaemon(internet.AttachNAT().Attach(), "a"), tailnet.JoinDaemon(internet.AttachNAT().Attach(), "b")
	rig.Contains(t, "the pong", a.AwaitPath(b, true).PeerRelay, fmt.Sprint(rig.HostV4, ":7777:vni:"))
	operator.run(find(t, printed, `Check it: (.*)`))
}

func TestInitAsksOnATerminal(t *testing.T) {
	t.Parallel()
	operator := newOperator(t, rig.NewInternet(t))
	terminal, err := pty.StartWithAttrs(operator.command("relayd init"), nil, rig.TerminalSession())
	rig.Check(t, err)
	defer terminal.Close()
	screen := rig.NewLog(t, "the terminal")
	go io.Copy(screen, terminal)
	for _, exchange := range [][2]string{{"[192.0.2.1]: ", ""}, {"[tailscale]: ", ""}, {"by a link: ", authKey}} {
		screen.Await(t, exchange[0])
		rig.Eventually(t, "the echo to end", func() bool { return exchange[1] != authKey || !rig.Echoes(terminal) })
		fmt.Fprintln(terminal, exchange[1])
	}
	screen.Await(t, "Check it")
	printed := strings.ReplaceAll(screen.String(), "\r", "")
	rig.Equal(t, "the key is shown", strings.Contains(printed, authKey), false)
	rig.Equal(t, "the key", string(concatenate(t, filepath.Join(operator.directory, "auth-key"))), authKey+"\n")

	rig.Equal(t, "a whole policy is printed", regexp.MustCompile(policyPattern).MatchString(printed), false)
	rig.Contains(t, "the advice", printed, "share with another tailnet")
	var policy struct {
		TagOwners map[string][]string
		Grants    []struct{ Dst []string }
		DERPMap   tailcfg.DERPMap
	}
	pasted := fmt.Sprintf(`{"tagOwners": {%s}, "grants": [%s], %s}`,
		find(t, printed, `\n("tag:relay".*),`), find(t, printed, `\n(\{"src".*),`), find(t, printed, `(?s)\n("derpMap".*?\n\}),`))
	rig.Check(t, json.Unmarshal([]byte(pasted), &policy))
	rig.Equal(t, "the additions", fmt.Sprint(policy.TagOwners, policy.Grants), "map[tag:relay:[]] [{[tag:relay]}]")
	operator.start("relayd --control-url http://127.0.0.1:1").Log.Await(t, policy.DERPMap.Regions[900].Nodes[0].CertName)
}

func TestInitProposesOnlyAddressesThatOthersCanDialAndThatLast(t *testing.T) {
	t.Parallel()
	host := rig.NewInternet(t)
	host.Shell(`ip tuntap add vpn0 mode tun; ip link set vpn0 up; ip address add 2001:db8:1::2/128 dev vpn0 nodad
		ip link add docker0 up type veth peer name eth0; ip link set eth0 up; ip address add 2001:db8:2::1/64 dev docker0 nodad
		echo 2 >/proc/sys/net/ipv6/conf/eth0/use_tempaddr
		ip address add 2001:db8:3::7/64 dev eth0 nodad mngtmpaddr; ip address add 2001:db8:4::7/64 dev eth0 nodad preferred_lft 0`)
	printed := newOperator(t, host).run("relayd init --control-url http://127.0.0.1:1")
	rig.Equal(t, "the IPv6 address", headscaleMap(t, printed).Regions[900].Nodes[0].IPv6, "2001:db8:3::7")
}

func TestInitRefusesACertificateThatTheServiceCannotRead(t *testing.T) {
	t.Parallel()
	chain, key := rig.NewAuthority(t).Issue("relay.test")
	line := fmt.Sprintf("relayd init --admit-anyone --hostname relay.test --user nobody --cert %s --key %s", chain, key)
	printed, _ := newOperator(t, rig.NewInternet(t)).command(line).CombinedOutput()
	rig.Contains(t, "the refusal", string(printed), "--deploy-hook")
}

func TestASelfSignedCertificateIsReplacedWithoutAnOutage(t *testing.T) {
	t.Parallel()
	internet := rig.NewInternet(t)
	tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{})
	relay := tailnet.StartRelay("auto", rig.Options{})
	tailnet.AwaitRelay()
	proxy, targets := internet.StartProxy()
	join := func(name string, env ...string) *rig.Daemon {
		return tailnet.JoinDaemon(internet.AttachNAT().Attach(), name, env...)
	}
	a := join("a")
	next := headscaleMap(t, relay.RunWithOptions("rotate"))
	relay.Log.Await(t, "also serving the next certificate")

	join("with-the-old-entry").AwaitPath(a, false)
	finished := make(chan string, 1)
	go func() { printed, _ := relay.Try("rotate", "--finish"); finished <- printed }()
	rig.Eventually(t, "its name in the status", func() bool { return strings.Contains(relay.Run("status", "--json"), `"on_old_entry": [`) })
	proxied := join("behind-a-proxy", proxy, "NO_PROXY="+strings.TrimPrefix(tailnet.Control.BaseURL(), "http://"))
	proxied.AwaitPath(a, false)
	rig.Equal(t, "it has finished too soon", len(finished), 0)

	tailnet.Publish(next)
	targets.Await(t, ".invalid:")
	rig.Eventually(t, "the finish", func() bool { return len(finished) > 0 })
	printed := <-finished
	rig.Contains(t, "whom it waited for", printed, "with-the-old-entry")
	proxied.AwaitPath(a, false)
	relay.Log.Await(t, "serving a new certificate")
	// The log comes between its lines.
	final := headscaleMap(t, regexp.MustCompile(`(?m)^\d{4}-.*\n`).ReplaceAllString(printed, ""))
	rig.Equal(t, "the name", final.Regions[900].Nodes[0].HostName, rig.HostV4.String())
	rig.Equal(t, "the pin", final.Regions[900].Nodes[0].CertName, next.Regions[900].Nodes[0].CertName)
	tailnet.Publish(final)
	relay.Restart()
	proxied.AwaitPath(a, false)
}

func TestBothEntriesWorkUntilARotationIsFinished(t *testing.T) {
	t.Parallel()
	relay := rig.StartRelay(t, "auto", rig.Options{})
	for range 2 {
		old, next := relay.Region(), headscaleMap(t, relay.RunWithOptions("rotate")).Regions[900]
		next.Nodes = next.Nodes[:1]
		connects := func(region *tailcfg.DERPRegion) bool {
			return rig.NewDERPClient(t, region, key.NewNode(), nil).Connect(rig.Context(t)) == nil
		}
		rig.Eventually(t, "the new entry to work", func() bool { return connects(next) })
		rig.Equal(t, "the old entry works", connects(old), true)
		relay.Restart()
		early := rig.Dial(t, old)
		relay.RunWithOptions("rotate", "--finish", "--force")
		rig.Eventually(t, "the old entry to end", func() bool { return !connects(old) })
		early.Deliver(rig.Dial(t, next), []byte("still connected"))
	}
}
