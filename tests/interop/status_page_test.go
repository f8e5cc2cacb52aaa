package interop

import (
	"fmt"
	"strings"
	"testing"

	"relayd/interop/rig"
)

func awaitText(t *testing.T, browser *rig.Browser, parts ...string) {
	t.Helper()
	for _, part := range parts {
		rig.Eventually(t, fmt.Sprintf("%q on the page", part), func() bool {
			return strings.Contains(browser.Evaluate("document.body?.innerText"), part)
		})
	}
}

// It runs alone, because Chromium starts slowly on a busy machine.
func TestStatusPage(t *testing.T) {
	const markup = "<img src=x onerror=alert(1)>"
	config := fmt.Sprintf("mesh-with = ['http://127.0.0.1:1']\n[[tenant]]\nname = %q\nmonthly-quota = '2TB'", markup)
	relay := rig.StartRelay(t, "auto", rig.Options{Flags: rig.Flags{
		"config": {rig.WriteFile(t, config)}, "mesh-key-file": {rig.WriteFile(t, strings.Repeat("ab", 32))},
	}})
	browser := rig.OpenBrowser(t, relay.AdminURL())
	awaitText(t, browser, "live", "days left", markup, "0 B of 2 TB", "Mesh link to http://127.0.0.1:1")

	a, b := rig.Dial(t, relay.Region()), rig.Dial(t, relay.Region())
	left, right := bindPair(t, relay, rig.HostV4, rig.HostV4)
	rig.Eventually(t, "both senders among the top talkers, and traffic in the chart", func() bool {
		a.Deliver(b, rig.RandomBytes(1000))
		left.Deliver(right, rig.RandomBytes(1000))
		right.Deliver(left, rig.RandomBytes(1000))
		talkers := browser.Evaluate("document.querySelector('#tables section').innerText")
		legend := browser.Evaluate("document.querySelector('#throughput .legend').innerText")
		return strings.Contains(talkers, a.Key.String()[:20]) && strings.Contains(talkers, "endpoint 1") &&
			!strings.Contains(legend, "DERP 0 ") && !strings.Contains(legend, "Peer relay 0 ")
	})
	left.Send([]byte("junk"))
	awaitText(t, browser, "relaying", left.Address().String(), "malformed")
	relay.Stop()
	awaitText(t, browser, "these figures are old")

	relay.Env = []string{"RELAYD_ADMIN_TOKEN=sesame"}
	relay.Start()
	awaitText(t, browser, "needs the token")
	for _, attempt := range [][2]string{{"guess", "wrong token"}, {"sesame", "live"}} {
		browser.Evaluate(fmt.Sprintf("token.value = %q; login.requestSubmit()", attempt[0]))
		awaitText(t, browser, attempt[1])
	}

	rig.Equal(t, "complaints", strings.Join(browser.Complaints, "\n"), "")
	for _, url := range browser.Requests {
		if !strings.HasPrefix(url, relay.AdminURL()) && !strings.HasPrefix(url, "data:") || strings.HasSuffix(url, "/x") {
			t.Errorf("the page fetched %s", url)
		}
	}
}
