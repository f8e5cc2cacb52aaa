package soak

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"

	"relayd/interop/rig"
	"tailscale.com/types/key"
)

// The checked traffic has a process of its own. Among the faults' thousands of goroutines its receivers would
// themselves stop reading for seconds.
const (
	checkedVariable = "INTEROP_CHECKED_TRAFFIC"
	checkedKeys     = 2*4 + 2*(2+bulkSenders)
	failure         = "FAILED: "
)

type checkedPlan struct {
	Relay    listener
	Admin    string
	Keys     []key.NodePrivate
	Duration time.Duration
}

// startCheckedTraffic returns once its clients have logged in.
func (t *target) startCheckedTraffic() {
	plan := checkedPlan{Relay: t.listener, Admin: t.AdminURL(), Duration: *duration}
	for range checkedKeys {
		plan.Keys = append(plan.Keys, t.roll.take())
	}
	encoded, err := json.Marshal(plan)
	rig.Check(t.b, err)
	child := exec.CommandContext(t.b.Context(), os.Args[0])
	child.Env, child.Stderr = append(os.Environ(), checkedVariable+"="+string(encoded)), os.Stderr
	output, err := child.StdoutPipe()
	rig.Check(t.b, err)
	rig.Check(t.b, child.Start())
	lines := bufio.NewScanner(output)
	lines.Scan()
	t.actors.Go(func() {
		for lines.Scan() {
			if text, failed := strings.CutPrefix(lines.Text(), failure); failed {
				t.errorf("%s", text)
			} else {
				t.logf("%s", text)
			}
		}
		if err := child.Wait(); err != nil {
			t.errorf("the checked traffic ended with: %v", err)
		}
	})
}

func runCheckedTraffic(encoded string) {
	var plan checkedPlan
	if err := json.Unmarshal([]byte(encoded), &plan); err != nil {
		log.Fatal(err)
	}
	flows := connectFlows(context.Background(), plan.Relay, plan.Keys)
	fmt.Println("logged in")
	load, stop := context.WithTimeout(context.Background(), plan.Duration)
	defer stop()
	var checks sync.WaitGroup
	for _, flow := range flows {
		checks.Go(func() { flow.run(load) })
	}
	checks.Go(func() { watchHealth(load, plan.Admin) })
	checks.Go(func() { watchOwnStalls(load) })
	checks.Wait()
}

func printFailure(format string, args ...any) {
	fmt.Println(failure + fmt.Sprintf(format, args...))
}

// watchOwnStalls reports how late this process has been woken at worst. Every delay includes that.
func watchOwnStalls(ctx context.Context) {
	const nap = 20 * time.Millisecond
	var longest time.Duration
	for ctx.Err() == nil {
		before := time.Now()
		time.Sleep(nap)
		longest = max(longest, time.Since(before)-nap)
	}
	fmt.Println("the checking process itself stood still for at most", longest.Round(time.Millisecond))
}

// watchHealth asks on a new connection each time, as a probe does.
func watchHealth(ctx context.Context, admin string) {
	client := http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	var slowest time.Duration
	var failures []string
	every(ctx, 500*time.Millisecond, func() bool {
		start := time.Now()
		response, err := client.Get(admin + "/healthz")
		if err != nil {
			failures = append(failures, err.Error())
		} else if response.Body.Close(); response.StatusCode != http.StatusOK {
			failures = append(failures, response.Status)
		}
		slowest = max(slowest, time.Since(start))
		return true
	})
	fmt.Println("/healthz took at most", slowest.Round(time.Millisecond))
	if len(failures) > 0 {
		printFailure("/healthz failed %d times, first with: %s", len(failures), failures[0])
	}
}
