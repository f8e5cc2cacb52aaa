package interop

import (
	"bufio"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/derp"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"
)

// served starts a program, and describes the chain that it serves. It returns the output if the program ends.
func (l *derperLine) served(program string) (chain, refusal string) {
	command, log := rig.Command(program, l.args...), new(rig.Log)
	command.Stdout, command.Stderr = log, log
	rig.Check(l.t, command.Start())
	ended := make(chan struct{})
	go func() { command.Wait(); close(ended) }()
	defer func() { command.Process.Kill(); <-ended }()
	rig.Eventually(l.t, program+" to serve or end", func() bool {
		select {
		case <-ended:
			refusal = "ended: " + log.String()
			return true
		default:
		}
		config := &tls.Config{ServerName: "relay.test", InsecureSkipVerify: true}
		connection, err := tls.Dial("tcp", l.address.String(), config)
		if err != nil {
			return false
		}
		defer connection.Close()
		for _, certificate := range connection.ConnectionState().PeerCertificates {
			if !strings.HasPrefix(certificate.Subject.CommonName, "derpkey") {
				chain += fmt.Sprintf("%s %x\n", certificate.Subject, sha256.Sum256(certificate.Raw))
			}
		}
		return true
	})
	return chain, refusal
}

func TestDropInTakesCertificateFilesAsPeopleMakeThem(t *testing.T) {
	t.Parallel()
	const prelude = `C=relay.test.crt K=relay.test.key
		req() { openssl req -x509 -subj /CN=relay.test -addext subjectAltName=DNS:relay.test -days 9 -out $C "$@"; }
		ec() { openssl ecparam -genkey -name $1 -out $K; req -key $K; }
		new() { req -nodes -keyout $K -newkey "$@"; }
		issued() { cp "$CHAIN" $C; cp "$KEY" $K; }
		`
	chainFile, keyFile := rig.NewAuthority(t).Issue("relay.test")
	for recipe, refusal := range map[string]string{
		`new rsa:2048`:  "",
		`new ed25519`:   "",
		`ec prime256v1`: "",
		`ec secp384r1`:  "",
		`ec secp521r1`:  "",
		`openssl genrsa -traditional -out $K 2048; req -key $K`: "",
		`issued; sed -i 's/PRIVATE KEY/EC PRIVATE KEY/' $K`:     "",
		`issued; sed -i 's/PRIVATE KEY/RSA PRIVATE KEY/' $K`:    "",
		`ec prime256v1; sed -i 's/EC PRIVATE/PRIVATE/' $K`:      "",
		`issued; sed -i 's/$/\r/' $C $K`:                        "",
		`issued; sed -i 's/$/  /' $C $K`:                        "",
		`issued; truncate -s -1 $C $K`:                          "",
		`issued; cat "$KEY" "$CHAIN" | tee $C >$K`:              "",
		`issued; openssl x509 -in "$CHAIN" -text >$C`:           "",
		`issued; printf 'Gr\374\337e\n' | cat - "$CHAIN" >$C`:   "",
		`issued; openssl pkcs12 -export -in $C -inkey $K -passout pass: | openssl pkcs12 -nodes -passin pass: | tee $C.new >$K.new; mv $C.new $C; mv $K.new $K`: "",

		`issued; openssl pkey -in "$KEY" -aes128 -passout pass:four -out $K`: "passphrase",
		`issued; openssl x509 -in "$CHAIN" -outform DER -out $C`:             "is not PEM",
		`issued; openssl req -new -subj /CN=relay.test -key $K -out $C`:      "a signing request",
		`issued; cp "$KEY" $C`:      "only a key",
		`issued; : >$K`:             "the file is empty",
		`new ed25519; cp "$KEY" $K`: "does not belong",
		`ec secp256k1`:              "is not RSA",
	} {
		t.Run("", func(t *testing.T) {
			t.Parallel()
			line := newDerperLine(t, rig.Loopback, "-hostname=relay.test")
			script := rig.Command("sh", "-ec", prelude+recipe)
			script.Dir, script.Env = line.directory, append(script.Env, "CHAIN="+chainFile, "KEY="+keyFile)
			if printed, err := script.CombinedOutput(); err != nil {
				t.Fatalf("%s: %s", recipe, printed)
			}
			want, _ := line.served(rig.RealDerper())
			got, said := line.served(rig.DropIn(t))
			rig.Equal(t, "derper serves after "+recipe, want != "", refusal == "")
			rig.Contains(t, "the message after "+recipe, said, refusal)
			rig.Equal(t, "the chain after "+recipe+" "+said, got, want)
		})
	}
}

func TestDropInKeepsTheIssuerOfAChainJoinedWithoutALineBreak(t *testing.T) {
	t.Parallel()
	chainFile, keyFile := rig.NewAuthority(t).Issue("relay.test")
	line := newDerperLine(t, rig.Loopback, "-hostname=relay.test")
	joined := strings.ReplaceAll(string(concatenate(t, chainFile)), "-----\n-----", "----------")
	rig.Check(t, os.WriteFile(filepath.Join(line.directory, "relay.test.crt"), []byte(joined), 0o600))
	rig.Check(t, os.Rename(keyFile, filepath.Join(line.directory, "relay.test.key")))
	chain, _ := line.served(rig.DropIn(t))
	rig.Contains(t, "the chain", chain, "interop intermediate")
}

func TestDropInStartsWhereDerperDoes(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{
		"-secrets-path-prefix=prod/derp -secrets-cache-dir=/nowhere",
		"-secrets-url=",
		"-ace",
		"-acme-email=a@b.test -acme-eab-kid=1",
		"-socket=/nowhere -verify-client-url-fail-open=false",
		"-accept-connection-limit=+Inf -accept-connection-burst=9223372036854775807",
		"-tcp-keepalive-time=-1s -tcp-user-timeout=0 -tcp-write-timeout=0",
		"-mesh-with= -bootstrap-dns-names= -home= -rate-config=",
		"-stun-port=99999 -home=https://é.test/ -bootstrap-dns-names=*.x,901 -unpublished-bootstrap-dns-names=a/,?",
		"-accept-connection-limit=NaN -accept-connection-burst=100 -tcp-keepalive-time=100000h",
		"-mesh-with=901,a.test:0 -mesh-psk-file=" + rig.WriteFile(t, regionMeshKey),
		"-stun=0 -derp=T stray -words",
	} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			line := newDerperLine(t, rig.Loopback, append([]string{"-hostname=relay.test"}, strings.Fields(flags)...)...)
			rig.WriteSelfSigned(t, line.directory, "relay.test")
			want, refusal := line.served(rig.RealDerper())
			rig.Equal(t, "derper's refusal", refusal, "")
			for _, name := range []string{"derper-linux-amd64", "derp"} {
				program := filepath.Join(t.TempDir(), name)
				rig.Check(t, os.Symlink(rig.Native(), program))
				got, refusal := line.served(program)
				rig.Equal(t, "what "+name+" serves", got+refusal, want)
			}
		})
	}
}

func TestDropInTakesEveryHostnameThatDerperDoes(t *testing.T) {
	t.Parallel()
	for _, hostname := range []string{"0.0.0.0", "::", "224.0.0.1", "::ffff:192.0.2.1", "901", "my_host", "-relay", "RELAY.test"} {
		line := newDerperLine(t, rig.Loopback, "-hostname="+hostname)
		if net.ParseIP(hostname) == nil {
			rig.WriteSelfSigned(t, line.directory, hostname)
			file := filepath.Join(line.directory, strings.ReplaceAll(hostname, "_", ""))
			for _, ending := range []string{".crt", ".key"} {
				rig.Check(t, os.Rename(filepath.Join(line.directory, hostname+ending), file+ending))
			}
		}
		// So derper also takes the certificate that relayd has made.
		for _, program := range []string{rig.DropIn(t), rig.RealDerper()} {
			line.start(program).Stop()
		}
	}
}

func TestAProbeKeepsItsConnectionEvenForAnUpgrade(t *testing.T) {
	t.Parallel()
	for _, program := range []string{rig.DropIn(t), rig.RealDerper()} {
		line := newDerperLine(t, rig.Loopback)
		line.start(program)
		connection, err := tls.Dial("tcp", line.address.String(), &tls.Config{InsecureSkipVerify: true})
		rig.Check(t, err)
		defer connection.Close()
		replies, statuses := bufio.NewReader(connection), ""
		for _, request := range []string{"/derp/probe HTTP/1.1", "/derp/latency-check HTTP/1.1", "/derp HTTP/1.1\r\nUpgrade: DERP"} {
			fmt.Fprint(connection, "GET ", request, "\r\nHost: relay.test\r\n\r\n")
			reply, err := http.ReadResponse(replies, nil)
			rig.Check(t, err)
			statuses += fmt.Sprint(reply.StatusCode, " ")
		}
		rig.Equal(t, "the statuses", statuses, "200 200 101 ")
	}
}

func TestAServerNameThatIsNoneIsNamedAsTheCause(t *testing.T) {
	t.Parallel()
	line := newDerperLine(t, rig.Loopback)
	relayd := line.start(rig.DropIn(t))
	tls.Dial("tcp", line.address.String(), &tls.Config{ServerName: "901", InsecureSkipVerify: true})
	relayd.Log.Await(t, "HostName in your DERP map")
}

func TestARelayFindsItsHomeInEveryMapThatClientsCanUse(t *testing.T) {
	t.Parallel()
	derper := rig.StartDerper(t)
	for name, edit := range map[string]func(*tailcfg.DERPNode){
		"no name":           func(node *tailcfg.DERPNode) { node.HostName = "" },
		"no name, no check": func(node *tailcfg.DERPNode) { node.HostName, node.CertName, node.InsecureForTests = "", "", true },
		"a label":           func(node *tailcfg.DERPNode) { node.HostName, node.CertName, node.InsecureForTests = "901", "", true },
		"odd addresses":     func(node *tailcfg.DERPNode) { node.IPv4, node.IPv6, node.STUNPort = "", "off", -7 },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			derpMap := derper.DERPMap.Clone()
			node := derpMap.Regions[7].Nodes[0]
			node.IPv4 = node.HostName
			edit(node)
			rig.Dial(t, derpMap.Regions[7])
			relay := rig.StartTailnet(t, &testcontrol.Server{DERPMap: derpMap}).NewRelay("auto", rig.Options{Flags: rig.Flags{"listen": {"off"}}})
			relay.Start()
			relay.Log.Await(t, "reachable in the home region")
		})
	}
}

func TestDropInAnswersEveryProbeAsDerperDoes(t *testing.T) {
	t.Parallel()
	var requests []string
	for _, method := range []string{"GET", "HEAD", "OPTIONS", "POST"} {
		for _, path := range strings.Fields(`/ /healthz /health /ping /favicon.ico /robots.txt /generate_204 /derp
			/derp/probe /derp/probe?x=1 /derp/latency-check /bootstrap-dns /debug/ /debug/varz`) {
			requests = append(requests, method+" "+path+" HTTP/1.1\r\nHost: relay.test", method+" "+path+" HTTP/1.0")
		}
	}
	requests = append(requests, "OPTIONS * HTTP/1.1\r\nHost: relay.test", "OPTIONS * HTTP/1.0")
	statuses := func(program string) map[string]int {
		line := newDerperLine(t, rig.Loopback)
		defer line.start(program).Stop()
		found := map[string]int{}
		for listener, dial := range map[string]func() (net.Conn, error){
			"TLS ": func() (net.Conn, error) {
				return tls.Dial("tcp", line.address.String(), &tls.Config{InsecureSkipVerify: true})
			},
			"plain ": func() (net.Conn, error) { return net.Dial("tcp", fmt.Sprint("127.0.0.1:", line.httpPort)) },
		} {
			for _, request := range requests {
				var connection net.Conn
				rig.Eventually(t, "a connection", func() bool {
					dialled, err := dial()
					connection = dialled
					return err == nil
				})
				fmt.Fprint(connection, request, "\r\n\r\n")
				reply, err := http.ReadResponse(bufio.NewReader(connection), nil)
				rig.Check(t, err)
				found[listener+request] = reply.StatusCode
				connection.Close()
			}
		}
		return found
	}
	got := statuses(rig.DropIn(t))
	for request, want := range statuses(rig.RealDerper()) {
		if got[request] != want {
			t.Errorf("%q: got %d, want %d", request, got[request], want)
		}
	}
}

func TestDropInTakesTheOptionsOfLaterDerpers(t *testing.T) {
	t.Parallel()
	rates := rig.WriteFile(t, `{"PerClientRateLimitBytesPerSec": 1, "ExemptAddrs": ["127.0.0.1"]}`)
	line := newDerperLine(t, rig.Loopback, "-disallow-app-names=scanner,other", "-tcp-save-syn", "-rate-config", rates)
	line.start(rig.DropIn(t))
	region := line.region(rig.Loopback.String())
	for name, admitted := range map[string]bool{"scanner": false, "tailscaled": true} {
		client := rig.NewDERPClient(t, region, key.NewNode(), nil)
		client.AppName = name
		message, _ := client.Recv()
		_, welcomed := message.(derp.ServerInfoMessage)
		rig.Equal(t, name+" is admitted", welcomed, admitted)
	}
	a, b := rig.Dial(t, region), rig.Dial(t, region)
	for range 5 {
		a.Deliver(b, make([]byte, 60000))
	}
}
