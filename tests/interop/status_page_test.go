package interop

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"
)

func awaitText(t *testing.T, browser *rig.Browser, parts ...string) {
	t.Helper()
	for _, part := range parts {
		rig.Eventually(t, fmt.Sprintf("%q on the page", part), func() bool {
			return strings.Contains(browser.Evaluate("document.body?.innerText"), part)
		})
	}
}

// holdsIn returns a function that waits until a condition in JavaScript holds.
func holdsIn(t *testing.T, browser *rig.Browser) func(what, condition string) {
	return func(what, condition string) {
		t.Helper()
		rig.Eventually(t, what, func() bool { return browser.Evaluate("("+condition+") ? 'ok' : ''") == "ok" })
	}
}

// It runs alone, because Chromium starts slowly on a busy machine.
func TestStatusPage(t *testing.T) {
	const markup = "<img src=x onerror=alert(1)>"
	config := fmt.Sprintf("mesh-with = ['http://127.0.0.1:1']\n[[tenant]]\nname = %q\nmonthly-quota = '2TB'", markup)
	relay := rig.StartRelay(t, "auto", rig.Options{Flags: rig.Flags{
		"config": {rig.WriteFile(t, config)}, "mesh-key-file": {rig.WriteFile(t, strings.Repeat("ab", 32))},
	}})
	browser := rig.OpenBrowser(t, relay.PageLink())
	awaitText(t, browser, "live", "days left", markup, "0 B of 2 TB", "mesh link to http://127.0.0.1:1",
		"anyone who can reach the listener", relayPort(relay.PeerRelayPort).String())

	a, b := rig.Dial(t, relay.Region()), rig.Dial(t, relay.Region())
	left, right := bindPair(t, relay, rig.HostV4, rig.HostV4)
	rig.Eventually(t, "both senders among the top talkers, and traffic in the chart", func() bool {
		a.Deliver(b, rig.RandomBytes(1000))
		left.Deliver(right, rig.RandomBytes(1000))
		right.Deliver(left, rig.RandomBytes(1000))
		talkers := browser.Evaluate("document.querySelector('#talkers').innerText")
		legend := browser.Evaluate("document.querySelector('#throughput .legend').innerText")
		return strings.Contains(talkers, a.Key.String()[:20]) && strings.Contains(talkers, "endpoint ") &&
			!strings.Contains(legend, "DERP 0 ") && !strings.Contains(legend, "Peer relay 0 ")
	})
	left.Send([]byte("junk"))
	awaitText(t, browser, "relaying", left.Address().String(), "malformed", "scanners and strangers")

	holds := holdsIn(t, browser)
	const keys = "[...document.querySelectorAll('#clients tbody .copy:not([hidden])')].map((button) => button.title)"
	sorted := slices.Sorted(slices.Values([]string{a.Key.String(), b.Key.String()}))
	browser.Evaluate("var byKey = document.querySelectorAll('#clients th button')[2]; byKey.click(); var up = " + keys + ".join(); byKey.click()")
	holds("a second click turns the order round", keys+".reverse().join() === up && up.length > 140")
	browser.Evaluate(fmt.Sprintf("search.value = %q; search.dispatchEvent(new Event('input'))", sorted[0][30:]))
	holds("a search by the hidden part of a key", fmt.Sprintf("%s.join() === %q", keys, sorted[0]))
	browser.Evaluate(`addEventListener("copy", (event) => (window.copied = event.clipboardData.getData("text/plain")));
		document.querySelector("#clients tbody .copy:not([hidden])").click()`)
	holds("the whole key is copied", fmt.Sprintf("window.copied === %q", sorted[0]))

	browser.Emulate(390, 600, "dark")
	browser.Evaluate(`search.value = ""; search.dispatchEvent(new Event("input"))`)
	holds("the search to end", "!overview.hidden")
	browser.Evaluate(`var held = document.querySelector("#clients tbody .copy:not([hidden])"); held.focus();
		getSelection().selectAllChildren(held.previousSibling);
		var selected = String(getSelection()), uptime = identity.textContent; scrollTo(0, 200)`)
	holds("a refresh", "identity.textContent !== uptime")
	holds("the selection, the focus and the scroll position survive it",
		"selected.length > 9 && String(getSelection()) === selected && document.activeElement === held && scrollY >= 200")
	awaitText(t, browser, "paused: text selected")
	browser.Evaluate("getSelection().empty()")
	holds("nothing is wider than a phone", "[document.documentElement, ...document.querySelectorAll('section')].every((it) => it.scrollWidth <= 390)")
	relay.Stop()
	awaitText(t, browser, "these figures are old")

	relay.Env = []string{"RELAYD_ADMIN_TOKEN=sesame"}
	relay.Start()
	awaitText(t, browser, "wrong token", "has refused that token")
	rig.Equal(t, "the token in the address", browser.Evaluate("location.hash"), "")
	for _, attempt := range [][2]string{{"guess", "wrong token"}, {"sesame", "live"}} {
		browser.Evaluate(fmt.Sprintf("token.value = %q; login.requestSubmit()", attempt[0]))
		awaitText(t, browser, attempt[1])
	}

	browser.Evaluate("window.isOld = true; location.reload()")
	holds("the token outlasts a reload", "!window.isOld && document.querySelector('#liveness')?.textContent === 'live'")
	rig.Equal(t, "complaints", strings.Join(browser.Complaints, "\n"), "")
	for _, url := range browser.Requests {
		if !strings.HasPrefix(url, relay.AdminURL()) && !strings.HasPrefix(url, "data:") || strings.HasSuffix(url, "/x") {
			t.Errorf("the page fetched %s", url)
		}
	}
}

// It runs alone too.
func TestStatusPageAnswersAnOperatorsQuestions(t *testing.T) {
	var keys strings.Builder
	machines := make([]key.NodePrivate, 260)
	for number := range machines {
		machines[number] = key.NewNode()
		fmt.Fprintf(&keys, "%v name=m%d-%s user=user%[2]d\n", machines[number].Public(), number, strings.Repeat("long", 25))
	}
	verifier := netip.AddrPortFrom(rig.Loopback, rig.FreePort())
	state := t.TempDir()
	relay := rig.StartRelay(t, "auto", rig.Options{Flags: rig.Flags{
		"allow-keys-file": {rig.WriteFile(t, keys.String())}, "verify-url": {fmt.Sprint("http://", verifier)}, "state-dir": {state},
		"config": {rig.WriteFile(t, "[[limit]]\nwho = 'user:user1'\nmonthly-quota = '1kB'")},
	}})
	relay.Stop()
	rig.Check(t, rig.Command("sqlite3", state+"/ledger.db",
		"INSERT INTO usage VALUES (strftime('%Y-%m', 'now', 'start of month', '-1 month'), '', '=earlier', '', '[]', '', '', '[]', 'derp', 7000, 0)").Run())
	relay.Start()
	region, clients := relay.Region(), []*rig.DERPClient{}
	for _, private := range machines {
		clients = append(clients, rig.Login(t, rig.NewDERPClient(t, region, private, nil)))
	}
	for number, client := range clients[2:] {
		client.Deliver(clients[0], make([]byte, 900-number))
	}
	rig.Check(t, clients[1].Send(clients[0].Key, make([]byte, 2000)))
	offline, flooding := clients[259], clients[258]
	offline.Close()
	rig.NewDERPClient(t, region, key.NewNode(), nil).Recv()

	browser := rig.OpenBrowser(t, relay.PageLink())
	browser.Emulate(1200, 800, "light")
	holds := holdsIn(t, browser)
	awaitText(t, browser, "the busiest 200 of 259", "user:user1 has used 2.0 kB of a monthly quota of 1.0 kB", "-01, 00:00 UTC", "is down")
	holds("no name widens a table", "[document.documentElement, ...document.querySelectorAll('.rows')].every((it) => it.scrollWidth <= it.clientWidth)")
	browser.Evaluate("document.querySelector('nav [href=\"#host\"]').click()")
	holds("the last table is one click away", "host.getBoundingClientRect().top < innerHeight && clients.offsetHeight < innerHeight")

	listener, err := net.Listen("tcp", verifier.String())
	rig.Check(t, err)
	defer listener.Close()
	go http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"Allow":false}`) }))
	holds("the verifier's problem clears by itself", "!problems.innerText.includes('is down')")

	find := func(text string) {
		browser.Evaluate(fmt.Sprintf("search.value = %q; search.dispatchEvent(new Event('input'))", text))
	}
	find(offline.Key.String())
	holds("an offline key is found", "clients.hidden && machines.innerText.includes('m259-')")
	find("nobody")
	awaitText(t, browser, "No match")
	find("M258-")
	holds("the lightest client is found", "clients.querySelectorAll('tbody tr').length === 1 && clients.innerText.includes('m258-')")

	const confirm = " .act:not([hidden])').click(); document.querySelector('#kick-confirm').click()"
	browser.Evaluate("document.querySelector('#clients" + confirm)
	flooding.AwaitEnd()
	holds("the kick is listed", "!blocks.hidden && /m258-.*in (9|10) min/s.test(blocks.innerText)")
	browser.Evaluate("document.querySelector('#blocks" + confirm)
	holds("the kick is lifted", "blocks.hidden")
	rig.Login(t, rig.NewDERPClient(t, region, machines[258], nil))

	find("")
	browser.Evaluate("month.selectedIndex = 1; month.dispatchEvent(new Event('change'))")
	holds("the earlier month", "/=earlier.*7 kB/s.test(machines.innerText) && !machines.innerText.includes('m2-')")
	browser.Evaluate("var make = URL.createObjectURL; URL.createObjectURL = (blob) => (blob.text().then((text) => (window.saved = text)), make(blob)); csv.click()")
	holds("its CSV", `window.saved?.includes(",'=earlier,,,,7000,")`)
	rig.Equal(t, "complaints", strings.Join(browser.Complaints, "\n"), "")

	printed, err := relay.Try("kick", "m258")
	rig.Contains(t, "a kick of nobody", fmt.Sprint(printed, err), "exit status 1")
	rig.Contains(t, "a kick of one that is offline", relay.Run("kick", "user:user259"), "m259-")
}

// BenchmarkScreenshots measures nothing. It renews the README's picture, and leaves two others for a look.
func BenchmarkScreenshots(b *testing.B) {
	internet := rig.NewInternet(b)
	tailnet := rig.NewTailnetOn(internet, &testcontrol.Server{PeerRelayGrants: true, AllOnline: true})
	relay := tailnet.StartRelay("auto", rig.Options{Flags: rig.Flags{"listen": {":443"}, "stun": {":3478"}, "peer-relay": {":7777"},
		"advertise": {relayPort(7777).String()}, "key-rate": {"40Mbit"}}})
	tailnet.AwaitRelay()
	hotel := internet.AttachNAT()
	hotel.BlockUDP()
	nas, laptop := tailnet.JoinDaemon(internet.AttachNAT().Attach(), "nas"), tailnet.JoinDaemon(internet.AttachNAT().Attach(), "laptop")
	phone := tailnet.JoinDaemon(hotel.Attach(), "phone")
	laptop.AwaitPath(nas, true)
	phone.AwaitPath(nas, false)
	for _, sender := range []*rig.Daemon{laptop, phone} {
		go io.Copy(io.Discard, sender.Stream(b, nas, rig.RandomBytes(1<<16)))
		time.Sleep(20 * time.Second)
	}
	browser := rig.OpenBrowserOn(b, internet, relay.PageLink())
	for file, screen := range map[string]struct {
		width, height int
		scheme        string
	}{"../../docs/status.png": {1200, 1150, "light"}, "../../target/phone.png": {390, 1900, "dark"}, "../../target/dark.png": {1200, 2300, "dark"}} {
		browser.Emulate(screen.width, screen.height, screen.scheme)
		time.Sleep(5 * time.Second)
		rig.Check(b, os.WriteFile(file, browser.Screenshot(), 0o644))
	}
}
