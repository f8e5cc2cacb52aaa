package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// Bare is a host with its own /etc, /run and /var/lib, on which root can follow a guide. It seems to run systemd.
type Bare struct {
	*Host
	Directory string
	holder    int
}

func NewBare(t testing.TB, host *Host) *Bare {
	b := &Bare{Host: host, Directory: t.TempDir()}
	Check(t, os.Symlink(Native(), filepath.Join(b.Directory, "relayd")))
	// Programs that go into the background end with its process namespace.
	holder := host.Command("sh", "-ec", `cp -a /etc "$0/etc"; rm -rf "$0/etc/relayd" "$0/etc/wireguard"; mount --bind "$0/etc" /etc
		mount -t tmpfs none /run; mount -t tmpfs none /var/lib; mkdir -p /run/systemd/system /run/sshd /etc/systemd/system
		exec unshare --pid --fork --kill-child sh -c 'echo ready; exec sleep infinity'`, b.Directory)
	process := StartProcess(t, holder, func() bool { return true })
	t.Cleanup(process.Kill)
	process.Log.Await(t, "ready\n")
	b.holder = process.ID()
	return b
}

func (b *Bare) command(line string, namespaces ...string) *exec.Cmd {
	enter := append([]string{"--target", fmt.Sprint(b.holder), "--net", "--mount", "--wd=" + b.Directory}, namespaces...)
	command := Command("nsenter", append(enter, "sh", "-ec", line)...)
	command.Env = append(command.Env, "PATH="+b.Directory+":/usr/sbin:"+os.Getenv("PATH"), "HOME="+b.Directory,
		"WG_QUICK_USERSPACE_IMPLEMENTATION="+os.Getenv("INTEROP_WIREGUARD"))
	return command
}

// Try runs a line of shell, and returns all that it prints.
func (b *Bare) Try(line string) (string, error) {
	// A pipe would stay open for as long as what the line leaves in the background.
	file, err := os.CreateTemp(b.Directory, "output")
	Check(b.t, err)
	defer file.Close()
	command := b.command(line, fmt.Sprintf("--pid=/proc/%d/ns/pid_for_children", b.holder))
	command.Stdout, command.Stderr = file, file
	err = command.Run()
	printed, _ := os.ReadFile(file.Name())
	return string(printed), err
}

func (b *Bare) Run(line string) string {
	b.t.Helper()
	printed, err := b.Try(line)
	if err != nil {
		b.t.Fatalf("%s: %v\n%s", line, err, printed)
	}
	return printed
}

// Await runs a line until it succeeds.
func (b *Bare) Await(line string) (printed string) {
	b.t.Helper()
	Eventually(b.t, line, func() bool {
		var err error
		printed, err = b.Try(line)
		return err == nil
	})
	return printed
}

func (b *Bare) Start(line string) *Process {
	return StartProcess(b.t, b.command("exec "+line), func() bool { return true })
}

// StartTunnelUnit does what systemd would for the unit that `join` has written, as far as its capabilities and the unit that it wants.
func (b *Bare) StartTunnelUnit() *Process {
	unit := b.Run("cat /etc/systemd/system/relayd-tunnel.service /lib/systemd/system/relayd-tunnel.service || true")
	value := func(pattern string) string { return regexp.MustCompile(pattern).FindStringSubmatch(unit)[1] }
	kept := strings.ToLower(strings.NewReplacer("CAP_", "+", " ", ",").Replace(value(`CapabilityBoundingSet=(.*)`)))
	// Without its other capabilities root may have no way to the binary's own directory.
	b.Run(`touch /run/relayd; mount --bind "$(readlink -f relayd)" /run/relayd`)
	arguments := value(`ExecStart=\S+(.*)`)
	process := b.Start(fmt.Sprint("setpriv --pdeathsig keep --no-new-privs --bounding-set -all,", kept, " /run/relayd", arguments))
	b.Run("wg-quick up " + value(`Wants=wg-quick@(\w+)`))
	return process
}
