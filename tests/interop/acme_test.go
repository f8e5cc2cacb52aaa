package interop

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"relayd/interop/rig"
)

// orderingRelay gets certificates that are soon renewed, by TLS-ALPN-01.
func orderingRelay(t *testing.T, intercept rig.Interceptor, env ...string) (*rig.Pebble, *rig.Relay) {
	port := rig.FreePort()
	pebble := rig.StartPebble(t, map[string]any{"tlsPort": port, "certificateValidityPeriod": 12}, env...)
	pebble.Intercept.Store(&intercept)
	return pebble, acmeRelay(t, pebble, "localhost", port, nil)
}

func TestACMEOutlastsRejectedNoncesAndReusesAnAuthorization(t *testing.T) {
	t.Parallel()
	var challenges atomic.Int32
	pebble, relay := orderingRelay(t, func(_ http.ResponseWriter, r *http.Request) bool {
		if strings.HasPrefix(r.URL.Path, "/chalZ/") {
			challenges.Add(1)
		}
		return false
	}, "PEBBLE_WFE_NONCEREJECT=50", "PEBBLE_AUTHZREUSE=100")
	first := awaitLeaf(t, relay, pebble.Roots, "localhost", nil)
	before := challenges.Load()
	awaitLeaf(t, relay, pebble.Roots, "localhost", first)
	rig.Equal(t, "challenges", challenges.Load(), before)
	rig.Equal(t, "a setback", strings.Contains(relay.Log.String(), "cannot get a certificate"), false)
}

func TestACMEWaitsAsLongAsARateLimitSays(t *testing.T) {
	t.Parallel()
	const wait = 4 * time.Second
	var until atomic.Pointer[time.Time]
	pebble, relay := orderingRelay(t, func(w http.ResponseWriter, r *http.Request) bool {
		if end := until.Load(); end != nil && time.Now().Before(*end) {
			t.Errorf("%s came before the time", r.URL)
		}
		if r.URL.Path != "/order-plz" || !until.CompareAndSwap(nil, new(time.Now().Add(wait))) {
			return false
		}
		w.Header().Set("Retry-After", fmt.Sprint(wait.Seconds()))
		w.Header().Set("Content-Type", "application/problem+json")
		w.WriteHeader(http.StatusTooManyRequests)
		fmt.Fprint(w, `{"type": "urn:ietf:params:acme:error:rateLimited", "detail": "too many certificates", "status": 429}`)
		return true
	})
	relay.Log.Await(t, "too many certificates")
	relay.Reload()
	awaitLeaf(t, relay, pebble.Roots, "localhost", nil)
}

func TestACMERecoversFromARestartInMidOrder(t *testing.T) {
	t.Parallel()
	for _, step := range []string{"/chalZ/", "/finalize-order/", "/certZ/"} {
		t.Run(step, func(t *testing.T) {
			t.Parallel()
			var reached atomic.Bool
			pebble, relay := orderingRelay(t, func(_ http.ResponseWriter, r *http.Request) bool {
				if !strings.HasPrefix(r.URL.Path, step) || reached.Swap(true) {
					return false
				}
				<-t.Context().Done()
				return true
			})
			rig.Eventually(t, step, reached.Load)
			relay.Kill()
			relay.Start()
			awaitLeaf(t, relay, pebble.Roots, "localhost", nil)
			rig.Equal(t, "another account", strings.Contains(relay.Log.String(), "made an ACME account"), false)
		})
	}
}

func TestACMEReplacesAnAccountThatIsGone(t *testing.T) {
	t.Parallel()
	pebble, relay := orderingRelay(t, nil)
	awaitLeaf(t, relay, pebble.Roots, "localhost", nil)
	// pebble keeps nothing, so another one behind the same URL knows no account.
	successor := rig.StartPebble(t, map[string]any{"tlsPort": relay.DERPPort})
	pebble.Intercept.Store(new(rig.Interceptor(func(w http.ResponseWriter, r *http.Request) bool {
		successor.Handler.ServeHTTP(w, r)
		return true
	})))
	awaitLeaf(t, relay, successor.Roots, "localhost", nil)
	rig.Equal(t, "accounts made", strings.Count(relay.Log.String(), "made an ACME account"), 2)
}
