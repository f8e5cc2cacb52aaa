package rig

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"tailscale.com/net/udprelay/endpoint"
	"tailscale.com/types/key"
)

// ask calls the admin listener and returns the body of a successful answer.
func (r *Relay) ask(method, path string, body []byte) ([]byte, error) {
	request, err := http.NewRequest(method, r.AdminURL()+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+r.token())
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	response, err := r.host.HTTPClient().Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if response.StatusCode/100 != 2 {
		return nil, fmt.Errorf("%s %s: %s: %s", method, path, response.Status, answer)
	}
	return answer, err
}

func (r *Relay) token() string {
	token, _ := os.ReadFile(r.tokenFile)
	return strings.TrimSpace(string(token))
}

// AdminURL is the address of the status page.
func (r *Relay) AdminURL() string {
	return "http://" + r.admin.String()
}

// PageLink is the link to the status page that `relayd status` prints.
func (r *Relay) PageLink() string {
	return regexp.MustCompile(`http\S+#token=\S+`).FindString(r.Run("status"))
}

// Get returns the body of an admin route.
func (r *Relay) Get(path string) []byte {
	r.t.Helper()
	body, err := r.ask("GET", path, nil)
	Check(r.t, err)
	return body
}

func (r *Relay) healthy() bool {
	_, err := r.ask("GET", "/healthz", nil)
	return err == nil
}

// Metric sums the series of one name that have all the given labels, each written as `name="value"`.
// It ends the test if there is no such series.
func (r *Relay) Metric(name string, labels ...string) float64 {
	r.t.Helper()
	page, err := r.ask("GET", "/metrics", nil)
	Check(r.t, err)
	sum, found := 0.0, false
	for line := range strings.Lines(string(page)) {
		matches := strings.HasPrefix(line, name+" ") || strings.HasPrefix(line, name+"{")
		for _, label := range labels {
			matches = matches && strings.Contains(line, label)
		}
		if matches {
			fields := strings.Fields(line)
			value, err := strconv.ParseFloat(fields[len(fields)-1], 64)
			Check(r.t, err)
			sum, found = sum+value, true
		}
	}
	if !found {
		r.t.Fatalf("no metric %s with labels %v in:\n%s", name, labels, page)
	}
	return sum
}

// AwaitMetric waits until Metric gives want. Shards publish their counts after the packets have gone.
func (r *Relay) AwaitMetric(want float64, name string, labels ...string) {
	r.t.Helper()
	what := fmt.Sprintf("%s%v to be %v", name, labels, want)
	Eventually(r.t, what, func() bool { return r.Metric(name, labels...) == want })
}

// Series returns the lines of the metrics that are not zero and whose names begin with one of the prefixes.
func (r *Relay) Series(prefixes ...string) string {
	page, err := r.ask("GET", "/metrics", nil)
	if err != nil {
		return err.Error()
	}
	var shown strings.Builder
	for line := range strings.Lines(string(page)) {
		wanted := slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(line, prefix) })
		if wanted && !strings.HasPrefix(line, "#") && !strings.HasSuffix(line, " 0\n") {
			shown.WriteString(line)
		}
	}
	return shown.String()
}

func (r *Relay) logMetrics() {
	r.t.Logf("metrics that are not zero:\n%s", r.Series(""))
}

// Allocate asks for a peer-relay endpoint between two disco keys.
func (r *Relay) Allocate(a, b key.DiscoPublic) (allocated endpoint.ServerEndpoint) {
	r.t.Helper()
	request, err := json.Marshal(map[string][]key.DiscoPublic{"ClientDisco": {a, b}})
	Check(r.t, err)
	answer, err := r.ask("POST", "/v1/peer-relay/endpoints", request)
	Check(r.t, err)
	decoder := json.NewDecoder(bytes.NewReader(answer))
	decoder.DisallowUnknownFields()
	Check(r.t, decoder.Decode(&allocated))
	return allocated
}
