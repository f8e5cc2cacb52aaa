package rig

import (
	"bufio"
	"encoding/base64"
	"encoding/json"
	"os"
	"syscall"
	"testing"
	"time"
)

// Browser is one tab of a headless Chromium, driven over its DevTools pipe.
type Browser struct {
	// Complaints holds the page's uncaught exceptions and breaches of its security policy.
	Complaints []string
	// Requests holds the URL of everything that the page has fetched.
	Requests []string

	t        testing.TB
	commands *os.File
	pipe     *os.File
	replies  *bufio.Reader
	session  string
	lastID   int
}

type object = map[string]any

// OpenBrowser starts Chromium and loads a page.
func OpenBrowser(t testing.TB, url string) *Browser {
	return OpenBrowserOn(t, nil, url)
}

// OpenBrowserOn does that on a host.
func OpenBrowserOn(t testing.TB, host *Host, url string) *Browser {
	t.Helper()
	// Chromium's helpers may still write there as the test ends, which would fail t.TempDir.
	profile, err := os.MkdirTemp("", "chromium")
	Check(t, err)
	command := host.Command("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run",
		"--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage",
		"--remote-debugging-pipe", "--user-data-dir="+profile)
	command.Env = append(command.Env, "HOME="+profile)
	command.Stderr = NewLog(t, "chromium")
	command.SysProcAttr.Setpgid = true
	command.WaitDelay = time.Second
	theirCommands, commands, err := os.Pipe()
	Check(t, err)
	replies, theirReplies, err := os.Pipe()
	Check(t, err)
	command.ExtraFiles = []*os.File{theirCommands, theirReplies}
	Check(t, command.Start())
	theirCommands.Close()
	theirReplies.Close()
	t.Cleanup(func() {
		syscall.Kill(-command.Process.Pid, syscall.SIGKILL)
		command.Wait()
		os.RemoveAll(profile)
	})

	b := &Browser{t: t, commands: commands, pipe: replies, replies: bufio.NewReader(replies)}
	tab := b.call("Target.createTarget", object{"url": "about:blank"})["targetId"]
	b.session = b.call("Target.attachToTarget", object{"targetId": tab, "flatten": true})["sessionId"].(string)
	for _, domain := range []string{"Runtime", "Log", "Network"} {
		b.call(domain+".enable", object{})
	}
	b.call("Page.navigate", object{"url": url})
	return b
}

// Evaluate runs JavaScript in the page, and returns its value if that is text.
func (b *Browser) Evaluate(script string) string {
	b.t.Helper()
	text, _ := b.call("Runtime.evaluate", object{"expression": script, "userGesture": true})["result"].(object)["value"].(string)
	return text
}

// Emulate gives the page a screen, and "light" or "dark".
func (b *Browser) Emulate(width, height int, scheme string) {
	b.call("Emulation.setDeviceMetricsOverride", object{"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600})
	b.call("Emulation.setEmulatedMedia", object{"features": []object{{"name": "prefers-color-scheme", "value": scheme}}})
}

// Screenshot returns what is on the screen, as a PNG.
func (b *Browser) Screenshot() []byte {
	image, err := base64.StdEncoding.DecodeString(b.call("Page.captureScreenshot", object{})["data"].(string))
	Check(b.t, err)
	return image
}

func (b *Browser) call(method string, params object) object {
	b.t.Helper()
	b.lastID++
	request := object{"id": b.lastID, "method": method, "params": params}
	if b.session != "" {
		request["sessionId"] = b.session
	}
	encoded, err := json.Marshal(request)
	Check(b.t, err)
	_, err = b.commands.Write(append(encoded, 0))
	Check(b.t, err)
	Check(b.t, b.pipe.SetReadDeadline(time.Now().Add(3*Patience)))
	for {
		raw, err := b.replies.ReadBytes(0)
		Check(b.t, err)
		var message struct {
			ID            int
			Method        string
			Result, Error object
			Params        struct {
				Request struct{ URL string }
				Entry   struct{ Source string }
			}
		}
		Check(b.t, json.Unmarshal(raw[:len(raw)-1], &message))
		switch {
		case message.Error != nil:
			b.t.Fatalf("%s: %v", method, message.Error)
		case message.ID == b.lastID:
			return message.Result
		case message.Method == "Network.requestWillBeSent":
			b.Requests = append(b.Requests, message.Params.Request.URL)
		case message.Method == "Runtime.exceptionThrown" || message.Params.Entry.Source == "security":
			b.Complaints = append(b.Complaints, string(raw))
		}
	}
}
