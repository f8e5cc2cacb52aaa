package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// PostgresPassword has what a URL would need escaped.
const PostgresPassword = "open/sesame@100%"

// Postgres is a PostgreSQL server that takes only TLS with a password, and has an empty database.
type Postgres struct {
	*Process
	// URL holds no password.
	URL string

	t              testing.TB
	bin, directory string
	port           string
}

// StartPostgres starts Debian's, on loopback.
func StartPostgres(t testing.TB) *Postgres {
	t.Helper()
	installed, _ := filepath.Glob("/usr/lib/postgresql/*/bin")
	if len(installed) == 0 {
		t.Fatal("install postgresql")
	}
	// It refuses to run as root, and no other user may enter a test's own directory.
	directory, err := os.MkdirTemp("", "postgres")
	Check(t, err)
	t.Cleanup(func() { os.RemoveAll(directory) })
	p := &Postgres{t: t, bin: installed[0], directory: directory, port: fmt.Sprint(FreePort())}
	authority := NewAuthority(t)
	chain, key := authority.Issue("localhost")
	p.URL = fmt.Sprintf("postgres://relayd@localhost:%s/postgres?sslrootcert=%s", p.port, authority.RootFile)
	Check(t, Command("sh", "-ec", fmt.Sprintf(`cd %s; cp %s chain; cp %s key; echo '%s' >password; chown -R 65534 .
		printf 'local all all trust\nhostssl all all all scram-sha-256\n' >hba`, directory, chain, key, PostgresPassword)).Run())
	if output, err := p.command("initdb", "--no-sync", "-U", "relayd", "--pwfile", "password", "-E", "UTF8", "data").CombinedOutput(); err != nil {
		t.Fatalf("initdb: %v\n%s", err, output)
	}
	p.Start()
	return p
}

func (p *Postgres) command(program string, args ...string) *exec.Cmd {
	command := Command(filepath.Join(p.bin, program), args...)
	command.Dir = p.directory
	command.SysProcAttr.Credential = &syscall.Credential{Uid: 65534, Gid: 65534}
	command.SysProcAttr.Setpgid = true
	return command
}

// Start runs it, and waits until it has recovered.
func (p *Postgres) Start() {
	p.t.Helper()
	command := p.command("postgres", "-D", "data", "-p", p.port, "-k", p.directory, "-l",
		"--ssl_cert_file=../chain", "--ssl_key_file=../key", "--hba_file="+p.directory+"/hba", "--max_connections=200")
	p.Process = StartProcess(p.t, command, func() bool {
		return p.command("pg_isready", "-h", p.directory, "-p", p.port).Run() == nil
	})
	// SIGTERM would wait for its clients.
	p.t.Cleanup(p.Crash)
}

// Crash ends all its processes at once, with no checkpoint.
func (p *Postgres) Crash() {
	p.stopped = true
	p.Signal(syscall.SIGQUIT)
	<-p.exited
}

// Query returns what psql prints.
func (p *Postgres) Query(sql string) string {
	p.t.Helper()
	output, err := p.command("psql", "-h", p.directory, "-p", p.port, "-U", "relayd", "-At", "-c", sql, "postgres").CombinedOutput()
	if err != nil {
		p.t.Fatalf("%s: %v\n%s", sql, err, output)
	}
	return strings.TrimSpace(string(output))
}
