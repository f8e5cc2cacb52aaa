package interop

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/types/key"
)

func TestReloadUnderConnectedClients(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		keys := []key.NodePrivate{key.NewNode(), key.NewNode(), key.NewNode()}
		allow := func(keys []key.NodePrivate) string {
			var lines strings.Builder
			for _, private := range keys {
				fmt.Fprintln(&lines, private.Public())
			}
			return fmt.Sprintf("allow-keys-file = [%q]\n", rig.WriteFile(t, lines.String()))
		}
		config := rig.WriteFile(t, allow(keys))
		chain, private := rig.NewAuthority(t).Issue(proxiedName)
		relay := rig.StartRelay(t, driver, rig.Options{Flags: rig.Flags{"config": {config}, "tls": {"files"}, "cert": {chain}, "key": {private}}})
		region := proxied{port: relay.DERPPort}.region()
		region.Nodes[0].InsecureForTests = true
		login := func(private key.NodePrivate) *rig.DERPClient {
			return rig.Login(t, rig.NewDERPClient(t, region, private, nil))
		}
		a, b, leaver := login(keys[0]), login(keys[1]), login(keys[2])
		write := func(path, text string) { rig.Check(t, os.WriteFile(path, []byte(text), 0o600)) }
		wanted := allow(keys[:2]) + "log-level = 'debug'\n"

		write(config, wanted+"hostnmae = 'a'\n")
		relay.HangUp("reload failed, and nothing changed: " + config + ", line 3")

		write(config, wanted+"tcp-congestion = 'reno'\n")
		whole, err := os.ReadFile(chain)
		rig.Check(t, err)
		write(chain, string(whole[:100]))
		relay.HangUp("reload failed, and nothing changed")
		leaver.Sync()
		rig.Equal(t, "debug lines", strings.Count(relay.Log.String(), "DEBUG"), 0)

		write(chain, string(whole))
		relay.HangUp("reloaded on SIGHUP")
		rig.Contains(t, "the log", relay.Log.String(), "need a restart: tcp-congestion\n")
		relay.AwaitMetric(1, closedConnections, `reason="revoked"`)
		a.Deliver(b, []byte("still here"))
		relay.AwaitMetric(3, derpLogins)
		login(keys[0])
		relay.Log.Await(t, "DEBUG client connected")
	})
}
