package rig

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
)

// AsUser makes relayd run as nobody, with these capabilities in the words of setpriv.
func AsUser(t testing.TB, capabilities string, options Options) Options {
	directory, err := os.MkdirTemp("", "relayd")
	Check(t, err)
	t.Cleanup(func() { os.RemoveAll(directory) })
	Check(t, os.Chown(directory, 65534, 65534))
	// The user may have no way to the binary's own directory. The mount is the relay's alone.
	const script = `touch %[1]s/relayd; mount --bind "$0" %[1]s/relayd
		exec setpriv --reuid 65534 --regid 65534 --clear-groups --pdeathsig keep --no-new-privs \
		--inh-caps %[2]s --ambient-caps %[2]s %[1]s/relayd "$@"`
	options.Prelude = fmt.Sprintf(script, directory, capabilities)
	flags := Flags{"state-dir": {filepath.Join(directory, "state")}}
	maps.Copy(flags, options.Flags)
	options.Flags = flags
	return options
}

// AsUnit gives it the capabilities of the systemd unit. It must run on a host of its own.
func AsUnit(t testing.TB, options Options) Options {
	_, here, _, _ := runtime.Caller(0)
	unit, err := os.ReadFile(filepath.Join(here, "../../../../packaging/systemd/relayd.service"))
	Check(t, err)
	granted := regexp.MustCompile(`AmbientCapabilities=(.*)`).FindStringSubmatch(string(unit))[1]
	return AsUser(t, strings.ToLower(strings.NewReplacer("CAP_", "+", " ", ",").Replace(granted)), options)
}

// WritePublicFile writes a file that such a relay can read.
func WritePublicFile(t testing.TB, text string) string {
	file, err := os.CreateTemp("", "relayd")
	Check(t, err)
	t.Cleanup(func() { os.Remove(file.Name()) })
	_, err = file.WriteString(text)
	Check(t, errors.Join(err, file.Chmod(0o644), file.Close()))
	return file.Name()
}
