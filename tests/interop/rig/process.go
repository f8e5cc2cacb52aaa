package rig

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// Log collects output from any goroutine, even after the test has ended.
type Log struct {
	mu   sync.Mutex
	text strings.Builder
}

// NewLog returns a log that is shown if the test fails.
func NewLog(t testing.TB, name string) *Log {
	log := new(Log)
	t.Cleanup(func() {
		if text := log.String(); t.Failed() && text != "" {
			t.Logf("log of %s:\n%s", name, text)
		}
	})
	return log
}

func (l *Log) Write(text []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(text)
}

// Logf adds a line.
func (l *Log) Logf(format string, args ...any) {
	fmt.Fprintln(l, time.Now().Format("15:04:05.000"), strings.TrimSpace(fmt.Sprintf(format, args...)))
}

func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// Await waits until the log holds the text.
func (l *Log) Await(t testing.TB, text string) {
	t.Helper()
	Eventually(t, fmt.Sprintf("%q in the log", text), func() bool { return strings.Contains(l.String(), text) })
}

// WriteFile returns the path of a new private file.
func WriteFile(t testing.TB, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	Check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// Process is a server that a test started.
type Process struct {
	// Log holds its standard output and standard error.
	Log *Log

	t       testing.TB
	name    string
	command *exec.Cmd
	exited  chan struct{}
	stopped bool
}

// Command passes on none of the user's environment but PATH, so that no RELAYD_ variable changes a test.
func Command(program string, args ...string) *exec.Cmd {
	command := exec.Command(program, args...)
	command.Env = []string{"PATH=" + os.Getenv("PATH"), "RUST_BACKTRACE=1"}
	// A test binary that panics or times out runs no cleanup.
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return command
}

// StartProcess starts a server, waits until it is ready, and stops it at the end of the test.
func StartProcess(t testing.TB, command *exec.Cmd, ready func() bool) *Process {
	t.Helper()
	p := &Process{
		Log:     NewLog(t, command.String()),
		t:       t,
		name:    filepath.Base(command.Path),
		command: command,
		exited:  make(chan struct{}),
	}
	command.Stdout, command.Stderr = p.Log, p.Log
	Check(t, command.Start())
	go func() {
		command.Wait()
		close(p.exited)
	}()
	t.Cleanup(p.Stop)
	Eventually(t, p.name+" to start", func() bool {
		if p.HasExited() {
			t.FailNow() // Stop says how it ended.
		}
		return ready()
	})
	return p
}

// Stop sends SIGTERM. It fails the test unless the server was running and now exits with status 0.
func (p *Process) Stop() {
	p.t.Helper()
	if p.stopped {
		return
	}
	p.stopped = true
	if p.HasExited() {
		p.t.Errorf("%s ended by itself: %v", p.name, p.command.ProcessState)
		return
	}
	p.command.Process.Signal(syscall.SIGTERM)
	overdue := time.AfterFunc(Patience, func() { p.command.Process.Kill() })
	defer overdue.Stop()
	<-p.exited
	if !p.command.ProcessState.Success() {
		p.t.Errorf("%s did not exit with status 0 after SIGTERM: %v", p.name, p.command.ProcessState)
	}
}

// Kill sends SIGKILL, and waits until the process has ended.
func (p *Process) Kill() {
	p.stopped = true
	p.command.Process.Kill()
	<-p.exited
}

// ID is the process ID.
func (p *Process) ID() int {
	return p.command.Process.Pid
}

// CPUTime is the user and system time of all threads so far.
func (p *Process) CPUTime() time.Duration {
	p.t.Helper()
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.command.Process.Pid))
	Check(p.t, err)
	// The fields after the program's name, which may hold spaces, start with the third.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	var user, system time.Duration
	_, err = fmt.Sscan(fields[11]+" "+fields[12], &user, &system)
	Check(p.t, err)
	const tick = 10 * time.Millisecond
	return (user + system) * tick
}

// Resident is the process's resident memory in bytes, or 0 once it has ended.
func (p *Process) Resident() int64 {
	statm, _ := os.ReadFile(fmt.Sprintf("/proc/%d/statm", p.command.Process.Pid))
	var size, pages int64
	fmt.Sscan(string(statm), &size, &pages)
	return pages * int64(os.Getpagesize())
}

// Signal does nothing to a process that has ended.
func (p *Process) Signal(signal syscall.Signal) {
	p.command.Process.Signal(signal)
}

// HasExited says whether the process has ended.
func (p *Process) HasExited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}
