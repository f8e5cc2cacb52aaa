package interop

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// What a packet of 1,000 bytes counts as.
const packetCost = 1037

// fleet is relays that share a database, and the machines that all of them admit.
type fleet struct {
	t        testing.TB
	database *rig.Postgres
	machines map[string]key.NodePrivate
	flags    rig.Flags
}

func newFleet(t testing.TB, config string) *fleet {
	f := &fleet{t: t, database: rig.StartPostgres(t), machines: map[string]key.NodePrivate{}}
	var keys strings.Builder
	for name, user := range map[string]string{"laptop": "ann", "phone": "ann", "nas": "bob", "lost": "bob"} {
		f.machines[name] = key.NewNode()
		fmt.Fprintf(&keys, "%v name=%s user=%s\n", f.machines[name].Public(), name, user)
	}
	f.flags = rig.Flags{"allow-keys-file": {rig.WriteFile(t, keys.String())}, "config": {rig.WriteFile(t, config)}}
	return f
}

// sharer is a relay, and where clients dial it.
type sharer struct {
	*rig.Relay
	region *tailcfg.DERPRegion
}

// newSharer has not started. It shares the database only once it has joined.
func (f *fleet) newSharer() sharer {
	relay := rig.NewRelay(f.t, "auto", rig.Options{Flags: f.flags})
	return sharer{relay, relay.Region()}
}

func (f *fleet) join(m sharer) sharer {
	m.Env = []string{"RELAYD_DATABASE=" + f.database.URL, "PGPASSWORD=" + rig.PostgresPassword}
	m.Start()
	return m
}

// startPair starts both at once, on an empty database.
func (f *fleet) startPair() (a, b sharer) {
	a, b = f.newSharer(), f.newSharer()
	var starts sync.WaitGroup
	starts.Go(func() { f.join(a) })
	starts.Go(func() { f.join(b) })
	starts.Wait()
	rig.Eventually(f.t, "both in the status", func() bool { return len(a.Status().Fleet.Servers) == 2 })
	return a, b
}

func (f *fleet) dial(m sharer, name string) *rig.DERPClient {
	return rig.Login(f.t, rig.NewDERPClient(f.t, m.region, f.machines[name], nil))
}

// send passes packets of 1,000 bytes from a machine to the nas.
func (f *fleet) send(m sharer, name string, packets int) {
	from, nas := f.dial(m, name), f.dial(m, "nas")
	for range packets {
		from.Deliver(nas, make([]byte, 1000))
	}
	from.Close()
	nas.Close()
}

func (f *fleet) admits(m sharer, name string) bool {
	client := rig.NewDERPClient(f.t, m.region, f.machines[name], nil)
	defer client.Close()
	message, _ := client.Recv()
	_, isIn := message.(derp.ServerInfoMessage)
	return isIn
}

func (m sharer) awaitDatabase(t testing.TB) {
	rig.Eventually(t, "the database", func() bool { return len(m.Status().Fleet.Servers) > 0 })
}

// used returns the bytes of all machines in `relayd usage`.
func (m sharer) used(t testing.TB, flags ...string) (bytes int) {
	var report struct{ Machines []rig.Machine }
	rig.Check(t, json.Unmarshal([]byte(m.Run(append([]string{"usage", "--json"}, flags...)...)), &report))
	for _, machine := range report.Machines {
		bytes += machine.Bytes["derp"]
	}
	return bytes
}

const annsQuota = "[[limit]]\nwho = \"user:ann\"\nmonthly-quota = \"100kB\"\n"

func TestKicksBlocksAndQuotasHoldAcrossAFleet(t *testing.T) {
	t.Parallel()
	f := newFleet(t, annsQuota)
	a, b := f.startPair()
	rig.Equal(t, "schema versions", f.database.Query("SELECT count(*) FROM relayd_schema"), "1")
	for _, m := range []sharer{a, b} {
		rig.Equal(t, "a migration failed", strings.Contains(m.Log.String(), "shared database cannot"), false)
	}

	lost := f.dial(b, "lost")
	rig.Eventually(t, "its whereabouts", func() bool { return len(a.Status().Fleet.Connections) == 1 })
	rig.Contains(t, "the answer", a.Run("status", "--machine", "LO"), b.region.Nodes[0].Name)
	rig.Contains(t, "the kick", a.Run("kick", "lost"), "kicked for")
	lost.AwaitEnd()
	b.Run("kick", "lost", "--for", "0")
	rig.Eventually(t, "the lift to spread", func() bool { return f.admits(a, "lost") })

	f.send(a, "laptop", 60)
	b.AwaitMetric(60*packetCost, "relayd_limit_monthly_usage_bytes", `limit="1"`)
	phone, nas := f.dial(b, "phone"), f.dial(b, "nas")
	for range 40 {
		rig.Check(t, phone.Send(nas.Key, make([]byte, 1000)))
	}
	for _, m := range []sharer{a, b} {
		m.AwaitProblem("over_quota", "user:ann")
	}
	rig.Contains(t, "what the laptop is told", rig.Expect[derp.HealthMessage](f.dial(a, "laptop")).Problem, "quota")
	rig.Equal(t, "a user in the metrics", strings.Contains(string(a.Get("/metrics")), "ann"), false)
	checkMetrics(t, a.Get("/metrics"))

	rig.Check(t, os.WriteFile(f.flags["config"][0], []byte(`block = ["user:bob"]`), 0o600))
	a.Reload()
	rig.Eventually(t, "the block to spread", func() bool { return !f.admits(b, "lost") })
	rig.Equal(t, "the password is logged", strings.Contains(a.Log.String()+b.Log.String(), "sesame"), false)
}

func checkMetrics(t *testing.T, page []byte) {
	promtool := rig.Command("promtool", "check", "metrics")
	promtool.Stdin = strings.NewReader(string(page))
	output, _ := promtool.CombinedOutput()
	// People's alerts use that name, so it stays.
	rig.Equal(t, "promtool", string(output), "relayd_certificate_days_left use base unit \"seconds\" instead of \"days\"\n")
}

func TestARelayBringsItsUsageAndOutlivesTheDatabase(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "")
	a, b := f.join(f.newSharer()), f.newSharer()
	b.Start()
	f.send(b, "phone", 7)
	b.Try("kick", "lost")
	b.Stop()
	f.join(b)
	rig.Eventually(t, "its usage", func() bool { return a.used(t) == 7*packetCost })
	rig.Eventually(t, "its kick", func() bool { return !f.admits(a, "lost") })

	f.database.Crash()
	a.AwaitProblem("database_unreachable")
	a.Restart()
	f.send(a, "laptop", 5)
	a.AwaitMetric(12*packetCost, "relayd_monthly_usage_bytes")
	rig.Equal(t, "the kick is forgotten", f.admits(a, "lost"), false)
	a.Get("/readyz")
	a.Run("kick", "laptop")
	a.AwaitProblem("database_unreachable")
	rig.Contains(t, "a kick of another relay's machine", a.Run("kick", "phone", "--for", "1s"), "once the shared database answers")
	a.Restart()

	f.database.Start()
	a.AwaitCleared("database_unreachable")
	b.AwaitCleared("database_unreachable")
	rig.Equal(t, "the usage", b.used(t), 12*packetCost)
	rig.Eventually(t, "the kick of the outage", func() bool { return !f.admits(b, "laptop") })

	t.Log("a database that has lost its rows gets them again")
	f.database.Query("TRUNCATE relayd_kicks, relayd_usage, relayd_relays")
	rig.Eventually(t, "the kicks", func() bool { return f.database.Query("SELECT count(*) FROM relayd_kicks WHERE until > now()") == "2" })
	a.used(t)
	rig.Equal(t, "the usage", b.used(t), 12*packetCost)

	a.Stop()
	stopped := func(server struct{ Name, Health, Version string }) bool { return server.Health == "stopped" }
	rig.Equal(t, "it is listed as stopped", slices.ContainsFunc(b.Status().Fleet.Servers, stopped), true)
}

func TestNoByteIsLostOrCountedTwiceWhenAWriteIsCutOff(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "")
	a, b := f.startPair()
	// A write of usage then lasts while `hold` has a row, so it can be cut off, whether it commits or not.
	f.database.Query(`CREATE TABLE hold ();
		CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS
			'BEGIN WHILE EXISTS (SELECT FROM hold) LOOP PERFORM pg_sleep(0.2); END LOOP; RETURN NULL; END';
		CREATE TRIGGER linger AFTER INSERT OR UPDATE ON relayd_usage EXECUTE FUNCTION linger()`)
	sent := 0
	for round := range 4 {
		m := []sharer{a, b}[round/2]
		m.awaitDatabase(t)
		f.database.Query("INSERT INTO hold DEFAULT VALUES")
		f.send(m, "laptop", 10+round)
		sent += (10 + round) * packetCost
		rig.Eventually(t, "the count", func() bool { return a.used(t, "--local")+b.used(t, "--local") == sent })
		// A relay that is killed keeps what it has saved, which it does every 5 s and at a kick.
		m.Run("kick", "lost", "--for", "0")
		go m.Try("usage")
		rig.Eventually(t, "a write", func() bool {
			return f.database.Query("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'") != "0"
		})
		m.Kill()
		if round%2 == 0 {
			f.database.Crash()
			f.database.Start()
		}
		f.database.Query("DELETE FROM hold")
		m.Start()
	}
	for _, m := range []sharer{a, b} {
		m.awaitDatabase(t)
		m.AwaitMetric(float64(sent), "relayd_monthly_usage_bytes")
		rig.Eventually(t, "the fleet's usage", func() bool { return m.used(t) >= sent })
		rig.Equal(t, "the fleet's usage", m.used(t), sent)
	}
}

// BenchmarkFleetLedger is how long the slowest of ten kicks, and of ten counts, takes to reach another relay.
func BenchmarkFleetLedger(b *testing.B) {
	f := newFleet(b, "")
	first, second := f.startPair()
	var kick, count time.Duration
	for round := range 10 {
		lost := f.dial(second, "lost")
		began := time.Now()
		first.Try("kick", "lost")
		lost.AwaitEnd()
		kick = max(kick, time.Since(began))
		second.Run("kick", "lost", "--for", "0")
		time.Sleep(time.Duration(round) * 130 * time.Millisecond)

		f.send(first, "laptop", 1)
		began = time.Now()
		second.AwaitMetric(float64((round+1)*packetCost), "relayd_monthly_usage_bytes")
		count = max(count, time.Since(began))
		time.Sleep(time.Duration(round) * 170 * time.Millisecond)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(kick.Seconds(), "kick-s")
	b.ReportMetric(count.Seconds(), "count-s")
}
